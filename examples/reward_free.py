"""Explore the mountain car's world once with no reward, then solve two tasks with no further real step."""

import sys

import gymnasium as gym
import numpy as np

from sb3_pcmlp import PCMLP

ENV_ID = "MountainCarContinuous-v0"


def main(steps: int = 3_000) -> None:
    model = PCMLP("MlpPolicy", gym.make(ENV_ID), reward_free=True, seed=0).learn(steps)
    env = gym.make(ENV_ID)
    for target in (-1.0, 0.3):

        def is_there(obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray, target: float = target) -> np.ndarray:
            return np.abs(next_obs[:, 0] - target) < 0.05

        model.plan(reward_fn=is_there, termination_fn=is_there, n_updates=steps // 50)
        positions, (obs, _) = [], env.reset(seed=0)
        for _ in range(200):
            obs, *_ = env.step(model.predict(obs, deterministic=True)[0])
            positions.append(obs[0])
        print(f"Target {target}: the real car came within {np.abs(np.array(positions) - target).min():.2f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
