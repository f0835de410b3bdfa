"""The task policy as one plain module, for deployment."""

import copy
from typing import Any

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel
from torch import nn

from sb3_pcmlp.pcmlp import PCMLP

__all__ = ["export_policy"]


class _DeterministicPolicy(nn.Module):
    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, obs: th.Tensor | dict[str, th.Tensor]) -> th.Tensor:
        policy, codec = self.policy, self.policy.front.codec
        observation = codec.obs.for_policy(policy.front(codec.obs.encode_tensor(obs)))
        # SB3's distributions check their arguments, which cannot be traced. Their mode is all that is needed.
        features = BaseModel.extract_features(policy, observation, policy.pi_features_extractor)
        outputs = policy.action_net(policy.mlp_extractor.forward_actor(features))
        return codec.action.to_env_tensor(codec.action.from_vector(outputs))


def export_policy(model: PCMLP) -> nn.Module:
    """
    A module on the CPU that equals ``model.predict(obs, deterministic=True)``, normalisation and scaling included.

    It takes a batch of observations as a tensor, or a dict of them, and passes through ``torch.export`` and ONNX.
    """
    policy = model.policy
    if not isinstance(policy, ActorCriticPolicy):
        raise ValueError("A shooting planner has no policy network to export. Use planner='trpo'.")
    for name in ("get_distribution", "_get_action_dist_from_latent", "_predict"):
        if getattr(type(policy), name) is not getattr(ActorCriticPolicy, name):
            raise ValueError(f"The policy class overrides `{name}`, which the export would ignore. Export it by hand.")
    model._copy_wrapper_statistics()
    # The distribution and the optimiser hold the last update's graph and state, which cannot be copied or traced.
    clone = copy.deepcopy(policy, {id(policy.action_dist): None, id(policy.optimizer): None})
    return _DeterministicPolicy(clone).cpu().eval().requires_grad_(False)
