"""From what ``predict`` is given to states, and from a policy's actions to the env's."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.scaler import Scaler
from sb3_pcmlp.data.reservoir import Reservoir

#: What a policy carries from one step to the next, as in the ``state`` of ``predict``.
Memory = tuple[np.ndarray, ...] | None

# Clipped values arrive in float32.
_CLIP_ROUNDING = 1e-6


def _hidden_by_clipping(seen: Reservoir, mean: np.ndarray, std: np.ndarray, limit: np.ndarray) -> list[np.ndarray]:
    """The mean of the normalised real values below ``-limit``, and of those above ``limit``; the limit if none is."""
    steps, weights = seen.view()
    values, means = (steps.obs[:, : len(mean)] - mean) / std, []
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


class PolicyInput(NamedTuple):
    """What a policy is given for one call of ``predict``."""

    states: th.Tensor
    batched: bool
    #: Whole flat observations in the env's units.
    rows: th.Tensor
    #: The policy's own part of the memory, without the history.
    memory: Memory


def recalled(
    codec: Codec, rows: th.Tensor, memory: Memory, episode_start: np.ndarray | None
) -> tuple[th.Tensor, Memory]:
    """Whole rows with the past that is last in ``memory``, and the rest of that."""
    if memory is None or (episode_start is not None and np.all(episode_start)):
        return rows, None
    if not codec.obs.history.length:
        return rows, memory
    if len(memory[0]) != len(rows):
        raise ValueError("`state` is not what the last call returned for these envs. Pass that, or None after a reset.")
    if len(memory) < 2 or np.shape(memory[-2]) != rows.shape:
        # The history has grown since that call. A limit on the change of action still needs the last one.
        if len(memory) < 2 or codec.obs.layout.max_change is None:
            return rows, None
        memory = codec.obs.widened(th.as_tensor(memory[-2])).numpy(), memory[-1]
    pushed = codec.obs.history.pushed(th.as_tensor(memory[-2]).to(rows), th.as_tensor(memory[-1]).to(rows), rows)
    if episode_start is not None:
        pushed = th.where(
            th.as_tensor(np.asarray(episode_start, dtype=bool), device=rows.device).view(-1, 1), rows, pushed
        )
    return pushed, tuple(memory[:-2]) or None


def remembered(codec: Codec, rows: th.Tensor, actions: th.Tensor, memory: Memory) -> Memory:
    """:param actions: In policy form"""
    if not codec.obs.history.length:
        return memory
    return *(memory or ()), rows.cpu().numpy(), codec.action.to_vector(actions).cpu().numpy()


class ObservationAdapter(nn.Module):
    """
    Turns what ``predict`` is given into states. It keeps a copy of ``VecNormalize``'s statistics, to undo them.

    Planning never sees the wrapper's clipping. So a clipped value is read as the mean of the real ones that it hides.
    """

    wrapper_mean: th.Tensor
    wrapper_std: th.Tensor
    #: Rows: the limit, or 0 for none; and what its negative and its positive stand for, before clipping.
    wrapper_clip: th.Tensor
    #: Whether the agent keeps more than a history in its ``state``, and needs it back.
    has_memory = False
    _had_no_state = False
    #: The ``state`` that was last returned to a caller who gave none.
    _dropped: Memory = None

    def __init__(self, codec: Codec, scaler: Scaler) -> None:
        super().__init__()
        self.codec = codec
        self.scaler = scaler
        if codec.obs.encoders:
            # As submodules they are saved and moved with the policy.
            self.encoders = nn.ModuleList(codec.obs.encoders.values())
        self.register_buffer("wrapper_mean", th.zeros(codec.obs.n_read, dtype=th.float64))
        self.register_buffer("wrapper_std", th.ones(codec.obs.n_read, dtype=th.float64))
        self.register_buffer("wrapper_clip", self.wrapper_mean.new_zeros(3, len(self.wrapper_mean)))
        self._copied: Any = None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self._copied = None
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(self, rows: np.ndarray | th.Tensor) -> th.Tensor:
        return self.scaler(self.in_env_units(rows))

    def in_env_units(self, rows: np.ndarray | th.Tensor) -> th.Tensor:
        """Whole rows with no past, from flat observations as the wrapper shows them."""
        rows = th.as_tensor(rows, device=self.wrapper_std.device)[:, : len(self.wrapper_std)]
        limit, below, above = self.wrapper_clip.unbind()
        is_clipped = (rows.abs() - limit).abs() < _CLIP_ROUNDING * limit
        rows = th.where(is_clipped, th.where(rows < 0, below, above), rows)
        return self.codec.obs.widened(rows * self.wrapper_std + self.wrapper_mean)

    @property
    def has_wrapper(self) -> bool:
        """Whether ``predict`` expects observations that ``VecNormalize`` has normalised."""
        return bool(self.wrapper_mean.any() or (self.wrapper_std != 1).any())

    def from_raw(self, rows: th.Tensor) -> th.Tensor:
        """:meth:`in_env_units` for flat observations that have not passed the wrapper. It would have clipped them."""
        limit, below, above = self.wrapper_clip.unbind()
        mean, std = self.wrapper_mean, self.wrapper_std
        is_clipped = ((rows - mean).abs() >= limit * std) & (limit > 0)
        hidden = th.where(rows < mean, below * std + mean, above * std + mean)
        return self.codec.obs.widened(th.where(is_clipped, hidden, rows))

    def copy_statistics(self, wrapper: VecNormalize | None, seen: Reservoir | None = None) -> None:
        """:param seen: The real steps, which tell what clipped values stand for"""
        size = self.codec.obs.n_read
        mean, std, limit = np.zeros(size), np.ones(size), np.zeros(size)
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
        if isinstance(observation, PolicyInput):
            return observation[:2]
        rows, batched = self.checked_rows(observation)
        return self.scaler(rows), batched

    def checked_rows(self, observation: Any) -> tuple[th.Tensor, bool]:
        """:meth:`observe`, with flat observations in the env's units in place of states."""
        batch, batched = self.codec.obs.as_batch(observation)
        self.codec.obs.refuse_non_finite(batch)
        return self.in_env_units(self.codec.obs.encode(batch)), batched

    def recall(self, observation: Any, memory: Memory, episode_start: np.ndarray | None) -> PolicyInput:
        """:meth:`observe`, with the past that ``predict``'s ``state`` carries."""
        if isinstance(observation, PolicyInput):
            return observation
        rows, batched = self.checked_rows(observation)
        if self.codec.obs.history.length or self.has_memory:
            memory = self._recovered(memory, episode_start, len(rows))
        rows, memory = recalled(self.codec, rows, memory, episode_start)
        return PolicyInput(self.scaler(rows), batched, rows, memory)

    def remember(self, inputs: PolicyInput, env_actions: np.ndarray, memory: Memory) -> Memory:
        """The ``state`` to return: the policy's own ``memory``, followed by what history needs."""
        if not self.codec.obs.history.length:
            return memory
        actions = self.codec.action.from_env(env_actions if inputs.batched else env_actions[None])
        return remembered(self.codec, inputs.rows, th.as_tensor(actions), memory)

    def _recovered(self, memory: Memory, episode_start: np.ndarray | None, n_rows: int) -> Memory:
        """A caller who drops ``state`` but says that episodes go on, as sb3-contrib's evaluation does, gets it back."""
        # Without `episode_start`, one call with no state may be an episode's first.
        is_mid_episode = self._had_no_state if episode_start is None else not np.all(episode_start)
        self._had_no_state = memory is None
        if memory is not None or not is_mid_episode:
            return memory
        remedy = "Pass it back in, `action, state = model.predict(obs, state)`, or say `episode_start=True`."
        if self.codec.obs.layout.max_change is not None:
            # The last call may have been for another machine.
            self._had_no_state = False
            raise ValueError(f"`max_action_change` needs the last action, which is in `state`. {remedy}")
        if episode_start is not None and self._dropped and len(self._dropped[0]) == n_rows:
            return self._dropped
        warnings.warn(
            f"This agent acts on its last steps too, and treats each call without `state` as the start of an episode. "
            f"{remedy}",
            stacklevel=5,
        )
        return None

    def finish(self, inputs: PolicyInput, actions: np.ndarray, memory: Memory) -> tuple[np.ndarray, Memory]:
        """What ``predict`` returns, from actions in policy form: within ``max_action_change``, and with the state."""
        if self.codec.obs.layout.max_change is not None:
            limited = self.codec.limited(inputs.rows.cpu(), th.as_tensor(actions).reshape(len(inputs.rows), -1)).numpy()
            actions = limited if inputs.batched else limited[0]
        env_actions = self.env_action(actions, inputs.batched)
        state = self.remember(inputs, env_actions, memory)
        self._dropped = state if self._had_no_state else None
        return env_actions, state

    def env_action(self, actions: np.ndarray, batched: bool) -> np.ndarray:
        """Policy form to env form, for one action or a batch."""
        env_actions = self.codec.action.to_env(actions if batched else actions[None])
        return env_actions if batched else env_actions.squeeze(axis=0)
