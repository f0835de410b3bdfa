"""Calling the user's functions once in advance, so that a faulty one raises before a real step is spent or stored."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch as th

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.threads import fitting_threads
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.world_model import functions
from sb3_pcmlp.world_model.model import WorldModel


class FunctionTrials:
    """:param names: The settings that hold the user's functions"""

    def __init__(self, names: Iterable[str]) -> None:
        # A controller may hold state, which an extra call would change. Functions of the observation alone are called
        # before the first real step anyway, and checked then.
        self._names = tuple(name for name in names if name not in functions.OF_OBSERVATIONS)
        self._passed: dict[str, Any] = {}

    def run(
        self,
        settings: Mapping[str, Any],
        world_model: WorldModel,
        sample: Callable[[], Transitions],
        *,
        skips_lost: bool = False,
    ) -> None:
        """
        Call each function that has not yet passed on a sample of steps.

        :param skips_lost: Whether to pass over those that ``load`` could not restore
        """
        for name in self._names:
            if (given := settings[name]) is self._passed.get(name):
                continue
            function = functions.resolve(name, given)
            if function is not None and not (skips_lost and isinstance(function, functions.LostFunction)):
                with fitting_threads(world_model):
                    functions.try_out(name, function, world_model.codec, sample())
                self._passed[name] = given


def placeholder_steps(codec: Codec, rows: np.ndarray) -> Transitions:
    """For a trial before any real step: steps from these flat observations to themselves, with a valid action."""
    flags = np.zeros(len(rows), dtype=bool)
    vectors = codec.action.to_vector(th.zeros(len(rows), *codec.action.shape)).numpy()
    return Transitions(rows, vectors, np.zeros(len(rows)), rows, flags, flags, flags)
