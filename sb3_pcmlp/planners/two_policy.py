"""The way of exploring: one policy for the task, and an explorer that is planned on reward plus bonus."""

import math
import warnings
from typing import Any

import numpy as np
import torch as th

from sb3_pcmlp.core import checks
from sb3_pcmlp.imagination.episodes import Problem
from sb3_pcmlp.imagination.rollout import Actor, episode_rewards
from sb3_pcmlp.imagination.routes.map import RouteMap
from sb3_pcmlp.planners.base import Memory, Planner, PlannerContext
from sb3_pcmlp.planners.from_logs import LEAST_SPREAD, RANDOM_SPREAD, NearLog, imitate
from sb3_pcmlp.planners.keeper import Keeper
from sb3_pcmlp.planners.steering import can_steer, steer

# `plan` starts from nothing, so by default it gets the updates of this many iterations.
_ITERATIONS_IN_A_PLAN = 10
# The explorer's least noise, as it starts and from then on, in units of `min_std`.
_EXPLORER_START_NOISE = 2.5
_EXPLORER_NOISE = 1.5
# Where nothing measures it.
_TASK_SHARE = 0.25
# A long log takes longer to imitate. Planning then goes on in small steps, and is kept only if the model approves.
_STEPS_FOR_A_FIT = 8000
_PACE_AFTER_EXAMPLES, _EFFORT_AFTER_EXAMPLES = 0.2, 0.25
_JUDGED_STARTS, _JUDGED_STEPS = 256, 200


