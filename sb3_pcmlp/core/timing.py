"""The wall-clock time that each phase of an iteration takes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class PhaseTimer:
    """Adds up the wall-clock seconds of named phases."""

    def __init__(self) -> None:
        self.metrics: dict[str, float] = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start, key = time.perf_counter(), f"time/{phase}_seconds"
        yield
        self.metrics[key] = self.metrics.get(key, 0.0) + time.perf_counter() - start
