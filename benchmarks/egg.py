"""Hand Egg on the defaults and without the bonus, beside random actions and none."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import rows

import sb3_pcmlp.tasks  # noqa: F401
from sb3_pcmlp import PCMLP
from sb3_pcmlp.compare.agent_settings import settings_in_force

ENV_ID = "pcmlp/HandEgg-v0"
EPISODES = 50
STEPS = 60_000
AGENTS: dict[str, Any] = {"pcmlp": {}, "no-bonus": {"bonus_coef": 0}}


def summary(ends: list[list[float]]) -> dict[str, Any]:
    """:param ends: For each episode's last step: its success, and the metres and radians from the goal"""
    success, metres, radians = np.transpose(ends)
    return {
        "Success": f"{success.mean():.0%}",
        "Median distance, cm": f"{100 * np.median(metres):.1f}",
        "Median angle, rad": f"{np.median(radians):.2f}",
    }


def evaluate(predict: Callable[[Any, Any], tuple[np.ndarray, Any]], seed: int) -> dict[str, Any]:
    """Every agent meets the same episodes. ``predict`` takes and returns a state, as SB3's does."""
    env, ends = gym.make(ENV_ID), []
    for episode in range(EPISODES):
        obs, state = env.reset(seed=1000 * seed + episode)[0], None
        for _ in range(env.spec.max_episode_steps):
            action, state = predict(obs, state)
            obs, *_, info = env.step(action)
        ends.append([info["is_success"], *env.unwrapped._goal_distance(obs["achieved_goal"], obs["desired_goal"])])
    return summary(ends)


def run(arm: str, seed: int) -> dict[str, Any]:
    if arm not in AGENTS:
        actions = gym.make(ENV_ID).action_space
        actions.seed(seed)
        return evaluate(lambda *_: (actions.sample() * (arm == "random"), None), seed)
    model = PCMLP("MultiInputPolicy", ENV_ID, seed=seed, device="cpu", **AGENTS[arm]).learn(STEPS)
    # For hand_strip.py.
    model.save(rows.RESULTS.parents[1] / "logs" / "egg" / f"{arm}-{seed}")
    row = evaluate(partial(model.predict, deterministic=True), seed)
    return row | {"Steps": f"{model.num_timesteps:,}", "settings": settings_in_force(model, {})}


if __name__ == "__main__":
    rows.main(__doc__, "egg", [*AGENTS, "random", "still"], run)
