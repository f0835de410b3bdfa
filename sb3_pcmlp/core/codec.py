"""The one home of space types: between an env's own formats and the flat vectors that every part works on."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first, maybe_transpose
from stable_baselines3.common.utils import is_vectorized_observation
from stable_baselines3.common.vec_env import VecTransposeImage

from sb3_pcmlp.core.history import History
from sb3_pcmlp.interfaces import FieldEncoder

MAX_OBSERVATION_SIZE = 4096
MAX_ACTION_SIZE = 1024
# Logs often keep three or four digits, so an action may pass its bounds by this share of their range.
_ROUNDED_SHARE = 1e-3
GOAL_KEYS = ("achieved_goal", "desired_goal")
FORM_OF_IMAGES = (
    "An image must be a Box from 0 to 255, or of floats from 0 to 1: do not normalise it, and stack frames with "
    "VecFrameStack."
)
# A smaller array is taken for a board or a table, whose every entry counts, unless it is an image to SB3.
_SHORTEST_SIDE = 24


def is_image(space: spaces.Space) -> bool:
    """As in SB3; also a large picture of floats, or a grey one with no channel, unless it is marked as flattened."""
    if is_image_space(space):
        return True
    if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 3) or hasattr(space, "is_flattened"):
        return False
    is_bright = (space.high == 255).all() or (space.dtype.kind == "f" and (space.high == 1).all())
    return bool(is_bright and (space.low == 0).all() and sorted(space.shape)[-2] >= _SHORTEST_SIDE)


def is_reset_result(observation: Any) -> bool:
    return isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict)


def channels_first(space: spaces.Space) -> spaces.Space:
    """The observation space that an env of this space has once SB3 has wrapped it."""
    if isinstance(space, spaces.Dict):
        parts = [(key, channels_first(part)) for key, part in space.items()]
        return space if all(part is space[key] for key, part in parts) else spaces.Dict(parts)
    if isinstance(space, spaces.Box) and is_image_space(space) and not is_image_space_channels_first(space):
        return VecTransposeImage.transpose_space(space)
    return space


def _categories(space: spaces.Space) -> tuple[np.ndarray, np.ndarray] | None:
    """The sizes and first values of a categorical space's variables."""
    if isinstance(space, spaces.Discrete):
        return np.array([space.n], dtype=np.int64), np.array([space.start], dtype=np.int64)
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1:
        return space.nvec.astype(np.int64), space.start.astype(np.int64)
    return None


