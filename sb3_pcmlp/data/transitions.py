"""Real experience in flat form."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_pcmlp.core.codec import Codec

# A reward tells something if it is this many standard deviations from what the action alone explains.
_TELLING = 0.25
_RARE_REWARD = 3.0
# On average, in `stretch_marks`.
_STRETCH_LENGTH = 16


class Transitions(NamedTuple):
    """A batch of steps: observations as float64 rows in the env's units, and actions in vector form."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    #: Whether the step is the first of its episode.
    first: np.ndarray
    #: Whether the next row is the next step of the same episode.
    continues: np.ndarray
    #: Whether the step ends a logged episode whose last observation was not recorded. Its ``next_obs`` is then just a
    #: stand-in. One value serves for all rows.
    lacks_outcome: np.ndarray | np.bool_ = np.False_

    @property
    def size(self) -> int:
        return len(self.reward)

    @property
    def has_outcome(self) -> np.ndarray:
        return ~np.broadcast_to(self.lacks_outcome, self.size)

    def arrays(self) -> tuple[np.ndarray, ...]:
        """The fields, each with a row for every step."""
        return *self[:-1], ~self.has_outcome

    def with_outcomes(self) -> "Transitions":
        """The steps that may teach or test the dynamics."""
        return self.kept(self.has_outcome)

    def with_stand_ins(self, next_obs: np.ndarray) -> "Transitions":
        """With these rows as the ``next_obs`` of the steps that lack an outcome."""
        filled = self.next_obs.copy()
        filled[~self.has_outcome] = next_obs
        return self._replace(next_obs=filled)

    def take(self, rows: np.ndarray) -> "Transitions":
        """The given rows, as single steps."""
        taken = Transitions(*(field[rows] for field in self.arrays()))
        return taken._replace(continues=np.zeros(taken.size, dtype=bool))

    def kept(self, is_kept: np.ndarray) -> "Transitions":
        """Without some rows. The others stay linked where they were."""
        if is_kept.all():
            return self
        linked = self._replace(continues=self.continues & np.append(is_kept[1:], False))
        return Transitions(*(field[is_kept] for field in linked.arrays()))

    def relinked(self) -> "Transitions":
        """For steps that are in order but lack ``continues``: it is set where the next row starts as this one ends."""
        is_joined = (self.next_obs[:-1] == self.obs[1:]).all(axis=1) & (self.has_outcome & ~self.terminated)[:-1]
        return self._replace(continues=np.append(is_joined, False)[: self.size])

    def stretches(self, rows: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The ``(length, len(rows))`` rows that follow on from each, and whether its episode has lasted so far."""
        followed, lasts = [rows], [np.ones(len(rows), dtype=bool)]
        for _ in range(length - 1):
            lasts.append(lasts[-1] & self.continues[followed[-1]])
            followed.append(followed[-1] + lasts[-1])
        return np.stack(followed), np.stack(lasts)


def concatenate(batches: Sequence[Sequence[Any]]) -> Transitions:
    arrays = (Transitions(*batch).arrays() for batch in batches)
    return Transitions(*(np.concatenate(fields) for fields in zip(*arrays, strict=True)))


def groups(labels: np.ndarray) -> list[np.ndarray]:
    """For each distinct label, its ascending rows."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def encode(
    codec: Codec, obs: Any, action: np.ndarray, reward: Any, next_obs: Any, terminated: Any, first: Any
) -> Transitions:
    """Flatten single steps whose observations are in env form and whose actions are in policy form."""
    return Transitions(
        codec.obs.encode(obs),
        codec.action.to_vector(th.as_tensor(action)).numpy(),
        np.array(reward, dtype=np.float64),
        codec.obs.encode(next_obs),
        np.array(terminated, dtype=bool),
        np.array(first, dtype=bool),
        np.zeros(len(action), dtype=bool),
    )


def first_non_finite(fields: dict[str, np.ndarray]) -> tuple[str, int] | None:
    """The name and row of the first NaN or infinity, if there is one."""
    for name, values in fields.items():
        if not np.isfinite(values).all():
            return name, int(np.argwhere(~np.isfinite(values))[0, 0])
    return None


def rare_outcome_weights(data: Transitions) -> np.ndarray:
    """A distribution over the rows that favours terminations and unusual rewards, however rare they are."""
    deviation = (data.reward - np.median(data.reward)) ** 2
    parts = [part / part.sum() for part in (deviation, data.terminated.astype(np.float64)) if part.any()]
    return np.mean(parts, axis=0) if parts else np.full(data.size, 1 / data.size)


def telling_share(steps: Transitions, rewards: np.ndarray, weights: np.ndarray) -> float:
    """Of the steps that end no episode, the share whose reward is neither the usual one nor a cost of acting."""
    goes_on = ~steps.terminated & np.isfinite(rewards)
    action, rewards, weights = steps.action[goes_on].astype(np.float64), rewards[goes_on], weights[goes_on]
    if not goes_on.any() or np.ptp(rewards) == 0:
        return 0.0
    costs = np.column_stack([np.ones(len(action)), action, action**2, np.abs(action)])
    standard = (rewards - rewards.mean()) / rewards.std()
    # Rare large rewards must not distort the fit.
    usual = np.abs(standard) < _RARE_REWARD
    slopes = np.linalg.lstsq(costs[usual].T @ costs[usual], costs[usual].T @ standard[usual], rcond=None)[0]
    residuals = standard - costs @ slopes
    return float(np.average(np.abs(residuals - np.median(residuals)) > _TELLING, weights=weights))


def marks(rows: np.ndarray) -> list[int]:
    """A number for each row by which to know it again, in any process."""
    return [zlib.crc32(row.tobytes()) for row in rows.astype(np.float32) + 0.0]


def stretch_marks(steps: Transitions) -> np.ndarray:
    """
    Cut the steps into short stretches, and give each step a number by which to know its stretch again.

    The cuts depend on the steps' own values, so they stay where they are when more steps are added. A step that is
    there twice gets the same number both times. One that is there more often has recurred, as in a queue.
    """
    own = marks(np.hstack([steps.obs, steps.action]))
    numbers, cuts = np.divmod(own, _STRETCH_LENGTH)
    is_first = (cuts == 0) | np.append(True, ~steps.continues[:-1])
    _, firsts, twins, counts = np.unique(own, return_index=True, return_inverse=True, return_counts=True)
    rows = np.where(counts[twins] == 2, firsts[twins], np.arange(steps.size))
    return numbers[is_first][np.cumsum(is_first) - 1][rows]
