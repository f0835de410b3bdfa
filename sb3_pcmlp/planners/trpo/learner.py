"""What both TRPO planners share: one policy, improved in the model for the task and for the task with the bonus."""

import math
import warnings
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib import TRPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from torch import nn

from sb3_pcmlp.core import checks, progress
from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.imagination.episodes import Episodes, Problem
from sb3_pcmlp.imagination.rollout import MAX_VALUES, Actor
from sb3_pcmlp.imagination.vec_env import ModelEnv
from sb3_pcmlp.planners.base import Memory, Planner, PlannerContext
from sb3_pcmlp.planners.trpo.average import AveragedPolicy
from sb3_pcmlp.planners.trpo.bonus_policy import BonusPolicy, with_flag
from sb3_pcmlp.planners.trpo.fast import state_values
from sb3_pcmlp.planners.trpo.policy_options import policy_options
from sb3_pcmlp.policies import env_facing, fold_scaling

# Upstream's default, here for the KL summed over the action's dimensions.
_CG_DAMPING = 0.1
# Every TRPO step is of full size, however noisy. Shrinking the later half by this power lets the policy end settled.
_SETTLING_POWER = 1.5
# Planning stops if this many rounds of imagined steps have all been paid the same.
_TRIES_FOR_A_SIGNAL = 4
# `plan` starts from nothing, so by default it gets the updates of this many iterations.
_ITERATIONS_IN_A_PLAN = 10


def checked_batch(codec: Codec, n_envs: int, n_steps: int) -> tuple[int, int]:
    n_envs, n_steps = checks.integer("n_envs", n_envs, 2, 65536), checks.integer("n_steps", n_steps, 1, 4096)
    checks.integer("n_envs * n_steps * observation size", n_envs * n_steps * codec.obs.size, high=MAX_VALUES)
    return n_envs, n_steps


class _FlaggedEnv(ModelEnv):
    """Shows states as they are, each with the flag of its episode."""

    def _observe(self, state: th.Tensor) -> np.ndarray:
        return with_flag(state, self.episodes.flags).cpu().numpy()


class _NetworkValues(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, state: th.Tensor) -> th.Tensor:
        return state_values(self.network, self.network.front.codec, state)


