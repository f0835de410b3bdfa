"""What an algorithm expects of a planner."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from sb3_pcmlp.data.adapter import Memory, ObservationAdapter
from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.exploration.balance import Balance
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
    #: Its ``simulator(explores=...)`` gives a simulator that follows a route map (see ``docs/method.md``), or None.
    router: Any = None
    #: The real steps, as they grow.
    experience: Experience | None = None
    #: Shares the real steps between the task policy and the explorer.
    balance: Balance | None = None
    #: Called as ``around_improve(job, improve)`` in place of ``improve(job)``, so that extensions can step in.
    around_improve: Callable[["Improvement", "Improve"], dict[str, float]] | None = None


class Planner(nn.Module):
    """Solves each ``Problem``: a simulator with start states. Built as ``cls(context, **planner_kwargs)``."""

    #: What ``predict`` calls, on the env's own observations. It needs a ``front`` (the context's) and an ``optimizer``.
    policy: Any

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

    def acted_for_task(self, memory: Memory) -> np.ndarray | bool:
        """For each env, whether the :meth:`explore` that returned this memory acted as ``policy`` would."""
        return False

    def actor(self, *, is_collecting: bool = False) -> Actor | None:
        """
        The task policy, for imagined episodes; None if it is too slow for them.

        :param is_collecting: If True, the newest policy with its noise, as it collects real steps. Else as ``predict``.
        """
        return None


class Learner:
    """Improves one policy network on the problems that it is given."""

    policy: Any

    @property
    def has_signal(self) -> bool:
        """Whether some actions did better than others in the last problem."""
        raise NotImplementedError

    @property
    def is_untrained(self) -> bool:
        """Whether the policy still has its initial weights."""
        return False

    def improve(self, problem: Problem, n_updates: int, min_std: float, pace: float = 1.0) -> dict[str, float]:
        """
        Update the policy, with its noise held above ``min_std``, and return metrics.

        :param pace: Multiplies the size of each policy update (TRPO's ``target_kl``). With 0, only the critic learns.
        """
        raise NotImplementedError

    def restart(self, source: "Learner | None") -> None:
        """Go on from a copy of another learner's policy, or from fresh weights."""
        raise NotImplementedError

    def raise_noise(self, min_std: float) -> None:
        raise NotImplementedError

    def sample(self, state: th.Tensor) -> th.Tensor:
        """Actions with the policy's noise, in the form that :meth:`Planner.explore` returns."""
        raise NotImplementedError


class Improvement(NamedTuple):
    """One call of :meth:`Learner.improve` that a planner is about to make, and what led to it."""

    learner: Learner
    problem: Problem
    n_updates: int
    min_std: float
    #: Whether the policy is being planned to explore.
    explores: bool
    #: The task that is being planned for, if there is one. It differs from the ``problem`` of a policy that explores.
    task: Problem | None
    #: Whether this is ``plan``, after which no real step may come to correct the policy.
    is_final: bool
    #: The ``TwoPolicyPlanner``, and what it was built with.
    planner: Any
    context: PlannerContext
    pace: float = 1.0


Improve = Callable[[Improvement], dict[str, float]]
