"""The Fisher-vector product of a plain MLP policy, in one pass forwards and one backwards."""

from typing import Any

import torch as th
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_pcmlp.planners.trpo.bonus_policy import BonusPolicy
from sb3_pcmlp.policies import overridden_method

_ELEMENTWISE = (nn.ReLU, nn.Tanh, nn.SiLU, nn.ELU, nn.GELU, nn.LeakyReLU, nn.Hardtanh)


def is_plain_mlp(network: Any, distribution: Any) -> bool:
    """Whether the actor is just linear layers and elementwise activations, under a Gaussian or a softmax."""
    if type(network.mlp_extractor) is not MlpExtractor or any(True for _ in network.pi_features_extractor.parameters()):
        return False
    layers = [*network.mlp_extractor.policy_net, network.action_net]
    return (
        not overridden_method(type(network))
        and type(distribution) in (DiagGaussianDistribution, CategoricalDistribution)
        and all(type(layer) is nn.Linear and layer.bias is not None for layer in layers[::2])
        and all(type(layer) in _ELEMENTWISE and not getattr(layer, "inplace", False) for layer in layers[1::2])
        and all(parameter.requires_grad for parameter in network.parameters())
    )


class MlpFisher:
    """
    ``v -> Jᵀ M J v``, where ``J`` is the Jacobian of the network's outputs and ``M`` the distribution's Fisher.

    :param distribution: The policy's, at these inputs
    :param learns_noise: Whether a Gaussian's ``log_std`` is among the parameters
    """

    def __init__(self, policy: BonusPolicy, inputs: th.Tensor, distribution: Any, *, learns_noise: bool) -> None:
        network, self._flags = policy.network, inputs[:, -1]
        layers: list[Any] = [*network.mlp_extractor.policy_net, network.action_net]
        self._linears: list[nn.Linear] = layers[::2]
        self._inputs: list[th.Tensor] = []
        self._slopes: list[th.Tensor] = []
        observations = network.front.codec.obs.for_policy(inputs[:, :-1])
        hidden = BaseModel.extract_features(network, observations, network.pi_features_extractor)
        for linear, activation in zip(self._linears, layers[1::2], strict=False):
            before = linear(hidden) if self._inputs else linear(hidden).addr(self._flags, policy.actor_flag_weights)
            self._inputs.append(hidden.detach())
            hidden = activation(before)
            self._slopes.append(th.autograd.grad(hidden.sum(), before)[0])
        self._inputs.append(hidden.detach())
        self._is_gaussian = isinstance(distribution, DiagGaussianDistribution)
        self._has_noise = self._is_gaussian and learns_noise
        self.parameters: list[Any] = [
            policy.actor_flag_weights,
            *(parameter for linear in self._linears for parameter in (linear.weight, linear.bias)),
            *([network.log_std] if self._has_noise else []),
        ]
        inner = distribution.distribution
        self._curvature = (inner.scale[0] ** -2 if self._is_gaussian else inner.probs).detach()

    @th.no_grad()
    def __call__(self, vector: th.Tensor) -> th.Tensor:
        of_flags, *pieces = vector.split([parameter.numel() for parameter in self.parameters])
        tangent = vector
        for index, (linear, inputs) in enumerate(zip(self._linears, self._inputs, strict=True)):
            direct = th.addmm(pieces[2 * index + 1], inputs, pieces[2 * index].view_as(linear.weight).T)
            if index:
                tangent = direct.addmm_(tangent.mul_(self._slopes[index - 1]), linear.weight.T)
            else:
                tangent = direct.addr_(self._flags, of_flags)
        if not self._is_gaussian:
            tangent = tangent - (self._curvature * tangent).sum(dim=1, keepdim=True)
        gradient = tangent * self._curvature / len(tangent)
        products = [2 * pieces[-1]] if self._has_noise else []
        for index in reversed(range(len(self._linears))):
            products += [gradient.sum(dim=0), (gradient.T @ self._inputs[index]).ravel()]
            if index:
                gradient = (gradient @ self._linears[index].weight).mul_(self._slopes[index - 1])
        products.append(self._flags @ gradient)
        # SB3 averages a Gaussian's KL over the action's dimensions.
        return th.cat(products[::-1]) / (len(self._curvature) if self._is_gaussian else 1)
