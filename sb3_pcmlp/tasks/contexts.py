"""Tasks in which most of the observation is context: no action moves it, and yet the reward depends on it."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_pcmlp.tasks.messy import Reset
from sb3_pcmlp.tasks.sparse import Step, box


class Tutor(gym.Env[dict[str, Any], int]):
    """
    Each step brings a new pupil and five lamps, all at random. The right one of eight hints pays 1: it is the number of
    lit lamps, plus one if the pupil is tired. Whether the pupil is new does not matter.
    """

    def __init__(self) -> None:
        self.observation_space = spaces.Dict(
            tired=spaces.Discrete(2), lamps=spaces.MultiBinary(5), new=spaces.Discrete(2)
        )
        self.action_space = spaces.Discrete(8)  # type: ignore[assignment]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict[str, Any], dict]:
        super().reset(seed=seed)
        return self._next_pupil(), {}

    def step(self, action: int) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        reward = float(action == self.right_hint)
        return self._next_pupil(), reward, False, False, {}

    def _next_pupil(self) -> dict[str, Any]:
        tired, *lamps, new = self.np_random.integers(2, size=7)
        self.right_hint = tired + sum(lamps)
        return {"tired": tired, "lamps": np.array(lamps, dtype=np.int8), "new": new}


class House(gym.Env[np.ndarray, np.ndarray]):
    """
    A heat pump is set once an hour for a day. A step costs its electricity, plus each kelvin by which the house is too
    cold. The observation is the time in seconds and the indoor temperature, followed by three forecasts of 25 hours:
    the outdoor temperature, the price, and the lowest comfortable temperature.
    """

    FORECAST_HOURS, DAY = 25, 24

    def __init__(self) -> None:
        low, high = (np.repeat(bound, self.FORECAST_HOURS) for bound in ([255, -0.4, 280], [303, 0.4, 310]))
        self.observation_space, self.action_space = box([0, 280, *low], [604800, 310, *high]), box([0], [1])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        super().reset(seed=seed)
        random, n_hours = self.np_random, 2 * self.FORECAST_HOURS
        self.first_hour, self.hour, self.indoors = int(random.integers(144)), 0, random.uniform(292, 295)
        clock = (self.first_hour + np.arange(n_hours)) % self.DAY
        weather = random.uniform(272, 282) + np.cumsum(0.3 * random.normal(size=n_hours))
        self.outdoors = weather + 4 * np.sin(2 * np.pi * (clock - 9) / self.DAY)
        self.price = 0.24 + 0.04 * np.sin(2 * np.pi * (clock - 12) / self.DAY) + 0.01 * random.normal(size=n_hours)
        self.comfortable = np.where((clock >= 7) & (clock < 20), 288.15, 294.15)
        return self._read(), {}

    def step(self, action: np.ndarray) -> Step:
        power = float(np.clip(action[0], 0, 1))
        self.indoors += 2.5 * power - 0.05 * (self.indoors - self.outdoors[self.hour])
        bill = power * self.price[self.hour]
        self.hour += 1
        chill = max(self.comfortable[self.hour] - self.indoors, 0.0)
        return self._read(), -float(bill + chill), False, self.hour >= self.DAY, {}

    def _read(self) -> np.ndarray:
        forecasts = np.stack([self.outdoors, self.price, self.comfortable])[:, self.hour :][:, : self.FORECAST_HOURS]
        return np.array([3600 * (self.first_hour + self.hour), self.indoors, *forecasts.ravel()], dtype=np.float32)


def house_reward(obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    price, comfortable = obs[:, 2 + House.FORECAST_HOURS], next_obs[:, 2 + 2 * House.FORECAST_HOURS]
    return -(action[:, 0] * price + np.maximum(comfortable - next_obs[:, 1], 0))
