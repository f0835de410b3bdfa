"""The one module that knows the layout of SB3's replay buffer: arrays of ``(time, env, ...)`` in a ring."""

import copy
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch as th
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.her import HerReplayBuffer

from sb3_pcmlp.core import checks
from sb3_pcmlp.core.codec import UNREAD, Codec
from sb3_pcmlp.data import transitions
from sb3_pcmlp.data.transitions import Transitions

# A sample takes stretches of this many steps, which the L-step loss can follow.
_BLOCK_LENGTH = 16
# Much data is flattened this many values at a time, which keeps all the copies of a chunk near 100 MB.
_CHUNK_VALUES = 2**20
_IMAGES_AT_ONCE = 256
_ARRAY_NAMES = "observations", "actions", "rewards", "next_observations", "dones", "timeouts"
# What SB3 has no place for goes into arrays beside its own, which a buffer gets once it needs them. SAC ignores them.
_EXTRA_NAMES = "pcmlp_rigs", "pcmlp_lacks_outcome"
# The rig of the copies that fill up a row. They are not steps, and are never read.
_FILLER = -1
_HASHED_COLUMNS, HASH_FACTOR = 64, np.uint64(0x9E3779B97F4A7C15)
# A rig's previous step is looked for among this many rows, which bounds the cost of a read.
_LOOK_BACK = 2**16


class ReplayRows(NamedTuple):
    """Steps as a buffer holds them: observations in env form and actions in policy form."""

    obs: Any
    action: np.ndarray
    reward: np.ndarray
    next_obs: Any
    done: np.ndarray
    timeout: np.ndarray
    #: The number of the rig that each came from; None if all are 0.
    rig: np.ndarray | None = None
    #: As in :class:`Transitions`, with ``obs`` as the stand-in; None if no step does.
    lacks_outcome: np.ndarray | None = None

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "ReplayRows":
        def mapped(field: Any) -> Any:
            return (
                {key: function(array) for key, array in field.items()} if isinstance(field, dict) else function(field)
            )

        return ReplayRows._make(None if field is None else mapped(field) for field in self)

    def encode(self, codec: Codec) -> Transitions:
        """Flatten the steps, linking each to the next row if that starts where it ends. They get no history yet."""
        done = self.done > 0
        terminated, first = done & (self.timeout == 0), np.append(True, done[:-1])[: len(done)]
        steps = transitions.encode(codec, self.obs, self.action, self.reward, self.next_obs, terminated, first)
        # Comparing observations also finds the gaps that nothing marks, such as a reset between two `learn` calls.
        steps.continues[:-1] = ~done[:-1] & (steps.next_obs[:-1] == steps.obs[1:]).all(axis=1)
        if self.lacks_outcome is None:
            return steps
        # Another algorithm may have overwritten the step and left its flag.
        return steps._replace(lacks_outcome=self.lacks_outcome & done & (steps.next_obs == steps.obs).all(axis=1))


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
    needed, total = size * float(step_bytes(codec)), psutil.virtual_memory().total
    if needed > total:
        raise ValueError(
            f"`buffer_size={size}` needs {needed / 1e9:.1f} GB and this machine has {total / 1e9:.1f} GB. "
            "Lower it to the number of steps that you will train for."
        )


def step_bytes(codec: Codec) -> int:
    obs_bytes = sum(math.prod(f.shape) * np.dtype(f.space.dtype).itemsize for f in codec.obs.fields.values())
    return 2 * obs_bytes + 4 * math.prod(codec.action.shape) + 12


def holding(steps: ReplayRows, codec: Codec, device: th.device) -> ReplayBuffer:
    """A buffer that is full with just these steps."""
    buffer = plain_class(codec)(len(steps.reward), codec.obs.space, codec.action.space, device=device)
    write(buffer, steps)
    return buffer


def plain_class(codec: Codec) -> Any:
    return DictReplayBuffer if codec.obs.is_dict else ReplayBuffer


def count(buffer: ReplayBuffer) -> int:
    has_fillers = buffer.n_envs > 1 and hasattr(buffer, "pcmlp_rigs")
    return int(_n_from(buffer)[0]) if has_fillers else buffer.size() * buffer.n_envs


def _n_from(buffer: ReplayBuffer) -> np.ndarray:
    """For each age, and for one past the newest, the number of steps from there on."""
    return np.append(np.cumsum(is_step(buffer).sum(axis=1)[::-1])[::-1], 0)


