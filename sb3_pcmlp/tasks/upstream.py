"""A small kernelized nonlinear regulator with a sparse reward."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_pcmlp.exact import KNR

HORIZON = 12
NOISE_STD = 0.01
KNOTS = np.linspace(0, 1, 9)


def features(obs: np.ndarray, action: np.ndarray) -> np.ndarray:
    """Bilinear interpolation weights on a grid of 9 positions by 2 actions. They sum to 1, so ``‖φ‖ ≤ 1``."""
    position = np.maximum(0, 1 - np.abs(np.clip(obs, 0, 1) - KNOTS) / KNOTS[1])
    forward = (np.clip(action, -1, 1) + 1) / 2
    return np.hstack([position * (1 - forward), position * forward])


def reward(obs: np.ndarray, action: np.ndarray) -> np.ndarray:
    return (obs[:, 0] >= 0.95).astype(np.float64)


class Upstream(gym.Env[np.ndarray, np.ndarray]):
    """
    A swimmer starts at 0 on a river of length 1. Action 1 gains an eighth, action -1 is swept back to 0, and the others
    interpolate. Each of the 12 steps that starts at 0.95 or beyond pays 1, so the best return is 4.
    """

    def __init__(self) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        self.action_space = spaces.Box(-1, 1, (1,), np.float32)
        self.weights = np.concatenate([np.zeros_like(KNOTS), np.minimum(KNOTS + KNOTS[1], 1)])[None]
        self._state, self._steps = np.zeros(1), 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._state, self._steps = np.zeros(1), 0
        return self._state.copy(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, actions = self._state[None], np.asarray(action)[None]
        self._state = self.weights @ features(obs, actions)[0] + self.np_random.normal(scale=NOISE_STD, size=1)
        self._steps += 1
        return self._state.copy(), float(reward(obs, actions)[0]), False, self._steps >= HORIZON, {}

    def problem(self) -> KNR:
        """What ``ExactPCMLP`` may know: features, reward and a bound on the weights, but not the weights."""
        # No grid point leads off the river, so each weight lies in [0, 1].
        norm_bound = np.sqrt(self.weights.size)
        # SGD's estimate shrinks towards 0, and on small batches it places the goal out of reach.
        return KNR(feature_fn=features, reward_fn=reward, horizon=HORIZON, norm_bound=norm_bound, fit="ridge")
