"""Steps that the agent did not take itself: arrays from the user, and saved replay buffers."""

import hashlib
import itertools
import pickle
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.save_util import load_from_pkl

from sb3_pcmlp.core.codec import UNREAD, Codec, OutsideSpaceError
from sb3_pcmlp.core.files import Location
from sb3_pcmlp.data import log_checks, replay, transitions
from sb3_pcmlp.data.replay import ReplayRows
from sb3_pcmlp.data.transitions import Transitions

_DISTINCT_SHARE, _STRETCH = 0.9, 32


def checked_inputs(codec: Codec, obs: Any, action: Any) -> tuple[np.ndarray, np.ndarray]:
    """A batch of observations and actions in env form, as flat rows and action vectors."""
    rows, vectors = codec.obs.encode(obs), codec.action.to_vector(th.as_tensor(codec.action.from_env(action))).numpy()
    if len(rows) != len(vectors):
        raise ValueError(f"Got {len(rows)} observations and {len(vectors)} actions. Pass one action for each.")
    refuse_non_finite({"obs": rows, "action": vectors})
    return rows, vectors


def as_batch(codec: Codec, fields: dict[str, Any]) -> dict[str, Any]:
    """The arguments of ``add_transitions``, as a batch of one if they are a single step's."""
    if np.ndim(fields["terminated"]) or np.ndim(fields["reward"]):
        return fields
    batch = {name: np.asarray(fields[name])[None] for name in ("action", "reward", "terminated", "truncated")}
    return batch | {name: codec.obs.as_batch(fields[name])[0] for name in ("obs", "next_obs")}


class Log:
    """
    The arguments of ``add_transitions``, checked whole. It is read in chunks, since flat steps can be far larger.

    :param n_envs: Those of the buffer that it will go to
    """

    #: The number of each step's rig, if it is known.
    rigs: np.ndarray | None = None

    def __init__(self, codec: Codec, n_envs: int, lacks_outcome: np.ndarray | None = None, **fields: Any) -> None:
        self._lacks_outcome = lacks_outcome
        self.codec, self._chunk_size = codec, replay.chunk_size(codec, n_envs)
        self._observations = {
            name: {key: np.asarray(codec.obs.split(fields[name])[key]) for key in codec.obs.fields}
            for name in ("obs", "next_obs")
        }
        self._action = np.asarray(fields["action"])
        self._columns = {name: np.asarray(fields[name]) for name in ("reward", "terminated", "truncated")}
        self.size = self._checked_size()
        for name in ("terminated", "truncated"):
            if not np.isin(self._columns[name], (0, 1)).all():
                raise ValueError(f"`{name}` must hold only True and False. Check the order of the arguments.")
        with np.errstate(over="ignore"):
            rewards = self._columns["reward"].astype(np.float32)
        refuse_non_finite({"action": self._action.astype(np.float64), "reward": rewards})
        codec.action.refuse_out_of_bounds(self._action)
        for start in range(0, self.size, self._chunk_size):
            try:
                flat = self._flat(slice(start, start + self._chunk_size))
                refuse_non_finite(flat, start)
                for rows, field in itertools.product(flat.values(), codec.obs.fields.values()):
                    if not field.is_coded:
                        log_checks.refuse_unstorable(rows[:, field.columns], field.space)
            except OutsideSpaceError as error:
                raise OutsideSpaceError(start + error.row, error.problem) from None

    def sample(self) -> Transitions:
        """One chunk's worth of steps from all over the log."""
        return self._raw(_spread(self.size, self._chunk_size)).encode(self.codec)

    def chunks(self) -> Iterator[tuple[ReplayRows, Transitions]]:
        """The steps in the form that replay holds, and flat."""
        for start in range(0, self.size, self._chunk_size):
            raw = self._raw(slice(start, start + self._chunk_size))
            yield raw, raw.encode(self.codec)

    def pay(self, rewards_of: Callable[[Transitions], np.ndarray]) -> None:
        """Replace the rewards."""
        rewards = np.concatenate([rewards_of(steps) for _, steps in self.chunks()])
        refuse_non_finite({"reward_fn": rewards.astype(np.float32)})
        self._columns["reward"] = rewards

    def _checked_size(self) -> int:
        arrays = {f"{name} {key}".strip(): a for name, parts in self._observations.items() for key, a in parts.items()}
        lengths = {name: array.shape[:1] for name, array in (arrays | {"action": self._action}).items()}
        shapes = {name: column.shape for name, column in self._columns.items()}
        if {*lengths.values(), *shapes.values()} != {lengths["action"]} or lengths["action"] in ((), (0,)):
            raise ValueError(
                f"Logged data needs the same number B > 0 of steps in every argument, with rewards and flags of shape "
                f"(B,). Got lengths {lengths} and shapes {shapes}."
            )
        return len(self._action)

    def _flat(self, rows: slice | np.ndarray) -> dict[str, np.ndarray]:
        codec = self.codec.obs
        return {
            name: codec.encode(codec.join({key: array[rows] for key, array in parts.items()}))
            for name, parts in self._observations.items()
        }

    def _raw(self, rows: slice | np.ndarray) -> ReplayRows:
        obs, next_obs = (self._storable(self._observations[name], rows) for name in ("obs", "next_obs"))
        reward, ends, timeouts = (column[rows] for column in self._columns.values())
        ends, timeouts = ends.astype(bool), timeouts.astype(bool)
        action = self.codec.action.from_env(self._action[rows])
        extras = (None if extra is None else extra[rows] for extra in (self.rigs, self._lacks_outcome))
        return ReplayRows(obs, action, reward, next_obs, ends | timeouts, timeouts & ~ends, *extras)

    def _storable(self, arrays: dict[str, np.ndarray], rows: slice | np.ndarray) -> Any:
        """In the shapes and types of the space."""
        codec = self.codec.obs
        return codec.join({key: field.storable(arrays[key][rows]) for key, field in codec.fields.items()})


