"""Envs that are observed through their own rendering. They need the ``pixels`` extra."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from PIL import Image


class FromPixels(gym.ObservationWrapper):
    """Shows an env's ``rgb_array`` rendering, scaled to a square, in place of its state."""

    def __init__(self, env: gym.Env, size: int = 64) -> None:
        super().__init__(env)
        self._size = size
        self.observation_space = spaces.Box(0, 255, (size, size, 3), np.uint8)

    def observation(self, observation: Any) -> np.ndarray:
        frame: Any = self.env.render()
        return np.array(Image.fromarray(frame).resize((self._size, self._size), Image.Resampling.BOX))


def minigrid_frames(env_id: str) -> gym.Env:
    """A MiniGrid env that shows its whole grid in RGB."""
    from minigrid.wrappers import ImgObsWrapper, RGBImgObsWrapper

    return ImgObsWrapper(RGBImgObsWrapper(gym.make(env_id)))
