"""
Which row of a table follows which: by the labels of episodes, and by time where the table has it.

Without times, a label that comes back after others is a rig's if it does so often, or if many turns are single rows.
Its rows are then joined, except across an unusually long absence. Any other is taken for a run's number in concatenated
files, and begins a new episode. Rows of one label that share a time but differ are refused, unless the times are just
an index that is in order.
"""

from typing import Any, NamedTuple

import numpy as np

# In usual steps. Two rows further apart than this have lost one between them, and nearer ones are no whole step.
_LONGEST_STEP, _SHORTEST_STEP = 1.5, 0.5
# Rigs that take turns often write a single row at a time. An episode that is stored in one piece hardly ever has one.
_SINGLE_ROW_SHARE = 0.25
# A label that comes back this many times is a rig's. With fewer, it is taken for a run's number in several files.
_RIG_RETURNS = 4
# Turns of more rows than this could also be whole episodes.
_LONGEST_PLAIN_TURN = 2
# Among rigs that take turns, a label that stays away this many times longer than it usually does has been used again.
_LONGEST_ABSENCE = 20


class Order(NamedTuple):
    """The rows of a table, run by run. A *run* is one use of a label: an episode, or all the episodes of a rig."""

    rows: np.ndarray
    #: For each of them, whether it is the last of its run.
    is_last: np.ndarray
    #: Whether the next of them was written one step later, in the same run.
    is_linked: np.ndarray
    #: What the user should know of this reading.
    warnings: list[str]


def order_rows(
    index: Any, labels: np.ndarray, times: np.ndarray | None, values: list[np.ndarray], is_time_named: bool
) -> Order:
    """
    :param labels: Whole numbers, with -1 for a blank
    :param values: The other columns in use, by which a repeated row is known
    :param is_time_named: False if the times are just the index
    """
    if times is None:
        return _by_position(index, labels)
    (rows,) = np.nonzero((labels >= 0) & ~np.isnan(times))
    rows = rows[np.lexsort((times[rows], labels[rows]))]
    (tied,) = np.nonzero((np.diff(times[rows]) == 0) & (np.diff(labels[rows]) == 0))
    differs = np.zeros(len(tied), dtype=bool)
    for array in values:
        one, other = array[rows[tied]], array[rows[tied + 1]]
        differs |= ((one != other) & ~(np.isnan(one) & np.isnan(other))).any(axis=tuple(range(1, array.ndim)))
    if not differs.any():
        return _by_time(index, labels, times, np.delete(rows, tied + 1))
    one, other = rows[tied[differs][0] + np.arange(2)]
    problem = f"Rows {index[one]} and {index[other]} (at positions {one} and {other}) have the same time, but differ."
    remedy = "If they come from different rigs or runs, give each its own label in the `episode` column."
    if is_time_named or ((np.diff(rows) < 0) & (np.diff(labels[rows]) == 0)).any():
        raise ValueError(
            f"Nothing was added. {problem} {remedy} If the clock was put back, give the times a time zone. If one "
            "corrects the other, drop the wrong one."
        )
    # An index that is coarser than the steps says nothing against the order of the rows.
    order = _by_position(index, labels)
    order.warnings.append(f"{problem} So the index is ignored, and missing rows cannot be detected. {remedy}")
    return order


def _by_time(index: Any, labels: np.ndarray, times: np.ndarray, rows: np.ndarray) -> Order:
    """:param rows: Label by label, in the order of time"""
    # Labels that begin together keep their own order, so that the order of the rows never matters.
    starts = np.full(labels.max(initial=0) + 1, np.inf)
    np.minimum.at(starts, labels[rows], times[rows])
    rows = rows[np.argsort(starts[labels[rows]], kind="stable")]
    goes_on, durations = np.diff(labels[rows]) == 0, np.diff(times[rows])
    if not goes_on.any():
        return _order(rows, goes_on, goes_on, [])
    # Starting low finds the usual step even if most are holes. The median then takes out the jitter.
    short = np.quantile(durations[goes_on], 0.25, method="lower")
    usual = np.median(durations[goes_on & (durations < _LONGEST_STEP * short)])
    is_step = (durations < _LONGEST_STEP * usual) & (durations >= _SHORTEST_STEP * usual)
    places = np.argsort(np.argsort(times[rows], kind="stable"))
    goes_on &= is_step | ~_is_used_again(places, labels[rows], _alternate_singly(places, labels[rows]))
    warnings = []
    if (is_hole := goes_on & ~is_step).any():
        first = is_hole.argmax()
        warnings.append(
            f"The table has {is_hole.sum()} hole(s) in time. The rows on either side are not joined into a step. The "
            f"first hole is after row {index[rows[first]]}, and lasts {durations[first] / usual:.3g} usual steps. If "
            "steps really vary that much in length, leave out `time` and reset the index."
        )
    return _order(rows, goes_on, goes_on & is_step, warnings)


