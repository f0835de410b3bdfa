"""The true rewards and terminations of classic-control envs, for ``reward_fn`` and ``termination_fn``."""

import numpy as np


def mountain_car_continuous_termination(obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    return (next_obs[:, 0] >= 0.45) & (next_obs[:, 1] >= 0)


def mountain_car_continuous_reward(obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    return 100.0 * mountain_car_continuous_termination(obs, action, next_obs) - 0.1 * action[:, 0] ** 2


def acrobot_termination(obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    cos_1, sin_1, cos_2, sin_2 = next_obs[:, :4].T
    return -cos_1 - (cos_1 * cos_2 - sin_1 * sin_2) > 1


def acrobot_reward(obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    return acrobot_termination(obs, action, next_obs) - 1.0


def pendulum_reward(obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    return -(np.arctan2(obs[:, 1], obs[:, 0]) ** 2 + 0.1 * obs[:, 2] ** 2 + 0.001 * action[:, 0] ** 2)
