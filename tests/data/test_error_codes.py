"""A failed sensor repeats its error code. That must never make the code plausible."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.data.glitches import Glitches
from sb3_pcmlp.data.transitions import Transitions


def observed(bad_rows, value, batch_size):
    """A level that swings over most of its declared range, and shows ``value`` in some rows."""
    levels = 10 + 8 * np.sin(np.arange(401.0))[:, None]
    levels[bad_rows] = value
    flags = np.zeros(400, dtype=bool)
    steps = Transitions(levels[:-1], np.zeros((400, 1)), np.zeros(400), levels[1:], flags, flags, flags)
    glitches = Glitches(Codec(spaces.Box(0, 20, (1,)), spaces.Box(-1, 1, (1,))))
    for start in range(0, 400, batch_size):
        batch, seen = (steps.take(np.arange(first, start + batch_size)) for first in (start, 0))
        glitches.observe(batch, start, seen)
    return glitches


@pytest.mark.parametrize("batch_size", [1, 400], ids=["live", "log"])
@pytest.mark.parametrize("bad_rows", [[200, 201], list(range(200, 230)), [200, 250, 300]], ids=["2", "30", "apart"])
def test_a_repeated_error_code_stays_implausible(bad_rows, batch_size):
    glitches = observed(bad_rows, -9999, batch_size)
    assert glitches.is_plausible(np.array([[-9999.0], [10.0]])).tolist() == [False, True]


@pytest.mark.parametrize("batch_size", [1, 400], ids=["live", "log"])
def test_a_far_reading_that_lasts_and_varies_is_real(batch_size):
    assert observed([200, 201], [[-500], [-510]], batch_size).is_plausible(np.array([[-500.0]])).all()
