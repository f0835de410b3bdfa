"""A mapping that cannot be changed, but unlike ``MappingProxyType`` can be copied, pickled and written as JSON."""

from typing import Any, NoReturn


class FrozenDict(dict[str, Any]):
    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("Settings are read-only. Give the value to the constructor, or to `load`.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)
