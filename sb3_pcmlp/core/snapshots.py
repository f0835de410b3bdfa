"""The one way in which a part's values are copied: for saving, for undoing an update, and for a rebuilt part."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

#: Plain data by name: numbers, text, arrays, tuples, lists and dicts. It names no class of ours, so those can move.
Snapshot = dict[str, Any]


class Stateful:
    """
    A part that owns values which change as the agent learns. Tensors belong in a module's state dict instead.

    Tuples are not copied, so nothing inside one may be changed in place.
    """

    #: The attributes that make up a snapshot. Each holds plain data, or another :class:`Stateful`.
    saved: ClassVar[tuple[str, ...]] = ()

    def snapshot(self) -> Snapshot:
        """A copy of the values, which later changes to the part do not reach."""
        values = {name: getattr(self, name) for name in self.saved}
        return {name: v.snapshot() if isinstance(v, Stateful) else _copied(v) for name, v in values.items()}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        """Take a copy of these values. Those that the snapshot lacks, as an older file's may, stay as they are."""
        for name in (name for name in self.saved if name in snapshot):
            if isinstance(inner := getattr(self, name), Stateful):
                inner.restore(snapshot[name])
            else:
                setattr(self, name, _copied(snapshot[name]))


def snapshot_parts(attributes: Mapping[str, Any]) -> dict[str, Snapshot]:
    """The snapshots of the parts among an object's attributes, by their names without a leading underscore."""
    return {name.lstrip("_"): part.snapshot() for name, part in attributes.items() if isinstance(part, Stateful)}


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