def _one_hot(indices: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    encoded = np.zeros((len(indices), sizes.sum()))
    np.put_along_axis(encoded, indices.astype(np.int64) + np.cumsum(sizes) - sizes, 1.0, axis=1)
    return encoded


def _as_rows(name: str, batch: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A batch of values of the given shape, one flat row each."""
    batch = np.asarray(batch)
    # SB3's buffers hold scalars as rows of length one.
    if batch.ndim == 0 or batch.shape[1:] not in (shape, shape or (1,)):
        raise ValueError(f"Expected a batch of {name}s of shape {('B', *shape)}, got shape {batch.shape}.")
    return batch.reshape(len(batch), int(np.prod(shape)))


class OutsideSpaceError(ValueError):
    """A value in a batch lies outside its space. Whoever passed on just a part of a batch corrects ``row``."""

    def __init__(self, row: int, problem: str, column: int = 0) -> None:
        super().__init__(row, problem, column)
        self.row, self.problem, self.column = row, problem, column

    def __str__(self) -> str:
        return f"In row {self.row}, {self.problem}"


def _refuse_outside(name: str, rows: np.ndarray, is_inside: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    if not is_inside.all():
        row, column = np.argwhere(~is_inside)[0]
        raise OutsideSpaceError(
            int(row),
            f"column {column} of the {name} is {rows[row, column]:g}, outside its space of {low[column]:g} to "
            f"{high[column]:g}. Give the {name}s that really occurred, in the env's own units.",
            int(column),
        )


def _indices(name: str, rows: np.ndarray, sizes: np.ndarray, starts: np.ndarray) -> np.ndarray:
    indices = rows - starts
    _refuse_outside(
        name, rows, (indices >= 0) & (indices < sizes) & (indices == np.round(indices)), starts, starts + sizes - 1
    )
    return indices.astype(np.int64)


class _Field:
    """One array of an observation."""

    encoder: FieldEncoder | None = None
    #: Whether its columns hold a code, from which the array cannot be restored.
    is_coded = False

    def __init__(self, space: spaces.Space, offset: int) -> None:
        self.categories = _categories(space)
        if is_image_space(space):
            raise ValueError(f"Image observations ({space}) need PCMLP. Or encode them to a vector in a wrapper.")
        if self.categories is None and not isinstance(space, spaces.Box | spaces.MultiBinary):
            raise ValueError(
                f"The observation space {space} is not supported. Use Box, Discrete, 1-D MultiDiscrete, MultiBinary "
                "or one Dict of these, for example through gymnasium.wrappers.FlattenObservation."
            )
        self.space = space
        self.shape = tuple(space.shape or ())
        self.encoded_shape = (self.shape or (1,)) if self.categories is None else (int(self.categories[0].sum()),)
        self.columns = slice(offset, offset + int(np.prod(self.encoded_shape)))
        self.is_whole = not np.issubdtype(np.dtype(space.dtype), np.floating)

    def encode(self, batch: Any) -> np.ndarray:
        rows = _as_rows("observation", batch, self.shape).astype(np.float64)
        if self.categories is None:
            return rows
        return _one_hot(_indices("observation", rows, *self.categories), self.categories[0])

    def storable(self, batch: np.ndarray) -> np.ndarray:
        return self.decode(self.encode(batch))

    def encode_tensor(self, batch: th.Tensor, dtype: th.dtype) -> th.Tensor:
        rows = batch.reshape(-1, int(np.prod(self.shape))).to(dtype)
        if self.categories is None:
            return rows
        sizes, starts = (values.tolist() for values in self.categories)
        blocks = [rows[:, i, None] == th.arange(starts[i], starts[i] + size).to(dtype) for i, size in enumerate(sizes)]
        return th.cat(blocks, dim=1).to(dtype)

    def decode(self, rows: np.ndarray) -> np.ndarray:
        if self.categories is not None:
            sizes, starts = self.categories
            rows = np.stack([part.argmax(1) for part in np.split(rows, np.cumsum(sizes)[:-1], axis=1)], 1) + starts
        elif self.is_whole:
            dtype: Any = np.dtype(self.space.dtype)
            # Declared bounds are often too narrow, so only those of the type count.
            rows = rows.round().clip(*((0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)))
        elif isinstance(self.space, spaces.Box):
            # Rounding must not put a state outside the space, but an env that leaves its own space is followed.
            low, high = self.space.low.ravel().astype(np.float64), self.space.high.ravel().astype(np.float64)
            inside = rows.clip(low, high)
            rows = np.where(np.abs(rows - inside) <= 1e-5 * np.minimum(high - low, 1e3), inside, rows)
        return rows.reshape(len(rows), *self.shape).astype(self.space.dtype)


class _CodedField(_Field):
    """
    An array that is too large to flatten. Its columns hold a code, which is also what decoding gives.

    :param encoder: With None the code is all zeros, which serves to check and store steps
    """

    is_coded, is_whole, categories = True, False, None

    def __init__(self, space: spaces.Space, offset: int, encoder: FieldEncoder | None) -> None:
        self.space, self.shape, self.encoder = space, tuple(space.shape or ()), encoder
        self.encoded_shape = (FieldEncoder.size,)
        self.columns = slice(offset, offset + self.encoded_shape[0])

    def is_code(self, array: np.ndarray) -> bool:
        return array.ndim <= 2 and array.shape[-1:] == self.encoded_shape

    def conformed(self, array: np.ndarray) -> np.ndarray:
        """One array or a batch, with the channels where the space has them, as in SB3."""
        if array.dtype != self.space.dtype and not array.dtype.kind == np.dtype(self.space.dtype).kind == "f":
            raise ValueError(f"Expected images of {self.space.dtype}, got {array.dtype}. Give them as the env does.")
        return maybe_transpose(array, self.space) if array.ndim >= len(self.shape) else array

    def encode(self, batch: Any) -> np.ndarray:
        if self.is_code(batch := np.asarray(batch)):
            return batch.astype(np.float64)
        rows = _as_rows("observation", self.conformed(batch), self.shape)
        return self.encoder.encode(rows) if self.encoder else np.zeros((len(rows), FieldEncoder.size))

    def storable(self, batch: np.ndarray) -> np.ndarray:
        return self.conformed(batch)

    def encode_tensor(self, batch: th.Tensor, dtype: th.dtype) -> th.Tensor:
        assert self.encoder is not None
        if batch.shape[1:] == self.encoded_shape:
            return batch.to(dtype)
        if batch.shape[1:] != self.shape:
            batch = batch.permute(0, 3, 1, 2)
        return self.encoder(batch.reshape(-1, int(np.prod(self.shape))).to(dtype))

    def decode(self, rows: np.ndarray) -> np.ndarray:
        return rows.astype(np.float32)


class _NumberedField(_Field):
    """A ``Discrete`` observation as one column that holds its number, for a table to look up."""

    is_whole, categories = True, None

    def __init__(self, space: spaces.Discrete) -> None:
        self.space, self.shape, self.encoded_shape, self.columns = space, (), (1,), slice(0, 1)
        self._range = np.array([space.n]), np.array([space.start])

    def encode(self, batch: Any) -> np.ndarray:
        _indices("observation", rows := super().encode(batch), *self._range)
        return rows


class Layout(NamedTuple):
    """Which derived columns there are, and the limit on actions that rests on them."""

    history: int = 0
    #: Whether a goal env's rows also hold ``desired_goal - achieved_goal``.
    shows_gap: bool = False
    #: The most that an action may differ from the last one, in its own units: one value, or one for each dimension.
    max_change: tuple[float, ...] | None = None
    #: By key, what turns each image into a code. With None, images are refused.
    encoders: Mapping[str, FieldEncoder] | None = None
    #: Whether a ``Discrete`` observation is held as its number, and not one-hot. A very large one always is.
    is_numbered: bool = False


PLAIN = Layout()
#: Accepts images, and does not look at them.
UNREAD = Layout(encoders={})


class ObservationCodec:
    """
    Flattens observations to float64 rows, with categories one-hot.

    The ``n_read`` columns that the env gives may be followed by *derived* ones: the gap to the goal, then the history.
    """

    def __init__(self, space: spaces.Space, layout: Layout = PLAIN, action_size: int = 0) -> None:
        self.space = space
        self.is_dict = isinstance(space, spaces.Dict)
        self.fields: dict[str, _Field] = {}
        self.size = 0
        self.is_numbered = isinstance(space, spaces.Discrete) and (layout.is_numbered or space.n > MAX_OBSERVATION_SIZE)
        for key, subspace in sorted(space.items()) if isinstance(space, spaces.Dict) else [("", space)]:
            if layout.encoders is not None and is_image(subspace):
                self.fields[key] = _CodedField(subspace, self.size, layout.encoders.get(key))
            elif self.is_numbered and isinstance(subspace, spaces.Discrete):
                self.fields[key] = _NumberedField(subspace)
            else:
                self.fields[key] = _Field(subspace, self.size)
            self.size = self.fields[key].columns.stop
        if not 0 < self.size <= MAX_OBSERVATION_SIZE:
            may_be_image = any(len(field.encoded_shape) > 1 for field in self.fields.values())
            raise ValueError(
                f"An observation has {self.size} values (categories count one each), and 1 to {MAX_OBSERVATION_SIZE} "
                "are supported. Select or encode the relevant ones in a wrapper." + f" {FORM_OF_IMAGES}" * may_be_image
            )
        self.has_discrete = any(field.is_whole for field in self.fields.values())
        self.counts_from_zero = not any(f.categories and f.categories[1].any() for f in self.fields.values())
        self.has_goal = all(key in self.fields for key in GOAL_KEYS)
        self._derive(layout, action_size)

    def _derive(self, layout: Layout, action_size: int) -> None:
        self.layout, self.n_read = layout, self.size
        self.n_variables = sum(int(np.prod(field.shape)) for field in self.fields.values())
        goals = [self.fields[key] for key in GOAL_KEYS] if self.has_goal else []
        #: Whether one that was achieved could have been the desired one.
        self.has_comparable_goals = self.has_goal and goals[0].encoded_shape == goals[1].encoded_shape
        #: Whether it has an image that is not a stack, and so shows no speed.
        self.has_single_frames = any(
            f.is_coded and (f.shape[2:] == () or min(f.shape) <= 3) for f in self.fields.values()
        )
        n_gaps = goals[0].columns.stop - goals[0].columns.start if layout.shows_gap else 0
        self.gap = slice(self.n_read, self.n_read + n_gaps)
        self.history = History(layout.history, self.n_read, action_size, self.gap.stop)
        self.size = self.gap.stop + self.history.size
        if self.size > MAX_OBSERVATION_SIZE:
            raise ValueError(
                f"With `history={layout.history}` a state has {self.size} values, and {MAX_OBSERVATION_SIZE} are "
                "supported. Lower `history`."
            )
        self.low, self.high = np.full(self.size, -np.inf), np.full(self.size, np.inf)
        for field in self.fields.values():
            if field.is_coded:
                continue
            bounds = (
                (field.space.low.ravel(), field.space.high.ravel()) if isinstance(field.space, spaces.Box) else (0, 1)
            )
            self.low[field.columns], self.high[field.columns] = bounds
        if isinstance(self.space, spaces.Discrete) and self.is_numbered:
            self.low[0], self.high[0] = self.space.start, self.space.start + self.space.n - 1
        self.is_goal = np.zeros(self.size, dtype=bool)
        if self.has_goal:
            self.is_goal[goals[1].columns] = True
        #: The columns whose next values the dynamics predict.
        self.is_dynamic = ~self.is_goal & (np.arange(self.size) < self.n_read)

        self._views = {key: (field.columns, field.encoded_shape) for key, field in self.fields.items()}
        if self.size > self.n_read and self.is_dict:
            # Keys are flattened in their order, so this one has to come last.
            self._views[f"{max(self.fields)}_derived"] = slice(self.n_read, self.size), (self.size - self.n_read,)
        elif self.size > self.n_read:
            self._views[""] = slice(self.size), (self.size,)
        boxes = {key: spaces.Box(-np.inf, np.inf, shape) for key, (_, shape) in self._views.items()}
        #: What policy networks see: the env's structure, as standardised floats.
        self.policy_space: spaces.Space = spaces.Dict(dict(boxes)) if self.is_dict else boxes[""]

    @property
    def encoders(self) -> dict[str, FieldEncoder]:
        return {key: field.encoder for key, field in self.fields.items() if field.encoder is not None}

    @property
    def decoded_space(self) -> spaces.Space:
        """That of what :meth:`decode` gives: the env's, with a code in the place of each image."""
        codes = {key: spaces.Box(-np.inf, np.inf, f.encoded_shape) for key, f in self.fields.items() if f.is_coded}
        if not codes:
            return self.space
        return (
            spaces.Dict({key: codes.get(key, f.space) for key, f in self.fields.items()}) if self.is_dict else codes[""]
        )

    def copies(self, columns: Sequence[int]) -> list[int]:
        """Some of the env's columns, with those of the history that hold their changes."""
        starts = [0, *range(self.history.offset, self.size, self.history.block_size)]
        return [start + column for start in starts for column in columns]

    def names(self) -> list[str]:
        """Of the columns that the env gives, as a user would index them."""
        names = []
        for key, field in self.fields.items():
            name = f"code of {key or 'obs'}" if field.is_coded else key or "obs"
            if field.categories is None:
                names += [f"{name}[{', '.join(map(str, index))}]" for index in np.ndindex(field.encoded_shape)]
                continue
            for index, (size, start) in enumerate(zip(*field.categories, strict=True)):
                names += [f"{name}{f'[{index}]' if field.shape else ''} == {start + value}" for value in range(size)]
        return names

    def split(self, observation: Any) -> dict[str, Any]:
        """The observation's arrays by field, whether or not the space is a Dict."""
        if is_reset_result(observation):
            raise ValueError("Got the tuple (obs, info) that Gymnasium's `reset` returns. Pass obs alone.")
        if isinstance(observation, dict) != self.is_dict or (self.is_dict and self.fields.keys() - observation.keys()):
            got = f"a dict with keys {list(observation)}" if isinstance(observation, dict) else type(observation)
            raise ValueError(f"Expected observations of {self.space}, got {got}.")
        return observation if self.is_dict else {"": observation}

    def join(self, arrays: dict[str, Any]) -> Any:
        return arrays if self.is_dict else arrays[""]

    def conformed(self, batch: Any) -> Any:
        """With the channels of images where the space has them."""
        if not any(field.is_coded for field in self.fields.values()):
            return batch
        return self.join({key: maybe_transpose(self.split(batch)[key], f.space) for key, f in self.fields.items()})

    def encode(self, batch: Any) -> np.ndarray:
        """Whole rows, as at the start of an episode."""
        arrays = self.split(batch)
        rows = np.concatenate([field.encode(arrays[key]) for key, field in self.fields.items()], axis=1)
        return rows if self.size == self.n_read else self.widened(th.as_tensor(rows)).numpy()

    def widened(self, rows: th.Tensor) -> th.Tensor:
        """From the env's own columns to whole rows with no past."""
        # ONNX cannot convert `pad` to older opsets.
        zeros = rows.new_zeros(rows.shape[0], self.size - self.n_read)
        return self.with_gap(th.cat([rows[:, : self.n_read], zeros], dim=1))

    def with_gap(self, rows: th.Tensor) -> th.Tensor:
        """Whole rows whose gap follows from their goals."""
        if not self.layout.shows_gap:
            return rows
        achieved, desired = (rows[:, self.fields[key].columns] for key in GOAL_KEYS)
        return th.cat([rows[:, : self.gap.start], desired - achieved, rows[:, self.gap.stop :]], dim=1)

    def with_goals(self, rows: np.ndarray, goals: np.ndarray) -> np.ndarray:
        """A copy of whole rows with other desired goals."""
        rows = rows.copy()
        rows[:, self.is_goal] = goals
        return self.with_gap(th.as_tensor(rows)).numpy()

    def encode_tensor(self, batch: Any, dtype: th.dtype = th.float64) -> th.Tensor:
        """The env's own columns of :meth:`encode`, in a form that can be traced, with no checks."""
        arrays = batch if self.is_dict else {"": batch}
        return th.cat([field.encode_tensor(arrays[key], dtype) for key, field in self.fields.items()], dim=1)

    def decode(self, rows: np.ndarray) -> Any:
        return self.join({key: field.decode(rows[:, field.columns]) for key, field in self.fields.items()})

    def as_batch(self, observation: Any) -> tuple[Any, bool]:
        """One observation or a batch as a batch, and whether it was one already."""
        arrays = {key: np.asarray(array) for key, array in self.split(observation).items() if key in self.fields}
        batched = False
        for key, field in self.fields.items():
            array = arrays[key]
            if isinstance(field, _CodedField) and field.is_code(array):
                arrays[key], batched = np.atleast_2d(array), batched or array.ndim == 2
                continue
            array = field.conformed(array) if isinstance(field, _CodedField) else array
            batched = batched or is_vectorized_observation(array, field.space)
            arrays[key] = array.reshape(-1, *field.shape)
        return self.join({key: arrays[key] for key in self.fields}), batched

    def refuse_non_finite(self, batch: Any) -> None:
        """Raise for NaN or infinity in what :meth:`as_batch` returned."""
        for key, array in self.split(batch).items():
            # None, as a missing reading may arrive, becomes NaN.
            values = np.asarray(array, dtype=np.float64)
            if not np.isfinite(values).all():
                row, *index = place = np.argwhere(~np.isfinite(values))[0].tolist()
                name = (f"obs[{key!r}]" if self.is_dict else "obs") + (str(index) if index else "")
                where = f" in row {row} of the batch" if len(values) > 1 else ""
                raise ValueError(
                    f"The observation{where} is not finite: {name} is {values[tuple(place)]}. No action can be chosen "
                    "for it. Replace the reading, for example by the last good one, or act without the agent."
                )

    def snap(self, rows: np.ndarray) -> np.ndarray:
        """Move the discrete columns to the nearest valid values."""
        rows = rows.copy()
        for field in self.fields.values():
            if field.is_whole:
                rows[:, field.columns] = field.encode(field.decode(rows[:, field.columns]))
        return rows

    def for_policy(self, state: th.Tensor) -> Any:
        """View flat states in the structure of ``policy_space``."""
        if self.policy_space.shape == (self.size,):
            return state
        return self.join({key: state[:, columns].reshape(-1, *shape) for key, (columns, shape) in self._views.items()})


class ActionCodec:
    """
    Converts between three forms of an action.

    The *env* form is the space's own. The *policy* form, which replay also holds, is in [-1, 1] for a Box and counts
    from 0 for categories. The *vector* form, which the model and the features see, has categories one-hot.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.shape = tuple(space.shape or ())
        self.categories = _categories(space)
        self.is_continuous = isinstance(space, spaces.Box)
        self.policy_space: spaces.Space
        if isinstance(space, spaces.Box) and space.dtype in (np.float32, np.float64):
            self.low, self.high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
            if not (np.abs([self.low, self.high]) < 1e30).all():
                raise ValueError(
                    f"Action bounds must be finite and far below the largest float, got {space}. "
                    "Give the env's action space the range that its actions really have."
                )
            self.policy_space = spaces.Box(-1.0, 1.0, (self.low.size,))
            self.half_range = (self.high - self.low) / 2
            self._is_free = th.as_tensor(self.half_range > 0, dtype=th.float32)
        elif self.categories is not None:
            sizes = self.categories[0]
            self.policy_space = spaces.MultiDiscrete(sizes) if self.shape else spaces.Discrete(sizes[0])
        elif isinstance(space, spaces.MultiBinary) and len(self.shape) == 1:
            self.categories = np.full(self.shape, 2), np.zeros(self.shape, dtype=np.int64)
            self.policy_space = spaces.MultiDiscrete(self.categories[0])
        else:
            raise ValueError(
                f"The action space {space} is not supported. Use a float32 or float64 Box, Discrete, or a 1-D "
                "MultiDiscrete or MultiBinary, for example through an ActionWrapper."
            )
        self.size = self.low.size if self.categories is None else int(self.categories[0].sum())
        if not 0 < self.size <= MAX_ACTION_SIZE:
            raise ValueError(
                f"An action has {self.size} values (categories count one each), and 1 to {MAX_ACTION_SIZE} are "
                "supported. Reduce the action space in an ActionWrapper."
            )

    def refuse_out_of_bounds(self, batch: Any, *, is_policy_form: bool = False) -> None:
        """Raise for actions that cannot have been executed as they stand. Rounding is forgiven."""
        rows = _as_rows("action", batch, self.shape).astype(np.float64)
        if self.categories is not None:
            _indices("action", rows + is_policy_form * self.categories[1], *self.categories)
            return
        low, high = (np.full(self.size, -1.0), np.ones(self.size)) if is_policy_form else (self.low, self.high)
        room = _ROUNDED_SHARE * (high - low) + np.finfo(np.float32).eps * np.maximum(-low, high)
        _refuse_outside("action", rows, (rows >= low - room) & (rows <= high + room), low, high)

    def from_env(self, batch: Any) -> np.ndarray:
        """Env form to policy form, clipped to the bounds."""
        rows = _as_rows("action", batch, self.shape).astype(np.float64)
        if self.categories is not None:
            return _indices("action", rows, *self.categories)
        centred = rows.clip(self.low, self.high) - (self.low + self.half_range)
        return (centred / np.where(self.half_range > 0, self.half_range, 1.0)).astype(np.float32)

    def scaled_distance(self, distance: Any) -> np.ndarray:
        """From a Box's own units to those of policy form. It is a little less, so that rounding never exceeds it."""
        half_range = np.where(self.half_range > 0, self.half_range, 1.0)
        rounding = 4 * np.finfo(np.float32).eps + np.finfo(self.space.dtype).eps * np.abs(self.low / half_range)
        return (np.minimum(np.ravel(distance), 4 * half_range) / half_range - rounding).clip(min=0)

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """Policy form to env form, always inside the space."""
        rows = actions.reshape(len(actions), int(np.prod(self.shape)))
        if self.categories is not None:
            rows = rows + self.categories[1]
        else:
            rows = (self.low + (rows.astype(np.float64) + 1) * self.half_range).clip(self.low, self.high)
        return rows.reshape(len(rows), *self.shape).astype(self.space.dtype)

    def to_env_tensor(self, actions: th.Tensor, dtype: th.dtype = th.float64) -> th.Tensor:
        """:meth:`to_env` in a form that can be traced. A Box's actions are computed in ``dtype``, and are no wider."""
        own_dtype = getattr(th, np.dtype(self.space.dtype).name)
        if self.categories is not None:
            return (actions + th.tensor(self.categories[1].tolist())).reshape(-1, *self.shape).to(own_dtype)
        low, high, centre, half_range = (
            th.tensor(values.tolist(), dtype=dtype)
            for values in (*self._bounds_in(dtype), self.low + self.half_range, self.half_range)
        )
        rows = (centre + actions.to(dtype) * half_range).maximum(low).minimum(high)
        return rows.reshape(-1, *self.shape).to(dtype if dtype == th.float32 else own_dtype)

    def _bounds_in(self, dtype: th.dtype) -> tuple[np.ndarray, np.ndarray]:
        """The bounds, rounded inwards."""
        if dtype == th.float64:
            return self.low, self.high
        low, high = self.low.astype(np.float32), self.high.astype(np.float32)
        return (
            np.where(low < self.low, np.nextafter(low, high), low),
            np.where(high > self.high, np.nextafter(high, low), high),
        )

    def random(self, n_actions: int) -> th.Tensor:
        """Uniformly random actions in policy form."""
        if self.categories is None:
            return 2 * th.rand(n_actions, self.size) - 1
        return th.stack([th.randint(size, (n_actions,)) for size in self.categories[0].tolist()], dim=1)

    def to_vector(self, actions: th.Tensor) -> th.Tensor:
        """Policy form to the vector form of the action as executed."""
        rows = actions.reshape(actions.shape[0], int(np.prod(self.shape)))
        if self.categories is None:
            return rows.float().clamp(-1, 1) * self._is_free.to(rows.device)
        sizes = self.categories[0].tolist()
        return th.cat([th.nn.functional.one_hot(rows[:, i].long(), size) for i, size in enumerate(sizes)], 1).float()

    def from_vector(self, vectors: th.Tensor) -> th.Tensor:
        """Vector form to policy form; the largest entry of a category's block wins."""
        if self.categories is None:
            return vectors
        # ONNX cannot convert `split` to older opsets.
        edges = [0, *np.cumsum(self.categories[0]).tolist()]
        return th.stack([vectors[:, start:stop].argmax(1) for start, stop in itertools.pairwise(edges)], dim=1)


class Codec:
    """Both codecs of an env. Constructing it refuses the spaces that are not supported."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, layout: Layout = PLAIN) -> None:
        self.action = ActionCodec(action_space)
        self.obs = ObservationCodec(observation_space, layout, self.action.size)

    @property
    def max_change(self) -> th.Tensor | None:
        """The layout's, in policy form."""
        change = self.obs.layout.max_change
        return None if change is None else th.tensor(self.action.scaled_distance(change).tolist())

    def limited(self, rows: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """A batch of actions, held within ``max_change`` of those that led to these flat observations."""
        if (change := self.max_change) is None:
            return actions
        last, has_last = self.obs.history.last_action(rows)
        actions, last, change = self.action.to_vector(actions), last.float(), change.to(actions.device)
        return th.where(has_last[:, None], actions.minimum(last + change).maximum(last - change), actions)
