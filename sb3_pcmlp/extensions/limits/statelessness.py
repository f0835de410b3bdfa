"""Telling, without calling it, that a controller cannot hold a state."""

import numbers
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from sb3_pcmlp.core import pickling

_PURE_PACKAGES = "numpy", "math"
_WRITES = "STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "IMPORT_NAME"


def is_stateless(controller: Any, _seen: frozenset[int] = frozenset()) -> bool:
    """
    True only for a plain function that refers to nothing but constants, NumPy, ``math`` and other such functions.

    An extra call could ruin a controller that has a state. So whatever is in doubt, such as any object, has one.
    """
    if type(controller) is not FunctionType or vars(controller):
        return False
    if id(controller) in _seen:
        return True
    instructions = list(pickling.instructions(controller.__code__))
    if any(instruction.opname in _WRITES for instruction in instructions):
        return False
    names = {instruction.argval for instruction in instructions if instruction.opname == "LOAD_GLOBAL"}
    values = [controller.__globals__[name] for name in names if name in controller.__globals__]
    values += [cell.cell_contents for cell in controller.__closure__ or ()]
    values += [*(controller.__defaults__ or ()), *(controller.__kwdefaults__ or {}).values()]
    return all(_is_constant(value, _seen | {id(controller)}) for value in values)


def _is_constant(value: Any, seen: frozenset[int]) -> bool:
    if isinstance(value, tuple):
        return all(_is_constant(item, seen) for item in value)
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _PURE_PACKAGES
    return isinstance(value, numbers.Number | str | np.ufunc | None) or is_stateless(value, seen)
