"""A policy with its input and output scaling, as one module that can be traced."""

import copy
import warnings
from typing import Any

import torch as th
from torch import nn

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.error_codes import HUGE
from sb3_pcmlp.extensions.masks.legality import Legality, legal_by_scores
from sb3_pcmlp.extensions.masks.policies import LogitMask
from sb3_pcmlp.policies import IMPOSSIBLE, action_outputs

Observation = th.Tensor | dict[str, th.Tensor]


class PlainPolicy(nn.Module):
    """
    Holds its own copy of ``policy``, on the CPU.

    :param is_noisy: Whether actions are drawn from the policy's distribution, or are its mode
    :param takes_raw: Whether observations come without ``VecNormalize``'s normalisation
    :param legality: The agent's, if it acts under masks. The module then takes ``action_masks`` too.
    :param dtype: What the scaling of observations is computed in. The networks are always float32.
    :param action_dtype: Likewise for continuous actions
    :param state_dtype: That of the ``state`` that is returned, if there is a history
    """

    offset: th.Tensor
    takes_masks = False

    def __init__(
        self,
        policy: Any,
        *,
        is_noisy: bool,
        takes_raw: bool,
        legality: Legality | None = None,
        dtype: th.dtype = th.float64,
        action_dtype: th.dtype = th.float64,
        state_dtype: th.dtype = th.float64,
    ) -> None:
        super().__init__()
        # The distribution and the optimiser hold the last update's graph and state, which cannot be copied or traced.
        dropped = [policy.action_dist, policy.optimizer, *filter(None, [legality, policy.owner])]
        self.policy = copy.deepcopy(policy, {id(part): None for part in dropped}).cpu()
        LogitMask.remove_from(self.policy)
        if legality:
            self.takes_masks = True
            is_learned = legality.is_fitted and legality.function is None
            self.classifier = copy.deepcopy(legality.net).cpu() if is_learned else None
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

    def forward(self, obs: Observation, action_masks: th.Tensor | None = None) -> th.Tensor:
        return self.codec.action.to_env_tensor(self._act(self.rows(obs), action_masks), self.action_dtype)

    def step(self, rows: th.Tensor, state: th.Tensor, masks: th.Tensor | None) -> tuple[th.Tensor, th.Tensor]:
        """From :meth:`rows` to the env's actions and the next ``state``, which here has no columns."""
        return self.codec.action.to_env_tensor(self._act(rows, masks), self.action_dtype), state

    def rows(self, obs: Observation, *, is_verbatim: bool = False) -> th.Tensor:
        """
        Flat observations in the env's units, with an empty history.

        :param is_verbatim: If False, raw readings are clipped as ``VecNormalize`` would have, and the mean of the real
            steps stands in for any that is not finite
        """
        front, rows = self.policy.front, self.codec.obs.encode_tensor(obs, self.dtype)
        if self.has_wrapper and not (self.takes_raw and is_verbatim):
            rows = (front.from_raw if self.takes_raw else front.in_env_units)(rows)[:, : self.codec.obs.n_read]
        if not is_verbatim:
            # A file cannot raise as `predict` does. NaN fails the comparison.
            rows = th.where(rows.abs() < HUGE, rows, self.offset[: self.codec.obs.n_read])
        return self.codec.obs.widened(rows)

    def standardised(self, rows: th.Tensor) -> th.Tensor:
        """The networks' input."""
        return self.policy.front.scaler(rows - self.offset)

    def _act(self, rows: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
        """From whole flat observations to actions in policy form."""
        policy, codec = self.policy, self.codec
        outputs = action_outputs(policy, self.standardised(rows))
        if self.is_noisy and codec.action.is_continuous:
            outputs = outputs + policy.log_std.exp() * th.randn_like(outputs)
        elif self.is_noisy:
            # The largest logit plus Gumbel noise is a draw from the softmax.
            outputs = outputs - (-th.rand_like(outputs).log()).log()
        if self.takes_masks:
            outputs = outputs + IMPOSSIBLE * (1 - self._legal(rows, masks))
        return codec.action.from_vector(outputs)

    def _legal(self, rows: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
        if self.classifier is None:
            if masks is None:
                raise ValueError("This policy needs `action_masks`, since an `action_mask_fn` cannot be exported.")
            return masks.float()
        scores = self.classifier(self.standardised(rows)[:, : self.codec.obs.n_read])[0]
        learned = legal_by_scores(scores, self.codec.action).float()
        return learned if masks is None else th.where(masks.float().sum(1, keepdim=True) > 0, masks.float(), learned)


class PlainPolicyWithHistory(PlainPolicy):
    """Its ``state`` holds the last whole flat observation, the action vector, and a 1. All zeros start an episode."""

    @property
    def state_size(self) -> int:
        return self.codec.obs.size + self.codec.action.size + 1

    def forward(self, obs: Observation, state: th.Tensor | None = None, action_masks: th.Tensor | None = None) -> Any:  # type: ignore[override]
        codec = self.codec
        if state is None:
            warnings.warn(
                f"This policy acts on its last {codec.obs.history.length} steps. Without `state` it treats each call "
                "as the start of an episode, and may act much worse. Use `action, state = module(obs, state)` or "
                "`export_onnx`, or train with `history=0`.",
                stacklevel=2,
            )
            return super().forward(obs, action_masks)
        return self.step(self.rows(obs), state, action_masks)

    def step(self, rows: th.Tensor, state: th.Tensor, masks: th.Tensor | None) -> tuple[th.Tensor, th.Tensor]:
        codec = self.codec
        state, size = state.to(self.dtype), codec.obs.size
        last_rows, last_action, goes_on = state[:, :size], state[:, size:-1], state[:, -1:]
        rows = th.where(goes_on > 0, codec.obs.history.pushed(last_rows, last_action, rows), rows)
        action = codec.limited(rows, self._act(rows, masks))
        next_state = th.cat([rows, codec.action.to_vector(action).to(rows), th.ones_like(goes_on)], dim=1)
        return codec.action.to_env_tensor(action, self.action_dtype), next_state.to(self.state_dtype)
