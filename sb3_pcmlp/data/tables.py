"""Logs in other people's formats, as the arguments of ``add_transitions``."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sb3_pcmlp.core.codec import Codec, OutsideSpaceError

Columns = str | Sequence[str]


def from_dataset(dataset: Any, codec: Codec) -> dict[str, Any]:
    """The steps of a Minari data set."""
    if not hasattr(dataset, "iterate_episodes"):
        raise ValueError(f"Expected a Minari data set, got {dataset!r}. Open one with `minari.load_dataset(name)`.")
    episodes = [episode for episode in dataset.iterate_episodes() if len(episode.rewards)]
    if not episodes:
        raise ValueError("The data set holds no step.")
    observations = [codec.obs.split(episode.observations) for episode in episodes]
    arguments = {
        name: codec.obs.join(
            {key: np.concatenate([part[key][rows] for part in observations]) for key in codec.obs.fields}
        )
        for name, rows in (("obs", slice(-1)), ("next_obs", slice(1, None)))
    }
    for name, field in (("action", "actions"), ("reward", "rewards"), ("terminated", "terminations")):
        arguments[name] = np.concatenate([getattr(episode, field) for episode in episodes])
    # An episode ends with its last step, whatever its flags say.
    arguments["truncated"] = np.concatenate([np.arange(len(e.rewards)) == len(e.rewards) - 1 for e in episodes])
    return arguments


def from_table(
    frame: Any,
    codec: Codec,
    obs: Columns | Mapping[str, Columns],
    action: Columns,
    reward: str | None,
    episode: str | None,
    terminated: str | None,
) -> dict[str, Any]:
    """The steps from each row of a DataFrame to the next one of its episode."""
    if not hasattr(frame, "columns"):
        raise ValueError(
            f"Expected a pandas DataFrame, got {type(frame).__name__}. Read a file with `pandas.read_csv`."
        )
    if isinstance(obs, Mapping) != codec.obs.is_dict or (
        isinstance(obs, Mapping) and set(obs) != set(codec.obs.fields)
    ):
        form = f"a dict of column names for each of {list(codec.obs.fields)}" if codec.obs.is_dict else "column names"
        raise ValueError(f"`obs` must be {form}, got {obs!r}.")
    names = obs if isinstance(obs, Mapping) else {"": obs}
    readings = {key: _numbers(frame, "obs", names[key], field.shape) for key, field in codec.obs.fields.items()}
    actions = _numbers(frame, "action", action, codec.action.shape)
    rewards = np.zeros(len(frame)) if reward is None else _numbers(frame, "reward", reward, ())
    ends = np.zeros(len(frame)) if terminated is None else _numbers(frame, "terminated", terminated, ())
    if not (is_flag := np.isin(ends, (0, 1)) | np.isnan(ends)).all():
        raise ValueError(f"Column {terminated!r} must hold True or False, but row {_row(frame, ~is_flag)} does not.")
    _refuse_outside(frame, action, actions, codec.action.refuse_out_of_bounds)
    for key, field in codec.obs.fields.items():
        _refuse_outside(frame, names[key], readings[key], field.encode)

    # Episodes may take turns, as the machines in one log do.
    labels = np.zeros(len(frame), dtype=int) if episode is None else _column(frame, episode).factorize()[0]
    rows, next_rows, is_last = _pairs(labels)
    is_read = np.all([_is_whole(array) for array in readings.values()], axis=0) & (labels >= 0)
    is_step = is_read & _is_whole(actions) & ~np.isnan(rewards + ends)
    # A terminal row's outcome is in the next one, from which nothing goes on.
    is_real = ~np.isin(rows, next_rows[ends[rows] == 1])
    is_kept = is_real & is_step[rows] & is_read[next_rows]
    _warn_of_losses(frame, ~is_read | (~is_step & np.isin(np.arange(len(frame)), rows[is_real])), ends, rows)
    if not is_kept.any():
        raise ValueError("The table holds no step. One takes two whole rows of the same episode, one after the other.")
    rows, next_rows = rows[is_kept], next_rows[is_kept]
    return {
        "obs": codec.obs.join({key: array[rows] for key, array in readings.items()}),
        "action": actions[rows],
        "reward": None if reward is None else rewards[rows],
        "next_obs": codec.obs.join({key: array[next_rows] for key, array in readings.items()}),
        "terminated": ends[rows] == 1,
        "truncated": np.append(np.diff(labels[rows]) != 0, is_last[is_kept][-1] and episode is not None),
    }


def _pairs(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows, episode by episode; the next row of each in its episode; and whether that is the episode's last."""
    # A row with no label is a gap in the episode of the row before it.
    labelled = np.maximum.accumulate(np.where(labels >= 0, np.arange(len(labels)), 0))
    order = np.argsort(labels[labelled], kind="stable")
    goes_on = np.diff(labels[labelled][order]) == 0
    return order[:-1][goes_on], order[1:][goes_on], ~np.append(goes_on[1:], False)[: len(goes_on)][goes_on]


