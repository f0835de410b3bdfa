"""Checks on what users pass in, with errors that name the cause and the remedy."""

import inspect
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

MAX_LAYER_WIDTH = 8192


def integer(name: str, value: Any, low: float = 1, high: float = math.inf) -> int:
    """Return ``value`` as an int. A whole float such as ``2e4`` will do."""
    whole = isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value).is_integer()
    if not whole or not low <= value <= high:
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"`{name}` must be a whole number {limits}, got {value!r}.")
    return int(value)


def number(name: str, value: Any, low: float = 0.0, high: float = math.inf, *, exclusive: bool = False) -> float:
    """Return ``value`` as a finite float in ``[low, high]``, or in ``(low, high)`` if ``exclusive``."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value):
        result = float(value)
        if low < result < high or (not exclusive and result in (low, high)):
            return result
    limits = f"{'(' if exclusive else '['}{low:g}, {high:g}{')' if exclusive or high == math.inf else ']'}"
    raise ValueError(f"`{name}` must be a finite number in {limits}, got {value!r}.")


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"`{name}` must be True or False, got {value!r}.")
    return bool(value)


def layer_widths(name: str, value: Any) -> list[int]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise ValueError(f"`{name}` must be a list of layer widths such as [128, 128], got {value!r}.")
    return [integer(name, width, high=MAX_LAYER_WIDTH) for width in value]


def choice(name: str, value: Any, valid: Sequence[str]) -> str:
    """Return the entry of ``valid`` that ``value`` spells, in any letter case."""
    if not isinstance(value, str) or value.strip().lower() not in valid:
        raise ValueError(f"Unknown `{name}` {value!r}. Choose one of {', '.join(map(repr, valid))}.")
    return value.strip().lower()


def build_part(name: str, part: Any, options: Any, table: Mapping[str, type], *args: Any) -> Any:
    """
    Construct a part from its name or class, with ``args`` first and then the user's ``options``.

    :param name: The argument that chose the part, such as ``"planner"``
    """
    part_class = part if isinstance(part, type) else table[choice(name, part, list(table))]
    if not isinstance(options, Mapping):
        raise ValueError(f"`{name}_kwargs` must be a dict, got {options!r}.")
    valid = option_names(part_class, len(args))
    if valid is not None and (unknown := [key for key in options if key not in valid]):
        raise ValueError(f"Unknown `{name}_kwargs` {unknown} for {part_class.__name__}. Valid keys: {valid}.")
    return part_class(*args, **options)


def option_names(part_class: type, n_positional: int, *, open_ended: bool = True) -> list[str] | None:
    """The keywords that a class takes, following ``**kwargs`` to its parents; None if it takes any."""
    names: list[str] = []
    for ancestor in part_class.__mro__:
        if ancestor is object or "__init__" not in vars(ancestor):
            continue
        parameters = list(inspect.signature(vars(ancestor)["__init__"]).parameters.values())[1:]
        positional = [p for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        names += [p.name for p in positional[n_positional:] + [p for p in parameters if p.kind == p.KEYWORD_ONLY]]
        if all(p.kind != p.VAR_KEYWORD for p in parameters) or (names and not open_ended):
            return names
    return None
