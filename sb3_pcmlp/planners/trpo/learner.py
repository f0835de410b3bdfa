"""One policy, improved by TRPO on imagined episodes."""

import math
import warnings
from typing import Any

import numpy as np
import torch as th
from sb3_contrib import TRPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from sb3_pcmlp.core import progress
from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.imagination.episodes import Episodes, Problem
from sb3_pcmlp.imagination.vec_env import ModelEnv
from sb3_pcmlp.planners.base import Learner, PlannerContext
from sb3_pcmlp.planners.trpo.fast import FastTRPO
from sb3_pcmlp.planners.trpo.policy_options import policy_options
from sb3_pcmlp.policies import env_facing

# Upstream's default, here for the KL summed over the action's dimensions.
_CG_DAMPING = 0.1
# Enough to bring a mean back inside the bounds, and too little to keep it from them.
_SATURATION_WEIGHT = 1.0
# Every TRPO step is of full size, however noisy. Shrinking the later half by this power lets the policy end settled.
_SETTLING_POWER = 1.5
# Planning stops if this many rounds of imagined steps have all been paid the same.
_TRIES_FOR_A_SIGNAL = 4


class TrpoLearner(Learner):
    """
    :param target_kl: The trust region, summed over the action's dimensions
    :param options: Those of ``trpo_class``
    """

    def __init__(
        self,
        context: PlannerContext,
        episodes: Episodes,
        trpo_class: type[TRPO],
        *,
        target_kl: float,
        ent_coef: float,
        **options: Any,
    ) -> None:
        self.episodes = episodes
        self._codec = codec = context.front.codec
        # SB3 averages a Gaussian's KL over the action's dimensions, and ours is their sum.
        n_dimensions = codec.action.size if codec.action.is_continuous else 1
        self.target_kl = target_kl / n_dimensions
        self._policy_options = policy_options(context)
        options |= {"gamma": context.gamma, "cg_damping": _CG_DAMPING / n_dimensions, "device": context.device}
        env = ModelEnv(episodes, Codec(codec.obs.policy_space, codec.action.policy_space))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You have specified a mini-batch size")
            self.trpo: Any = trpo_class(
                env_facing(context.policy_class), env, seed=None, policy_kwargs=self._policy_options, **options
            )
        self.trpo.set_logger(Logger(None, []))
        if isinstance(self.trpo, FastTRPO):
            self.trpo.entropy_weight, self.trpo.saturation_weight = ent_coef, _SATURATION_WEIGHT
        self.policy = self.trpo.policy
        self.policy.attach(context.front)

    @property
    def has_signal(self) -> bool:
        return self.episodes.has_signal

    @property
    def is_untrained(self) -> bool:
        # The critic's scale is 0 until a policy's first update. With `fast=False`, 0.1.0 left it so.
        return bool(self.policy.value_scale[1] == 0) and not self.policy.optimizer.state

    def improve(self, problem: Problem, n_updates: int, min_std: float, pace: float = 1.0) -> dict[str, float]:
        self.episodes.begin(problem)
        _, callback = self.trpo._setup_learn(1)
        n_skipped = 0
        for update in progress.counted("planning", range(n_updates), n_updates):
            settling = min(1.0, 2 * (1 - update / n_updates)) ** _SETTLING_POWER
            self.trpo.target_kl, self.trpo.line_search_max_iter = self.target_kl * pace * settling, 10 * (pace > 0)
            weights = {key: value.clone() for key, value in self.policy.state_dict().items()}
            n_invalid = self.episodes.n_invalid_rewards
            self._imagine(callback)
            if self.episodes.n_invalid_rewards == n_invalid and not self.episodes.has_signal:
                # TRPO would take a full step on the critic's noise.
                self.policy.load_state_dict(weights)
                if update + 1 >= _TRIES_FOR_A_SIGNAL:
                    break
            elif self.episodes.n_invalid_rewards > n_invalid or not self._train():
                self.policy.load_state_dict(weights)
                n_skipped += 1
            elif not isinstance(self.trpo, FastTRPO):
                # Upstream's critic predicts returns as they are.
                self.policy.value_scale[1] = 1.0
            self.raise_noise(min_std)
        logged = self.trpo.logger.name_to_value
        metrics = {
            key: logged[f"train/{key}"]
            for key in ("explained_variance", "critic_loss", "std")
            if f"train/{key}" in logged
        }
        return self.episodes.metrics() | {"skipped_updates": n_skipped} | metrics

    def restart(self, source: Learner | None) -> None:
        trpo = self.trpo
        spaces = trpo.observation_space, trpo.action_space
        policy = source.policy if source else trpo.policy_class(*spaces, trpo.lr_schedule, **self._policy_options)
        self.policy.load_state_dict({"value_scale": th.zeros(2)} | policy.state_dict(), strict=False)
        self.policy.optimizer.state.clear()

    def raise_noise(self, min_std: float) -> None:
        if hasattr(self.policy, "log_std"):
            least = math.log(min_std)
            self.policy.log_std.data.clamp_(least, max(least, self.policy.log_std_init, 0.0))

    def sample(self, state: th.Tensor) -> th.Tensor:
        self.policy.set_training_mode(False)
        return self.policy.get_distribution(self._codec.obs.for_policy(state)).sample()

    def _imagine(self, callback: BaseCallback) -> None:
        self.policy.is_planning = True
        try:
            self.trpo.collect_rollouts(self.trpo.env, callback, self.trpo.rollout_buffer, self.trpo.n_steps)
        finally:
            self.policy.is_planning = False

    def _train(self) -> bool:
        """Take one TRPO step, and say whether its result can be used."""
        if not np.isfinite(self.trpo.rollout_buffer.returns).all():
            return False
        try:
            with np.errstate(invalid="ignore"):
                self.trpo.train()
        except (ValueError, ZeroDivisionError):
            # Upstream's step size is 0/0 for a zero gradient, and torch's distributions then refuse the NaN.
            return False
        if all(parameter.isfinite().all() for parameter in self.policy.parameters()):
            return True
        self.policy.optimizer.state.clear()
        return False
