"""Reading a pandas DataFrame's columns as numbers, flags, labels and times. pandas is optional, so imported late."""

import re
import unicodedata
import warnings
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import numpy as np

Columns = Hashable | Sequence[Hashable]

_FLAGS = {"true": 1, "1": 1, "1.0": 1, "false": 0, "0": 0, "0.0": 0, "": 0}
# What `read_csv` takes for a blank, unless it is padded.
_BLANKS = {"", "nan", "-nan", "na", "n/a", "<na>", "#n/a", "#na", "null", "none"}
# How a date begins, and a time of day.
_DATE = re.compile(
    r"\s*(\d{1,4}[-/. ]\w{1,9}[-/. ]\d{2,4}(?![\d-])|(19|20)\d{6}[T _]\d\d|([A-Z][a-z]{2,8},? +){1,2}\d\d?\b.*\d{4})"
)
_SEPARATOR = re.compile(r"_|(?<=/\d{4}):")
_TIME_OF_DAY = re.compile(r"\s*\d{1,2}:\d\d")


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
        return level(frame, list(frame.index.names).index(name))
    if not found and isinstance(name, str):
        found = [place for place, other in enumerate(names) if isinstance(other, str) and other.strip() == name]
    if len(found) != 1:
        problem = f"{len(found)} columns named" if found else "no column"
        raise ValueError(f"The table has {problem} {name!r}. Its columns are {names}.")
    return _unpadded(frame.iloc[:, found[0]])


def level(frame: Any, place: int) -> Any:
    """A level of the index, as a column."""
    return _unpadded(frame.index.get_level_values(place).to_series(index=frame.index))


def _unpadded(cells: Any) -> Any:
    """What ``read_csv`` would have made of the column with no spaces around its cells."""
    import pandas as pd

    def is_padded(cell: Any) -> bool:
        return isinstance(cell, str) and cell != cell.strip()

    def stripped(cell: str) -> str | None:
        return None if cell.strip().lower() in _BLANKS else cell.strip()

    if cells.dtype.kind not in "OU" or not any(map(is_padded, cells.to_numpy(object))):
        return cells
    cells = pd.Series([stripped(cell) if is_padded(cell) else cell for cell in cells], cells.index, object, cells.name)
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


def labels(frame: Any, name: Any) -> np.ndarray:
    """As whole numbers, with -1 for a blank. All are 0 if ``name`` is None."""
    if name is None:
        return np.zeros(len(frame), int)
    codes, distinct = column(frame, name).factorize(sort=True)
    spellings: dict[str, Any] = {}
    for label in distinct:
        plain = unicodedata.normalize("NFKC", str(label)).casefold().removesuffix(".0")
        # To part two spellings of one label makes false steps, and so does joining two labels.
        if (other := spellings.setdefault(plain, label)) is not label:
            raise ValueError(
                f"Nothing was added. Column {name!r} holds {other!r} and {label!r}, which differ only in letter case "
                "or type. If they are one label, spell them alike. If not, rename one."
            )
    return codes


def stamp_columns(candidates: list[Any]) -> list[Any]:
    """Those that hold time stamps, by their type or as text. A column of dates and one of times of day become one."""
    texts = [cells for cells in candidates if cells.dtype.kind not in "biufm" and cells.notna().any()]
    clocks = [cells for cells in texts if _TIME_OF_DAY.match(str(cells.dropna().iloc[0]))]
    dates = [cells for cells in texts if str(cells.dtype).startswith("period") or _holds_dates(cells.dropna())]
    days = [cells for cells in dates if ":" not in cells.dropna().head(2).astype(str).iloc[0]]
    if len(days) == len(clocks) == 1:
        joined = days[0].astype("string").str.cat(clocks[0].astype("string").array, sep=" ")
        return [*(cells for cells in dates if cells is not days[0]), joined.rename(clocks[0].name)]
    return dates + clocks


def _holds_dates(cells: Any) -> bool:
    import pandas as pd

    # An address or the name of a batch may look like one.
    with warnings.catch_warnings(action="ignore"):
        first = _SEPARATOR.sub(" ", str(cells.iloc[0]))
        return bool(_DATE.match(first)) and pd.notna(pd.to_datetime(first, errors="coerce"))


def counts(cells: Any) -> np.ndarray | None:
    """:func:`times` of numbers and durations, also as text. None for anything else."""
    import pandas as pd

    if cells.dtype.kind in "iufm":
        return times(cells)
    if cells.dtype.kind not in "bM" and cells.notna().any():
        first = str(cells.dropna().iloc[0])
        parse = pd.to_timedelta if " days " in first else pd.to_numeric
        if pd.notna(parse(first, errors="coerce")):
            parsed = parse(cells.astype("string"), errors="coerce")
            return times(parsed) if parsed.count() == cells.count() else None
    return None


def times(cells: Any) -> np.ndarray:
    """Since the earliest, with NaN for blanks: in seconds, or in a numeric column's units."""
    import pandas as pd

    if not cells.notna().any():
        return np.full(len(cells), np.nan)
    cells = cells.dt.to_timestamp() if isinstance(cells.dtype, pd.PeriodDtype) else cells
    if cells.dtype.kind in "iufmM":
        return _elapsed(cells)
    if (numbers := counts(cells)) is not None:
        return numbers
    texts = cells.astype("string").str.replace(_SEPARATOR, " ", regex=True)
    readings = []
    for options in ({"format": "ISO8601"}, {"dayfirst": False}, {"dayfirst": True}):
        with warnings.catch_warnings(action="ignore"):
            stamps = pd.to_datetime(texts, utc=True, errors="coerce", **options)
        if not (is_bad := _is_unread(cells, stamps.isna().to_numpy())).any():
            readings.append(_elapsed(stamps))
            if "format" in options:
                break
    # Only the user knows whether 01/02 is in January or in February, so it must make no difference.
    if not (readings and np.array_equal(readings[0], readings[-1], equal_nan=True)):
        parsing = f"frame[{cells.name!r}] = pandas.to_datetime(frame[{cells.name!r}], format=...)"
        remedy = f"Convert the column first, `{parsing}`, or drop it."
        _refuse(cells, cells.name, cells.notna().to_numpy() if readings else is_bad, "a time with one meaning", remedy)
    return readings[0]


def _elapsed(stamps: Any) -> np.ndarray:
    # Subtracting first keeps the digits that float64 would lose.
    elapsed = stamps - stamps.min()
    return _numbers(elapsed.dt.total_seconds() if elapsed.dtype.kind == "m" else elapsed, stamps.name)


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
