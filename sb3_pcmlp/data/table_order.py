"""
Which row of a table follows which: by the labels of episodes, by time where the table has it, and else by its index.

Without times, a label that comes back after others is a rig's if it does so often, or if many turns are single rows.
Its rows are then joined, except across an unusually long absence. Any other is taken for a run's number in concatenated
files, and begins a new episode. Rows of one label that share a time but differ are refused, unless the times were not
named and are in order.
"""

import re
from typing import Any, NamedTuple

import numpy as np

from sb3_pcmlp.data import columns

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
# Rows are in the order of time if this share of them, and at least this many, follow at the usual interval.
_ORDERED_SHARE, _FEWEST_ORDERED = 0.75, 8
# Numbers under the first kind of name may be times, and under the second they are.
_MAYBE_A_CLOCK = re.compile(r"(?i:(?!.*(left|remain|to_go)).*(time|stamp|elapsed).*|step|tick|epoch|Unnamed: 0)|t")
_SURELY_A_CLOCK = re.compile(r"(?i:time|time_?stamp|ts)")
# A column that has fewer times than this, such as one of alarms, is not the time of each row.
_FILLED_SHARE = 0.9
_OTHER_RUNS = "If they come from different rigs or runs, give each its own label in the `episode` column."
_OTHER_CLOCK = "If the clock was put back, as at the end of summer time, give the times a time zone."


class Clues(NamedTuple):
    """What a table says of the order of its rows, besides their positions and labels."""

    times: np.ndarray | None
    is_time_named: bool
    #: For messages: where the times are from.
    source: str
    #: The last level of the index, if that holds numbers.
    numbers: np.ndarray | None
    #: A number for each value of the other levels, such as the keys of ``pandas.concat``.
    sections: np.ndarray
    #: Other numbers that may be times, by the names of their columns.
    clocks: dict[str, np.ndarray]

    @classmethod
    def of(cls, frame: Any, time: Any, used: list[Any]) -> "Clues":
        """:param used: The names of the columns that have another purpose"""
        sections, numbers = np.zeros(len(frame), int), None
        if time is not None:
            return cls(columns.times(columns.column(frame, time)), True, repr(time), None, sections, {})
        levels = [columns.level(frame, i) for i, name in enumerate(frame.index.names) if name not in used]
        others = [cells for name, cells in frame.items() if name not in used and str(name).strip() not in used]
        stamps, times = _times_of_rows(levels, others)
        levels = [cells for cells in levels if cells is not stamps]
        if levels and (numbers := columns.counts(levels[-1])) is not None:
            levels.pop()
        for codes, distinct in (cells.factorize() for cells in levels):
            # A level with a value for each row names the rows, and not their sections.
            sections = sections * (len(distinct) + 1) + codes * (2 * len(distinct) <= len(frame))
        clocks = {
            name: values
            for name, cells in ((str(cells.name).strip(), cells) for cells in others)
            if _MAYBE_A_CLOCK.fullmatch(name) or _SURELY_A_CLOCK.fullmatch(name) or cells.dtype.kind == "m"
            if (values := columns.counts(cells)) is not None
        }
        source = "the index" if stamps is None or stamps.name is None else repr(stamps.name)
        return cls(times, False, source, numbers, sections, clocks)


def _times_of_rows(levels: list[Any], others: list[Any]) -> tuple[Any, np.ndarray | None]:
    """The level or column with the time of each row, and its values. There may also be a date, or a run's start."""
    indexed = columns.stamp_columns(levels) + [cells for cells in levels if cells.dtype.kind == "m"]
    filled = [cells for cells in columns.stamp_columns(others) if cells.notna().mean() >= _FILLED_SHARE]
    if not (sizes := [cells.nunique() for cells in indexed + filled]):
        return None, None
    # The index goes before any column that is not far finer.
    sizes[: len(indexed)] = [_RIG_RETURNS**2 * size for size in sizes[: len(indexed)]]
    best = (indexed + filled)[int(np.argmax(sizes))]
    times = columns.times(best)
    for rival, size in zip(filled, sizes[len(indexed) :], strict=True):
        if rival is not best and 2 * size > max(sizes):
            rivals = columns.times(rival)
            if np.mean(np.diff(rivals[np.lexsort((rivals, times))]) < 0) > 1 - _FILLED_SHARE:
                raise ValueError(
                    f"Nothing was added. The times in {best.name!r} and {rival.name!r} put the rows in different "
                    "orders. Name the right one as `time`."
                )
    return best, times


