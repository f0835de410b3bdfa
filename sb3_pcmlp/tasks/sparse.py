"""Small sparse or deceptive tasks, on which random actions and greedy learners fail."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


def box(low: list[float], high: list[float], dtype: type[np.floating] = np.float32) -> spaces.Box:
    return spaces.Box(np.array(low, dtype=dtype), np.array(high, dtype=dtype), dtype=dtype)


class StateTask(gym.Env[np.ndarray, Any]):
    """An env whose state is a vector that starts uniformly between two corners."""

    start_low: tuple[float, ...]
    start_high: tuple[float, ...]
    state: np.ndarray

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = self.np_random.uniform(self.start_low, self.start_high)
        return self.observe(), {}

    def observe(self) -> np.ndarray:
        return self.state.astype(self.observation_space.dtype)


class SparseSwingUp(StateTask):
    """A hanging pendulum with a weak motor. Each step within 26 degrees of upright pays 1."""

    start_low, start_high = (np.pi - 0.1, -0.1), (np.pi + 0.1, 0.1)

    def __init__(self) -> None:
        self.observation_space = box([-1, -1, -8], [1, 1, 8])
        self.action_space = box([-1], [1])

    def observe(self) -> np.ndarray:
        angle, speed = self.state
        return np.array([np.cos(angle), np.sin(angle), speed], dtype=np.float32)

    def step(self, action: np.ndarray) -> Step:
        angle, speed = self.state
        speed = np.clip(speed + 0.05 * (10 * np.sin(angle) + 3 * np.clip(action[0], -1, 1) - 0.05 * speed), -8, 8)
        self.state = np.array([angle + 0.05 * speed, speed])
        return self.observe(), float(np.cos(self.state[0]) > 0.9), False, False, {}


class DecoyField(StateTask):
    """A point in a square. A decoy near the start pays 1, a goal in the far corner 10; both end the episode."""

    start_low, start_high = (-0.65, -0.65), (-0.55, -0.55)
    decoy, goal = np.array([-0.85, -0.85]), np.array([0.7, 0.7])

    def __init__(self) -> None:
        self.observation_space = box([-1, -1], [1, 1])
        self.action_space = box([-1, -1], [1, 1])

    def step(self, action: np.ndarray) -> Step:
        self.state = np.clip(self.state + 0.05 * np.clip(action, -1, 1), -1, 1)
        at_decoy = np.linalg.norm(self.state - self.decoy) < 0.2
        at_goal = np.linalg.norm(self.state - self.goal) < 0.25
        return self.observe(), float(at_decoy + 10 * at_goal), bool(at_decoy or at_goal), False, {}


class PressureVessel(StateTask):
    """
    Odd units: a pressure near 1e7 Pa, a flow near 1e-4 m³/s, a constant sensor, and a valve command in [-7000, 0].

    The pressure rings like a spring, and only a valve driven in resonance lifts it by the 1,000 Pa that pay 0.005.
    Moving the valve from its middle costs a little.
    """

    start_low, start_high = (-0.05, -0.05), (0.05, 0.05)

    def __init__(self) -> None:
        self.observation_space = box([-np.inf] * 3, [np.inf] * 3, np.float64)
        self.action_space = box([-7000], [0])

    def observe(self) -> np.ndarray:
        return np.array([1e7 + 1e3 * self.state[0], 1e-4 * self.state[1], 293.15])

    def step(self, action: np.ndarray) -> Step:
        valve = float(np.clip(action[0], -7000, 0)) / 3500 + 1
        pressure, flow = self.state
        flow += 0.15 * (0.16 * valve - pressure - 0.04 * flow)
        self.state = np.array([pressure + 0.15 * flow, flow])
        reached = bool(self.state[0] > 1)
        return self.observe(), 5e-3 * reached - 2e-6 * valve**2, reached, False, {}
