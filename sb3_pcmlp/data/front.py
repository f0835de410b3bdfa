"""From what ``predict`` is given to states, and from a policy's actions to the env's."""

import warnings
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.encoder import Scaler
from sb3_pcmlp.data.reservoir import Reservoir

# Clipped values arrive in float32.
_CLIP_ROUNDING = 1e-6


def _hidden_by_clipping(seen: Reservoir, mean: np.ndarray, std: np.ndarray, limit: np.ndarray) -> list[np.ndarray]:
    """The mean of the normalised real values below ``-limit``, and of those above ``limit``; the limit if none is."""
    steps, weights = seen.view()
    values, means = (steps.obs - mean) / std, []
    for sign in (-1, 1):
        shares = weights[:, None] * ((sign * values >= limit) & (limit > 0))
        totals = shares.sum(axis=0)
        means.append(np.divide((shares * values).sum(axis=0), totals, out=sign * limit, where=totals > 0))
        if len(columns := np.flatnonzero(((shares > 0) & (np.abs(values - means[-1]) > limit / 4)).any(axis=0))):
            warnings.warn(
                f"VecNormalize clips very different values in columns {columns.tolist()} of the observation, so "
                "`predict` cannot tell them apart. Give it `clip_obs=np.inf`, or remove it.",
                stacklevel=2,
            )
    return means


class Front(nn.Module):
    """
    Turns what ``predict`` is given into states. It keeps a copy of ``VecNormalize``'s statistics, to undo them.

    Planning never sees the wrapper's clipping. So a clipped value is read as the mean of the real ones that it hides.
    """

    wrapper_mean: th.Tensor
    wrapper_std: th.Tensor
    #: Rows: the limit, or 0 for none; and what its negative and its positive stand for, before clipping.
    wrapper_clip: th.Tensor

    def __init__(self, codec: Codec, scaler: Scaler) -> None:
        super().__init__()
        self.codec = codec
        self.scaler = scaler
        self.register_buffer("wrapper_mean", th.zeros(codec.obs.size, dtype=th.float64))
        self.register_buffer("wrapper_std", th.ones(codec.obs.size, dtype=th.float64))
        self._add_clipping()

    def _add_clipping(self) -> None:
        self.register_buffer("wrapper_clip", self.wrapper_mean.new_zeros(3, len(self.wrapper_mean)))
        self._copied: Any = None

    # 0.1.0 kept nothing of the clipping, in its pickled policies or in its state dicts.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "wrapper_clip" not in self._buffers:
            self._add_clipping()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        state_dict.setdefault(f"{prefix}wrapper_clip", self.wrapper_clip)
        self._copied = None
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(self, rows: np.ndarray | th.Tensor) -> th.Tensor:
        rows = th.as_tensor(rows, device=self.wrapper_std.device)
        limit, below, above = self.wrapper_clip.unbind()
        is_clipped = (rows.abs() - limit).abs() < _CLIP_ROUNDING * limit
        rows = th.where(is_clipped, th.where(rows < 0, below, above), rows)
        return self.scaler(rows * self.wrapper_std + self.wrapper_mean)

    def copy_statistics(self, wrapper: VecNormalize | None, seen: Reservoir | None = None) -> None:
        """:param seen: The real steps, which tell what clipped values stand for"""
        mean, std, limit = np.zeros(self.codec.obs.size), np.ones(self.codec.obs.size), np.zeros(self.codec.obs.size)
        if wrapper is not None and wrapper.norm_obs:
            for key, stats in (wrapper.obs_rms if isinstance(wrapper.obs_rms, dict) else {"": wrapper.obs_rms}).items():
                columns = self.codec.obs.fields[key].columns
                mean[columns], std[columns] = stats.mean.ravel(), np.sqrt(stats.var + wrapper.epsilon).ravel()
                limit[columns] = wrapper.clip_obs if np.isfinite(wrapper.clip_obs) else 0.0
        # `predict` calls this each time, and going through the steps is slow.
        source = np.stack([mean, std, limit]).tobytes(), seen and float(seen.weights.sum())
        if source != self._copied:
            self._copied = source
            hidden = [-limit, limit] if seen is None else _hidden_by_clipping(seen, mean, std, limit)
            self.wrapper_mean.copy_(th.as_tensor(mean))
            self.wrapper_std.copy_(th.as_tensor(std))
            self.wrapper_clip.copy_(th.as_tensor(np.stack([limit, *hidden])))

    def observe(self, observation: Any) -> tuple[th.Tensor, bool]:
        """The states of one observation or a batch, and whether it was a batch."""
        batch, batched = self.codec.obs.as_batch(observation)
        return self(self.codec.obs.encode(batch)), batched

    def env_action(self, actions: np.ndarray, batched: bool) -> np.ndarray:
        """Policy form to env form, for one action or a batch."""
        env_actions = self.codec.action.to_env(actions if batched else actions[None])
        return env_actions if batched else env_actions.squeeze(axis=0)
