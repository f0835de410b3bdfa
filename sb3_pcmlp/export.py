"""A policy as one plain module or one ONNX file, for deployment."""

import copy
import importlib.util
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel
from torch import nn

from sb3_pcmlp.core import files
from sb3_pcmlp.pcmlp import PCMLP

__all__ = ["export_onnx", "export_policy"]


class _PlainPolicy(nn.Module):
    def __init__(self, policy: Any, is_noisy: bool) -> None:
        super().__init__()
        self.policy, self.is_noisy = policy, is_noisy

    def forward(self, obs: th.Tensor | dict[str, th.Tensor]) -> th.Tensor:
        front = self.policy.front
        return front.codec.action.to_env_tensor(self._act(front.in_env_units(front.codec.obs.encode_tensor(obs))))

    def _act(self, rows: th.Tensor) -> th.Tensor:
        """From whole flat observations to actions in policy form."""
        policy, codec = self.policy, self.policy.front.codec
        observation = codec.obs.for_policy(policy.front.scaler(rows))
        # SB3's distributions check their arguments, which cannot be traced. They are simple to do without.
        features = BaseModel.extract_features(policy, observation, policy.pi_features_extractor)
        outputs = policy.action_net(policy.mlp_extractor.forward_actor(features))
        if self.is_noisy and codec.action.is_continuous:
            outputs = outputs + policy.log_std.exp() * th.randn_like(outputs)
        elif self.is_noisy:
            # The largest logit plus Gumbel noise is a draw from the softmax.
            outputs = outputs - (-th.rand_like(outputs).log()).log()
        return codec.action.from_vector(outputs)


class _PlainPolicyWithHistory(_PlainPolicy):
    """Its ``state`` holds the last whole flat observation, the action vector, and a 1. All zeros start an episode."""

    @property
    def state_size(self) -> int:
        return self.policy.front.codec.obs.size + self.policy.front.codec.action.size + 1

    def forward(self, obs: th.Tensor | dict[str, th.Tensor], state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:  # type: ignore[override]
        front, codec = self.policy.front, self.policy.front.codec
        rows = front.in_env_units(codec.obs.encode_tensor(obs))
        last_rows, last_action, goes_on = state.double().split([codec.obs.size, codec.action.size, 1], dim=1)
        rows = th.where(goes_on > 0, codec.obs.history.pushed(last_rows, last_action, rows), rows)
        action = self._act(rows)
        next_state = th.cat([rows, codec.action.to_vector(action).double(), th.ones_like(goes_on)], dim=1)
        return codec.action.to_env_tensor(action), next_state


def export_policy(model: PCMLP) -> nn.Module:
    """
    A module on the CPU that equals ``model.predict(obs, deterministic=True)``, normalisation and scaling included.

    It takes a batch of observations as a tensor, or a dict of them, and passes through ``torch.export`` and ONNX.
    If the agent has a history, it is ``action, state = module(obs, state)``, and an episode starts with
    ``torch.zeros(batch, module.state_size)``.
    """
    return _plain(model, explore=False)


def export_onnx(model: PCMLP, path: str | os.PathLike, *, explore: bool = False) -> None:
    """
    Write one ONNX file that equals ``model.predict(obs, deterministic=True)`` on a batch of any size.

    Its input is named ``obs``, or it has one for each key of a Dict. Its output is named ``action``, so a
    key of that name becomes ``obs.action``. If the agent has a history, there is also a float64 input ``state``, which
    is all zeros at an episode's start, and after that the last step's output ``next_state``.

    :param explore: Write the current explorer instead, which draws its actions at random as collection does. It does
        not check them against ``constraint_fn``.
    """
    if importlib.util.find_spec("onnxscript") is None:
        raise ModuleNotFoundError("export_onnx needs the 'onnx' extra: pip install 'PATH/TO/sb3_pcmlp[onnx]'")
    module, codec = _plain(model, explore), model.world_model.codec.obs
    # The exporter would take a batch of one for a constant.
    example = {key: th.as_tensor(np.zeros((2, *f.shape), f.space.dtype)) for key, f in codec.fields.items()}
    batch = th.export.Dim("batch")
    memory = {"state": th.zeros(2, module.state_size).double()} if isinstance(module, _PlainPolicyWithHistory) else {}
    outputs = ["action", *(f"next_{name}" for name in memory)]
    inputs = [f"obs.{key}" if key in (*outputs, *memory) else key for key in example] if codec.is_dict else ["obs"]
    program = th.onnx.export(
        module,
        kwargs={"obs": codec.join(example)} | memory,
        input_names=[*inputs, *memory],
        output_names=outputs,
        dynamic_shapes={"obs": codec.join({key: {0: batch} for key in example})}
        | {name: {0: batch} for name in memory},
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    files.save_atomically(Path(path), None, lambda file: file.write(program.model_proto.SerializeToString()))


def _plain(model: PCMLP, explore: bool) -> nn.Module:
    policy = getattr(model._planner, "explorer", None) if explore else model.policy
    if not isinstance(policy, ActorCriticPolicy):
        raise ValueError("A shooting planner has no policy network to export. Use planner='trpo'.")
    for name in ("get_distribution", "_get_action_dist_from_latent", "_predict"):
        if getattr(type(policy), name) is not getattr(ActorCriticPolicy, name):
            raise ValueError(f"The policy class overrides `{name}`, which the export would ignore. Export it by hand.")
    model._copy_wrapper_statistics()
    # The distribution and the optimiser hold the last update's graph and state, which cannot be copied or traced.
    clone = copy.deepcopy(policy, {id(policy.action_dist): None, id(policy.optimizer): None})
    plain_class = _PlainPolicyWithHistory if model.settings.history else _PlainPolicy
    return plain_class(clone, is_noisy=explore).cpu().eval().requires_grad_(False)
