"""Imports RL Zoo, and takes back its patch of Gymnasium's TimeLimit, which would reach every other test."""

import gymnasium as gym
import rl_zoo3.gym_patches

(_original,) = rl_zoo3.gym_patches.PatchedTimeLimit.__bases__
gym.wrappers.TimeLimit = gym.wrappers.common.TimeLimit = gym.envs.registration.TimeLimit = _original