def _column(frame: Any, name: str) -> Any:
    if (count := list(frame.columns).count(name)) != 1:
        problem = "no column" if count == 0 else f"{count} columns named"
        raise ValueError(f"The table has {problem} {name!r}. Its columns are {list(frame.columns)}.")
    return frame[name]


def _listed(names: Columns) -> list[str]:
    return [names] if isinstance(names, str | int) else list(names)


def _numbers(frame: Any, argument: str, names: Columns, shape: tuple[int, ...]) -> np.ndarray:
    """Of shape ``(rows, *shape)``, with NaN for gaps."""
    import pandas as pd

    if len(_listed(names)) != (size := int(np.prod(shape))):
        raise ValueError(f"`{argument}` must name {size} column(s), one for each value of its space, got {names!r}.")
    columns = []
    for name in _listed(names):
        column = _column(frame, name)
        # Times would pass for their nanoseconds.
        is_time = column.dtype.kind in "mM"
        values = pd.to_numeric(column.astype(str if is_time else object), errors="coerce").to_numpy(
            float, na_value=np.nan
        )
        if (is_bad := np.isinf(values) | (np.isnan(values) & column.notna().to_numpy())).any():
            raise ValueError(
                f"Column {name!r} holds {column.iloc[is_bad.argmax()]!r} in row {_row(frame, is_bad)}, which is not a "
                "finite number. Repair it, or read the file with `decimal=` or `na_values=`. Nothing was added."
            )
        columns.append(values)
    return np.column_stack(columns).reshape(len(frame), *shape)


def _is_whole(array: np.ndarray) -> np.ndarray:
    return ~np.isnan(array).any(axis=tuple(range(1, array.ndim)))


def _row(frame: Any, is_meant: np.ndarray) -> Any:
    """The label of the first."""
    return frame.index[is_meant.argmax()]


def _refuse_outside(frame: Any, names: Columns, array: np.ndarray, check: Any) -> None:
    (rows,) = np.nonzero(_is_whole(array))
    try:
        check(array[rows])
    except OutsideSpaceError as error:
        raise ValueError(
            f"Nothing was added. In row {frame.index[rows[error.row]]} of {_listed(names)[error.column]!r}, "
            f"{error.problem}"
        ) from None


def _warn_of_losses(frame: Any, has_gap: np.ndarray, ends: np.ndarray, rows: np.ndarray) -> None:
    if has_gap.any():
        warnings.warn(
            f"{has_gap.sum()} row(s) with a gap were left out, the first being row {_row(frame, has_gap)}. No step "
            "was made across them.",
            stacklevel=4,
        )
    if n_lost := np.count_nonzero(np.delete(ends, rows) == 1):
        warnings.warn(
            f"{n_lost} terminal row(s) end their episode with no row after them, so these terminations cannot be "
            "learned. Add a row with the final observation after each.",
            stacklevel=4,
        )
