"""An agent's tensors, each listed once however many parts use it."""

import functools
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import recursive_getattr

Shapes = dict[tuple[str, str], tuple[int, ...]]


def tensor_shapes(parameters: Mapping[str, Any]) -> Shapes:
    """By state dict and key. Those of optimisers are nested deeper, and are left out."""
    return {
        (name, key): tuple(value.shape)
        for name, state in parameters.items()
        for key, value in (state.items() if isinstance(state, Mapping) else ())
        if isinstance(value, th.Tensor)
    }


def misfit(given: Shapes, own: Shapes) -> str | None:
    """Describe the first tensor that both have, in different shapes."""
    key = next((key for key in given if own.get(key, given[key]) != given[key]), None)
    return f"`{'.'.join(key)}` has shape {given[key]}, and this agent's has {own[key]}" if key else None


def check_names(agent: BaseAlgorithm, names: Iterable[str]) -> None:
    """Raise SB3's error for a wrong name. SB3 itself finds one only after it has set the entries before it."""
    for name in names:
        if not hasattr(functools.reduce(_attribute, str(name).split("."), agent), "load_state_dict"):
            raise ValueError(f"Key {name} is an invalid object name. Use {agent._get_torch_save_params()[0]}.")


def _attribute(owner: Any, name: str) -> Any:
    return getattr(owner, name, None)


def without_shared(agent: BaseAlgorithm, parameters: dict[str, Any]) -> dict[str, Any]:
    """List each tensor only under the first part that has it, so that setting some leaves the others as they are."""
    shared = _shared_entries(agent)
    return {
        name: OrderedDict((key, value) for key, value in state.items() if key not in shared[name])
        if name in shared
        else state
        for name, state in parameters.items()
    }


def with_shared(agent: BaseAlgorithm, parameters: dict[str, Any]) -> dict[str, Any]:
    """Add the entries that modules expect for shared tensors. They are the agent's own, so they change nothing."""
    shared = _shared_entries(agent)
    return {name: {**state, **shared.get(name, {})} for name, state in parameters.items()}


def _shared_entries(agent: BaseAlgorithm) -> dict[str, dict[str, th.Tensor]]:
    """For each state dict that has any, the entries whose tensor is also in an earlier one."""
    seen: set[int] = set()
    shared: dict[str, dict[str, th.Tensor]] = {}
    for name in agent._get_torch_save_params()[0]:
        module = recursive_getattr(agent, name)
        module = getattr(module, "_orig_mod", module)
        for key, tensor in module.state_dict(keep_vars=True).items() if isinstance(module, th.nn.Module) else ():
            # SB3 itself lists a shared features extractor three times, and its users expect that.
            if id(tensor) in seen and not (name == "policy" and key.partition(".")[0].endswith("features_extractor")):
                shared.setdefault(name, {})[key] = tensor
            seen.add(id(tensor))
    return shared