class TrpoLearner(Planner):
    """
    Half of the imagined episodes are paid the bonus, and the policy is told which.

    It collects real steps as if it were paid the bonus. ``predict`` uses its averaged weights, as if it were not.

    :param n_dimensions: How many SB3 averages the KL over
    :param options: Those of ``trpo_class``
    """

    policy_class = BonusPolicy
    logged_by_trpo = ("explained_variance",)
    single_policy = False

    def __init__(
        self,
        context: PlannerContext,
        episodes: Episodes,
        trpo_class: type[TRPO],
        n_dimensions: int,
        /,
        *,
        n_updates: int,
        target_kl: float,
        min_std: float,
        averaging: float,
        follow_routes: bool,
        **options: Any,
    ) -> None:
        super().__init__()
        self.n_updates, self.target_kl = checks.integer("n_updates", n_updates, low=0), target_kl
        self.min_std = checks.number("min_std", min_std, exclusive=True)
        self._context, self.follows_routes = context, checks.flag("follow_routes", follow_routes)
        self.episodes, self._codec, self._learning_rate = episodes, context.front.codec, options["learning_rate"]
        self.newest = self._new_network()
        self.learning = self.policy_class(self.newest)
        has_average = checks.number("averaging", averaging, high=0.999) > 0
        self.average = AveragedPolicy(self.newest, averaging) if has_average else None
        self.policy = self.average.policy if self.average else self.newest
        #: The scaling that the weights belong to, from :meth:`review` until they have followed any change of it.
        self._scaling: th.Tensor | None = None
        #: Whether the policy has changed since :meth:`prepare`.
        self._has_moved = False

        env = _FlaggedEnv(
            episodes, Codec(spaces.Box(-np.inf, np.inf, (self._codec.obs.size,)), self._codec.action.policy_space)
        )
        env.observation_space = spaces.Box(-np.inf, np.inf, (self._codec.obs.size + 1,))
        options |= {"gamma": context.gamma, "cg_damping": _CG_DAMPING / n_dimensions, "device": context.device}
        build_policy: Any = lambda *_, **__: self.learning  # noqa: E731
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You have specified a mini-batch size")
            self.trpo: Any = trpo_class(build_policy, env, seed=None, **options)
        self.trpo.set_logger(Logger(None, []))

    def _new_network(self) -> Any:
        context, codec = self._context, self._codec
        network_spaces = codec.obs.policy_space, codec.action.policy_space
        options = policy_options(context)
        network = env_facing(context.policy_class)(*network_spaces, lambda _: self._learning_rate, **options)
        network.to(context.device)
        network.attach(context.front)
        return network

    def review(self) -> None:
        self._scaling = self.newest.front.scaler.statistics()

    def prepare(self, *, is_new: bool) -> None:
        before, self._scaling, self._has_moved = self._scaling, None, False
        if before is not None:
            self._follow_scaling(before, self.newest.front.scaler.statistics())
        if self.average:
            self.average.prepare(self.newest)
        if is_new:
            self.restart()

    def update(self, task: Problem | None, exploration: Problem | None) -> dict[str, float]:
        problem = task or exploration
        assert problem is not None
        metrics = self._plan(task, exploration, self._n_updates(problem))
        if self.average and self._has_moved and problem.pace:
            self.average.add(self.newest, problem.effort)
        return metrics

    def plan_task(self, task: Problem, n_updates: int | None, *, is_new: bool) -> dict[str, float]:
        metrics = self._plan(
            task, None, _ITERATIONS_IN_A_PLAN * self._n_updates(task) if n_updates is None else n_updates
        )
        if self._has_moved:
            if self._context.experience:
                self._context.experience.returns.forget(keeps_baseline=not is_new)
            if self.average:
                self.average.reset(self.newest)
        return metrics

    @property
    def learner(self) -> "TrpoLearner":
        return self

    def task_values(self) -> nn.Module:
        return _NetworkValues(self.newest)

    @th.no_grad()
    def explore(self, state: th.Tensor, memory: Memory, episode_start: np.ndarray) -> tuple[th.Tensor, Memory]:
        self.learning.set_training_mode(False)
        return self.learning.action_distribution(with_flag(state, 1.0)).sample(), None

    def actor(self, *, is_collecting: bool = False) -> Actor:
        codec, policy, scaler = self._codec, self.policy, self.newest.front.scaler

        def act(_time: int, state: th.Tensor) -> tuple[th.Tensor]:
            if is_collecting:
                return (codec.action.to_vector(self.learning.action_distribution(with_flag(state, 1.0)).sample()),)
            state = policy.front.scaler.converted(state, scaler)
            return (codec.action.to_vector(policy.get_distribution(codec.obs.for_policy(state)).mode()),)

        return act

    @property
    def is_untrained(self) -> bool:
        """Whether the critic has yet to learn anything."""
        return bool(self.newest.value_scale[1] == 0)

    def restart(self, source: Any = None) -> None:
        """Go on from a copy of another network's weights, or from fresh ones."""
        source = source or self._new_network()
        weights = {key: value for key, value in source.state_dict().items() if not key.startswith("front.")}
        self.newest.load_state_dict(weights, strict=False)
        self._forget_bonus()
        self._has_moved = True
        if self.average:
            self.average.reset(self.newest, count=0.0)

    def improve(self, task: Problem | None, exploration: Problem | None, n_updates: int) -> dict[str, float]:
        """Imagine steps and take a TRPO step on them, ``n_updates`` times. Return metrics."""
        problems = list(filter(None, (None if self.single_policy and exploration else task, exploration)))
        pace, noise = problems[0].pace, problems[0].noise or self.min_std
        self.episodes.begin(*problems)
        if len(problems) == 1:
            self._forget_bonus()
        self.learning.renew_optimizer()
        self._hold_noise(noise)
        _, callback = self.trpo._setup_learn(1)
        n_skipped = 0
        for update in progress.counted("planning", range(n_updates), n_updates):
            settling = min(1.0, 2 * (1 - update / n_updates)) ** _SETTLING_POWER
            self.trpo.target_kl = self.target_kl * pace * settling
            self.trpo.line_search_max_iter = 10 * (pace > 0)
            n_skipped += not self._take_step(callback)
            self._hold_noise(noise)
            if update + 1 >= _TRIES_FOR_A_SIGNAL and not (n_skipped or self.episodes.has_signal.any()):
                break
        if n_updates and n_skipped == n_updates:
            _warn_of_skipped_updates()
        logged = self.trpo.logger.name_to_value
        metrics = {name: logged[f"train/{name}"] for name in self.logged_by_trpo if f"train/{name}" in logged}
        if hasattr(self.newest, "log_std"):
            metrics["std"] = self.newest.log_std.exp().mean().item()
        return self.episodes.metrics() | metrics | {"skipped_updates": n_skipped}

    def _take_step(self, callback: BaseCallback) -> bool:
        """Return False, with the weights as they were, if anything in the step was not finite."""
        tensors = [*self.learning.parameters(), self.newest.value_scale, self.learning.bonus_value_scale]
        before, n_invalid = [tensor.detach().clone() for tensor in tensors], self.episodes.n_invalid_rewards
        self.trpo.collect_rollouts(self.trpo.env, callback, self.trpo.rollout_buffer, self.trpo.n_steps)
        is_finite = self.episodes.n_invalid_rewards == n_invalid
        # With no signal, TRPO would take a full step on the critic's noise.
        if is_finite and self.episodes.has_signal.any() and (is_finite := self._train()):
            self._has_moved = True
            return True
        for tensor, values in zip(tensors, before, strict=True):
            tensor.data.copy_(values)
        self.learning.optimizer.state.clear()
        return is_finite

    def _train(self) -> bool:
        """Call upstream's ``train``, and say whether its result can be used."""
        buffer = self.trpo.rollout_buffer
        if not (np.isfinite(buffer.returns).all() and np.isfinite(buffer.advantages).all()):
            return False
        try:
            with np.errstate(invalid="ignore"):
                self.trpo.train()
        except (ValueError, ZeroDivisionError):
            # Upstream's step size is 0/0 for a zero gradient, and torch's distributions then refuse the NaN.
            return False
        return all(parameter.isfinite().all() for parameter in self.learning.parameters())

    def _plan(self, task: Problem | None, exploration: Problem | None, n_updates: int) -> dict[str, float]:
        metrics = self.improve(task, exploration, n_updates)
        # What the two problems share is logged under both.
        names = ["task"] * bool(task) + ["explore"] * bool(exploration)
        return {key if "/" in key else f"{name}/{key}": value for key, value in metrics.items() for name in names}

    def _follow_scaling(self, old: th.Tensor, new: th.Tensor) -> None:
        fold_scaling(self.newest, old, new)

    def _hold_noise(self, min_std: float) -> None:
        if hasattr(self.newest, "log_std"):
            least = math.log(min_std)
            self.newest.log_std.data.clamp_(least, max(least, self.newest.log_std_init, 0.0))

    def _forget_bonus(self) -> None:
        """With one problem, the policy collects just as it acts for that."""
        for weights in (*self.learning.flag_weights, self.learning.bonus_value_scale):
            weights.data.zero_()

    def _n_updates(self, problem: Problem) -> int:
        return math.ceil(self.n_updates * problem.effort - 1e-9)


def _warn_of_skipped_updates() -> None:
    warnings.warn(
        "Every update of the policy was skipped, because imagined rewards, values or slopes were NaN or infinite. If "
        "you gave a `reward_fn`, make it finite for all inputs.",
        stacklevel=2,
    )
