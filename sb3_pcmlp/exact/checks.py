"""Checks of what the theorems assume. Comparisons are written so that NaN fails them."""

import math
from numbers import Integral

import numpy as np

from sb3_pcmlp.core import checks

TOLERANCE = 1e-6
MAX_FEATURES = 1024


def check_counts(**counts: int) -> None:
    for name, value in counts.items():
        if not isinstance(value, Integral) or value < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")


def check_between(low: float, high: float = math.inf, **values: float) -> None:
    for name, value in values.items():
        checks.number(name, value, low, high, exclusive=True)


def check_features(features: np.ndarray) -> None:
    if not 1 <= features.shape[-1] <= MAX_FEATURES:
        raise ValueError(f"Use 1 to {MAX_FEATURES} features, not {features.shape[-1]}: each policy inverts d×d.")
    largest = np.linalg.norm(features, axis=-1).max()
    if not largest <= 1 + TOLERANCE:
        raise ValueError(f"Features must have a norm of at most 1, but one has {largest:.4g}. Scale them down.")


def check_rewards(rewards: np.ndarray) -> None:
    if not (rewards.min() >= 0 and rewards.max() <= 1):
        raise ValueError(f"Rewards must lie in [0, 1], but span [{rewards.min()}, {rewards.max()}]. Rescale them.")
