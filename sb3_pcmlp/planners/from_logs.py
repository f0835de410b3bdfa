"""Planning with no real step to correct it: from the logged behaviour, and near it."""

import copy
from collections.abc import Callable
from typing import Any

import torch as th
from stable_baselines3.common.distributions import DiagGaussianDistribution

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.nets import rate_share
from sb3_pcmlp.imagination.episodes import RealSteps
from sb3_pcmlp.interfaces import Simulator, Step
from sb3_pcmlp.world_model.shaping import ShapedSimulator

_GRADIENT_STEPS, _BATCH_SIZE, _LEARNING_RATE = 600, 256, 1e-2
_MEASURED_STEPS = 4096
#: Actions that vary by less than this, on their scale of [-1, 1], do not show what they do.
LEAST_SPREAD = 0.03
#: From here on they are about random: uniform ones vary by 0.58, and a tossed coin by 0.5.
RANDOM_SPREAD = 0.48
# The log vouches for actions within this many spreads of its own, or at least this likely. Others cost reward scales.
_VOUCHED_SPREADS, _VOUCHED_CHANCE = 2.0, 0.02


def imitate(policy: Any, codec: Codec, real: RealSteps, n_fits: int = 1) -> float:
    """
    Fit the policy to the actions in real steps.

    :return: How far they stray from it: their typical distance from its mean, or how often they are not its choice
    """
    spread = _fit(policy, codec, real, _without_history(codec), n_fits)
    if codec.obs.history.length and spread > LEAST_SPREAD:
        # Given the past, a network learns to repeat the last action. That is worth the risk only for a controller
        # that has a memory itself.
        weights = copy.deepcopy(policy.state_dict())
        if (with_history := _fit(policy, codec, real, lambda state: state, n_fits)) < spread / 2:
            return with_history
        policy.load_state_dict(weights)
    return spread


def _without_history(codec: Codec) -> Callable[[th.Tensor], th.Tensor]:
    offset = codec.obs.history.offset
    return lambda state: th.cat([state[:, :offset], state[:, offset:].roll(1, dims=0)], dim=1)


@th.enable_grad()
def _fit(policy: Any, codec: Codec, real: RealSteps, shown: Callable[[th.Tensor], th.Tensor], n_fits: int) -> float:
    def misses(n_steps: int) -> th.Tensor:
        steps = real.draw(n_steps)
        distribution = policy.get_distribution(codec.obs.for_policy(shown(steps.state)))
        if not codec.action.is_continuous:
            return -distribution.log_prob(codec.action.from_vector(steps.action).view(-1, *codec.action.shape))
        mean = distribution.mode()
        # A mean beyond a bound is as good as one on it.
        return (mean - steps.action) * ~((steps.action.abs() >= 1) & (mean * steps.action > 1))

    n_steps = n_fits * _GRADIENT_STEPS
    optimizer = th.optim.Adam([parameter for parameter in policy.parameters() if parameter.requires_grad], fused=True)
    for step in range(n_steps):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE / n_fits * rate_share(step, n_steps)
        miss = misses(_BATCH_SIZE)
        (miss.square() if codec.action.is_continuous else miss).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    miss = misses(_MEASURED_STEPS).detach()
    if not codec.action.is_continuous:
        return 1 - miss.neg().exp().mean().item()
    spreads = miss.square().mean(dim=0).sqrt()
    if isinstance(policy.action_dist, DiagGaussianDistribution):
        policy.log_std.data.copy_(spreads.clamp(min=LEAST_SPREAD).log())
    return spreads.mean().item()


class NearLog(ShapedSimulator):
    """
    Pessimism: it charges for the model's doubt, and for actions that the logged controller would not have taken.

    :param behaviour: A policy that imitates the log, and stays as it is
    :param scale: The size of a typical difference between rewards
    """

    def __init__(self, simulator: Simulator, behaviour: Any, codec: Codec, scale: float) -> None:
        super().__init__(simulator)
        self.behaviour, self.codec, self.scale = behaviour, codec, scale

    @th.no_grad()
    def shaped(
        self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor, reward: th.Tensor, terminated: th.Tensor
    ) -> th.Tensor:
        distribution, codec = self.behaviour.get_distribution(self.codec.obs.for_policy(state)), self.codec.action
        if codec.is_continuous:
            distances = (action - distribution.mode().clamp(-1, 1)).abs() / distribution.distribution.stddev
            excess = (distances - _VOUCHED_SPREADS).clamp(0, _VOUCHED_SPREADS).square().mean(dim=1)
        else:
            excess = distribution.log_prob(codec.from_vector(action).view(-1, *codec.shape)).exp() < _VOUCHED_CHANCE
        return reward - self.scale * excess

    def _step(self, state: th.Tensor, action: th.Tensor, outcome: Callable[..., tuple[th.Tensor, th.Tensor]]) -> Step:
        step = super()._step(state, action, outcome)
        return step._replace(reward=step.reward - self.scale * step.drift.clamp(max=1))
