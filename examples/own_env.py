"""Train on an env of your own, with a sparse reward, and look inside the agent."""

import sys
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_pcmlp import PCMLP


class Lift(gym.Env):
    """A lift that sinks unless it is driven. Reaching a height of 30 m pays 1."""

    observation_space = gym.spaces.Box(0, 40, (1,))
    action_space = gym.spaces.Box(0, 400, (1,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.height = np.zeros(1, dtype=np.float32)
        return self.height, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.height = np.clip(self.height + (action - 250) / 150, 0, 40)
        arrived = bool(self.height[0] >= 30)
        return self.height, float(arrived), arrived, False, {}


def make_env() -> gym.Env:
    return Monitor(gym.wrappers.TimeLimit(Lift(), 100))


def main(steps: int = 2_500) -> None:
    model = PCMLP("MlpPolicy", make_env(), seed=0).learn(steps)
    print("Mean return:", evaluate_policy(model, make_env())[0])

    obs, action = np.array([[0.0], [29.5]]), np.array([[400.0], [400.0]])
    print("Imagined (next_obs, reward, terminated):", model.imagine(obs, action))
    print("Uncertainty:", model.uncertainty(obs, action))
    model.save("lift")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
