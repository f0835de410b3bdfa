"""A simulator that keeps planning near what a log has shown."""

from typing import Any

import torch as th

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.interfaces import Simulator, Step
from sb3_pcmlp.world_model.shaping import ShapedSimulator

# The log supports actions within this many spreads of its own, or at least this likely. Others cost reward scales.
_SUPPORTED_SPREADS, _SUPPORTED_PROBABILITY = 2.0, 0.02


class NearLog(ShapedSimulator):
    """
    Pessimism: it charges for the model's doubt, and for actions that the logged controller would not have taken.

    :param behaviour: A policy that imitates the log, and stays as it is
    :param scale: The size of a typical difference between rewards
    """

    def __init__(self, simulator: Simulator, behaviour: Any, codec: Codec, scale: float) -> None:
        super().__init__(simulator)
        self.behaviour, self.codec, self.scale = behaviour, codec, scale

    def shaped(
        self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor, reward: th.Tensor, terminated: th.Tensor
    ) -> th.Tensor:
        distribution, codec = self.behaviour.get_distribution(self.codec.obs.for_policy(state)), self.codec.action
        if codec.is_continuous:
            distances = (action - distribution.mode().clamp(-1, 1)).abs() / distribution.distribution.stddev
            excess = (distances - _SUPPORTED_SPREADS).clamp(0, _SUPPORTED_SPREADS).square().mean(dim=1)
        else:
            excess = (
                distribution.log_prob(codec.from_vector(action).view(-1, *codec.shape)).exp() < _SUPPORTED_PROBABILITY
            )
        return reward - self.scale * excess

    def draw(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return self.advance(state, action)

    def _step(self, *arguments: Any) -> Step:
        step = super()._step(*arguments)
        return step._replace(reward=step.reward - self.scale * step.drift.detach().clamp(max=1))
