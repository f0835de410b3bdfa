"""The way of exploring: one policy for the task, and an explorer that is planned on reward plus bonus."""

import math
import warnings

import numpy as np
import torch as th

from sb3_pcmlp.core import checks
from sb3_pcmlp.exploration.keeper import Keeper
from sb3_pcmlp.imagination.episodes import Problem
from sb3_pcmlp.imagination.rollout import Actor
from sb3_pcmlp.planners.base import Improvement, Learner, Memory, Planner, PlannerContext

# `plan` starts from nothing, so by default it gets the updates of this many iterations.
_ITERATIONS_IN_A_PLAN = 10
# The explorer's least noise, as it starts and from then on, in units of `min_std`.
_EXPLORER_START_NOISE = 2.5
_EXPLORER_NOISE = 1.5
# Where nothing measures it.
_TASK_SHARE = 0.25


class TwoPolicyPlanner(Planner):
    """
    Each iteration improves the task policy, and then the explorer on reward plus bonus.

    :param learners: The task's and the explorer's

    :class:`~sb3_pcmlp.planners.trpo.planner.TrpoPlanner` describes the options.
    """

    n_explorers: th.Tensor
    task_steps_left: th.Tensor

    def __init__(
        self,
        context: PlannerContext,
        learners: tuple[Learner, Learner],
        /,
        *,
        n_updates: int,
        min_std: float,
        explorer_start: str,
        task_share: float | None,
        keep_best: bool,
        single_policy: bool,
        follow_routes: bool,
    ) -> None:
        super().__init__()
        self.n_updates = checks.integer("n_updates", n_updates, low=0)
        self.min_std = checks.number("min_std", min_std, exclusive=True)
        self.explorer_start = checks.choice("explorer_start", explorer_start, ["alternate", "fresh", "task", "last"])
        self._balance = context.balance if task_share is None else None
        self.task_share = _TASK_SHARE if task_share is None else checks.number("task_share", task_share, high=1)
        self.single_policy = checks.flag("single_policy", single_policy)
        self._context = context if checks.flag("follow_routes", follow_routes) else context._replace(router=None)
        self._task_steps = self.task_share * context.steps_per_iteration
        self.register_buffer("task_steps_left", th.zeros(()))
        self.register_buffer("n_explorers", th.zeros(()))
        self.task_learner, self.explore_learner = learners
        self._codec, self._scaler = context.front.codec, context.front.scaler
        self._experience = context.experience
        self._returns = context.experience and context.experience.returns
        self.keeper = None
        if checks.flag("keep_best", keep_best) and self._returns and not self.single_policy:
            self.keeper, self.newest = Keeper(self.task_learner.policy), self.task_learner.policy
        self.policy = self.keeper.policy if self.keeper else self.task_learner.policy
        self.explorer = self.explore_learner.policy

    def review(self) -> None:
        if self.keeper and self._experience:
            returns = self._experience.returns
            if self.keeper.review(returns.progress(), has_new_return=self._experience.has_new_return()):
                returns.forget(keeps_baseline=True)

    def update(self, task: Problem | None, exploration: Problem | None) -> dict[str, float]:
        metrics: dict[str, float] = {}
        if task is not None and not (self.single_policy and exploration):
            metrics |= self._improve(self.task_learner, task, self._n_updates(task), task)
            self.task_steps_left.fill_(self._task_steps * self.task_learner.has_signal)
        if self._balance and not (task and self.task_learner.has_signal):
            self._balance.give_all_to_explorer()
        if exploration is None:
            self.explore_learner.restart(self.task_learner)
        elif self.single_policy:
            metrics |= self._improve(self.task_learner, exploration, self._n_updates(exploration), task, explores=True)
            self.explore_learner.restart(self.task_learner)
        elif not self._balance or self._balance.needs_explorer():
            metrics |= self._plan_explorer(exploration, task)
            if task is None:
                self.task_learner.restart(self.explore_learner)
        elif self.explorer_start != "last" or self._balance.share == 0:
            # It then has the task policy's skills when it is next needed, and an export of it acts as collection does.
            self.explore_learner.restart(self.task_learner)
        if self._balance and (exploration is None or self.single_policy):
            self._balance.dismiss_explorer()
        if self.keeper:
            self.keeper.publish()
            metrics["task/shows_newest"] = int(self.keeper.shows_newest)
        return metrics

    def plan_task(self, task: Problem, n_updates: int | None, *, is_new: bool) -> dict[str, float]:
        if is_new:
            self.task_learner.restart(None)
        n_updates = _ITERATIONS_IN_A_PLAN * self._n_updates(task) if n_updates is None else n_updates
        metrics = self._improve(self.task_learner, task, n_updates, task, is_final=True)
        if self.keeper and (is_new or n_updates or task.follows_log):
            self._forget_returns(keeps_baseline=not is_new)
            self.keeper.publish()
        return metrics

    @th.no_grad()
    def explore(self, state: th.Tensor, memory: Memory, episode_start: np.ndarray) -> tuple[th.Tensor, Memory]:
        n_envs = len(state)
        # A `state` that came from `predict` says nothing of who was collecting.
        was_tasks = memory[0] if memory and memory[0].dtype == bool else np.zeros(n_envs, dtype=bool)
        if self._balance:
            is_tasks = self._balance.assign(was_tasks, episode_start)
        else:
            # The task policy takes over some envs as their episodes start, until it has had its share.
            is_tasks = np.where(episode_start, np.arange(n_envs) < self.task_share * n_envs, was_tasks)
            is_tasks &= bool(self.task_steps_left > 0)
            self.task_steps_left -= int(is_tasks.sum())
        if self._balance and is_tasks.all():
            return self.task_learner.sample(state), (is_tasks,)
        actions = self.explore_learner.sample(state)
        if is_tasks.any():
            rows = th.as_tensor(is_tasks)
            actions[rows] = self.task_learner.sample(state)[rows]
        return actions, (is_tasks,)

    def acted_for_task(self, memory: Memory) -> np.ndarray | bool:
        # A fixed share may end in the middle of an episode, which then is nobody's.
        return memory[0] if memory else False

    def actor(self, *, is_collecting: bool = False) -> Actor:
        policy = self.task_learner.policy if is_collecting else self.policy
        codec, scaler = self._codec, self._scaler

        def act(_time: int, state: th.Tensor) -> tuple[th.Tensor]:
            # A kept policy has the scaling that it was planned under.
            state = state if policy.front.scaler is scaler else policy.front.scaler(scaler.unscale(state))
            distribution = policy.get_distribution(codec.obs.for_policy(state))
            return (codec.action.to_vector(distribution.get_actions(deterministic=not is_collecting)),)

        return act

    def _n_updates(self, problem: Problem) -> int:
        return math.ceil(self.n_updates * problem.effort - 1e-9)

    def _plan_explorer(self, exploration: Problem, task: Problem | None) -> dict[str, float]:
        # An explorer lasts for one usual iteration, however that is cut up.
        is_first, number = self.n_explorers.item() == 0, math.floor(self.n_explorers.item() + 1e-3)
        self.n_explorers += min(exploration.effort, 1.0)
        is_over = is_first or math.floor(self.n_explorers.item() + 1e-3) > number
        if is_over and self.explorer_start != "last":
            from_task = self.explorer_start == "task" or (self.explorer_start == "alternate" and number % 2 == 1)
            self.explore_learner.restart(self.task_learner if task and from_task else None)
            self.explore_learner.raise_noise(_EXPLORER_START_NOISE * self.min_std)
        else:
            # Its optimiser is not saved, so it must not matter.
            self.explore_learner.restart(self.explore_learner)
        return self._improve(self.explore_learner, exploration, self._n_updates(exploration), task, explores=True)

    def _forget_returns(self, *, keeps_baseline: bool) -> None:
        if self._returns:
            self._returns.forget(keeps_baseline=keeps_baseline)
        if self.keeper:
            self.keeper.forget()

    def _improve(
        self,
        learner: Learner,
        problem: Problem,
        n_updates: int,
        task: Problem | None,
        *,
        explores: bool = False,
        is_final: bool = False,
    ) -> dict[str, float]:
        name, min_std = ("explore", _EXPLORER_NOISE * self.min_std) if explores else ("task", self.min_std)
        job = Improvement(learner, problem, n_updates, min_std, explores, task, is_final, self, self._context)

        def improve(job: Improvement) -> dict[str, float]:
            metrics = job.learner.improve(job.problem, job.n_updates, job.min_std, job.pace)
            if job.n_updates and metrics["skipped_updates"] == job.n_updates:
                _warn_of_skipped_updates(name)
            return metrics

        around = self._context.around_improve
        metrics = around(job, improve) if around else improve(job)
        return {key if "/" in key else f"{name}/{key}": value for key, value in metrics.items()}


def _warn_of_skipped_updates(name: str) -> None:
    warnings.warn(
        f"Every update of the {name} policy was skipped, because imagined rewards or values were NaN or "
        "infinite. If you gave a `reward_fn`, make it finite for all inputs.",
        stacklevel=2,
    )
