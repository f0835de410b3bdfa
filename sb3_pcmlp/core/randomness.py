"""Private random streams, so that evaluating or running other code in between does not change what training does."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch as th

#: The threads that are inside :func:`seeded`, each as often as it has entered.
_borrowers: list[int] = []


@contextmanager
def seeded(device: th.device, *key: int) -> Iterator[None]:
    """
    Seed the global torch and NumPy generators from ``key`` for the block, and then put them back as they were.

    SB3's distributions, buffers and action noise take no generator, so lending them the global ones is the only way.
    Two threads that do so at once draw from each other's streams. A lock would prevent that, but it would also hold up
    a control loop for as long as another thread trains, so there is just a warning.
    """
    seed, thread = int(np.random.SeedSequence(key).generate_state(1)[0]), threading.get_ident()
    if set(_borrowers) - {thread}:
        warnings.warn(
            "Agents are running in several threads of one process, and share its random generators. Their seeds no "
            "longer decide their results, and planning is noisier. Give each agent a process of its own: with RL Zoo, "
            "start several commands with the same `--storage` and `--study-name`, and leave `--n-jobs` at 1.",
            RuntimeWarning,
            stacklevel=1,
        )
    generators = [th.default_generator]
    if device.type == "cuda":
        th.cuda.init()
        generators.append(
            th.cuda.default_generators[th.cuda.current_device() if device.index is None else device.index]
        )
    torch_states, numpy_state = [generator.get_state() for generator in generators], np.random.get_state()
    _borrowers.append(thread)
    try:
        for generator in generators:
            generator.manual_seed(seed)
        np.random.seed(seed)
        yield
    finally:
        _borrowers.remove(thread)
        for generator, state in zip(generators, torch_states, strict=True):
            generator.set_state(state)
        np.random.set_state(numpy_state)
