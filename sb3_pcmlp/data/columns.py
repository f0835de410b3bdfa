"""Reading the columns of a pandas DataFrame as numbers, flags and times. pandas is optional, so it is imported late."""

import re
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import numpy as np

Columns = Hashable | Sequence[Hashable]

_FLAGS = {"true": 1, "1": 1, "1.0": 1, "false": 0, "0": 0, "0.0": 0, "": 0}
# What `read_csv` takes for a blank, unless it is padded.
_BLANKS = {"", "nan", "-nan", "na", "n/a", "<na>", "#n/a", "#na", "null", "none"}


def listed(frame: Any, argument: str, names: Any) -> list[Any]:
    """One name or several, as a list. A tuple is one name if the table has such a column."""
    if isinstance(names, set | frozenset):
        raise ValueError(f"`{argument}` is a set, which has no order. Give a list, in the order of the space.")
    is_one = isinstance(names, str) or not np.iterable(names)
    return [names] if is_one or (isinstance(names, tuple) and names in frame.columns.tolist()) else list(names)


def column(frame: Any, name: Any) -> Any:
    """The column, or else the level of the index, of that name. Spaces around names and cells do not count."""
    names = frame.columns.tolist()
    found = [place for place, other in enumerate(names) if isinstance(name, Hashable) and {other} == {name}]
    if not found and name in list(frame.index.names):
        return _unpadded(frame.index.get_level_values(name).to_series(index=frame.index))
    if not found and isinstance(name, str):
        found = [place for place, other in enumerate(names) if isinstance(other, str) and other.strip() == name]
    if len(found) != 1:
        problem = f"{len(found)} columns named" if found else "no column"
        raise ValueError(f"The table has {problem} {name!r}. Its columns are {names}.")
    return _unpadded(frame.iloc[:, found[0]])


def _unpadded(cells: Any) -> Any:
    """What ``read_csv`` would have made of the column with no spaces around its cells."""
    import pandas as pd

    def is_padded(cell: Any) -> bool:
        return isinstance(cell, str) and cell != cell.strip()

    def stripped(cell: str) -> str | None:
        return None if cell.strip().lower() in _BLANKS else cell.strip()

    if cells.dtype.kind != "O" or not any(map(is_padded, cells.to_numpy(object))):
        return cells
    cells = pd.Series([stripped(cell) if is_padded(cell) else cell for cell in cells], cells.index, dtype=object)
    truths = cells.astype(str).str.lower().map({"true": 1.0, "false": 0.0})
    for parsed in (truths, pd.to_numeric(cells, errors="coerce")):
        if parsed.count() == cells.count():
            return parsed
    return cells


def numbers(frame: Any, argument: str, names: Columns, shape: tuple[int, ...]) -> np.ndarray:
    """Of shape ``(rows, *shape)``, with NaN for blanks."""
    if len(each := listed(frame, argument, names)) != (size := int(np.prod(shape))):
        raise ValueError(f"`{argument}` must name {size} column(s), one for each value of its space, got {names!r}.")
    return np.column_stack([_numbers(column(frame, name), name) for name in each]).reshape(len(frame), *shape)


def _numbers(cells: Any, name: Any) -> np.ndarray:
    import pandas as pd

    parsed = cells
    if cells.dtype.kind not in "biuf":
        # Times would pass for their nanoseconds.
        parsed = pd.to_numeric(cells.astype(str if cells.dtype.kind in "mM" else object), errors="coerce")
    values = parsed.to_numpy(float, na_value=np.nan)
    if (is_bad := np.isinf(values) | _is_unread(cells, np.isnan(values))).any():
        if np.isinf(values[is_bad.argmax()]):
            remedy = "If there was no reading, blank it: `frame.replace([numpy.inf, -numpy.inf], numpy.nan)`."
        elif re.fullmatch(r"\s*[-+]?[\d.' ]*\d,[\d,.]+(e[-+]?\d+)?\s*", str(cells.iloc[is_bad.argmax()]), re.I):
            remedy = "Say what the comma means: read the file with `decimal=','` or `thousands=','`."
        else:
            blanking = f"frame[{name!r}] = pandas.to_numeric(frame[{name!r}], errors='coerce')"
            remedy = f"Repair it or, if such cells mean that there was no reading, blank them: `{blanking}`."
        _refuse(cells, name, is_bad, "a finite number", remedy)
    return values


def flags(frame: Any, name: Any) -> np.ndarray:
    """Blank cells are False, and so is every row if ``name`` is None."""
    if name is None:
        return np.zeros(len(frame), dtype=bool)
    codes, distinct = column(frame, name).factorize()
    # Blanks have the code -1.
    values = np.array([*(_FLAGS.get(str(cell).strip().lower(), -1) for cell in distinct), 0])[codes]
    if (values < 0).any():
        raise ValueError(f"Column {name!r} must hold True or False, but row {first_row(frame, values < 0)} does not.")
    return values == 1


def times(frame: Any, name: Any) -> np.ndarray | None:
    """Since the earliest, with NaN for blanks: in seconds, or in a numeric column's units. None if there are none."""
    import pandas as pd

    if name is None and frame.index.dtype.kind not in "mM":
        return None
    cells = stamps = frame.index.to_series() if name is None else column(frame, name)
    if cells.dtype.kind not in "iufmM":
        stamps = pd.to_datetime(cells.astype(object), format="ISO8601", utc=True, errors="coerce")
        if (is_bad := _is_unread(cells, stamps.isna().to_numpy())).any():
            # Only the user knows whether 01/02 is in January or in February.
            parsing = f"frame[{name!r}] = pandas.to_datetime(frame[{name!r}], format=...)"
            _refuse(cells, name, is_bad, "a time in ISO 8601", f"Convert the column first: `{parsing}`.")
    # Subtracting first keeps the digits that float64 would lose.
    elapsed = stamps - stamps.min() if stamps.notna().any() else pd.Series(np.nan, frame.index)
    return _numbers(elapsed.dt.total_seconds() if elapsed.dtype.kind == "m" else elapsed, name)


def first_row(frame: Any, is_meant: np.ndarray) -> Any:
    """Its label in the index."""
    return frame.index[is_meant.argmax()]


def _is_unread(cells: Any, is_missing: np.ndarray) -> np.ndarray:
    """Which of the cells that gave no value are not blank."""
    is_unread = is_missing & cells.notna().to_numpy()
    is_unread[is_unread] = (cells[is_unread].astype(str).str.strip() != "").to_numpy()
    return is_unread


def _refuse(cells: Any, name: Any, is_bad: np.ndarray, expected: str, remedy: str) -> NoReturn:
    raise ValueError(
        f"Nothing was added. Column {name!r} holds {cells.iloc[is_bad.argmax()]!r} in row {first_row(cells, is_bad)}, "
        f"which is not {expected} ({is_bad.sum()} such cell(s) in all). {remedy}"
    )
