"""The interquartile mean (IQM) over seeds, with its bootstrap interval."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


class Estimate(NamedTuple):
    """An IQM and the ends of its 95% interval."""

    iqm: np.ndarray
    low: np.ndarray
    high: np.ndarray


def estimate(values: ArrayLike) -> Estimate:
    """Return the IQM along the first axis, with its 95% percentile bootstrap interval.

    :param values: One row for each seed. The same values always give the same interval.
    """
    values = np.asarray(values, dtype=float)
    iqm = _iqm(values, axis=0)
    if len(values) == 1:
        return Estimate(iqm, iqm, iqm)
    bootstrap = stats.bootstrap([values], _iqm, n_resamples=2000, batch=200, method="percentile", rng=0)
    return Estimate(iqm, *bootstrap.confidence_interval)


def _iqm(values: np.ndarray, axis: int) -> np.ndarray:
    return stats.trim_mean(values, 0.25, axis=axis)
