"""Two problems of operations research, each with its textbook rule."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MEAN_DEMAND, LARGEST_ORDER, SHORTAGE_COST = 5, 10, 9
SERVICE_RATES = np.array([0.6, 0.35, 0.2, 0.1])


class Store(gym.Env[np.ndarray, Any]):
    """
    Order stock for a Poisson demand. A unit costs 1 for each night in store, and 9 for each day that it is short.

    It shows the stock, and then the open orders from the oldest.

    :param lead_time: The days until an order can be sold
    :param has_backorders: Whether unmet demand waits, or is lost
    """

    def __init__(self, lead_time: int = 2, has_backorders: bool = False) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (lead_time,))
        self.action_space = spaces.Discrete(LARGEST_ORDER + 1)
        self._lead_time, self._least = lead_time, -np.inf if has_backorders else 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._held = np.full(self._lead_time, MEAN_DEMAND, np.float32)
        self._held[0] += self.np_random.integers(2 * MEAN_DEMAND)
        return self._held.copy(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        balance = float(self._held[0] - self.np_random.poisson(MEAN_DEMAND))
        self._held = np.append(self._held[1:], action).astype(np.float32)
        self._held[0] += max(balance, self._least)
        return self._held.copy(), -max(balance, -SHORTAGE_COST * balance), False, False, {}


def base_stock(obs: np.ndarray, level: int = 19) -> int:
    """Order up to one level of stock and open orders. 19 is the best for the default :class:`Store`."""
    return int(min(max(level - obs.sum(), 0), LARGEST_ORDER))


def long_base_stock(obs: np.ndarray) -> int:
    """The best level for ``Store(lead_time=8, has_backorders=True)``."""
    return base_stock(obs, 54)


class Queues(gym.Env[np.ndarray, Any]):
    """Choose one of four servers for each job of a Poisson stream. A step costs the jobs that the next one finds."""

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, np.inf, SERVICE_RATES.shape)
        self.action_space = spaces.Discrete(len(SERVICE_RATES))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._jobs = self.np_random.integers(3, size=len(SERVICE_RATES))
        return self._jobs.astype(np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        finished = self.np_random.poisson(SERVICE_RATES * self.np_random.exponential())
        self._jobs = (self._jobs + (np.arange(len(finished)) == action) - finished).clip(min=0)
        return self._jobs.astype(np.float32), -float(self._jobs.sum()), False, False, {}


def shortest_delay(obs: np.ndarray, own_weight: float = 0.25) -> int:
    """Choose the least expected wait. Counting a quarter of the job's own service does best."""
    return int(((obs + own_weight) / SERVICE_RATES).argmin())
