"""The default planner: TRPO on the slope of a short imagined return."""

import math
from collections.abc import Sequence
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from torch import nn

from sb3_pcmlp.core import checks
from sb3_pcmlp.core.scaler import fold
from sb3_pcmlp.imagination.episodes import Episodes, Problem
from sb3_pcmlp.planners.base import PlannerContext
from sb3_pcmlp.planners.trpo.bonus_policy import with_flag
from sb3_pcmlp.planners.trpo.critic import FIRST_BIAS, Critic, TaskValues
from sb3_pcmlp.planners.trpo.learner import TrpoLearner, checked_batch
from sb3_pcmlp.planners.trpo.noise import MOST_NOISE, affordable_noise
from sb3_pcmlp.planners.trpo.slope import SlopePolicy, SlopeTRPO
from sb3_pcmlp.policies import first_layers, has_plain_inputs, is_stock
from sb3_pcmlp.world_model.stand_in import StandIn

# Discrete choices are compared by the critic's values at states that lie far apart, so it needs a closer fit.
_CRITIC_STEPS, _CRITIC_STEPS_FOR_CHOICES = 8, 24
# With detours, slopes are this many times as long, and come from half as many episodes.
_DETOUR_LENGTH = 3


class SlopePlanner(TrpoLearner):
    """
    :param n_steps: The imagined steps that a slope is taken through, before the critic's value. A problem that
        ``has_detours`` gets more.
    :param target_kl: The trust region, for each dimension of the action
    :param critic_steps: The critic's gradient steps for each TRPO update; with None, 8, or 24 for discrete actions
    :param critic_arch: The widths of its hidden layers
    :param min_std: The noise of continuous actions, whose range counts as [-1, 1]. With None, it is as much as
        the task can bear, from 0.2 to 0.5.

    The other options are as for :class:`~sb3_pcmlp.planners.trpo.planner.TrpoPlanner`.
    """

    policy_class = SlopePolicy
    logged_by_trpo = ("critic_loss",)
    rewarding_share = 0.3

    def __init__(
        self,
        context: PlannerContext,
        *,
        n_updates: int = 35,
        n_envs: int = 256,
        n_steps: int = 5,
        horizon: int = 100,
        target_kl: float = 0.015,
        gae_lambda: float = 1.0,
        cg_max_steps: int = 10,
        learning_rate: float = 3e-3,
        batch_size: int = 256,
        critic_steps: int | None = None,
        critic_arch: Sequence[int] = (128, 128),
        min_std: float | None = None,
        averaging: float = 0.75,
        follow_routes: bool = True,
    ) -> None:
        codec = context.front.codec
        n_envs, n_steps = checked_batch(codec, n_envs, n_steps)
        learning_rate = checks.number("the planner's learning_rate", learning_rate)
        if critic_steps is None:
            critic_steps = _CRITIC_STEPS if codec.action.is_continuous else _CRITIC_STEPS_FOR_CHOICES
        super().__init__(
            context,
            Episodes(n_envs, checks.integer("horizon", horizon), math.inf, expects_endings=True),
            SlopeTRPO,
            codec.action.size,
            n_updates=n_updates,
            target_kl=checks.number("target_kl", target_kl, exclusive=True),
            min_std=MOST_NOISE if min_std is None else min_std,
            averaging=averaging,
            follow_routes=follow_routes,
            n_steps=n_steps,
            gae_lambda=checks.number("gae_lambda", gae_lambda, high=1),
            cg_max_steps=checks.integer("cg_max_steps", cg_max_steps),
            learning_rate=learning_rate,
            batch_size=n_envs * n_steps,
            n_critic_updates=1,
            normalize_advantage=False,
        )
        # `train` would round the actions of a Discrete space, and ours are points among the logits.
        self.trpo.action_space = spaces.Box(-math.inf, math.inf, (codec.action.size,))
        self.critic = self.trpo.critic = Critic(
            codec.obs.size,
            checks.layer_widths("critic_arch", critic_arch),
            checks.integer("critic_steps", critic_steps),
            checks.integer("the planner's batch_size", batch_size, high=2**16),
            learning_rate,
        )
        self.trpo.takes_gradients = codec.action.is_continuous
        self._batch = n_envs, n_steps
        self._chooses_noise = min_std is None and codec.action.is_continuous
        self.stand_in = StandIn(codec.obs.size, codec.action.size)
        self._hold_noise(self.min_std)
        self.to(context.device)

    def _new_network(self) -> Any:
        network = super()._new_network()
        is_ours = is_stock(self._context.policy_class) and network.ortho_init
        if is_ours and has_plain_inputs(network) and len(network.mlp_extractor.policy_net):
            # SB3's first layer is nearly linear in a small state, and TRPO's short steps would take long to bend it.
            layer = first_layers(network)[0]
            nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
            nn.init.normal_(layer.bias, std=FIRST_BIAS)
        return network

    @property
    def is_untrained(self) -> bool:
        return bool(self.critic.scale[0, 1] == 0)

    def restart(self, source: Any = None) -> None:
        super().restart(source)
        if source is None:
            self.critic.reset()

    def task_values(self) -> nn.Module:
        return TaskValues(self.critic)

    def improve(self, task: Problem | None, exploration: Problem | None, n_updates: int) -> dict[str, float]:
        exploring: Any = self._context.exploration_simulator
        if self._chooses_noise and task and task.noise is None and n_updates:
            # Beside a large bonus, the rewards count for little.
            tolerance = max(exploring.bonus.coef, 1.0) if exploration else 1.0
            noise = affordable_noise(task, lambda state: self.learning.outputs(with_flag(state, 0.0)), tolerance)
            task = task._replace(noise=noise)
        if exploration and n_updates and not self.newest.value_scale.any():
            # From zeros, the explorer would take many iterations to part from the task policy.
            nn.init.normal_(self.learning.actor_flag_weights, std=exploring.bonus.dominance)
        # A slope ends in the critic's value, so a new critic first learns alone. So does the stand-in.
        if self.is_untrained and n_updates and any(problem and problem.pace for problem in (task, exploration)):
            still = [problem and problem._replace(pace=0.0) for problem in (task, exploration)]
            self.improve(still[0], still[1], min(n_updates, self.n_updates))
        self.trpo.takes_gradients = self._codec.action.is_continuous and self._is_differentiable()
        n_envs, n_steps = self._batch
        if self.trpo.takes_gradients and task and task.has_detours:
            n_envs, n_steps = max(n_envs // 2, 2), _DETOUR_LENGTH * n_steps
        self.episodes.n_envs, self.trpo.n_steps = n_envs, n_steps
        self.critic.begin()
        self.stand_in.begin()
        world_model: Any = self._context.task_simulator
        with world_model.task.sloped_by(self.stand_in):
            return super().improve(task, exploration, n_updates)

    @th.enable_grad()
    def _is_differentiable(self) -> bool:
        """A user's own dynamics, feature map or features extractor may compute in NumPy."""
        world_model: Any = self._context.task_simulator
        exploring: Any = self._context.exploration_simulator
        state, action = (
            th.zeros(2, size, device=self._context.device, requires_grad=True)
            for size in (self._codec.obs.size, self._codec.action.size)
        )
        try:
            self.learning.outputs(with_flag(state, 0.0))
            return (
                world_model.dynamics.draw(state, action).requires_grad and exploring.bonus(state, action).requires_grad
            )
        except RuntimeError:
            # This includes the NotImplementedError of dynamics that are given as a function.
            return False

    def _take_step(self, callback: BaseCallback) -> bool:
        is_finite = super()._take_step(callback)
        if is_finite:
            self.stand_in.fit()
        self.stand_in.examples.clear()
        return is_finite

    def _follow_scaling(self, old: th.Tensor, new: th.Tensor) -> None:
        super()._follow_scaling(old, new)
        fold(self.critic.net.weights[0][0], self.critic.net.biases[0][0, 0], old, new)

    def _hold_noise(self, min_std: float) -> None:
        if hasattr(self.newest, "log_std"):
            self.newest.log_std.data.fill_(math.log(min_std))
