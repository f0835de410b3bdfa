"""A pandas DataFrame, as the arguments of ``add_transitions``."""

import warnings
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from sb3_pcmlp.core.codec import Codec, OutsideSpaceError
from sb3_pcmlp.data import columns, log_checks, replay
from sb3_pcmlp.data.columns import Columns
from sb3_pcmlp.data.table_order import Clues, Order, order_rows

# Of two changes of the observation, one is taken for a reset if it is this many times the other.
_RESET_JUMP = 2.0
# An action that all rows after endings share is a filler if they would share it by chance less often than this.
_FILLER_CHANCE = 0.01


class Names(NamedTuple):
    """The columns that ``add_table`` was given."""

    obs: Columns | Mapping[str, Columns]
    action: Columns
    reward: Hashable | None
    episode: Hashable | None
    terminated: Hashable | None
    truncated: Hashable | None
    time: Hashable | None


def from_table(frame: Any, codec: Codec, names: Names, clip_actions: bool) -> dict[str, Any]:
    """The steps from each row to the next one of its episode, and the endings that have no such row."""
    if not hasattr(frame, "columns"):
        raise ValueError(
            f"Expected a pandas DataFrame, got {type(frame).__name__}. Read a file with `pandas.read_csv`."
        )
    readings, actions = (
        _readings(frame, codec, names),
        columns.numbers(frame, "action", names.action, codec.action.shape),
    )
    rewards = np.zeros(len(frame)) if names.reward is None else columns.numbers(frame, "reward", names.reward, ())
    terminated, truncated = (columns.flags(frame, name) for name in (names.terminated, names.truncated))
    with _checking(frame, names, names.action, actions) as whole:
        actions[whole] = log_checks.bounded_actions(codec, actions[whole], clip_actions)
    if (is_huge := np.abs(rewards) > np.finfo(np.float32).max).any():
        raise ValueError(f"The reward in row {columns.first_row(frame, is_huge)} does not fit in float32. Repair it.")
    is_labelled, labels = names.episode is not None, columns.labels(frame, names.episode)
    of_obs = names.obs.values() if isinstance(names.obs, Mapping) else [names.obs]
    used = [name for each in (*of_obs, *names[1:]) if each is not None for name in columns.listed(frame, "", each)]
    clues = Clues.of(frame, names.time, used)
    order = order_rows(frame.index, labels, clues, [*readings.values(), actions, rewards, terminated, truncated])

    has_gap = (labels < 0) | (clues.times is not None and np.isnan(clues.times))
    has_gap |= ~np.all([_is_whole(array) for array in readings.values()], axis=0)
    # From here on, flags are in the order of `rows`.
    rows, is_read = order.rows, ~has_gap[order.rows]
    has_action, is_end = (_is_whole(actions) & ~np.isnan(rewards))[rows], (terminated | truncated)[rows]
    is_outcome, is_spare = _rows_after_endings(readings, actions[rows], order, is_end, has_action, names)
    is_end &= ~is_spare
    has_next = order.is_linked & np.where(is_end, np.roll(is_outcome, -1), True)
    if is_labelled and np.sum(is_end & ~has_next & has_action) > np.sum(is_end & has_next):
        # With one row a step, an episode that was cut short ends with a step too.
        is_end |= order.is_last & has_action & ~is_spare
    is_meant = (has_next | is_end) & ~is_spare
    has_gap[rows[is_meant & ~has_action]] = True
    has_next &= np.roll(is_read, -1)
    (kept,) = np.nonzero(is_meant & is_read & has_action & (has_next | is_end))

    if has_gap.any():
        order.warnings.append(
            f"{has_gap.sum()} row(s) with a blank cell were left out, the first being row "
            f"{columns.first_row(frame, has_gap)}. The rows before and after them are not joined into a step."
        )
    for message in order.warnings:
        warnings.warn(message, stacklevel=3)
    if not len(kept):
        raise ValueError("The table holds no step. A step needs two successive rows of one episode, with no blanks.")
    episodes = np.cumsum(np.roll(order.is_last | is_end, 1))[kept]
    is_final = is_end[kept[-1]] or (is_labelled and order.is_last[kept[-1] + 1])
    rows, next_rows = rows[kept], rows[kept + has_next[kept]]
    return {
        "obs": codec.obs.join({key: array[rows] for key, array in readings.items()}),
        "action": actions[rows],
        "reward": None if names.reward is None else rewards[rows],
        "next_obs": codec.obs.join({key: array[next_rows] for key, array in readings.items()}),
        "terminated": terminated[rows],
        "truncated": np.append(np.diff(episodes) != 0, is_final),
        "lacks_outcome": ~has_next[kept],
    }


def _readings(frame: Any, codec: Codec, names: Names) -> dict[str, np.ndarray]:
    obs, fields = names.obs, codec.obs.fields
    if isinstance(obs, Mapping) != codec.obs.is_dict or (isinstance(obs, Mapping) and set(obs) != set(fields)):
        form = f"a dict of column names for each of {list(fields)}" if codec.obs.is_dict else "column names"
        raise ValueError(f"`obs` must be {form}, got {obs!r}.")
    readings = {}
    for key, field in fields.items():
        own = obs[key] if isinstance(obs, Mapping) else obs
        readings[key] = columns.numbers(frame, "obs", own, field.shape)
        with _checking(frame, names, own, readings[key]) as whole:
            rows = readings[key][whole].reshape(len(whole), int(np.prod(field.shape)))
            log_checks.refuse_unstorable(rows, field.space)
            if field.categories is not None:
                # One-hot rows can be far wider than the table.
                for start in range(0, len(rows), size := replay.chunk_size(codec, 1)):
                    try:
                        field.encode(rows[start : start + size])
                    except OutsideSpaceError as error:
                        raise OutsideSpaceError(start + error.row, error.problem, error.column) from None
    return readings


