"""The one module that knows the layout of SB3's replay buffer: arrays of ``(time, env, ...)`` in a ring."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch as th
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.her import HerReplayBuffer

from sb3_pcmlp.core import checks
from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.data import transitions
from sb3_pcmlp.data.transitions import Transitions

# A sample takes stretches of this many steps, which the L-step loss can follow.
_BLOCK_LENGTH = 16
# Much data is flattened this many values at a time, which keeps all the copies of a chunk near 100 MB.
_CHUNK_VALUES = 2**20
_ARRAY_NAMES = "observations", "actions", "rewards", "next_observations", "dones", "timeouts"


class RawSteps(NamedTuple):
    """Steps as a buffer holds them: observations in env form and actions in policy form."""

    obs: Any
    action: np.ndarray
    reward: np.ndarray
    next_obs: Any
    done: np.ndarray
    timeout: np.ndarray

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "RawSteps":
        fields = ({key: function(a) for key, a in f.items()} if isinstance(f, dict) else function(f) for f in self)
        return RawSteps._make(fields)

    def encode(self, codec: Codec) -> Transitions:
        """Flatten the steps, linking each to the next row if that starts where it ends. They get no history yet."""
        done = self.done > 0
        terminated, first = done & (self.timeout == 0), np.append(True, done[:-1])[: len(done)]
        steps = transitions.encode(codec, self.obs, self.action, self.reward, self.next_obs, terminated, first)
        # Comparing observations also finds the gaps that nothing marks, such as a reset between two `learn` calls.
        steps.continues[:-1] = ~done[:-1] & (steps.next_obs[:-1] == steps.obs[1:]).all(axis=1)
        return steps


def check_settings(codec: Codec, size: int, buffer_class: Any, options: dict[str, Any]) -> None:
    """Refuse a buffer that would not hold true one-step transitions, or not fit in memory."""
    if buffer_class is not None and not (isinstance(buffer_class, type) and issubclass(buffer_class, ReplayBuffer)):
        raise ValueError(f"`replay_buffer_class` must be a subclass of SB3's ReplayBuffer, got {buffer_class!r}.")
    if buffer_class is not None and issubclass(buffer_class, HerReplayBuffer | NStepReplayBuffer):
        raise ValueError(
            f"{buffer_class.__name__} is not supported: the model is fitted on the real one-step transitions. Remove "
            "`replay_buffer_class` and `replay_buffer_kwargs`; goals are relabelled in imagination instead."
        )
    if options.get("optimize_memory_usage") or not options.get("handle_timeout_termination", True):
        raise ValueError(
            "`optimize_memory_usage=True` and `handle_timeout_termination=False` are not supported: the model would "
            "learn resets and time limits as dynamics. Remove them from `replay_buffer_kwargs`."
        )
    valid = checks.option_names(buffer_class or ReplayBuffer, 5)
    if valid is not None and (unknown := [key for key in options if key not in valid]):
        raise ValueError(f"Unknown `replay_buffer_kwargs` {unknown}. Remove them, or set `replay_buffer_class`.")
    obs_bytes = sum(np.prod(f.shape) * np.dtype(f.space.dtype).itemsize for f in codec.obs.fields.values())
    needed, total = size * float(2 * obs_bytes + 4 * np.prod(codec.action.shape) + 12), psutil.virtual_memory().total
    if needed > total:
        raise ValueError(
            f"`buffer_size={size}` needs {needed / 1e9:.1f} GB and this machine has {total / 1e9:.1f} GB. "
            "Lower it to the number of steps that you will train for."
        )


def holding(steps: RawSteps, codec: Codec, device: th.device) -> ReplayBuffer:
    """A buffer that is full with just these steps. It is filled at once, where ``add`` takes one step at a time."""
    buffer = plain_class(codec)(len(steps.reward), codec.obs.space, codec.action.space, device=device)
    for target, source in zip(_arrays(buffer), steps, strict=True):
        pairs = [(target[key], source[key]) for key in target] if isinstance(target, dict) else [(target, source)]
        for array, values in pairs:
            array[:] = values.reshape(array.shape)
    buffer.full = True
    return buffer


def plain_class(codec: Codec) -> Any:
    return DictReplayBuffer if codec.obs.is_dict else ReplayBuffer


def count(buffer: ReplayBuffer) -> int:
    return buffer.size() * buffer.n_envs


def chunk_size(codec: Codec, n_envs: int) -> int:
    """How many steps to flatten at once: whole rows of a buffer with that many envs."""
    return max(_CHUNK_VALUES // (codec.obs.size + codec.action.size) // n_envs, 1) * n_envs


def age_chunks(buffer: ReplayBuffer, first_age: int, n_steps: int) -> Iterator[np.ndarray]:
    """The ages from ``first_age`` to the newest, about ``n_steps`` steps at a time."""
    n_rows = max(n_steps // buffer.n_envs, 1)
    return (np.arange(age, min(age + n_rows, buffer.size())) for age in range(first_age, buffer.size(), n_rows))


def actions(buffer: ReplayBuffer, codec: Codec) -> np.ndarray:
    """Every stored action, in policy form and in no order."""
    return buffer.actions[: buffer.size()].reshape(count(buffer), *codec.action.shape)


class _FilledPart:
    """Unpickles as the whole array, with NumPy alone, from just its first rows. The others are zero."""

    def __init__(self, array: np.ndarray, n_rows: int) -> None:
        self.array, self.rows = array, slice(n_rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.zeros, (self.array.shape, self.array.dtype), None, None, iter([(self.rows, self.array[self.rows])])


def compact(buffer: ReplayBuffer) -> ReplayBuffer:
    """A stand-in to pickle, whose size follows the steps stored. It unpickles as an ordinary buffer."""
    stand_in = copy.copy(buffer)
    parts = _arrays(buffer).map(lambda array: _FilledPart(array, buffer.size()))  # type: ignore[arg-type, return-value]
    vars(stand_in).update(zip(_ARRAY_NAMES, parts, strict=True))
    return stand_in


def _arrays(buffer: ReplayBuffer) -> RawSteps:
    if buffer.optimize_memory_usage:
        raise ValueError(
            "This replay buffer was filled with `optimize_memory_usage=True`, which overwrites the last observation "
            "of each episode. Collect it without that option."
        )
    return RawSteps._make(getattr(buffer, name) for name in _ARRAY_NAMES)


def _gather(buffer: ReplayBuffer, ages: np.ndarray) -> tuple[RawSteps, np.ndarray]:
    """The steps at ``ages`` (0 is the oldest), one env after another, and whether each is followed by its successor."""
    rows = (ages + (buffer.pos if buffer.full else 0)) % buffer.buffer_size
    envs = np.arange(buffer.n_envs).repeat(len(rows))
    adjacent = np.append(np.diff(ages) == 1, False)[: len(ages)]
    steps = _arrays(buffer).map(lambda array: array[np.tile(rows, buffer.n_envs), envs])
    return steps, np.tile(adjacent, buffer.n_envs)


def read(buffer: ReplayBuffer, codec: Codec, ages: np.ndarray) -> Transitions:
    """The steps at ascending ``ages``, one env after another, with their history."""
    if not (length := codec.obs.history.length):
        return _read_without_history(buffer, codec, ages)
    needed = np.unique((ages[:, None] - np.arange(length + 1)).clip(min=0))
    steps = _read_without_history(buffer, codec, needed)
    codec.obs.history.fill(steps.obs, steps.action, steps.next_obs, steps.continues, None)
    return steps.kept(np.tile(np.isin(needed, ages), buffer.n_envs))


def newest(buffer: ReplayBuffer, codec: Codec, n_steps: int) -> Transitions:
    """At least the newest ``n_steps``, as far as there are any, one env after another."""
    return read(buffer, codec, np.arange(max(buffer.size() + -n_steps // buffer.n_envs, 0), buffer.size()))


def _read_without_history(buffer: ReplayBuffer, codec: Codec, ages: np.ndarray) -> Transitions:
    raw, adjacent = _gather(buffer, ages)
    steps = raw.encode(codec)
    is_oldest = np.tile(ages == 0, buffer.n_envs) & (not buffer.full)
    return steps._replace(continues=steps.continues & adjacent, first=(steps.first & np.roll(adjacent, 1)) | is_oldest)


def sample(buffer: ReplayBuffer, codec: Codec, max_steps: int) -> Transitions:
    """All steps if there are at most ``max_steps``; else the newest and random stretches of the rest."""
    n_rows, budget = buffer.size(), max(max_steps // buffer.n_envs, 2 * _BLOCK_LENGTH)
    if n_rows <= budget:
        return read(buffer, codec, np.arange(n_rows))
    n_older = n_rows - budget // 4
    blocks = th.randperm(n_older // _BLOCK_LENGTH)[: 3 * budget // 4 // _BLOCK_LENGTH].sort().values.numpy()
    older = (blocks[:, None] * _BLOCK_LENGTH + np.arange(_BLOCK_LENGTH)).ravel()
    return read(buffer, codec, np.concatenate([older, np.arange(n_older, n_rows)]))


def write(buffer: ReplayBuffer, steps: RawSteps) -> None:
    """Append a sequence of steps, one stretch of it for each env. The first few repeat to fill the last row."""
    n_steps = len(steps.reward)
    n_rows = -(-n_steps // buffer.n_envs)
    for rows in (np.arange(n_rows * buffer.n_envs) % n_steps).reshape(buffer.n_envs, n_rows).T:
        row = steps.map(lambda array, rows=rows: array[rows])  # type: ignore[misc]
        infos = [{"TimeLimit.truncated": bool(timeout)} for timeout in row.timeout]
        buffer.add(row.obs, row.next_obs, row.action, row.reward, row.done, infos)


def moved(source: ReplayBuffer, target: ReplayBuffer) -> ReplayBuffer:
    """Fill the empty ``target`` with the steps of ``source``, which may have another size and number of envs."""
    # A multiple of both numbers of envs, so that no step repeats to fill a row before the last.
    n_steps = chunk_size(Codec(source.observation_space, source.action_space), source.n_envs * target.n_envs)
    for ages in age_chunks(source, 0, n_steps):
        write(target, _gather(source, ages)[0])
    return target


def ends(buffer: ReplayBuffer, ages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the steps that :func:`read` gives, whether each ends an episode, and the number of its env."""
    return _gather(buffer, ages)[0].done > 0, np.arange(buffer.n_envs).repeat(len(ages))
