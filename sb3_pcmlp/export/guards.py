"""An exported policy that refuses readings which it knows nothing about."""

import math

import numpy as np
import torch as th
from torch import nn

from sb3_pcmlp.export.modules import Observation, PlainPolicy, PlainPolicyWithHistory

# In widths of a column's range in the real steps: how far outside it a reading may lie.
_ROOM = 0.5
# As a share of its size, for a column that has never moved.
_ROUNDING = 1e-5


class Guarded(nn.Module):
    """
    ``action, state, ok = module(obs, state)``. Where ``ok`` is false, the last action and the state are held.

    Its ``state`` is the policy's own, the last action, and a 1. At an episode's start there is no action to hold, so
    the mean of the real steps stands in for each bad value.

    :param seen: The flat observations of the real steps
    """

    low: th.Tensor
    high: th.Tensor

    def __init__(self, policy: PlainPolicy, seen: np.ndarray) -> None:
        super().__init__()
        self.policy, self.codec, self.state_dtype = policy, policy.codec, policy.state_dtype
        seen = seen[:, : self.codec.obs.n_read]
        room = _ROOM * np.ptp(seen, axis=0) + _ROUNDING * np.abs(seen).max(axis=0)
        self.register_buffer("low", th.as_tensor(seen.min(axis=0) - room).to(policy.dtype))
        self.register_buffer("high", th.as_tensor(seen.max(axis=0) + room).to(policy.dtype))
        self._own_size = policy.state_size if isinstance(policy, PlainPolicyWithHistory) else 0
        self.state_size = self._own_size + math.prod(self.codec.action.shape) + 1
        self.eval()

    def forward(
        self, obs: Observation, state: th.Tensor, action_masks: th.Tensor | None = None
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        policy = self.policy
        n_read, size, state = self.codec.obs.n_read, self._own_size, state.to(self.state_dtype)
        readings = policy.rows(obs, is_verbatim=True)[:, :n_read]
        # NaN fails both comparisons.
        is_usual = (readings >= self.low) & (readings <= self.high)
        ok = (~is_usual).float().sum(dim=1, keepdim=True) < 0.5
        for field in self.codec.obs.fields.values():
            # A value outside a category's range sets none of its columns.
            if field.categories is not None:
                ok = ok & (readings[:, field.columns].sum(dim=1, keepdim=True) > len(field.categories[0]) - 0.5)
        rows = self.codec.obs.widened(th.where(is_usual, policy.rows(obs)[:, :n_read], policy.offset[:n_read]))
        action, own = policy.step(rows, state[:, :size], action_masks)
        flat = action.reshape(-1, self.state_size - size - 1).to(self.state_dtype)
        is_held = ~ok & (state[:, -1:] > 0)
        state = th.where(is_held, state, th.cat([own, flat, th.ones_like(flat[:, :1])], dim=1))
        return state[:, size:-1].reshape(-1, *self.codec.action.shape).to(action.dtype), state, ok[:, 0]
