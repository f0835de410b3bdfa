"""The values that loggers and sensors customarily write for "no reading"."""

from typing import Any

import numpy as np

_NINES = np.array([9999, 9999.9, 9999.99, 99999, 99999.9, 999999, 9999999])
_TYPE_LIMITS = [-(2**15), 1 - 2**15, 2**15 - 1, 2**16 - 1, -(2**31), 2**31 - 1, 2**32 - 1]
#: A positive 999 is left out, since real readings and set points are often near it.
CODES = np.array([-999, -999.25, -999.9, -999.99, *_NINES, *-_NINES, *_TYPE_LIMITS])
#: Many write the largest float for "nothing", or for infinity.
HUGE = 1e30
_FLOAT32_ROUNDING = 2e-7


def is_customary(readings: Any, codes: Any = CODES) -> Any:
    """For each value of an array; or of a tensor, with ``codes`` as one."""
    misses = abs(readings[..., None] - codes) < _FLOAT32_ROUNDING * abs(codes)
    return (misses.sum(-1) > 0) | (abs(readings) >= HUGE)
