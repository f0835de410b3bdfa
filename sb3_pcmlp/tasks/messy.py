"""Small plants with realistic faults: delays, noise, hidden state and occasional bad readings."""

from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_pcmlp.tasks.sparse import Step, box

Reset = tuple[np.ndarray, dict[str, Any]]


class Kiln(gym.Env[np.ndarray, np.ndarray]):
    """
    A burner (0 to 40 kW) whose heat arrives ``delay`` steps late, and a noisy thermocouple. The observation is the
    temperature and its target, and each step costs their distance, in hundreds of degrees. Above 950 the ware is lost.
    """

    LIMIT = 950.0

    def __init__(self, delay: int = 3, noise: float = 4.0) -> None:
        self.delay, self.noise = delay, noise
        self.observation_space, self.action_space = box([0, 600], [1400, 850]), box([0], [40])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        super().reset(seed=seed)
        self.temperature, self.target = self.np_random.uniform((300, 600), (500, 850))
        self.flue = deque([0.0] * self.delay)
        return self._read(), {}

    def step(self, action: np.ndarray) -> Step:
        self.flue.append(float(np.clip(action[0], 0, 40)))
        self.temperature += 0.1 * (100 + 30 * self.flue.popleft() - self.temperature)
        return self._read(), -abs(self.temperature - self.target) / 100, False, False, {}

    def _read(self) -> np.ndarray:
        return np.array([self.np_random.normal(self.temperature, self.noise), self.target], dtype=np.float32)


def kiln_controller(obs: np.ndarray) -> np.ndarray:
    """A cautious controller: the power that would hold the target, plus a proportional term. It takes a batch."""
    temperature, target = obs[:, :1], obs[:, 1:]
    return np.clip((target - 100) / 30 + 0.01 * (target - temperature), 0, 40)


def kiln_overheats(obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    return next_obs[:, 0] > Kiln.LIMIT


class Gantry(gym.Env[np.ndarray, np.ndarray]):
    """
    A heavy carriage has to stop at 0. Its speed is not measured, three of its four channels are only noise, and one
    reading in 400 is a sensor's error code.
    """

    def __init__(self) -> None:
        self.observation_space, self.action_space = box([-np.inf] * 4, [np.inf] * 4), box([-1], [1])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        super().reset(seed=seed)
        self.position, self.speed = self.np_random.uniform(-2, 2), 0.0
        return self._read(), {}

    def step(self, action: np.ndarray) -> Step:
        self.speed = 0.98 * self.speed + 0.02 * float(np.clip(action[0], -1, 1))
        self.position += self.speed
        if abs(self.position) > 3:
            self.position, self.speed = 3 * np.sign(self.position), 0.0
        return self._read(), -abs(float(self.position)), False, False, {}

    def _read(self) -> np.ndarray:
        position = 99999.0 if self.np_random.random() < 1 / 400 else self.position
        return np.array([position, *self.np_random.normal(size=3)], dtype=np.float32)


class Upkeep(gym.Env):
    """
    A machine with five grades of wear is run (0) or serviced (1). Running earns 1, may add wear, and may end in a
    breakdown that costs 10, the more likely the more worn. A service costs 1 and makes it new.
    """

    def __init__(self) -> None:
        self.observation_space, self.action_space = spaces.Discrete(5), spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.wear = 0
        return self.wear, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        breaks = self.np_random.random() < (0.0, 0.01, 0.15, 0.3, 0.5)[self.wear]
        reward = -1.0 if action else -10.0 if breaks else 1.0
        self.wear = 0 if action or breaks else min(self.wear + int(self.np_random.random() < 0.3), 4)
        return self.wear, reward, False, False, {}
