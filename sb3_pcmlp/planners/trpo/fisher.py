"""The Fisher-vector product of a plain MLP policy, in one pass forwards and one backwards."""

from typing import Any

import torch as th
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

_ELEMENTWISE = (nn.ReLU, nn.Tanh, nn.SiLU, nn.ELU, nn.GELU, nn.LeakyReLU, nn.Hardtanh)
_UNCHANGED_METHODS = ("get_distribution", "_get_action_dist_from_latent")


def is_plain_mlp(policy: ActorCriticPolicy) -> bool:
    """Whether the actor is just linear layers and elementwise activations, under a Gaussian or a softmax."""
    if type(policy.mlp_extractor) is not MlpExtractor or any(True for _ in policy.pi_features_extractor.parameters()):
        return False
    layers = [*policy.mlp_extractor.policy_net, policy.action_net]
    return (
        all(getattr(type(policy), name) is getattr(ActorCriticPolicy, name) for name in _UNCHANGED_METHODS)
        and type(policy.action_dist) in (DiagGaussianDistribution, CategoricalDistribution)
        and all(type(layer) is nn.Linear and layer.bias is not None for layer in layers[::2])
        and all(type(layer) in _ELEMENTWISE and not getattr(layer, "inplace", False) for layer in layers[1::2])
        and all(parameter.requires_grad for parameter in policy.parameters())
    )


class MlpFisher:
    """``v -> Jᵀ M J v``, where ``J`` is the Jacobian of the network's outputs and ``M`` the distribution's Fisher."""

    def __init__(self, policy: ActorCriticPolicy, observations: Any) -> None:
        layers: list[Any] = [*policy.mlp_extractor.policy_net, policy.action_net]
        self._linears: list[nn.Linear] = layers[::2]
        self._inputs: list[th.Tensor] = []
        self._slopes: list[th.Tensor] = []
        hidden = BaseModel.extract_features(policy, observations, policy.pi_features_extractor)
        for linear, activation in zip(self._linears, layers[1::2], strict=False):
            self._inputs.append(hidden.detach())
            before = linear(hidden)
            hidden = activation(before)
            self._slopes.append(th.autograd.grad(hidden.sum(), before)[0])
        self._inputs.append(hidden.detach())
        self.parameters: list[Any] = [
            parameter for linear in self._linears for parameter in (linear.weight, linear.bias)
        ]
        self._is_gaussian = isinstance(policy.action_dist, DiagGaussianDistribution)
        with th.no_grad():
            if self._is_gaussian:
                self.parameters.append(policy.log_std)
                self._curvature = th.exp(-2 * policy.log_std)
            else:
                self._curvature = policy.action_net(hidden).softmax(dim=1)

    @th.no_grad()
    def __call__(self, vector: th.Tensor) -> th.Tensor:
        pieces = vector.split([parameter.numel() for parameter in self.parameters])
        tangent = vector
        for index, (linear, inputs) in enumerate(zip(self._linears, self._inputs, strict=True)):
            direct = th.addmm(pieces[2 * index + 1], inputs, pieces[2 * index].view_as(linear.weight).T)
            tangent = direct.addmm_(tangent.mul_(self._slopes[index - 1]), linear.weight.T) if index else direct
        if not self._is_gaussian:
            tangent = tangent - (self._curvature * tangent).sum(dim=1, keepdim=True)
        gradient = tangent * self._curvature / len(tangent)
        products = [2 * pieces[-1]] if self._is_gaussian else []
        for index in reversed(range(len(self._linears))):
            products += [gradient.sum(dim=0), (gradient.T @ self._inputs[index]).ravel()]
            if index:
                gradient = (gradient @ self._linears[index].weight).mul_(self._slopes[index - 1])
        # SB3 averages a Gaussian's KL over the action's dimensions.
        return th.cat(products[::-1]) / (len(self._curvature) if self._is_gaussian else 1)
