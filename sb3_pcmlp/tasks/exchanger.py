"""A second process plant under PI control: one with a dead time and a curved valve."""

from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_pcmlp.tasks.messy import Reset
from sb3_pcmlp.tasks.sparse import Step, box


class HeatExchanger(gym.Env[np.ndarray, np.ndarray]):
    """
    An equal-percentage steam valve (0 to 100%) heats a stream whose inlet temperature drifts. The heat arrives
    ``delay`` steps late. The observation is the noisy outlet temperature and its set point, which jumps every 60 steps.

    :param wear: The share of its heat transfer that fouling has taken
    """

    def __init__(self, wear: float = 0.0, delay: int = 3) -> None:
        self.most_heating, self.delay = 90 * (1 - wear), delay
        self.observation_space, self.action_space = box([0, 0], [120, 120]), box([0], [100])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        super().reset(seed=seed)
        self.outlet, self.inlet_drift, self.n_steps = 50.0, 0.0, 0
        self.pipe = deque([60.0] * self.delay)
        self.set_point = self.np_random.uniform(42, 62)
        return self._read(), {}

    def step(self, action: np.ndarray) -> Step:
        self.pipe.append(float(np.clip(action[0], 0, 100)))
        self.inlet_drift = 0.99 * self.inlet_drift + self.np_random.normal(0, 0.1)
        heating = self.most_heating * 15 ** (self.pipe.popleft() / 100 - 1)
        self.outlet += 0.12 * (20 + self.inlet_drift + heating - self.outlet)
        error = abs(self.outlet - self.set_point)
        self.n_steps += 1
        if self.n_steps % 60 == 0:
            self.set_point = self.np_random.uniform(42, 62)
        return self._read(), -error, False, False, {"error": error}

    def _read(self) -> np.ndarray:
        return np.array([self.np_random.normal(self.outlet, 0.15), self.set_point], dtype=np.float32)


class ExchangerController:
    """A PI loop with anti-windup. It has a state, so call it once for each real step, in order."""

    GAIN, RESET_STEPS = 1.3, 8.0

    def __init__(self) -> None:
        self.integral = np.full(1, 60.0)

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        proportional = self.GAIN * (obs[..., 1:] - obs[..., :1])
        opening = proportional + self.integral
        self.integral = self.integral + ((opening > 0) & (opening < 100)) * proportional / self.RESET_STEPS
        return np.clip(opening, 0, 100).astype(np.float32)


def exchanger_reward(obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    return -np.abs(next_obs[:, 0] - obs[:, 1])
