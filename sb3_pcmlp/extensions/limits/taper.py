"""Exploring less as the world model stops improving."""

import numpy as np

from sb3_pcmlp.core.snapshots import Stateful

_FEWEST_STEPS, _MOST_STEPS = 100, 2000
# Against the least error so far: what counts as progress, and as another plant.
_IMPROVED, _WORSENED = 0.9, 1.5
_LEAST_SHARE = 1 / 8


class Taper(Stateful):
    saved = "share", "misses", "least_errors"

    def __init__(self) -> None:
        #: Of the full exploring moves.
        self.share = 1.0
        #: The model's absolute errors on the steps since the last review, before it was fitted on them.
        self.misses: np.ndarray | None = None
        #: The median of those for each column, in the best batch so far.
        self.least_errors: np.ndarray | None = None

    def record(self, misses: np.ndarray) -> None:
        self.misses = np.abs(misses if self.misses is None else np.vstack([self.misses, misses]))[-_MOST_STEPS:]

    def review(self) -> None:
        """Halve the share unless the model has done clearly better than ever. If it is far worse, start anew."""
        if self.misses is None or len(self.misses) < _FEWEST_STEPS:
            return
        errors, least, self.misses = np.median(self.misses, axis=0), self.least_errors, None
        if least is None or not (counts := (errors > 0) & (least > 0)).any():
            self.least_errors = errors
            return
        ratio = np.exp(np.log(errors[counts] / least[counts]).mean())
        if ratio > _IMPROVED:
            self.share = 1.0 if ratio > _WORSENED else max(self.share / 2, _LEAST_SHARE)
        if not 1 <= ratio <= _WORSENED:
            self.least_errors = errors
