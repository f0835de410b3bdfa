"""What an algorithm expects of a planner."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from sb3_pcmlp.data.adapter import Memory, ObservationAdapter
from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.imagination.episodes import Problem
from sb3_pcmlp.imagination.rollout import Actor
from sb3_pcmlp.interfaces import Simulator


class PlannerContext(NamedTuple):
    #: Converts the env's observations to states, and the policy's actions to the env's.
    front: ObservationAdapter
    policy_class: type[BasePolicy]
    policy_kwargs: dict[str, Any]
    gamma: float
    steps_per_iteration: int
    device: th.device
    #: The simulators that the task and exploration problems will use. They stay the same objects as the agent learns.
    task_simulator: Simulator
    exploration_simulator: Simulator
    #: The real steps, as they grow.
    experience: Experience | None = None


class Planner(nn.Module):
    """Solves each ``Problem``: a simulator with start states. Built as ``cls(context, **planner_kwargs)``."""

    #: What ``predict`` calls, on the env's own observations. It needs a ``front`` (the context's) and an ``optimizer``.
    policy: Any
    #: The share of the start states that it wants from just before high rewards.
    rewarding_share = 0.0
    #: Whether it may plan on a route map (see ``docs/method.md``).
    follows_routes = False

    @property
    def learner(self) -> Any:
        """The :class:`~sb3_pcmlp.planners.trpo.learner.TrpoLearner` whose network can be taught by example, if any."""
        return None

    def update(self, task: Problem | None, exploration: Problem | None) -> dict[str, float]:
        """
        Plan for one iteration, and return metrics.

        :param task: None if there is no task yet (``reward_free``); ``policy`` should then explore
        :param exploration: The task with the bonus; None if there is no bonus
        """
        raise NotImplementedError

    def plan_task(self, task: Problem, n_updates: int | None, *, is_new: bool) -> dict[str, float]:
        """For ``PCMLP.plan``: train only ``policy``, from scratch if the task ``is_new``. Return metrics."""
        raise NotImplementedError

    def explore(self, state: th.Tensor, memory: Memory, episode_start: np.ndarray) -> tuple[th.Tensor, Memory]:
        """
        The actions with which to collect real steps, and the memory for the next call.

        Continuous actions are scaled to [-1, 1], and discrete ones are indices from 0.
        """
        raise NotImplementedError

    def review(self) -> None:
        """Called at the start of an update, before the world model and the scaling are fitted to the newest steps."""

    def prepare(self, *, is_new: bool) -> None:
        """Called after that fit, before any planning. With ``is_new``, the task is another one."""

    def use_router(self, router: Any) -> None:
        """For one that plans as it acts: ``router.simulator(explores=...)`` gives a simulator on the map, or None."""

    def task_values(self) -> nn.Module | None:
        """From states to their values under ``policy``, for a lookahead; None if ``policy`` has no network."""
        return None

    def actor(self, *, is_collecting: bool = False) -> Actor | None:
        """
        The policy, for imagined episodes; None if it is too slow for them.

        :param is_collecting: If True, with the bonus and the noise, as it collects real steps. Else as ``predict``.
        """
        return None
