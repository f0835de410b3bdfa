"""One policy network for two problems: an extra input says whether the bonus is paid."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.distributions import Distribution
from torch import nn

from sb3_pcmlp.policies import action_outputs, first_layers, overridden_method


class BonusPolicy(nn.Module):
    """
    What TRPO trains. Its *inputs* are flat states with one more column, the *flag*, which is 1 if the bonus is paid.

    The flag's weights are kept outside the network. So that stays a plain SB3 policy, of any class, which acts for the
    task.
    """

    squash_output = False
    optimizer: th.optim.Optimizer
    #: As the network's ``value_scale``, for values with the bonus, which may be far larger. Zeros if there is none.
    bonus_value_scale: th.Tensor

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        # Upstream's TRPO tells the critic's parameters by the word "value" in their names.
        self.actor_flag_weights, self.value_flag_weights = (
            nn.Parameter(th.zeros_like(layer.bias)) for layer in first_layers(network)
        )
        self.register_buffer("bonus_value_scale", th.zeros(2, device=network.device))
        self.renew_optimizer()

    @property
    def flag_weights(self) -> tuple[nn.Parameter, nn.Parameter]:
        """For each of the network's first layers."""
        return self.actor_flag_weights, self.value_flag_weights

    def renew_optimizer(self) -> None:
        """The planner does so in each iteration, so that no optimiser state has to be saved."""
        self.optimizer = self.network.optimizer_class(self.parameters(), lr=0.0, **self.network.optimizer_kwargs)

    @contextmanager
    def _flagged(self, inputs: th.Tensor) -> Iterator[Any]:
        """Give the network's observations. During the block, its first layers get the flags too."""
        handles = [
            layer.register_forward_hook(
                lambda _layer, _inputs, outputs, w=weights: outputs.addcmul(_spread(inputs, outputs), w)
            )
            for layer, weights in zip(first_layers(self.network), self.flag_weights, strict=True)
        ]
        try:
            yield self.network.front.codec.obs.for_policy(inputs[:, :-1])
        finally:
            for handle in handles:
                handle.remove()

    def action_distribution(self, inputs: th.Tensor) -> Any:
        with self._flagged(inputs) as observations:
            return self.network.get_distribution(observations)

    def outputs(self, inputs: th.Tensor) -> th.Tensor:
        """The means of continuous actions, or the logits of discrete ones."""
        if not overridden_method(type(self.network)):
            with self._flagged(inputs):
                return action_outputs(self.network, inputs[:, :-1])
        distribution = self.action_distribution(inputs)
        if self.network.front.codec.action.is_continuous:
            return distribution.mode()
        parts = (
            distribution.distribution if isinstance(distribution.distribution, list) else [distribution.distribution]
        )
        return th.cat([part.logits for part in parts], dim=1)

    def values(self, inputs: th.Tensor) -> th.Tensor:
        """Those of the network's own value head, in the units of rewards."""
        mean, std = self.value_scales(inputs[:, -1])
        return self.predict_values(inputs).flatten() * std + mean

    def value_scales(self, flags: th.Tensor) -> tuple[th.Tensor, ...]:
        """For each flag, the mean and the standard deviation that the value head's output is measured in."""
        has_own = (flags > 0) & (self.bonus_value_scale[1] > 0)
        return th.where(has_own[:, None], self.bonus_value_scale, self.network.value_scale).unbind(1)

    @th.no_grad()
    def explorer(self) -> Any:
        """A plain copy of the network, which acts as it does when the bonus is paid."""
        network = detached_copy(self.network)
        for layer, weights in zip(first_layers(network), self.flag_weights, strict=True):
            layer.bias.add_(weights)
        return network

    # What sb3-contrib's TRPO asks of a policy.

    def forward(self, inputs: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        with self._flagged(inputs) as observations:
            return self.network(observations)

    def get_distribution(self, inputs: th.Tensor) -> Distribution:
        return self.action_distribution(inputs)

    def predict_values(self, inputs: th.Tensor) -> th.Tensor:
        with self._flagged(inputs) as observations:
            return self.network.predict_values(observations)

    def obs_to_tensor(self, inputs: np.ndarray) -> tuple[th.Tensor, bool]:
        return th.as_tensor(np.atleast_2d(inputs), device=self.network.device), inputs.ndim > 1

    def set_training_mode(self, mode: bool) -> None:
        self.network.set_training_mode(mode)


def _spread(inputs: th.Tensor, outputs: th.Tensor) -> th.Tensor:
    """The flags, shaped to broadcast over a layer's outputs."""
    return inputs[:, -1].view(-1, *[1] * (outputs.ndim - 1))


def with_flag(states: th.Tensor, flags: th.Tensor | float) -> th.Tensor:
    """The inputs for states of shape ``(..., B, size)``, with one flag for all or one for each of the ``B``."""
    return th.cat([states, th.as_tensor(flags).to(states).expand(states.shape[:-1])[..., None]], dim=-1)


def detached_copy(network: Any) -> Any:
    """It has a scaling of its own, so it goes on acting as it did. It shares the copy of ``VecNormalize``."""
    front = network.front
    shared = (front.codec, *front.codec.obs.encoders.values(), *front.buffers(recurse=False))
    # The last distribution may hold a graph, which cannot be copied.
    last = getattr(network.action_dist, "distribution", None)
    return copy.deepcopy(network, {id(part): part for part in shared} | {id(last): None})
