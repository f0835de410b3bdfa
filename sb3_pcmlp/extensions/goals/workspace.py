"""Where an object matters. Steps with a block that has been knocked off the table teach nothing of use."""

from typing import NamedTuple

import numpy as np

from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.extensions.goals.moves import moves

# The margin is this share of the box, and at least this many usual moves.
_MARGIN, _MARGIN_MOVES = 0.15, 3.0


class Workspace(NamedTuple):
    """A box round the goals that the env has set, and the places where ``achieved_goal`` has started."""

    low: np.ndarray
    high: np.ndarray
    #: The usual distance between such a start and its goal.
    distance: float

    @classmethod
    def of(cls, steps: Transitions, starts: np.ndarray, achieved: slice, desired: slice) -> "Workspace":
        """:param starts: The first observations of episodes"""
        places = np.concatenate([starts[:, achieved], steps.obs[:, desired]])
        changes = steps.next_obs[:, achieved] - steps.obs[:, achieved]
        lengths = np.linalg.norm(changes[moves(changes)], axis=1)
        margin = np.maximum(_MARGIN * np.ptp(places, axis=0), _MARGIN_MOVES * np.median(lengths) if len(lengths) else 0)
        distance = np.linalg.norm(starts[:, desired] - starts[:, achieved], axis=1).mean()
        return cls(places.min(axis=0) - margin, places.max(axis=0) + margin, float(distance))

    def unbounded(self) -> "Workspace":
        return self._replace(low=self.low - np.inf, high=self.high + np.inf)

    def holds(self, achieved_goals: np.ndarray) -> np.ndarray:
        return np.asarray(((self.low <= achieved_goals) & (achieved_goals <= self.high)).all(axis=1))
