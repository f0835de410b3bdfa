import os

import pytest
import torch as th
from hypothesis import settings

from tests.envs import TINY_MBPO, VARIANTS

# Child processes too: rounding differs with the number of threads.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
th.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=list(VARIANTS))
def variant(request):
    """The options of one choice of parts. A contract test that asks for it runs over all of them."""
    return VARIANTS[request.param]


@pytest.fixture(params=[*VARIANTS, "mbpo"])
def any_variant(request):
    """Likewise, with MBPO too: for the tests that do not rely on a cover or on iterations."""
    return VARIANTS.get(request.param, TINY_MBPO)


@pytest.fixture(params=[{}, TINY_MBPO], ids=["pcmlp", "mbpo"])
def either(request):
    """The options of each algorithm that has a learning loop of its own."""
    return request.param
