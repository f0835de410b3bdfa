"""The true functions of classic-control envs, for ``reward_fn``, ``termination_fn`` and PETS's ``dynamics_fn``."""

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


def mountain_car_continuous_dynamics(obs: np.ndarray, action: np.ndarray) -> np.ndarray:
    position, velocity = obs.T
    velocity = (velocity + 0.0015 * action[:, 0] - 0.0025 * np.cos(3 * position)).clip(-0.07, 0.07)
    position = (position + velocity).clip(-1.2, 0.6)
    return np.column_stack([position, np.where(position <= -1.2, velocity.clip(min=0), velocity)])


def pendulum_dynamics(obs: np.ndarray, action: np.ndarray) -> np.ndarray:
    angle = np.arctan2(obs[:, 1], obs[:, 0])
    speed = (obs[:, 2] + 0.05 * (15 * np.sin(angle) + 3 * action[:, 0])).clip(-8, 8)
    angle = angle + 0.05 * speed
    return np.column_stack([np.cos(angle), np.sin(angle), speed])
