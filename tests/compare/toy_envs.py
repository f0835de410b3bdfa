"""A user's own envs, for --gym-packages."""

import os
import random
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th


class Toy(gym.Env):
    """Pays 1 a step. Every other episode reports success, if ``success_key`` is given."""

    observation_space = gym.spaces.Box(-5.0, 5.0, (2,))
    action_space = gym.spaces.Box(-1.0, 1.0, (1,))

    def __init__(self, success_key=None, fault=None, flag=None, n_sound_steps=0):
        self.success_key, self.fault, self.flag = success_key, fault, flag
        self.n_sound_steps = n_sound_steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.succeeds = seed is not None and seed % 2 == 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.n_sound_steps -= 1
        fault = self.fault if self.n_sound_steps < 0 else None
        if fault == "raise":
            raise RuntimeError("the motor burnt out")
        if fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "stall_once":
            self._stall_if_first()
        reward = np.nan if fault == "nan" else 1.0
        info = {self.success_key: self.succeeds} if self.success_key else {}
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), reward, False, False, info

    def _stall_if_first(self):
        try:
            Path(self.flag).symlink_to(str(os.getpid()))
        except FileExistsError:
            return
        time.sleep(600)


class GlobalNoise(Toy):
    """Draws from every global generator, as careless envs do."""

    def step(self, action):
        noise = random.random() + np.random.rand() + th.rand(()).item()
        return np.array([noise, action[0]], np.float32), noise * float(action[0]), False, False, {}


class Lottery(Toy):
    """Chance decides which one action is legal, and only that one pays."""

    action_space = gym.spaces.Discrete(4)

    def action_masks(self):
        self.mask = np.arange(4) == self.np_random.integers(4)
        return self.mask

    def step(self, action):
        return super().step(action)[0], float(self.mask[action]), False, False, {}


gym.register("Lottery-v0", Lottery, max_episode_steps=5)
gym.register("Toy-v0", Toy, max_episode_steps=5, reward_threshold=5.0)
gym.register("GlobalNoise-v0", GlobalNoise, max_episode_steps=5)
gym.register("Endless-v0", Toy)


def push(obs):
    """A rule. On ``GlobalNoise-v0`` it earns a negative return."""
    return -1.0
