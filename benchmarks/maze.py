"""Explore PointMaze_Large from cell (1, 1) with no reward, then plan to five far goals with no further real step."""

from typing import Any

import gymnasium as gym
import numpy as np
import rows
from visits import MAZES, Visits

from sb3_pcmlp import PCMLP
from sb3_pcmlp.compare.agent_settings import settings_in_force

ENV_ID = MAZES["maze"]
STEPS = 20_000
#: 13 to 15 cells from the start by the shortest way; no cell is further than 15.
GOAL_CELLS = [(1, 10), (3, 8), (5, 10), (7, 10), (5, 4)]
GOAL_RADIUS = 0.45
ARMS: dict[str, Any] = {"pcmlp": {}, "no-routes": {"planner_kwargs": {"follow_routes": False}}, "random": None}


def reaches(model: PCMLP, cell: tuple[int, int], seed: int) -> bool:
    """Plan for a reward of 1 near the cell's centre, and run one real episode."""
    env = gym.make(ENV_ID)
    goal = env.unwrapped.maze.cell_rowcol_to_xy(np.array(cell))

    def is_there(obs: Any, action: Any, next_obs: Any) -> np.ndarray:
        return np.linalg.norm(next_obs["achieved_goal"] - goal, axis=-1) <= GOAL_RADIUS

    model.plan(reward_fn=is_there)
    obs, _ = env.reset(seed=seed)
    for _ in range(env.spec.max_episode_steps):
        obs, *_ = env.step(model.predict(obs, deterministic=True)[0])
        if is_there(None, None, obs):
            return True
    return False


def run(arm: str, seed: int) -> dict[str, Any]:
    env = Visits(ENV_ID)
    if ARMS[arm] is None:
        env.wander(seed, lambda: env.n_steps < STEPS)
        return {"Cells of 46": len(env.cells), "tiles": sorted(env.tiles)}
    model = PCMLP("MultiInputPolicy", env, reward_free=True, seed=seed, device="cpu", **ARMS[arm]).learn(STEPS)
    settings = settings_in_force(model, {})
    missed = [cell for cell in GOAL_CELLS if not reaches(model, cell, seed)]
    return {
        "Cells of 46": len(env.cells),
        "Goals of 5": len(GOAL_CELLS) - len(missed),
        "Missed": ", ".join(f"{cell}{'' if cell in env.cells else ' unvisited'}" for cell in missed),
        "settings": settings,
        "tiles": sorted(env.tiles),
    }


if __name__ == "__main__":
    rows.main(__doc__, "maze", list(ARMS), run)
