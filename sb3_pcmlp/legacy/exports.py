"""The classes that ``th.save(export_policy(model), path)`` named in 0.2.0."""

import importlib
from typing import Any


class _PlainPolicy:
    """Turns into today's module as it is unpickled. That computes in float64, as 0.2.0 did."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        successor = getattr(importlib.import_module("sb3_pcmlp.export.modules"), type(self).__name__.lstrip("_"))
        module = successor(state["_modules"]["policy"], is_noisy=state["is_noisy"], takes_raw=False)
        vars(self).update(vars(module))
        self.__class__ = successor


class _PlainPolicyWithHistory(_PlainPolicy):
    pass
