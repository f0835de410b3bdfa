"""Private random streams, so that evaluating or running other code in between does not change what training does."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch as th


@contextmanager
def seeded(device: th.device, *key: int) -> Iterator[None]:
    """
    Seed the global torch and NumPy generators from ``key`` for the block, and then put them back as they were.

    SB3's distributions, buffers and action noise take no generator, so lending them the global ones is the only way.
    """
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    generators = [th.default_generator]
    if device.type == "cuda":
        th.cuda.init()
        generators.append(
            th.cuda.default_generators[th.cuda.current_device() if device.index is None else device.index]
        )
    torch_states, numpy_state = [generator.get_state() for generator in generators], np.random.get_state()
    try:
        for generator in generators:
            generator.manual_seed(seed)
        np.random.seed(seed)
        yield
    finally:
        for generator, state in zip(generators, torch_states, strict=True):
            generator.set_state(state)
        np.random.set_state(numpy_state)