def _by_position(index: Any, labels: np.ndarray) -> Order:
    # A row with no label is a gap in the episode of the row before it.
    labels = labels[np.maximum.accumulate(np.where(labels >= 0, np.arange(len(labels)), 0))]
    _, first_rows, inverse = np.unique(labels, return_index=True, return_inverse=True)
    rows = np.argsort(first_rows[inverse], kind="stable")
    goes_on, warnings = np.diff(labels[rows]) == 0, []
    is_seam = _crosses_files(index, rows, goes_on)
    comes_back = goes_on & (np.diff(rows) > 1) & ~is_seam
    runs = inverse[rows[1:]]
    is_rig = np.bincount(runs[comes_back], minlength=len(first_rows))[runs] >= _RIG_RETURNS
    is_rig |= _alternate_singly(rows, labels[rows])
    if (is_again := _is_used_again(rows, labels[rows], is_rig)).any():
        warnings.append(
            f"{is_again.sum()} time(s), first in row {index[rows[1:][is_again].min()]}, an episode's label comes back "
            "after other episodes, as in files that were concatenated. A new episode begins there. If it is the same "
            "one, name a `time` column, or sort the rows by episode with `kind='stable'`."
        )
    goes_on &= ~is_again
    if (is_joined := comes_back & goes_on).any() and _has_long_turns(rows, labels[rows]):
        warnings.append(
            f"Labels in the `episode` column come back {is_joined.sum()} times, first in row "
            f"{index[rows[1:][is_joined].min()]}, so they are read as rigs that take turns, and each one's rows are "
            "joined. If they number the episodes of several files, that creates steps that never happened: give each "
            "episode its own label. To confirm that they are rigs, sort the rows by label with `kind='stable'`."
        )
    if (is_seam := goes_on & is_seam).any():
        warnings.append(
            f"The index starts again at position {rows[1:][is_seam].min()}, as in files that were concatenated, so "
            f"{is_seam.sum()} step(s) across such places were left out. If the rows do follow on, reset the index."
        )
    return _order(rows, goes_on, goes_on & ~is_seam, warnings)


def _order(rows: np.ndarray, goes_on: np.ndarray, is_linked: np.ndarray, warnings: list[str]) -> Order:
    return Order(rows, ~np.append(goes_on, False)[: len(rows)], np.append(is_linked, False)[: len(rows)], warnings)


def _turn_lengths(places: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """
    Of the unbroken blocks of rows of those labels that have several.

    :param places: Where the rows stand in the table or in time. They come label by label.
    """
    is_same = np.diff(labels) == 0
    comes_back = is_same & (np.diff(places) > 1)
    starts = np.flatnonzero(np.append(True, comes_back | ~is_same)[: len(labels)])
    return np.diff(starts, append=len(labels))[np.isin(labels[starts], labels[1:][comes_back])]


def _alternate_singly(places: np.ndarray, labels: np.ndarray) -> bool:
    lengths = _turn_lengths(places, labels)
    return bool(len(lengths) and np.mean(lengths == 1) >= _SINGLE_ROW_SHARE)


def _has_long_turns(places: np.ndarray, labels: np.ndarray) -> bool:
    return not _alternate_singly(places, labels) and bool(
        np.median(_turn_lengths(places, labels)) > _LONGEST_PLAIN_TURN
    )


def _is_used_again(places: np.ndarray, labels: np.ndarray, is_rig: np.ndarray | bool) -> np.ndarray:
    """For each row but the last, whether the next has the same label but is of another run."""
    import pandas as pd

    distances = np.diff(places)
    comes_back = (np.diff(labels) == 0) & (distances > 1)
    if (is_turn := comes_back & is_rig).any():
        absences = pd.Series(distances[is_turn])
        usual = absences.groupby(labels[1:][is_turn]).transform("median")
        comes_back[is_turn] = (absences > _LONGEST_ABSENCE * usual).to_numpy()
    return comes_back


def _crosses_files(index: Any, rows: np.ndarray, goes_on: np.ndarray) -> np.ndarray:
    """For each row but the last, whether ``pandas.concat`` has left an index that restarts before the next."""
    if index.dtype.kind not in "iu" or index.hasnans or index.is_unique:
        return np.zeros(len(goes_on), dtype=bool)
    numbers = index.to_numpy(np.int64)
    files = np.cumsum(np.append(False, (np.diff(numbers) < 0) & (numbers[1:] == numbers[0])))
    crosses = np.diff(files[rows]) != 0
    # Frames with one row of each rig, or an index that numbers the rigs, are no files.
    return crosses & (crosses[goes_on].sum() < goes_on.sum() / 2)
