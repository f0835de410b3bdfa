"""The number of threads that our own work runs on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch as th
from torch import nn

# Smaller products gain nothing from more threads, and beside another busy process they wait for each other.
_WIDEST_FOR_ONE_THREAD = 256


@contextmanager
def fitting_threads(*parts: nn.Module) -> Iterator[None]:
    """One thread for the block, unless these parts have wide layers. The user's setting is put back."""
    weights = [weight for part in parts for weight in part.parameters() if weight.ndim > 1]
    n_threads = th.get_num_threads()
    if n_threads == 1 or any(min(weight.shape[-2:]) > _WIDEST_FOR_ONE_THREAD for weight in weights):
        yield
        return
    th.set_num_threads(1)
    try:
        yield
    finally:
        th.set_num_threads(n_threads)
