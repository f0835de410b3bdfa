"""How far a fit or a plan has come, for whoever shows a progress bar."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")

# Redrawing for each gradient step would slow it down.
_N_REPORTS = 20
_listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


@contextmanager
def reported_to(listener: Callable[[str], None] | None) -> Iterator[None]:
    """It gets texts such as ``"planning 40%"`` during the block, and ``""`` at its end."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
        if listener:
            listener("")


def counted(activity: str, items: Iterable[Item], total: int) -> Iterator[Item]:
    listener = _listener.get()
    for index, item in enumerate(items):
        if listener and index % -(-total // _N_REPORTS) == 0:
            listener(f"{activity} {index / total:4.0%}")
        yield item