class Order(NamedTuple):
    """The rows of a table, run by run. A *run* is one use of a label: an episode, or all the episodes of a rig."""

    rows: np.ndarray
    #: For each of them, whether it is the last of its run.
    is_last: np.ndarray
    #: Whether the next of them was written one step later, in the same run.
    is_linked: np.ndarray
    #: What the user should know of this reading.
    warnings: list[str]


def order_rows(index: Any, labels: np.ndarray, clues: Clues, values: list[np.ndarray]) -> Order:
    """
    :param labels: Whole numbers, with -1 for a blank
    :param values: The other columns in use, by which a repeated row is known
    """
    if (times := clues.times) is None:
        return _by_position(index, labels, clues)
    (rows,) = np.nonzero((labels >= 0) & ~np.isnan(times))
    rows = rows[np.lexsort((times[rows], labels[rows]))]
    (tied,) = np.nonzero((np.diff(times[rows]) == 0) & (np.diff(labels[rows]) == 0))
    differs = np.zeros(len(tied), dtype=bool)
    for array in values:
        one, other = array[rows[tied]], array[rows[tied + 1]]
        differs |= ((one != other) & ~(np.isnan(one) & np.isnan(other))).any(axis=tuple(range(1, array.ndim)))
    if not differs.any():
        return _by_time(index, labels, times, np.delete(rows, tied + 1), clues)
    one, other = rows[tied[differs][0] + np.arange(2)]
    problem = f"Rows {index[one]} and {index[other]} (at positions {one} and {other}) have the same time, but differ."
    problem += f" The times are from {clues.source}. If they are coarser than the steps, list the rows oldest first."
    is_next = np.diff(labels[rows]) == 0
    if clues.is_time_named or ((np.diff(rows) < 0) & is_next).any():
        raise ValueError(
            f"Nothing was added. {problem} {_OTHER_RUNS} {_OTHER_CLOCK} If one corrects the other, drop the wrong one."
        )
    # Times that are coarser than the steps say nothing against the order of the rows, and still show long holes.
    ticks, sections = np.diff(times[rows]), np.full(len(labels), -1)
    usual = np.median(ticks[is_next & (ticks > 0)]) if (is_next & (ticks > 0)).any() else np.inf
    sections[rows] = np.cumsum(np.append(False, (ticks > _LONGEST_STEP * usual) | (np.diff(clues.sections[rows]) != 0)))
    order = _by_position(index, labels, clues._replace(sections=sections))
    order.warnings.append(f"{problem} So the rows are taken in their own order. {_OTHER_RUNS}")
    return order


def _by_time(index: Any, labels: np.ndarray, times: np.ndarray, rows: np.ndarray, clues: Clues) -> Order:
    """:param rows: Label by label, in the order of time"""
    _refuse_overlaps(index, labels, times, rows)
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
    # Of two rows that are too near each other, either may be the stray one.
    is_crowded = np.convolve(goes_on & (durations <= _SHORTEST_STEP * usual), np.ones(3))[1:-1] > 0
    is_step = (durations < _LONGEST_STEP * usual) & ~is_crowded
    places = np.argsort(np.argsort(times[rows], kind="stable"))
    goes_on &= is_step | ~_is_used_again(places, labels[rows], _alternate_singly(places, labels[rows]))
    warnings = []
    if (is_hole := goes_on & ~is_step).any():
        first = is_hole.argmax()
        warnings.append(
            f"The table has {is_hole.sum()} hole(s) in time, going by {clues.source}. The rows on either side are not "
            f"joined into a step. The first hole is after row {index[rows[first]]}, and lasts "
            f"{durations[first] / usual:.3g} usual steps. If steps really vary that much in length, leave out `time` "
            "and drop the times."
        )
    return _order(rows, goes_on, goes_on & is_step & ~_between_sections(clues, rows, goes_on), warnings)


