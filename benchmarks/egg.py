"""Hand Egg on the defaults, without the bonus, and on the paper's Table 6, beside random actions and none."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import rows

import sb3_pcmlp.tasks  # noqa: F401
from sb3_pcmlp import PCMLP
from sb3_pcmlp.compare.agent_settings import settings_in_force
from sb3_pcmlp.presets import load_preset

ENV_ID = "pcmlp/HandEgg-v0"
EPISODES = 50
#: Three iterations of Table 6, which has fifty.
STEPS = 12_000
AGENTS: dict[str, Any] = {
    "pcmlp": {},
    "no-bonus": {"bonus_coef": 0},
    "table6": load_preset("table6", ENV_ID).hyperparams,
}


def evaluate(act: Callable[[Any], np.ndarray], seed: int) -> dict[str, Any]:
    """Success and the distance to the goal at the ends of the same episodes for every agent."""
    env, ends = gym.make(ENV_ID), []
    for episode in range(EPISODES):
        obs, _ = env.reset(seed=1000 * seed + episode)
        for _ in range(env.spec.max_episode_steps):
            obs, *_, info = env.step(act(obs))
        ends.append([info["is_success"], *env.unwrapped._goal_distance(obs["achieved_goal"], obs["desired_goal"])])
    success, metres, radians = np.transpose(ends)
    return {
        "Success": f"{success.mean():.0%}",
        "Median distance, cm": f"{100 * np.median(metres):.1f}",
        "Median angle, rad": f"{np.median(radians):.2f}",
    }


def run(arm: str, seed: int) -> dict[str, Any]:
    if arm not in AGENTS:
        actions = gym.make(ENV_ID).action_space
        actions.seed(seed)
        return evaluate(lambda _: actions.sample() * (arm == "random"), seed)
    model = PCMLP(env=ENV_ID, **{"policy": "MultiInputPolicy"} | AGENTS[arm], seed=seed, device="cpu").learn(STEPS)
    # For hand_strip.py.
    model.save(rows.RESULTS.parents[1] / "logs" / "egg" / f"{arm}-{seed}")
    row = evaluate(lambda obs: model.predict(obs, deterministic=True)[0], seed)
    return row | {"Steps": f"{model.num_timesteps:,}", "settings": settings_in_force(model, {})}


if __name__ == "__main__":
    rows.main(__doc__, "egg", [*AGENTS, "random", "still"], run)
