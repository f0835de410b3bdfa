"""Hand Egg on the defaults, with and without the bonus, beside random actions."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import rows

from sb3_pcmlp.compare.agent_settings import settings_in_force
from sb3_pcmlp.zoo import register
from sb3_pcmlp.zoo.manager import build_agent
from sb3_pcmlp.zoo.settings import tuned_entry

ENV_ID = "pcmlp/HandEgg-v0"
EPISODES = 50
ARMS: dict[str, Any] = {"pcmlp": {}, "no-bonus": {"bonus_coef": 0}, "random": None}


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
    if ARMS[arm] is None:
        actions = gym.make(ENV_ID).action_space
        actions.seed(seed)
        return evaluate(lambda _: actions.sample(), seed)
    _, settings = tuned_entry("pcmlp", ENV_ID)
    model, _ = build_agent("pcmlp", ENV_ID, {}, settings | ARMS[arm], seed, n_eval_envs=1)
    model.learn(settings["n_timesteps"])
    row = evaluate(lambda obs: model.predict(obs, deterministic=True)[0], seed)
    return row | {"Steps": f"{model.num_timesteps:,}", "settings": settings_in_force(model, {})}


if __name__ == "__main__":
    register()
    options = rows.arguments(__doc__, "egg", list(ARMS), n_seeds=1)
    for seed in options.seeds:
        for arm in options.arms:
            rows.measure(options.out, arm, seed, run)
