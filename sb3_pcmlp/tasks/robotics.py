"""Variants of Gymnasium-Robotics envs. They need the ``robotics`` extra."""

from typing import Any

import numpy as np
from gymnasium_robotics.envs.maze.ant_maze_v5 import AntMazeEnv
from gymnasium_robotics.envs.maze.maps import LARGE_MAZE, U_MAZE
from gymnasium_robotics.envs.maze.point_maze import PointMazeEnv
from gymnasium_robotics.envs.shadow_dexterous_hand.manipulate_egg import MujocoHandEggEnv


class CornerMaze(PointMazeEnv):
    """``PointMaze_Large-v3`` with every episode starting in the corner cell (1, 1)."""

    def __init__(self, maze_map: list = LARGE_MAZE, *args: Any, **kwargs: Any) -> None:
        super().__init__(maze_map, *args, **kwargs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return super().reset(seed=seed, options={"reset_cell": np.array([1, 1])} | (options or {}))


class CornerAntMaze(AntMazeEnv):
    """``AntMaze_UMaze-v5`` with every episode starting at one end of the U, and without the contact forces."""

    def __init__(self, maze_map: list = U_MAZE, *args: Any, **kwargs: Any) -> None:
        super().__init__(maze_map, *args, **{"include_cfrc_ext_in_observation": False} | kwargs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return super().reset(seed=seed, options={"reset_cell": np.array([1, 1])} | (options or {}))


class HandEgg(MujocoHandEggEnv):
    """
    The paper's Hand Egg: move the egg to a random position, keeping the rotation that it starts with.

    Gymnasium-Robotics' own ``target_rotation="fixed"`` fails, since it calls a method that MuJoCo no longer has.
    """

    def _goal_distance(self, goal_a: np.ndarray, goal_b: np.ndarray) -> Any:
        # An imagined quaternion is not of unit length, and an error of 0.1% would count as the whole tolerated angle.
        return super()._goal_distance(_with_unit_rotation(goal_a), _with_unit_rotation(goal_b))

    def _sample_goal(self) -> np.ndarray:
        return _with_unit_rotation(np.concatenate([super()._sample_goal()[:3], self._get_achieved_goal()[3:]]))


def _with_unit_rotation(goal: np.ndarray) -> np.ndarray:
    rotation = goal[..., 3:]
    length = np.linalg.norm(rotation, axis=-1, keepdims=True).clip(min=1e-12)
    return np.concatenate([goal[..., :3], rotation / length], axis=-1)
