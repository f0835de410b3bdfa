"""Improving action sequences by sampling around them: what MPPI and CEM share."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_pcmlp.core import checks
from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.imagination.rollout import MAX_VALUES, open_loop, outcomes
from sb3_pcmlp.interfaces import Simulator
from sb3_pcmlp.planners.base import Memory

#: From states to their values, in the units of rewards.
Values = Callable[[th.Tensor], th.Tensor]


class Samples(NamedTuple):
    """Scored perturbations of a batch of plans."""

    #: ``(envs, samples, horizon, action)``
    noise: th.Tensor
    #: ``(envs, samples)``: higher is better, and minus infinity stands for a score that was not finite.
    scores: th.Tensor
    #: ``(envs, samples)``: ``aᵀ Σ⁻¹ ε``, for the plan ``a`` and each perturbation ``ε``.
    alignment: th.Tensor


class UpdateRule:
    """What sets one shooting planner apart."""

    def __call__(self, plan: th.Tensor, std: th.Tensor, samples: Samples) -> tuple[th.Tensor, th.Tensor]:
        """The improved plans, and the noise to sample around them with."""
        raise NotImplementedError


def colouring(horizon: int, correlation: float) -> th.Tensor:
    """The float64 matrix that turns white noise into noise with this correlation from each step to the next."""
    time = th.arange(horizon, dtype=th.float64)
    return th.linalg.cholesky(correlation ** (time[:, None] - time).abs())


def discounted_returns(
    rewards: th.Tensor, ends: th.Tensor, value: th.Tensor, gamma: float, dtype: th.dtype = th.float64
) -> th.Tensor:
    """
    The sums of ``(time, batch)`` rewards, with the ``value`` of what follows. Not even a NaN counts after a sure end.

    :param ends: Whether each step terminates, or the probability of that
    """
    total, rewards, survival = value.to(dtype), rewards.to(dtype), 1 - ends.to(dtype)
    for time in reversed(range(rewards.shape[0])):
        total = rewards[time] + gamma * survival[time] * th.where(survival[time] > 0, total, 0.0)
    return total


class Shooter(nn.Module):
    """Improves plans of shape ``(envs, horizon, action)``. A plan for discrete actions holds a score for each."""

    colouring: th.Tensor
    whitening: th.Tensor

    def __init__(
        self,
        codec: Codec,
        rule: UpdateRule,
        *,
        horizon: int,
        n_samples: int,
        n_iterations: int,
        n_particles: int,
        noise_std: float,
        noise_correlation: float,
        gamma: float,
    ) -> None:
        super().__init__()
        self.codec, self.rule, self.gamma = codec, rule, gamma
        self.horizon = checks.integer("horizon", horizon, high=1024)
        self.n_samples = checks.integer("n_samples", n_samples, 2, 2**16)
        self.n_iterations = checks.integer("n_iterations", n_iterations)
        self.n_particles = checks.integer("n_particles", n_particles, high=256)
        n_values = self.horizon * self.n_samples * self.n_particles * (codec.obs.size + codec.action.size)
        checks.integer("horizon * n_samples * n_particles * (observation + action size)", n_values, high=MAX_VALUES)
        self.noise_std = checks.number("noise_std", noise_std, exclusive=True)
        factor = colouring(self.horizon, checks.number("noise_correlation", noise_correlation, high=0.999))
        self.register_buffer("colouring", factor.float(), persistent=False)
        self.register_buffer("whitening", factor.inverse().float(), persistent=False)

    @th.no_grad()
    def act(
        self,
        simulator: Simulator,
        critic: Values | None,
        state: th.Tensor,
        memory: Memory,
        episode_start: np.ndarray | None,
        deterministic: bool,
    ) -> tuple[th.Tensor, Memory]:
        """Actions in policy form, and the shifted plans to start the next step from."""
        plan = self._warm_start(state, memory, episode_start)
        std = th.full_like(plan, self.noise_std)
        for _ in range(self.n_iterations):
            white = th.randn(1 if deterministic else len(plan), self.n_samples, *plan.shape[1:], device=plan.device)
            noise = std[:, None] * (self.colouring @ white)
            scores = self.score(simulator, critic, state, plan[:, None] + noise)
            alignment = ((self.whitening @ (plan / std))[:, None] * white).sum(dim=(2, 3))
            lowest = scores.masked_fill(scores == -th.inf, th.inf).amin(dim=1)
            # Scores that are all alike, or all invalid, give no reason to move.
            differs = (scores.amax(dim=1) > lowest) | (lowest.isfinite() & (scores == -th.inf).any(1))
            is_informed = differs[:, None, None]
            new_plan, new_std = self.rule(plan, std, Samples(noise, scores, alignment))
            plan, std = th.where(is_informed, new_plan.clamp(-1, 1), plan), th.where(is_informed, new_std, std)
        action = plan[:, 0] if deterministic else plan[:, 0] + ~is_informed[:, 0] * th.randn_like(plan[:, 0])
        shifted = th.cat([plan[:, 1:], th.zeros_like(plan[:, :1])], dim=1)
        return self.codec.action.from_vector(action), (shifted.cpu().numpy(),)

    def score(self, simulator: Simulator, critic: Values | None, state: th.Tensor, plans: th.Tensor) -> th.Tensor:
        """The discounted return of each of ``(envs, samples)`` plans, with the critic's value for what follows."""
        by_time = plans.flatten(0, 1).repeat_interleave(self.n_particles, dim=0).transpose(0, 1)
        actions = self.codec.action.to_vector(self.codec.action.from_vector(by_time.flatten(0, 1))).view_as(by_time)
        start = state.repeat_interleave(plans.shape[1] * self.n_particles, dim=0)
        path = open_loop(simulator.advance, start, actions)
        rewards, ends = outcomes(simulator, path)
        rewards = rewards.masked_fill(path.effects[0].isnan(), th.nan)
        value = th.zeros_like(rewards[0]) if critic is None else critic(path.states[-1])
        returns = discounted_returns(rewards, ends, value, self.gamma)
        return returns.view(*plans.shape[:2], -1).mean(dim=2).nan_to_num(-th.inf, -th.inf, -th.inf)

    def _warm_start(self, state: th.Tensor, memory: Memory, episode_start: np.ndarray | None) -> th.Tensor:
        plan = state.new_zeros(len(state), self.horizon, self.codec.action.size)
        if memory is None or (episode_start is not None and np.all(episode_start)):
            return plan
        if np.shape(memory[0]) != plan.shape:
            raise ValueError(
                f"`state` holds plans of shape {np.shape(memory[0])}, but these observations need {tuple(plan.shape)}. "
                "Pass the state that `predict` returned for the same envs, or None."
            )
        plan.copy_(th.as_tensor(memory[0]))
        if episode_start is not None:
            plan[th.as_tensor(np.asarray(episode_start, dtype=bool)).reshape(-1)] = 0.0
        return plan
