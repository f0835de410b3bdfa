"""What an algorithm expects of a planner."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from sb3_pcmlp.cover.balance import Balance
from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.data.front import Front, Memory
from sb3_pcmlp.imagination.episodes import Problem
from sb3_pcmlp.imagination.rollout import Actor
from sb3_pcmlp.imagination.routes.router import Router
from sb3_pcmlp.interfaces import Simulator


class PlannerContext(NamedTuple):
    front: Front
    policy_class: type[BasePolicy]
    policy_kwargs: dict[str, Any]
    gamma: float
    steps_per_iteration: int
    device: th.device
    #: The simulators of the problems to come. They stay the same objects as the agent learns.
    task_simulator: Simulator
    exploration_simulator: Simulator
    #: Puts them on a route map.
    router: Router | None = None
    #: The real steps, as they grow.
    experience: Experience | None = None
    #: Shares the real steps between the task policy and the explorer.
    balance: Balance | None = None


class Planner(nn.Module):
    """Turns problems into behaviour. Built as ``cls(context, **planner_kwargs)``."""

    #: Acts for the task, on the env's own formats. It needs a ``front`` and an ``optimizer``.
    policy: Any

    def update(self, task: Problem | None, exploration: Problem | None) -> dict[str, float]:
        """
        Plan for one iteration, and return metrics.

        :param task: None if there is no task yet, when ``policy`` should explore
        :param exploration: The task with the bonus; None if there is no bonus
        """
        raise NotImplementedError

    def plan_task(self, task: Problem, n_updates: int | None, *, is_new: bool) -> dict[str, float]:
        """Plan ``policy`` alone and thoroughly; from scratch if the task ``is_new``."""
        raise NotImplementedError

    def explore(self, state: th.Tensor, memory: Memory, episode_start: np.ndarray) -> tuple[th.Tensor, Memory]:
        """The actions, in policy form, with which to collect real steps, and the memory for the next call."""
        raise NotImplementedError

    def review(self) -> None:
        """Look at the newest real episodes, before the world model and the scaling follow them."""

    def acted_for_task(self, memory: Memory) -> np.ndarray | bool:
        """For each env, whether the :meth:`explore` that returned this memory acted as ``policy`` would."""
        return False

    def actor(self, *, is_collecting: bool = False) -> Actor | None:
        """
        The task policy, for imagined episodes; None if it is too slow for them.

        :param is_collecting: As it takes real steps, which is the newest with its noise. Else as in ``predict``.
        """
        return None
