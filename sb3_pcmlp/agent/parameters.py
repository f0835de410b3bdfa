"""An agent's tensors, each listed once however many parts use it."""

import functools
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file, recursive_getattr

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


def _attribute(owner: Any, name: str) -> Any:
    return getattr(owner, name, None)


class SharingAlgorithm(BaseAlgorithm):
    """The first part that has a tensor owns it, so setting some parameters leaves all the others as they are."""

    def get_parameters(self) -> dict[str, dict]:
        """As in SB3. A tensor that several parts use is listed once, under the first of them."""
        borrowed = self._borrowed_keys()
        return {
            name: OrderedDict((key, value) for key, value in state.items() if key not in borrowed[name])
            if name in borrowed
            else state
            for name, state in super().get_parameters().items()
        }

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """As in SB3. Only the entries that :meth:`get_parameters` lists are read: older files repeat some."""
        parameters = load_path_or_dict
        if not isinstance(parameters, dict):
            parameters = load_from_zip_file(parameters, device=device, load_data=False)[1]
        # SB3 finds a wrong name only after it has set the entries before it.
        for name in parameters:
            if not hasattr(functools.reduce(_attribute, str(name).split("."), self), "load_state_dict"):
                raise ValueError(f"Key {name} is an invalid object name. Use {self._get_torch_save_params()[0]}.")
        self._make_room_for(parameters, exact_match)
        super().set_parameters(self._completed_parameters(parameters), exact_match, device)

    def _make_room_for(self, parameters: dict[str, Any], exact_match: bool) -> None:
        """An agent whose networks change shape as it learns takes the shapes of these parameters here."""

    def _completed_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """With the entries that modules expect of tensors that they borrow. They are the tensors themselves."""
        borrowed = self._borrowed_keys()
        return {name: {**state, **borrowed.get(name, {})} for name, state in parameters.items()}

    def _borrowed_keys(self) -> dict[str, dict[str, th.Tensor]]:
        """For each state dict that has any, the entries whose tensor has come before."""
        seen: set[int] = set()
        borrowed: dict[str, dict[str, th.Tensor]] = {}
        for name in self._get_torch_save_params()[0]:
            module = recursive_getattr(self, name)
            module = getattr(module, "_orig_mod", module)
            for key, tensor in module.state_dict(keep_vars=True).items() if isinstance(module, th.nn.Module) else ():
                # SB3 itself lists a shared features extractor three times, and its users expect that.
                if id(tensor) in seen and not (
                    name == "policy" and key.partition(".")[0].endswith("features_extractor")
                ):
                    borrowed.setdefault(name, {})[key] = tensor
                seen.add(id(tensor))
        return borrowed
