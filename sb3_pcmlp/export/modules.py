"""A policy with its input and output scaling, as one module that can be traced."""

import copy
import warnings
from typing import Any

import torch as th
from torch import nn

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.policies import action_outputs

Observation = th.Tensor | dict[str, th.Tensor]


class PlainPolicy(nn.Module):
    """
    Holds its own copy of ``policy``, on the CPU.

    :param is_noisy: Whether actions are drawn from the policy's distribution, or are its mode
    :param takes_raw: Whether observations come without ``VecNormalize``'s normalisation
    :param dtype: What the scaling of observations is computed in. The networks are always float32.
    :param action_dtype: Likewise for continuous actions
    :param state_dtype: That of the ``state`` that is returned, if there is a history
    """

    offset: th.Tensor

    def __init__(
        self,
        policy: Any,
        *,
        is_noisy: bool,
        takes_raw: bool,
        dtype: th.dtype = th.float64,
        action_dtype: th.dtype = th.float64,
        state_dtype: th.dtype = th.float64,
    ) -> None:
        super().__init__()
        # The distribution and the optimiser hold the last update's graph and state, which cannot be copied or traced.
        self.policy = copy.deepcopy(policy, {id(policy.action_dist): None, id(policy.optimizer): None}).cpu()
        front = self.policy.front
        self.codec: Codec = front.codec
        self.is_noisy, self.takes_raw, self.has_wrapper = is_noisy, takes_raw, front.has_wrapper
        self.dtype, self.action_dtype, self.state_dtype = dtype, action_dtype, state_dtype
        # Rounding a large mean would shift every input. So it is subtracted in two parts: what `dtype` holds of it,
        # and the remainder.
        self.register_buffer("offset", front.scaler.mean.to(dtype, copy=True))
        front.scaler.mean -= self.offset
        front.to(dtype)
        self.eval().requires_grad_(False)

    def forward(self, obs: Observation) -> th.Tensor:
        return self.codec.action.to_env_tensor(self._act(self.rows(obs)), self.action_dtype)

    def step(self, rows: th.Tensor, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """From :meth:`rows` to the env's actions and the next ``state``, which here has no columns."""
        return self.codec.action.to_env_tensor(self._act(rows), self.action_dtype), state

    def rows(self, obs: Observation, *, clips: bool = True) -> th.Tensor:
        """
        Flat observations in the env's units, with an empty history.

        :param clips: Whether raw readings are clipped as ``VecNormalize`` would have
        """
        front, rows = self.policy.front, self.codec.obs.encode_tensor(obs, self.dtype)
        if not self.has_wrapper or (self.takes_raw and not clips):
            return self.codec.obs.widened(rows)
        return front.from_raw(rows) if self.takes_raw else front.in_env_units(rows)

    def standardised(self, rows: th.Tensor) -> th.Tensor:
        """The networks' input."""
        return self.policy.front.scaler(rows - self.offset)

    def _act(self, rows: th.Tensor) -> th.Tensor:
        """From whole flat observations to actions in policy form."""
        policy, codec = self.policy, self.codec
        outputs = action_outputs(policy, self.standardised(rows))
        if self.is_noisy and codec.action.is_continuous:
            outputs = outputs + policy.log_std.exp() * th.randn_like(outputs)
        elif self.is_noisy:
            # The largest logit plus Gumbel noise is a draw from the softmax.
            outputs = outputs - (-th.rand_like(outputs).log()).log()
        return codec.action.from_vector(outputs)


class PlainPolicyWithHistory(PlainPolicy):
    """Its ``state`` holds the last whole flat observation, the action vector, and a 1. All zeros start an episode."""

    @property
    def state_size(self) -> int:
        return self.codec.obs.size + self.codec.action.size + 1

    def forward(self, obs: Observation, state: th.Tensor | None = None) -> Any:
        codec = self.codec
        if state is None:
            warnings.warn(
                f"This policy acts on its last {codec.obs.history.length} steps. Without `state` it treats each call "
                "as the start of an episode, and may act much worse. Use `action, state = module(obs, state)` or "
                "`export_onnx`, or train with `history=0`.",
                stacklevel=2,
            )
            return super().forward(obs)
        return self.step(self.rows(obs), state)

    def step(self, rows: th.Tensor, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        codec = self.codec
        state, size = state.to(self.dtype), codec.obs.size
        last_rows, last_action, goes_on = state[:, :size], state[:, size:-1], state[:, -1:]
        rows = th.where(goes_on > 0, codec.obs.history.pushed(last_rows, last_action, rows), rows)
        action = codec.limited(rows, self._act(rows))
        next_state = th.cat([rows, codec.action.to_vector(action).to(rows), th.ones_like(goes_on)], dim=1)
        return codec.action.to_env_tensor(action, self.action_dtype), next_state.to(self.state_dtype)