def _rows_after_endings(
    readings: dict[str, np.ndarray],
    actions: np.ndarray,
    order: Order,
    is_end: np.ndarray,
    has_action: np.ndarray,
    names: Names,
) -> tuple[np.ndarray, np.ndarray]:
    """
    The row after an ending is either a closing row, with the episode's last observation, or the next one's first step.

    They are closing rows if most have no action or end their label, or if all hold the same filler action. Otherwise
    the reset's jump decides, with a warning: it comes after a closing row, and before a first step.

    :return: Which rows are closing rows, and which start no step: those, or else the rows that are in doubt
    """
    follows, none = np.roll(is_end & order.is_linked, 1), np.zeros(len(is_end), dtype=bool)
    # A closing row may repeat the ending's flag, but has no closing row of its own.
    places = np.arange(len(follows))
    may_close = (places - np.maximum.accumulate(np.where(follows, 0, places))) % 2 == 1
    is_closing = ~has_action | (order.is_last & (names.episode is not None))
    if not follows.any() or is_closing[may_close].mean() > 0.5:
        return may_close, may_close
    # The layout shows in where the observation jumps: on the way to that row, or on the way from it.
    jumps = _jumps(readings, order, order.is_linked & ~is_end & ~follows)
    is_telling = may_close & ~np.isnan(jumps + np.roll(jumps, 1))
    # From a row that is an ending itself, it jumps in either layout.
    (places,) = np.nonzero(is_telling & ~is_end if (is_telling & ~is_end).any() else is_telling)
    onto, onward = (np.median(jumps[rows]) if len(rows) else 0.0 for rows in (places - 1, places))
    jumps_onto = onto > _RESET_JUMP * onward
    remedy = "name an `episode` column that has a new value for each episode, or leave the action blank in closing rows"
    guess = (
        "It is unclear whether this table has closing rows, which hold just an episode's last observation. Judging by "
        f"where the observation jumps, it is read as having {'none' if jumps_onto else 'one after each episode'}. "
        f"To be sure, {remedy}."
    )
    if _share_a_filler(actions[may_close & has_action], actions[~may_close & has_action]):
        # A controller may begin every episode with the same action. Then it began the table with it too.
        if not (jumps_onto and np.array_equal(actions[0], actions[may_close & has_action][0])):
            return may_close, may_close
    elif onward > _RESET_JUMP * onto:
        order.warnings.append(guess)
        return may_close, may_close
    elif jumps_onto:
        order.warnings.append(guess)
        if names.episode is None and names.truncated is None and (n := np.sum(jumps[~is_end] > onto / _RESET_JUMP)):
            order.warnings.append(
                f"In {n} step(s) the observation jumps as it does at a reset. If time limits ended episodes there, "
                "the model will learn those resets as dynamics. In that case, add the table to a new agent (steps "
                "cannot be removed), and name an `episode` or a `truncated` column."
            )
        return none, none
    order.warnings.append(
        "The table does not show whether the row after an episode's end is a closing row, with that episode's last "
        "observation, or the next episode's first step. So each episode's last step gets no next observation, and "
        f"{np.sum(follows & ~is_end)} such row(s) are left out. To settle it, {remedy}."
    )
    return none, follows & ~is_end


def _share_a_filler(actions: np.ndarray, others: np.ndarray) -> bool:
    """Whether these actions are all the same, and the others vary too much for that to be chance."""
    if not len(others) or (actions != actions[0]).any():
        return False
    share = (others == actions[0]).reshape(len(others), -1).all(axis=1).mean()
    return bool((others != others[0]).any() and share ** (len(actions) - 1) < _FILLER_CHANCE)


def _jumps(readings: dict[str, np.ndarray], order: Order, is_ordinary: np.ndarray) -> np.ndarray:
    """How far the observation moves from each row to the next, in ordinary changes; NaN where that is not known."""
    squares = np.where(order.is_linked, 0.0, np.nan)
    for array in readings.values():
        for values in array.reshape(len(array), -1).T:
            changes = np.abs(np.diff(values[order.rows], append=0))
            usual = changes[is_ordinary & ~np.isnan(changes)]
            # Bad readings and unmarked resets must not set the scale.
            if len(usual) and (scale := np.quantile(usual, 0.9)) > 0:
                squares += (changes / scale) ** 2
    return np.sqrt(squares)


def _is_whole(array: np.ndarray) -> np.ndarray:
    return ~np.isnan(array).any(axis=tuple(range(1, array.ndim)))


@contextmanager
def _checking(frame: Any, names: Names, checked: Columns, array: np.ndarray) -> Iterator[np.ndarray]:
    """Gives the rows with no blank, and words a refusal of one of them in the table's own terms."""
    (rows,) = np.nonzero(_is_whole(array))
    try:
        yield rows
    except OutsideSpaceError as error:
        row, name = rows[error.row], columns.listed(frame, "", checked)[error.column]
        episode = "" if names.episode is None else f" (episode {columns.column(frame, names.episode).iloc[row]})"
        raise ValueError(
            f"Nothing was added. In row {frame.index[row]} of {name!r}{episode}, {error.problem}"
        ) from None