class Learner:
    """Improves one policy network on the problems that it is given."""

    policy: Any

    @property
    def has_signal(self) -> bool:
        """Whether some actions did better than others in the last problem."""
        raise NotImplementedError

    def improve(self, problem: Problem, n_updates: int, min_std: float, pace: float = 1.0) -> dict[str, float]:
        """
        Update the policy, with its noise held above ``min_std``, and return metrics.

        :param pace: The size of its steps, against the usual. With 0, only the critic learns.
        """
        raise NotImplementedError

    def restart(self, source: "Learner | None") -> None:
        """Go on from a copy of another learner's policy, or from fresh weights."""
        raise NotImplementedError

    def raise_noise(self, min_std: float) -> None:
        raise NotImplementedError

    def prepare_for(self, routes: RouteMap) -> None:
        """The next problem is set on this map."""

    def sample(self, state: th.Tensor) -> th.Tensor:
        """Actions in policy form, with the policy's noise."""
        raise NotImplementedError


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
        self._router = context.router if checks.flag("follow_routes", follow_routes) else None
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
        if task is not None and task.follows_log:
            self._start_from_log(task)
        if task is not None and not (self.single_policy and exploration):
            metrics |= self._improve(self.task_learner, task, self._n_updates(task))
            self.task_steps_left.fill_(self._task_steps * self.task_learner.has_signal)
        if self._balance and not (task and self.task_learner.has_signal):
            self._balance.give_all_to_explorer()
        if exploration is None:
            self.explore_learner.restart(self.task_learner)
        elif self.single_policy:
            metrics |= self._improve(self.task_learner, exploration, self._n_updates(exploration), explores=True)
            self.explore_learner.restart(self.task_learner)
        elif not self._balance or self._balance.needs_explorer():
            metrics |= self._plan_explorer(exploration, has_task=task is not None)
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
        if task.follows_log:
            metrics = self._plan_near_log(task, n_updates)
        else:
            metrics = self._improve(self.task_learner, task, n_updates)
        if self.keeper and (is_new or n_updates or task.follows_log):
            self._forget_returns(keeps_baseline=not is_new)
            self.keeper.publish()
        return metrics

    @th.no_grad()
    def explore(self, state: th.Tensor, memory: Memory, episode_start: np.ndarray) -> tuple[th.Tensor, Memory]:
        n_envs = len(state)
        was_tasks = memory[0] if memory else np.zeros(n_envs, dtype=bool)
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

    def _start_from_log(self, task: Problem) -> float:
        """
        Start the task policy from the behaviour in the real steps, unless that is about random.

        :return: How much it varies. The explorer, which has nothing to do yet, is left holding it.
        """
        assert task.real is not None
        real = task.real()
        spread = imitate(self.explorer, self._codec, real, 1 + min(len(real.state) // _STEPS_FOR_A_FIT, 4))
        if spread < RANDOM_SPREAD:
            self.task_learner.restart(self.explore_learner)
            self.task_learner.improve(task, self.n_updates, LEAST_SPREAD, pace=0.0)
        return spread

    def _plan_near_log(self, task: Problem, n_updates: int) -> dict[str, float]:
        learner = self.task_learner
        metrics = {"log/action_spread": self._start_from_log(task)}
        if metrics["log/action_spread"] < LEAST_SPREAD or not n_updates:
            return metrics
        cautious = NearLog(task.simulator, self.explorer, self._codec, task.reward_scale)
        if metrics["log/action_spread"] >= RANDOM_SPREAD:
            return metrics | self._improve(learner, task._replace(simulator=cautious), n_updates)

        def imagined_return() -> float:
            act = self.actor(is_collecting=True)
            return episode_rewards(cautious, act, task.starts[:_JUDGED_STARTS], _JUDGED_STEPS).mean().item()

        logged_return, least_noise = imagined_return(), min(self.min_std, metrics["log/action_spread"] / 2)
        metrics |= learner.improve(task._replace(simulator=cautious), n_updates, least_noise, _PACE_AFTER_EXAMPLES)
        if not imagined_return() > logged_return:
            learner.restart(self.explore_learner)
        return metrics

    def _n_updates(self, problem: Problem) -> int:
        return math.ceil(self.n_updates * problem.effort - 1e-9)

    def _plan_explorer(self, exploration: Problem, *, has_task: bool) -> dict[str, float]:
        # An explorer lasts for one usual iteration, however that is cut up.
        is_first, number = self.n_explorers.item() == 0, math.floor(self.n_explorers.item() + 1e-3)
        self.n_explorers += min(exploration.effort, 1.0)
        is_over = is_first or math.floor(self.n_explorers.item() + 1e-3) > number
        if is_over and self.explorer_start != "last":
            from_task = self.explorer_start == "task" or (self.explorer_start == "alternate" and number % 2 == 1)
            self.explore_learner.restart(self.task_learner if has_task and from_task else None)
            self.explore_learner.raise_noise(_EXPLORER_START_NOISE * self.min_std)
        else:
            # Its optimiser is not saved, so it must not matter.
            self.explore_learner.restart(self.explore_learner)
        return self._improve(self.explore_learner, exploration, self._n_updates(exploration), explores=True)

    def _forget_returns(self, *, keeps_baseline: bool) -> None:
        if self._returns:
            self._returns.forget(keeps_baseline=keeps_baseline)
        if self.keeper:
            self.keeper.forget()

    def _improve(
        self, learner: Learner, problem: Problem, n_updates: int, *, explores: bool = False
    ) -> dict[str, float]:
        routed = self._router.simulator(explores=explores) if self._router and n_updates else None
        if self._router and routed:
            problem = self._router.problem(problem, routed)
            learner.prepare_for(routed.routes)
        name, min_std = ("explore", _EXPLORER_NOISE * self.min_std) if explores else ("task", self.min_std)
        pace = 1.0
        if can_steer(problem, self._codec):
            steer(learner.policy, self.actor(is_collecting=True), problem, self._codec)
            pace, n_updates = _PACE_AFTER_EXAMPLES, math.ceil(_EFFORT_AFTER_EXAMPLES * n_updates)
        metrics = learner.improve(problem, n_updates, min_std, pace) | {"follows_routes": int(routed is not None)}
        if n_updates and metrics["skipped_updates"] == n_updates:
            warnings.warn(
                f"Every update of the {name} policy was skipped, because imagined rewards or values were NaN or "
                "infinite. If you gave a `reward_fn`, make it finite for all inputs.",
                stacklevel=2,
            )
        return {f"{name}/{key}": value for key, value in metrics.items()}
