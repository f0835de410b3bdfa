"""Variants of Gymnasium-Robotics envs. They need the ``robotics`` extra."""

from typing import Any

import numpy as np
from gymnasium_robotics.envs.maze.maps import LARGE_MAZE
from gymnasium_robotics.envs.maze.point_maze import PointMazeEnv
from gymnasium_robotics.envs.shadow_dexterous_hand.manipulate_egg import MujocoHandEggEnv


class CornerMaze(PointMazeEnv):
    """``PointMaze_Large-v3`` with every episode starting in the corner cell (1, 1)."""

    def __init__(self, maze_map: list = LARGE_MAZE, *args: Any, **kwargs: Any) -> None:
        super().__init__(maze_map, *args, **kwargs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return super().reset(seed=seed, options={"reset_cell": np.array([1, 1])} | (options or {}))


class HandEgg(MujocoHandEggEnv):
    """
    The paper's Hand Egg: move the egg to a random position, keeping the rotation that it starts with.

    Gymnasium-Robotics' own ``target_rotation="fixed"`` fails, since it calls a method that MuJoCo no longer has.
    """

    def _sample_goal(self) -> np.ndarray:
        goal = super()._sample_goal()
        rotation = self._get_achieved_goal()[3:]
        return np.concatenate([goal[:3], rotation / np.linalg.norm(rotation)])
