"""Explore PointMaze_Large from cell (1, 1) with no reward, then plan to five far goals with no further real step."""

from typing import Any

import gymnasium as gym
import numpy as np
import rows

import sb3_pcmlp.tasks  # noqa: F401
from sb3_pcmlp import PCMLP
from sb3_pcmlp.compare.agent_settings import settings_in_force

ENV_ID = "pcmlp/CornerMaze-v0"
STEPS = 20_000
#: 13 to 15 cells from the start by the shortest way; no cell is further than 15.
GOAL_CELLS = [(1, 10), (3, 8), (5, 10), (7, 10), (5, 4)]
GOAL_RADIUS = 0.45
ARMS: dict[str, Any] = {"pcmlp": {}, "no-routes": {"planner_kwargs": {"follow_routes": False}}, "random": None}


class CellCounter(gym.Wrapper):
    def __init__(self) -> None:
        super().__init__(gym.make(ENV_ID))
        self.cells: set[tuple[int, ...]] = set()

    def step(self, action: Any) -> Any:
        result = super().step(action)
        self.cells.add(tuple(self.unwrapped.maze.cell_xy_to_rowcol(result[0]["achieved_goal"])))
        return result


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
    env = CellCounter()
    if ARMS[arm] is None:
        env.reset(seed=seed)
        env.action_space.seed(seed)
        for _ in range(STEPS):
            if any(env.step(env.action_space.sample())[2:4]):
                env.reset()
        return {"Cells of 46": len(env.cells)}
    model = PCMLP("MultiInputPolicy", env, reward_free=True, seed=seed, device="cpu", **ARMS[arm]).learn(STEPS)
    settings = settings_in_force(model, {})
    missed = [cell for cell in GOAL_CELLS if not reaches(model, cell, seed)]
    return {
        "Cells of 46": len(env.cells),
        "Goals of 5": len(GOAL_CELLS) - len(missed),
        "Missed": ", ".join(f"{cell}{'' if cell in env.cells else ' unvisited'}" for cell in missed),
        "settings": settings,
    }


if __name__ == "__main__":
    options = rows.arguments(__doc__, "maze", list(ARMS), n_seeds=5)
    for seed in options.seeds:
        for arm in options.arms:
            rows.measure(options.out, arm, seed, run)
