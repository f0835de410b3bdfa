"""
Pickling with care: a function without any env, which may hold a password or a large simulator; and reading back data
without running any code that the file brings.
"""

import dis
import functools
import inspect
import io
import itertools
import pickle
import sys
from collections.abc import Callable, Iterator
from types import CodeType, SimpleNamespace
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

# The functions that arrays, spaces and their generators are rebuilt by.
_BUILDERS = {
    *("_reconstruct", "scalar", "_frombuffer", "zeros", "dtype", "ndarray"),
    *("__generator_ctor", "__bit_generator_ctor", "__pyx_unpickle_SeedSequence", "SeedSequence", "PCG64"),
}
_CONTAINERS = {
    "collections": {"OrderedDict", "UserDict", "deque"},
    "builtins": {"slice", "set", "frozenset", "range", "bytearray"},
    "torch": {"device"},
}
# Any class that one of these defines only holds values, or builds networks.
_HARMLESS = (
    *("gymnasium.spaces.", "torch.nn.modules.activation", "torch.optim.adam", "torch.optim.rmsprop", "torch.optim.sgd"),
    *(f"stable_baselines3.common.{name}" for name in ("policies", "noise", "buffers", "type_aliases", "utils")),
    *("stable_baselines3.common.torch_layers", "stable_baselines3.sac.policies"),
    *("sb3_pcmlp.policies", "sb3_pcmlp.core.extractors", "sb3_pcmlp.sb3.settings"),
)


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_listed = name in (_BUILDERS if module.partition(".")[0] == "numpy" else _CONTAINERS.get(module, ()))
        if (is_listed or module.startswith(_HARMLESS)) and module in sys.modules and "." not in name:
            found = super().find_class(module, name)
            if is_listed or (isinstance(found, type) and found.__module__.startswith(_HARMLESS)):
                return found
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def load_data(file: Any) -> Any:
    """Unpickle arrays, spaces and the like. Raises ``pickle.UnpicklingError`` for anything else."""
    return _DataUnpickler(file).load()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if issubclass(type(obj), gym.Env | VecEnv):
            raise pickle.PicklingError(f"it refers to the env {type(obj).__name__}, which is never saved")
        return super().reducer_override(obj)


def dumps(value: Any) -> bytes:
    """As cloudpickle does, but it raises for an env."""
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _StandIn(SimpleNamespace):
    """Passes for an instance of its ``_class``, if it has one, so that ``super()`` takes it."""

    __class__ = property(lambda self: vars(self).get("_class", _StandIn))


def detached(function: Any) -> Any:
    """A method of an env, on a stand-in that has just the attributes which its code names. Others stay as they are."""
    if not (inspect.ismethod(function) and isinstance(env := function.__self__, gym.Env)):
        return function
    stand_in, functions = _StandIn(), [function.__func__]
    for each in functions:
        if not _only_reads_attributes(each):
            return function
        if "super" in (names := _names(each.__code__)):
            stand_in._class, bases = type(env), map(vars, type(env).__mro__)
            inherited = [base[name] for base in bases for name in names & base.keys() if inspect.isfunction(base[name])]
            functions += [method for method in inherited if method not in functions]
        for name in names.intersection(dir(env)).difference(vars(stand_in)):
            value = getattr(env, name)
            if inspect.ismethod(value) and value.__self__ is env:
                functions.append(value.__func__)
                value = functools.partial(value.__func__, stand_in)
            setattr(stand_in, name, value)
    return functools.partial(function.__func__, stand_in)


def _only_reads_attributes(method: Any) -> bool:
    """Whether its code shows all that it needs of ``self``. It does not if it passes that on, or asks for its class."""
    is_plain = inspect.isfunction(method) and method.__code__.co_argcount
    if not is_plain or _names(method.__code__) & {"__class__", "__dict__"}:
        return False
    own = method.__code__.co_varnames[0]
    for load, use in itertools.pairwise(instructions(method.__code__)):
        if load.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and own in np.ravel(load.argval):
            is_named = use.opname.endswith(("_ATTR", "LOAD_METHOD", "LOAD_CONST")) and isinstance(use.argval, str)
            if not (is_named and own == np.ravel(load.argval)[-1]):
                return False
    return True


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of inner functions too."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from instructions(inner)


def _names(code: CodeType) -> set[str]:
    """With constants, for ``getattr(self, "name")``."""
    return {each.argval for each in instructions(code) if isinstance(each.argval, str) and "FAST" not in each.opname}


def dumps_detached(function: Callable[..., Any]) -> bytes:
    """Empty if it cannot be done."""
    try:
        return dumps(detached(function))
    except Exception:
        return b""
