"""Only for old files: the classes that ``th.save(export_policy(model), path)`` named in 0.2.0."""

from typing import Any

from sb3_pcmlp.export.modules import PlainPolicy, PlainPolicyWithHistory


class _PlainPolicy:
    """Turns into today's module as it is unpickled. That computes in float64, as 0.2.0 did."""

    successor: type[PlainPolicy] = PlainPolicy

    def __setstate__(self, state: dict[str, Any]) -> None:
        module = self.successor(state["_modules"]["policy"], is_noisy=state["is_noisy"], takes_raw=False)
        vars(self).update(vars(module))
        self.__class__ = type(module)  # type: ignore[assignment]


class _PlainPolicyWithHistory(_PlainPolicy):
    successor = PlainPolicyWithHistory
