"""The one way in which a part's values are copied: for saving, for undoing an update, and for a rebuilt part."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import nn

#: Plain data by name: numbers, text, arrays, tuples, lists and dicts. It names no class of ours, so those can move.
Snapshot = dict[str, Any]


class Stateful:
    """
    A part that owns values which change as the agent learns. Tensors belong in a module's state dict instead.

    Tuples are not copied, so nothing inside one may be changed in place.
    """

    #: The attributes that make up a snapshot. Each holds plain data, or another :class:`Stateful`.
    saved: ClassVar[tuple[str, ...]] = ()
    #: Those of them that are void once the networks are built anew, and once observations are flattened in another way.
    of_networks: ClassVar[tuple[str, ...]] = ()
    of_columns: ClassVar[tuple[str, ...]] = ()

    def snapshot(self, **changes: bool) -> Snapshot:
        """
        A copy of the values, which later changes to the part do not reach.

        :param changes: With ``networks=True`` or ``columns=True``, those that become void are left out
        """
        void = self.of_networks * changes.get("networks", False) + self.of_columns * changes.get("columns", False)
        values = {name: getattr(self, name) for name in self.saved if name not in void}
        return {name: v.snapshot(**changes) if isinstance(v, Stateful) else _copied(v) for name, v in values.items()}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        """Take a copy of these values. Those that the snapshot lacks, as an older file's may, stay as they are."""
        for name in (name for name in self.saved if name in snapshot):
            if isinstance(inner := getattr(self, name), Stateful):
                inner.restore(snapshot[name])
            else:
                setattr(self, name, _copied(snapshot[name]))


def snapshot_parts(attributes: Mapping[str, Any], **changes: bool) -> dict[str, Snapshot]:
    """The snapshots of the parts among an object's attributes, by their names without a leading underscore."""
    parts = {name.lstrip("_"): part for name, part in attributes.items() if isinstance(part, Stateful)}
    return {name: part.snapshot(**changes) for name, part in parts.items()}


def restore_parts(attributes: Mapping[str, Any], snapshots: Mapping[str, Snapshot]) -> None:
    """Give the parts among an object's attributes what :func:`snapshot_parts` took."""
    for name, part in attributes.items():
        if isinstance(part, Stateful):
            part.restore(snapshots.get(name.lstrip("_"), {}))


_MUTABLE = dict, list, np.ndarray


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(item) if isinstance(item, _MUTABLE) else item for key, item in value.items()}
    if isinstance(value, list):
        return [_copied(item) if isinstance(item, _MUTABLE) else item for item in value]
    return value.copy() if isinstance(value, np.ndarray) else value


@contextmanager
def undone_on_failure(*roots: Any) -> Iterator[None]:
    """
    After an error or Ctrl-C in the block, put these objects back as they were, so that what is saved next is whole.

    A :class:`Stateful` part goes back to its snapshot, and the objects that it merely refers to are not followed.
    For the others, all that they hold is covered, however it was changed: attributes, dicts, lists, arrays, tensors,
    and in turn modules, optimisers and this package's own objects. Anything else, such as an env, is left alone.
    """
    restorers = _restorers(roots)
    try:
        yield
    except BaseException:
        # Tensors that were made in this mode can only be changed in it.
        with th.inference_mode():
            for restore in restorers:
                restore()
        raise


def _restorers(roots: tuple[Any, ...]) -> list[Callable[[], None]]:
    restorers: list[Callable[[], None]] = []
    waiting, seen = list(roots), set()
    while waiting:
        if id(item := waiting.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, th.Tensor):
            restorers.append(partial(_restore_tensor, item, item.detach().clone(), item.requires_grad))
        elif isinstance(item, np.ndarray) and item.flags.writeable:
            restorers.append(partial(np.copyto, item, item.copy()))
        elif isinstance(item, dict):
            restorers.append(partial(_restore_dict, item, dict(item)))
            waiting += item.values()
        elif isinstance(item, list):
            restorers.append(partial(item.__setitem__, slice(None), item.copy()))
            waiting += item
        elif isinstance(item, Stateful):
            restorers += partial(_restore_dict, vars(item), dict(vars(item))), partial(item.restore, item.snapshot())
        elif _is_part(item):
            waiting.append(vars(item))
    return restorers


def _is_part(item: Any) -> bool:
    is_ours = type(item).__module__.startswith("sb3_pcmlp.") and hasattr(item, "__dict__")
    return is_ours or isinstance(item, nn.Module | th.optim.Optimizer | BaseAlgorithm)


def _restore_tensor(tensor: th.Tensor, values: th.Tensor, requires_grad: bool) -> None:
    if not th.equal(tensor, values):
        tensor.copy_(values)
    if isinstance(tensor, nn.Parameter):
        # The next fit would add to the gradient of a step that was cut short.
        tensor.grad, tensor.requires_grad = None, requires_grad


def _restore_dict(target: dict, content: dict) -> None:
    # Read-only dicts refuse to be written, and have not changed.
    if list(target) != list(content) or any(target[key] is not value for key, value in content.items()):
        target.clear()
        target.update(content)
