"""A process plant that is never reset, and the PI controller that already runs it."""

from typing import Any

import gymnasium as gym
import numpy as np

from sb3_pcmlp.tasks.messy import Reset
from sb3_pcmlp.tasks.sparse import Step, box

SECONDS_IN_A_STEP = 5
MAX_VOLTS = 6.0


class FourTanks(gym.Env[np.ndarray, np.ndarray]):
    """
    The quadruple tank (Johansson, 2000), in its minimum-phase setting. Two pumps have to hold the two lower tanks at
    set points, which jump every 60 steps. The observation is four noisy levels and the two set points, in cm.

    :param wear: The share of their flow that the pumps have lost
    """

    TANK_AREAS, OUTLET_AREAS = np.array([28.0, 32.0, 28.0, 32.0]), np.array([0.071, 0.057, 0.071, 0.057])
    #: The share of each pump's flow that goes to each tank.
    VALVES = np.array([[0.7, 0.0], [0.0, 0.6], [0.0, 0.4], [0.3, 0.0]])

    def __init__(self, wear: float = 0.0) -> None:
        self.flow_per_volt = (1 - wear) * np.array([3.33, 3.35])
        self.observation_space, self.action_space = box([0] * 6, [20] * 6), box([0] * 2, [MAX_VOLTS] * 2)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        super().reset(seed=seed)
        self.levels, self.pump_drift, self.n_steps = np.array([12.4, 12.7, 1.8, 1.4]), np.zeros(2), 0
        self._move_set_points()
        return self._read(), {}

    def step(self, action: np.ndarray) -> Step:
        self.pump_drift = 0.995 * self.pump_drift + self.np_random.normal(0, 0.004, 2)
        pumped = self.VALVES @ (self.flow_per_volt * (1 + self.pump_drift) * np.clip(action, 0, MAX_VOLTS))
        for _ in range(SECONDS_IN_A_STEP):
            drained = self.OUTLET_AREAS * np.sqrt(2 * 981 * self.levels)
            from_above = np.append(drained[2:], [0.0, 0.0])
            self.levels = np.clip(self.levels + (pumped + from_above - drained) / self.TANK_AREAS, 0, 20)
        errors = np.abs(self.levels[:2] - self.set_points)
        self.n_steps += 1
        if self.n_steps % 60 == 0:
            self._move_set_points()
        return self._read(), -float(errors.sum()), False, False, {"error": errors.mean()}

    def _move_set_points(self) -> None:
        self.set_points = self.np_random.uniform(9.5, 14.5) + self.np_random.uniform(-1, 1, 2)

    def _read(self) -> np.ndarray:
        readings = np.clip(self.levels + self.np_random.normal(0, 0.05, 4), 0, 20)
        return np.append(readings, self.set_points).astype(np.float32)


class TankController:
    """A PI loop for each pump, with anti-windup. It has a state, so call it once for each real step, in order."""

    GAINS, RESET_SECONDS = np.array([1.5, 1.35]), np.array([30.0, 40.0])

    def __init__(self) -> None:
        self.integral = np.full(2, MAX_VOLTS / 2)

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        proportional = self.GAINS * (obs[..., 4:] - obs[..., :2])
        volts = proportional + self.integral
        is_unsaturated = (volts > 0) & (volts < MAX_VOLTS)
        self.integral = self.integral + is_unsaturated * proportional * SECONDS_IN_A_STEP / self.RESET_SECONDS
        return np.clip(volts, 0, MAX_VOLTS).astype(np.float32)


def tank_reward(obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    return -np.abs(next_obs[:, :2] - obs[:, 4:]).sum(axis=1)
