"""Random numbers that depend on the seed and on how far training has come, and on nothing else."""

from contextlib import AbstractContextManager
from enum import IntEnum

import numpy as np
import torch as th

from sb3_pcmlp.agent.schedule import TrainingSchedule
from sb3_pcmlp.core.randomness import seeded
from sb3_pcmlp.core.snapshots import Stateful


class Purpose(IntEnum):
    """Keeps apart the random streams that start at the same point of training."""

    COLLECT, COVER, TRAIN, MODEL_ENV, PLAN, DIAGNOSE, EXPLORE = range(7)


class RandomStreams(Stateful):
    """Thanks to these, a resumed run goes on as if it had not stopped, and evaluating does not change training."""

    saved = ("seed",)

    def __init__(self, device: th.device, schedule: TrainingSchedule) -> None:
        self._device, self._schedule = device, schedule
        self.seed: int | None = None

    def set_seed(self, seed: int | None) -> None:
        """With None, the seed stays as it is, or is drawn if there is none yet."""
        if seed is not None or self.seed is None:
            self.seed = int(np.random.randint(2**31)) if seed is None else seed

    def seeded(self, purpose: Purpose, n_seen: int, *more: int) -> AbstractContextManager[None]:
        """Seed the global generators for the block. ``n_seen`` is the number of real steps so far."""
        return seeded(self._device, self.seed or 0, n_seen, self._schedule.n_updates, purpose, *more)