def _refuse_overlaps(index: Any, labels: np.ndarray, times: np.ndarray, rows: np.ndarray) -> None:
    """Raise if the rows are in order but for a jump back in time. Sorting would shuffle two stretches together."""
    listed = rows[np.lexsort((rows, labels[rows]))]
    goes_on, intervals = np.diff(labels[rows]) == 0, np.diff(times[listed])
    if goes_on.sum() < _FEWEST_ORDERED:
        return
    usual = np.median(intervals[goes_on])
    if np.mean(np.abs(intervals[goes_on] - usual) < abs(usual) / 2) < _ORDERED_SHARE:
        return
    places = np.empty(len(labels), int)
    places[listed] = np.arange(len(listed))
    is_mixed = (
        goes_on & (np.abs(np.diff(places[rows])) > 1) & (np.diff(times[rows]) < 1.2 * _SHORTEST_STEP * abs(usual))
    )
    if is_mixed.any():
        one, other = index[rows[is_mixed.argmax() + np.arange(2)]]
        raise ValueError(
            f"Nothing was added. The time jumps back, so that rows {one} and {other} are far apart in the table, and "
            f"less than a step apart in time. {_OTHER_RUNS} {_OTHER_CLOCK}"
        )


def _by_position(index: Any, labels: np.ndarray, clues: Clues) -> Order:
    # A row with no label is a gap in the episode of the row before it.
    labels = labels[np.maximum.accumulate(np.where(labels >= 0, np.arange(len(labels)), 0))]
    _, first_rows, inverse = np.unique(labels, return_index=True, return_inverse=True)
    rows = np.argsort(first_rows[inverse], kind="stable")
    goes_on, warnings = np.diff(labels[rows]) == 0, []
    is_seam = _seams(clues, rows, goes_on)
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
            f"The index jumps at position {rows[1:][is_seam].min()}, or a clock does, as where rows were dropped or "
            f"files joined. So {is_seam.sum()} step(s) across such places were left out. If the rows do follow on, "
            f"reset the index{f' and drop {list(clues.clocks)}' if clues.clocks else ''}."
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


def _between_sections(clues: Clues, rows: np.ndarray, goes_on: np.ndarray) -> np.ndarray:
    is_between = goes_on & (np.diff(clues.sections[rows]) != 0)
    # With a section for each moment, as when frames with one row of each rig are joined, sections part nothing.
    return is_between & (2 * is_between.sum() <= goes_on.sum())


def _seams(clues: Clues, rows: np.ndarray, goes_on: np.ndarray) -> np.ndarray:
    """For each row but the last, whether the index or a clock shows a hole or another file before the next."""
    is_seam = _between_sections(clues, rows, goes_on)
    if not (goes_on := goes_on & ~is_seam).any():
        return is_seam
    for name, values in clues.clocks.items() if goes_on.sum() >= _FEWEST_ORDERED else ():
        rises = np.diff(values[rows])
        if np.mean(rises[goes_on] < 0) >= (1 - _ORDERED_SHARE if _SURELY_A_CLOCK.fullmatch(name) else _ORDERED_SHARE):
            raise ValueError(
                f"Nothing was added. Column {name!r} falls from row to row. If it is the time, and the log is not "
                f"oldest first, pass `time={name!r}`. If not, drop that column."
            )
        is_usual = np.abs(rises - (usual := np.nanmedian(rises[goes_on]))) < usual / 2
        if np.mean(is_usual[goes_on]) >= _ORDERED_SHARE:
            is_seam |= goes_on & ~is_usual & ~np.isnan(rises)
    if (numbers := clues.numbers) is None:
        return is_seam
    rises, is_unique = np.diff(numbers[rows]), len(np.unique(numbers)) == len(numbers)
    if np.mean(rises[goes_on] < 0) > (0 if is_unique else 0.5):
        raise ValueError(
            "Nothing was added. The index is not in the order of the rows, as in a log that was reversed, shuffled or "
            "sorted. Name a `time` column, or call `sort_index()` if the index is right, or `reset_index(drop=True)` "
            "if the rows are."
        )

    def jumps(n_rows: np.ndarray | int) -> np.ndarray:
        # Starting low finds the stride even if most are holes.
        strides = (rises / n_rows)[goes_on & (rises >= 0)]
        stride = np.quantile(strides, 0.1, method="lower") if len(strides) else 0.0
        return goes_on & ~(np.abs(rises - stride * n_rows) <= stride / 2)

    # The index counts either the rows of all labels, or the steps of each.
    places = np.argsort(np.argsort(numbers))[rows] if is_unique else rows
    return is_seam | min(jumps(np.diff(places)), jumps(1), key=np.count_nonzero)