def first_age(buffer: ReplayBuffer, n_steps: int) -> int:
    """The age from which on there are at least ``n_steps``, or else all."""
    if count(buffer) == buffer.size() * buffer.n_envs:
        return max(buffer.size() + -n_steps // buffer.n_envs, 0)
    return max(int((_n_from(buffer) >= n_steps).sum()) - 1, 0)


def n_later(buffer: ReplayBuffer, ages: np.ndarray) -> np.ndarray:
    """How many steps came after those of each age."""
    if count(buffer) == buffer.size() * buffer.n_envs:
        return (buffer.size() - 1 - ages) * buffer.n_envs
    return _n_from(buffer)[ages + 1]


def chunk_size(codec: Codec, n_envs: int) -> int:
    """How many steps to flatten at once: whole rows of a buffer with that many envs."""
    n_pixels = sum(math.prod(field.shape) for field in codec.obs.fields.values() if field.is_coded)
    # Pixels stay bytes, and are copied less often.
    return max(_CHUNK_VALUES // (codec.obs.size + codec.action.size + n_pixels // 64) // n_envs, 1) * n_envs


def age_chunks(buffer: ReplayBuffer, first_age: int, n_steps: int) -> Iterator[np.ndarray]:
    """The ages from ``first_age`` to the newest, about ``n_steps`` steps at a time."""
    n_rows = max(n_steps // buffer.n_envs, 1)
    return (np.arange(age, min(age + n_rows, buffer.size())) for age in range(first_age, buffer.size(), n_rows))


def is_step(buffer: ReplayBuffer) -> np.ndarray:
    """By age and env: whether that place holds a step."""
    rigs, rows = _arrays(buffer).rig, _rows(buffer, np.arange(buffer.size()))
    return np.full((len(rows), buffer.n_envs), True) if rigs is None else rigs[rows] != _FILLER


def marks(buffer: ReplayBuffer) -> np.ndarray:
    """By age and env: a hash of the step."""
    hashes = np.zeros((buffer.size(), buffer.n_envs), np.uint64)
    for field in _arrays(buffer)[:4]:
        for array in [field[key] for key in sorted(field)] if isinstance(field, dict) else [field]:
            values = array.reshape(*array.shape[:2], -1)[: len(hashes)]
            for column in range(0, values.shape[2], -(-values.shape[2] // _HASHED_COLUMNS)):
                hashes = hashes * HASH_FACTOR + values[..., column].astype(np.float32).view(np.uint32)
    return hashes[_rows(buffer, np.arange(len(hashes)))]


def actions(buffer: ReplayBuffer, codec: Codec) -> np.ndarray:
    """Every stored action, in policy form and in no order."""
    return buffer.actions[: buffer.size()].reshape(-1, *codec.action.shape)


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
    named = zip(_ARRAY_NAMES + _EXTRA_NAMES, parts, strict=True)
    vars(stand_in).update({name: part for name, part in named if part is not None})
    return stand_in


def _arrays(buffer: ReplayBuffer) -> ReplayRows:
    if buffer.optimize_memory_usage:
        raise ValueError(
            "This replay buffer was filled with `optimize_memory_usage=True`, which overwrites the last observation "
            "of each episode. Collect it without that option."
        )
    return ReplayRows._make(getattr(buffer, name, None) for name in _ARRAY_NAMES + _EXTRA_NAMES)


def _rows(buffer: ReplayBuffer, ages: np.ndarray) -> np.ndarray:
    """Where the steps at ``ages`` are held. 0 is the oldest."""
    return (ages + (buffer.pos if buffer.full else 0)) % buffer.buffer_size


class Places(NamedTuple):
    """Some steps of a buffer: one env after another, and within each one rig after another."""

    age: np.ndarray
    env: np.ndarray
    rig: np.ndarray
    #: Whether the next one is the next step that the same rig took.
    is_followed: np.ndarray
    #: Whether it is the first step that its rig ever took.
    is_oldest: np.ndarray
    #: False for those that are there only as the past of others.
    is_asked: np.ndarray


def places(buffer: ReplayBuffer, ages: np.ndarray, n_before: int = 0) -> Places:
    """Of the steps at ascending ``ages``, and of the ``n_before`` steps that led to each."""
    all_rigs, parts = _arrays(buffer).rig, []
    for env in range(buffer.n_envs):
        if all_rigs is None or not len(ages):
            age = needed = np.unique((ages[:, None] - np.arange(n_before + 1)).clip(min=0))
            rig, is_oldest = np.zeros(len(age), dtype=int), age == 0
        else:
            window = np.arange(max(ages[0] - _LOOK_BACK, 0), ages[-1] + 1)
            rigs = all_rigs[_rows(buffer, window), env]
            order = np.argsort(rigs, kind="stable")
            asked = np.flatnonzero(np.isin(window[order], ages))
            needed = np.unique((asked[:, None] - np.arange(n_before + 1)).clip(min=0))
            age, rig = window[order[needed]], rigs[order[needed]]
            is_oldest = (np.diff(rigs[order], prepend=-1)[needed] != 0) & (window[0] == 0)
        is_followed = np.append((np.diff(needed) == 1) & (np.diff(rig) == 0), False)[: len(age)]
        parts.append((age, np.full(len(age), env), rig, is_followed, is_oldest & (not buffer.full), np.isin(age, ages)))
    found = Places(*map(np.concatenate, zip(*parts, strict=True)))
    return Places._make(field[found.rig != _FILLER] for field in found)


def _gather(buffer: ReplayBuffer, ages: np.ndarray, envs: np.ndarray) -> ReplayRows:
    rows = _rows(buffer, ages)
    return _arrays(buffer).map(lambda array: array[rows, envs])


def _gather_coded(buffer: ReplayBuffer, codec: Codec, ages: np.ndarray, envs: np.ndarray) -> ReplayRows:
    """With codes in the place of images, of which only a few are copied at a time."""
    arrays, rows = _arrays(buffer), _rows(buffer, ages)
    if not any(field.is_coded for field in codec.obs.fields.values()):
        return arrays.map(lambda array: array[rows, envs])
    parts = np.array_split(np.arange(len(rows)), len(rows) // _IMAGES_AT_ONCE + 1)

    def gathered(array: np.ndarray, field: Any) -> np.ndarray:
        if not field.is_coded:
            return array[rows, envs]
        return np.concatenate([field.encode(array[rows[part], envs[part]]) for part in parts])

    obs, next_obs = (
        codec.obs.join({key: gathered(end[key], field) for key, field in codec.obs.fields.items()})
        for end in map(codec.obs.split, (arrays.obs, arrays.next_obs))
    )
    others = arrays._replace(obs=None, next_obs=None).map(lambda array: array[rows, envs])
    return others._replace(obs=obs, next_obs=next_obs)


def drawn(buffer: ReplayBuffer, n_steps: int, seed: int) -> ReplayRows:
    """At most that many different steps, at random, as they are held."""
    return _gather(buffer, *np.random.default_rng(seed).permutation(np.argwhere(is_step(buffer)))[:n_steps].T)


def read(buffer: ReplayBuffer, codec: Codec, ages: np.ndarray) -> Transitions:
    """The steps at ascending ``ages``, in the order of :func:`places`, with their history."""
    found = places(buffer, ages, codec.obs.history.length)
    steps = _gather_coded(buffer, codec, found.age, found.env).encode(codec)
    first = (steps.first & np.roll(found.is_followed, 1)) | found.is_oldest
    steps = steps._replace(continues=steps.continues & found.is_followed, first=first)
    codec.obs.history.fill(steps.obs, steps.action, steps.next_obs, steps.continues, None)
    return steps.kept(found.is_asked)


def newest(buffer: ReplayBuffer, codec: Codec, n_steps: int) -> Transitions:
    """At least the newest ``n_steps``, as far as there are any, one env after another."""
    return read(buffer, codec, np.arange(first_age(buffer, n_steps), buffer.size()))


def newest_chunks(buffer: ReplayBuffer, codec: Codec, n_steps: int) -> Iterator[Transitions]:
    """The same, oldest first, a chunk at a time."""
    return (read(buffer, codec, ages) for ages in newest_ages(buffer, codec, n_steps))


def newest_ages(buffer: ReplayBuffer, codec: Codec, n_steps: int) -> Iterator[np.ndarray]:
    return age_chunks(buffer, first_age(buffer, n_steps), chunk_size(codec, buffer.n_envs))


def newest_of_rig(buffer: ReplayBuffer, codec: Codec, rig: int) -> Transitions:
    """The steps of the newest row that holds one of this rig's; none if no row does."""
    ages, rigs = np.arange(max(buffer.size() - _LOOK_BACK, 0), buffer.size()), _arrays(buffer).rig
    return read(buffer, codec, (ages if rigs is None else ages[(rigs[_rows(buffer, ages)] == rig).any(axis=1)])[-1:])


def sample(buffer: ReplayBuffer, codec: Codec, max_steps: int) -> Transitions:
    return read(buffer, codec, sample_ages(buffer, max_steps))


def sample_ages(buffer: ReplayBuffer, max_steps: int) -> np.ndarray:
    """Of all steps if there are at most ``max_steps``; else of the newest and of random stretches of the rest."""
    n_rows, budget = buffer.size(), max(max_steps // buffer.n_envs, 2 * _BLOCK_LENGTH)
    if n_rows <= budget:
        return np.arange(n_rows)
    n_older = n_rows - budget // 4
    blocks = th.randperm(n_older // _BLOCK_LENGTH)[: 3 * budget // 4 // _BLOCK_LENGTH].sort().values.numpy()
    older = (blocks[:, None] * _BLOCK_LENGTH + np.arange(_BLOCK_LENGTH)).ravel()
    return np.concatenate([older, np.arange(n_older, n_rows)])


def add(buffer: ReplayBuffer, row: ReplayRows, infos: list[dict[str, Any]]) -> None:
    """Append one step for each env."""
    position = buffer.pos
    buffer.add(row.obs, row.next_obs, row.action, row.reward, row.done, infos)
    _put_extras(buffer, position, row)


def _put_extras(buffer: ReplayBuffer, rows: Any, steps: ReplayRows) -> None:
    for name, values in zip(_EXTRA_NAMES, (steps.rig, steps.lacks_outcome), strict=True):
        if not hasattr(buffer, name) and values is not None and values.any():
            setattr(buffer, name, np.zeros((buffer.buffer_size, buffer.n_envs), values.dtype))
        if hasattr(buffer, name):
            getattr(buffer, name)[rows] = 0 if values is None else values


def write(buffer: ReplayBuffer, steps: ReplayRows) -> None:
    """Append a sequence of steps, one stretch of it for each env. Copies of the first few fill the last row."""
    n_steps = len(steps.reward)
    n_rows = -(-n_steps // buffer.n_envs)
    numbers = np.arange(n_rows * buffer.n_envs).reshape(buffer.n_envs, n_rows).T
    rigs = np.where(numbers < n_steps, 0 if steps.rig is None else steps.rig[numbers % n_steps], _FILLER)
    # With one env, a view saves a copy of all the steps.
    order = np.s_[:, None] if buffer.n_envs == 1 else numbers % max(n_steps, 1)
    steps = steps.map(operator.itemgetter(order))._replace(rig=rigs.astype(np.int32))
    if type(buffer) not in (ReplayBuffer, DictReplayBuffer):
        # A class of the user's own may keep more for each step.
        for row in (steps.map(operator.itemgetter(age)) for age in range(n_rows)):
            add(buffer, row, [{"TimeLimit.truncated": bool(timeout)} for timeout in row.timeout])
        return
    rows, end = (buffer.pos + np.arange(n_rows)) % buffer.buffer_size, buffer.pos + n_rows
    for target, source in zip(_arrays(buffer)[: len(_ARRAY_NAMES)], steps, strict=False):
        assert source is not None and target is not None
        pairs = [(target[key], source[key]) for key in target] if isinstance(target, dict) else [(target, source)]
        for array, values in pairs:
            array[rows] = values.reshape(n_rows, *array.shape[1:])
    _put_extras(buffer, rows, steps)
    buffer.pos, buffer.full = end % buffer.buffer_size, buffer.full or end >= buffer.buffer_size


@contextmanager
def unwritten_on_failure(buffer: ReplayBuffer, n_steps: int) -> Iterator[None]:
    """If the block, which may write ``n_steps``, fails or is interrupted, the buffer gets back the steps it had."""
    position, held = (buffer.pos, buffer.full), _arrays(buffer)
    rows = (buffer.pos + np.arange(min(-(-n_steps // buffer.n_envs), buffer.buffer_size))) % buffer.buffer_size
    # Rows that hold no step yet are never read.
    rows = rows[rows < buffer.size()]
    copies: list[tuple[np.ndarray, np.ndarray]] = []
    for field in held:
        if field is not None:
            copies += [(array, array[rows]) for array in (field.values() if isinstance(field, dict) else [field])]
    absent = [name for name in _EXTRA_NAMES if not hasattr(buffer, name)]
    try:
        yield
    except BaseException:
        buffer.pos, buffer.full = position
        for array, values in copies:
            array[rows] = values
        for name in absent:
            vars(buffer).pop(name, None)
        raise


def moved(source: ReplayBuffer, target: ReplayBuffer, is_moved: np.ndarray | bool = True) -> ReplayBuffer:
    """Append steps of ``source``, chosen by age and env, to ``target``. It may have another size and number of envs."""
    # A multiple of both numbers of envs, so that no row before the last has to be filled up.
    n_steps = chunk_size(Codec(source.observation_space, source.action_space, UNREAD), source.n_envs * target.n_envs)
    is_moved = is_moved & is_step(source)
    for ages in age_chunks(source, 0, n_steps):
        envs, rows = is_moved[ages].T.nonzero()
        write(target, _gather(source, ages[rows], envs))
    return target


def part(buffer: ReplayBuffer, codec: Codec, is_chosen: np.ndarray) -> ReplayBuffer:
    """A buffer with just these of its steps, chosen by age and env."""
    if is_chosen.sum() == count(buffer):
        return buffer
    spaces = buffer.observation_space, buffer.action_space
    return moved(buffer, plain_class(codec)(is_chosen.sum(), *spaces, device="cpu"), is_chosen)


def ends(buffer: ReplayBuffer, ages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the steps that :func:`read` gives, whether each ends an episode, and a number for its env and rig."""
    found = places(buffer, ages)
    return buffer.dones[_rows(buffer, found.age), found.env] > 0, found.env + buffer.n_envs * found.rig