def refuse_non_finite(fields: dict[str, np.ndarray], first_row: int = 0) -> None:
    if found := transitions.first_non_finite(fields):
        raise ValueError(f"`{found[0]}` is NaN or infinite in row {first_row + found[1]}. Remove or repair that row.")


def read_buffer(path: Location, codec: Codec) -> ReplayBuffer:
    """Unpickle a replay buffer, and check that it belongs to the same spaces."""
    try:
        buffer = load_from_pkl(path)
    except (pickle.UnpicklingError, EOFError, ValueError) as error:
        raise ValueError(f"{path} is damaged or not a replay buffer ({error}). Load another copy of it.") from error
    if not isinstance(buffer, ReplayBuffer):
        raise ValueError(f"{path} holds a {type(buffer).__name__}. Load a file that `save_replay_buffer` wrote.")
    log_checks.refuse_other_spaces(codec, buffer, "buffer")
    if not buffer.handle_timeout_termination:
        warnings.warn(
            "This buffer was filled with `handle_timeout_termination=False`, so it cannot tell time limits from "
            "terminations, and the model will learn both as terminations. Collect it without that option.",
            stacklevel=3,
        )
    plain = Codec(buffer.observation_space, buffer.action_space, UNREAD)
    if n_overflowed := _check_content(buffer, plain):
        warnings.warn(
            f"{n_overflowed} step(s) of this buffer hold a reading that was too large to store, and are left out.",
            stacklevel=3,
        )
        return _without_overflows(buffer, plain)
    return buffer


def _has_overflowed(steps: Transitions) -> np.ndarray:
    """SB3's buffer takes a reading such as 1e39, and stores it as infinity."""
    return np.isinf(steps.obs).any(axis=1) | np.isinf(steps.next_obs).any(axis=1)


def _check_content(buffer: ReplayBuffer, codec: Codec) -> int:
    """Refuse values that cannot be real, and count the steps that have overflowed."""
    n_overflowed = 0
    for steps in replay.newest_chunks(buffer, codec, replay.count(buffer)):
        kept = steps.kept(~_has_overflowed(steps))
        n_overflowed += steps.size - kept.size
        numbers = {name: getattr(kept, name) for name in ("obs", "action", "reward", "next_obs")}
        if found := transitions.first_non_finite(numbers):
            raise ValueError(f"`{found[0]}` is NaN or infinite in this buffer. Repair it, or collect it again.")
    try:
        codec.action.refuse_out_of_bounds(replay.actions(buffer, codec), is_policy_form=True)
    except OutsideSpaceError as error:
        raise ValueError(
            f"The buffer's actions must be scaled to [-1, 1], as SB3's own are, but its step {error.row} has one "
            "outside. Give steps in the env's own units to `add_transitions`."
        ) from None
    return n_overflowed


def _without_overflows(buffer: ReplayBuffer, codec: Codec) -> ReplayBuffer:
    target = replay.plain_class(codec)(replay.count(buffer), codec.obs.space, codec.action.space, device="cpu")
    target.pcmlp_origin = origin(buffer)
    is_kept = replay.is_step(buffer)
    for ages in replay.newest_ages(buffer, codec, replay.count(buffer)):
        found = replay.places(buffer, ages)
        is_kept[found.age, found.env] = ~_has_overflowed(replay.read(buffer, codec, ages))
    return replay.moved(buffer, target, is_kept)


def lacked_by(other: ReplayBuffer, buffer: ReplayBuffer) -> np.ndarray:
    """By age and env, the steps of ``buffer`` that ``other`` does not hold."""
    marks, is_step = [replay.marks(each) for each in (buffer, other)], replay.is_step(buffer)
    # In a finite world, the same step recurs by chance. Only a long stretch of steps does not.
    recurs = len(np.unique(marks[0][is_step])) < _DISTINCT_SHARE * is_step.sum()
    length = max(min(_STRETCH if recurs else 1, buffer.size(), other.size()), 1)
    for _ in range(length - 1):
        marks = [each[:-1] * replay.HASH_FACTOR + each[1:] for each in marks]
    starts_held_stretch = np.isin(marks[0], marks[1])
    for offset in range(length):
        is_step[offset : offset + len(starts_held_stretch)] &= ~starts_held_stretch
    return is_step


def origin(buffer: ReplayBuffer) -> tuple[str, int]:
    """Who filled a buffer, and how many steps they had seen by then. A stranger's is known by its content."""
    if hasattr(buffer, "pcmlp_origin"):
        return buffer.pcmlp_origin
    return hashlib.sha256(buffer.actions.tobytes() + buffer.rewards.tobytes()).hexdigest(), replay.count(buffer)


def spread_sample(buffer: ReplayBuffer, codec: Codec) -> Transitions:
    """One chunk's worth of steps from all over the buffer."""
    return replay.read(buffer, codec, _spread(buffer.size(), replay.chunk_size(codec, buffer.n_envs) // buffer.n_envs))


def _spread(n_rows: int, n_chosen: int) -> np.ndarray:
    """Ascending rows. Evenly spaced ones could all fall on the same phase of the episodes."""
    return np.sort(np.random.default_rng(0).choice(n_rows, min(n_chosen, n_rows), replace=False))
