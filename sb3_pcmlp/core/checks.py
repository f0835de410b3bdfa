"""Checks on what users pass in, with errors that name the cause and the remedy."""

import inspect
import itertools
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch as th
from stable_baselines3.common.utils import get_device

MAX_LAYER_WIDTH = 8192
# With gradients and an optimiser's state, this many take 4 GB.
MAX_WEIGHTS = 2**28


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


def device(value: th.device | str) -> th.device:
    """As in SB3, but ``"auto"`` is the CPU, since the code for a GPU has not been tested on one."""
    try:
        chosen = get_device("cpu" if str(value) == "auto" else value)
        th.zeros(1, dtype=th.float64, device=chosen).item()
    except Exception as error:
        problem = str(error).partition("\n")[0]
        raise ValueError(
            f"`device={str(value)!r}` cannot be used: the agent needs float64 tensors on it ({problem}). Give 'cpu'."
        ) from error
    return chosen


def layer_widths(name: str, value: Any) -> list[int]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise ValueError(f"`{name}` must be a list of layer widths such as [128, 128], got {value!r}.")
    widths = [integer(name, width, high=MAX_LAYER_WIDTH) for width in value]
    network_size(name, widths)
    return widths


def network_size(name: str, widths: Sequence[int], n_networks: int = 1) -> None:
    if (n_weights := n_networks * sum(a * b for a, b in itertools.pairwise(widths))) > MAX_WEIGHTS:
        raise ValueError(f"`{name}` makes {n_weights:,} weights, and {MAX_WEIGHTS:,} are supported. Make it smaller.")


def policy_layers(net_arch: Any) -> None:
    """Check the lists of widths in a policy's ``net_arch``. What else it holds is the policy class's business."""
    if isinstance(net_arch, Mapping):
        net_arch = list(net_arch.values())
    if isinstance(net_arch, list | tuple):
        layer_widths("policy_kwargs' net_arch", [entry for entry in net_arch if isinstance(entry, numbers.Real)])
        for entry in net_arch:
            policy_layers(entry)


def choice(name: str, value: Any, valid: Sequence[str]) -> str:
    """Return the entry of ``valid`` that ``value`` spells, in any letter case."""
    if not isinstance(value, str) or value.strip().lower() not in valid:
        raise ValueError(f"Unknown `{name}` {value!r}. Choose one of {', '.join(map(repr, valid))}.")
    return value.strip().lower()


def part_class(name: str, part: Any, table: Mapping[str, type]) -> type:
    """The class that the argument ``name``, such as ``"planner"``, chooses by a name in ``table`` or directly."""
    return part if isinstance(part, type) else table[choice(name, part, list(table))]


def build_part(
    name: str, part: Any, options: Any, table: Mapping[str, type], *args: Any, defaults: Mapping[str, Any] | None = None
) -> Any:
    """Construct a part from its name or class, with ``args`` first and then the user's ``options``."""
    chosen = part_class(name, part, table)
    if not isinstance(options, Mapping):
        raise ValueError(f"`{name}_kwargs` must be a dict, got {options!r}.")
    valid = option_names(chosen, len(args))
    if valid is not None and (unknown := [key for key in options if key not in valid]):
        raise ValueError(f"Unknown `{name}_kwargs` {unknown} for {chosen.__name__}. Valid keys: {valid}.")
    return chosen(*args, **{**(defaults or {}), **options})


def _parameters(cls: type) -> Iterator[list[inspect.Parameter]]:
    """The parameters of a class's constructor, and of its parents' for as long as ``**kwargs`` lead on to them."""
    for ancestor in cls.__mro__:
        if ancestor is not object and "__init__" in vars(ancestor):
            parameters = list(inspect.signature(vars(ancestor)["__init__"]).parameters.values())[1:]
            yield parameters
            if all(p.kind != p.VAR_KEYWORD for p in parameters):
                return


def option_names(cls: type, n_positional: int) -> list[str] | None:
    """The keywords that a class takes after its first arguments; None if it takes any."""
    names: list[str] = []
    is_open = False
    for parameters in _parameters(cls):
        names += [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD][n_positional:]
        names += [p.name for p in parameters if p.kind == p.KEYWORD_ONLY]
        is_open = any(p.kind == p.VAR_KEYWORD for p in parameters)
    return None if is_open else list(dict.fromkeys(names))


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith("sb3_pcmlp.")


def defaults(cls: type) -> dict[str, Any]:
    """The default values of the keyword-only options of one of our own parts. A user's class keeps its own."""
    if not is_ours(cls):
        return {}
    parameters = [p for level in reversed(list(_parameters(cls))) for p in level]
    return {p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY and p.default is not p.empty}
