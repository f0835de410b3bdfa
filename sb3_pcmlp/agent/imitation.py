"""Behaviour cloning: fitting a policy to given actions."""

import copy
from collections.abc import Callable
from typing import Any

import torch as th
from stable_baselines3.common.distributions import DiagGaussianDistribution

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.nets import descend, rate_share

_GRADIENT_STEPS, _BATCH_SIZE, _LEARNING_RATE = 600, 256, 1e-2
_MEASURED_STEPS = 4096
#: Actions that vary by less than this, on their scale of [-1, 1], do not show what they do.
LEAST_SPREAD = 0.03
#: A policy that has imitated is planned on in steps of this size, against the usual, or it would forget.
PACE_AFTER_IMITATION = 0.2


def imitate(policy: Any, codec: Codec, states: th.Tensor, actions: th.Tensor, n_fits: int = 1) -> float:
    """
    Fit the policy to these action vectors.

    :return: How far they stray from it: their typical distance from its mean, or how often they are not its choice
    """
    spread = _fit(policy, codec, states, actions, _without_history(codec), n_fits)
    if codec.obs.history.length and spread > LEAST_SPREAD:
        # Given the past, a network learns to repeat the last action. That is worth the risk only for a controller
        # that has a memory itself.
        weights = copy.deepcopy(policy.state_dict())
        if (with_history := _fit(policy, codec, states, actions, lambda state: state, n_fits)) < spread / 2:
            return with_history
        policy.load_state_dict(weights)
    return spread


def _without_history(codec: Codec) -> Callable[[th.Tensor], th.Tensor]:
    offset = codec.obs.history.offset
    return lambda state: th.cat([state[:, :offset], state[:, offset:].roll(1, dims=0)], dim=1)


@th.enable_grad()
def _fit(
    policy: Any,
    codec: Codec,
    states: th.Tensor,
    actions: th.Tensor,
    shown: Callable[[th.Tensor], th.Tensor],
    n_fits: int,
) -> float:
    def misses(n_steps: int) -> th.Tensor:
        rows = th.randint(len(states), (n_steps,), device=states.device)
        state, action = states[rows], actions[rows]
        distribution = policy.get_distribution(codec.obs.for_policy(shown(state)))
        if not codec.action.is_continuous:
            return -distribution.log_prob(codec.action.from_vector(action).view(-1, *codec.action.shape))
        mean = distribution.mode()
        # A mean beyond a bound is as good as one on it.
        return (mean - action) * ~((action.abs() >= 1) & (mean * action > 1))

    def loss() -> th.Tensor:
        miss = misses(_BATCH_SIZE)
        return (miss.square() if codec.action.is_continuous else miss).mean()

    n_steps = n_fits * _GRADIENT_STEPS
    optimizer = th.optim.Adam([parameter for parameter in policy.parameters() if parameter.requires_grad], fused=True)
    rates = [_LEARNING_RATE / n_fits * rate_share(step, n_steps) for step in range(n_steps)]
    descend(optimizer, (loss() for _ in rates), rates)
    miss = misses(_MEASURED_STEPS).detach()
    if not codec.action.is_continuous:
        return 1 - miss.neg().exp().mean().item()
    spreads = miss.square().mean(dim=0).sqrt()
    if isinstance(policy.action_dist, DiagGaussianDistribution):
        policy.log_std.data.copy_(spreads.clamp(min=LEAST_SPREAD).log())
    return spreads.mean().item()
