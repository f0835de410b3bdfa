"""
Bad readings: error codes, and single values far outside everything that the env has held for two readings in a row.

A column's *range* runs from the lowest to the highest value that it has held for two readings in a row. A reading is an
outlier if it lies outside that range by over four times its width, or by somewhat more in the first few hundred steps.
In doubt, the data is kept. So unless it is an error code (:meth:`Glitches.is_error_code`), such a reading counts as
real if any of these holds:

- It lasts for two steps, or three different readings are of about that size.
- It ends an episode or is in a column of whole numbers, and is within 1,000 widths.
- It comes with a reward far above all others. Where rewards seldom vary, one far below will do, within 1,000 widths.
- Its column is often 0, and it is within the declared bounds or, with no bounds, within a million widths.

A reward is an outlier if it comes once, ends no episode, and lies 200 widths from all others. Where rewards seldom
vary, a low one gets 100,000 widths, and a high one is always taken for a goal.
"""

import itertools
from collections import Counter
from typing import NamedTuple

import numpy as np

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.error_codes import CODES, HUGE, is_customary
from sb3_pcmlp.core.snapshots import Stateful
from sb3_pcmlp.data.transitions import Transitions, telling_share

REWARD = -1
#: Until there are this many steps, nothing is known of what is usual.
FEWEST_STEPS = 50
# In widths of the range that has been held: how far outside it a reading may lie. One that ends an episode, or that has
# come this many times, may be a real event, and gets more room.
_ROOM, _WIDE_ROOM, _REPEATS = 4.0, 1000.0, 3
# Wild readings are repeats of each other if they lie on the same side, at distances within this factor.
_ALIKE = 10.0
# The range of a few steps is narrow. With this many, the room is doubled.
_FEW_STEPS = 100
# A column rests if this share of its readings lie within this many widths of 0, as a contact force does. Its range then
# says little about the next impact, so within its declared bounds it gets this much room.
_RESTING_SHARE, _RESTING_WIDTH, _RESTING_ROOM = 0.25, 1e-3, 1e6
# The room for a reward that has come only once. Unless rewards guide most steps, a high one is a goal, however high.
_ROOM_IF_DENSE, _ROOM_IF_SPARSE, _DENSE_SHARE = 200.0, 1e5, 0.15
_MOST_LISTED = 1000


class Glitch(NamedTuple):
    #: Counted from 1, over all the agent's real steps.
    step: int
    #: Of the flat observation, or ``REWARD``.
    column: int
    value: float


class Glitches(Stateful):
    """No verdict is final: a step that later ones make plausible is used again, since replay still has it."""

    saved = "n_steps", "held", "rewards", "is_dense", "resting", "suspects"

    def __init__(self, codec: Codec) -> None:
        self.n_steps = 0
        #: Rows: the lowest and the highest value that each column has held.
        self.held: np.ndarray | None = None
        #: The two lowest and the two highest rewards of steps that end no episode.
        self.rewards: list[float] = []
        self.is_dense = False
        #: The columns that rest at 0, as far as that has been looked into.
        self.resting: list[int] = []
        #: The fields of each :class:`Glitch` noted so far. Later steps may have made some of them plausible.
        self.suspects: list[tuple] = []
        self._obs = codec.obs
        self._declared = codec.obs.low[: codec.obs.n_read], codec.obs.high[: codec.obs.n_read]
        # Whole numbers are often codes, whose sizes say nothing.
        self._is_whole = np.concatenate(
            [np.full(f.encoded_shape, f.is_whole).ravel() for f in codec.obs.fields.values()]
        )

    def follow(self, steps: Transitions) -> None:
        """Widen the range by these steps. To do so twice changes nothing."""
        # A failed sensor repeats its error code, which must not widen the range. So the range first takes the readings
        # that change, and then the others, unless they are error codes by that range.
        before, after = self._readings(steps)
        is_plain = (before != after) & ~(_is_customary(before) | _is_customary(after))
        self._widen(*_held_range(before, after, is_plain))
        if not is_plain.all():
            self._widen(*_held_range(before, after, ~(self.is_error_code(before) | self.is_error_code(after))))

    def observe(self, steps: Transitions, n_before: int, seen: Transitions) -> None:
        """
        Learn what is usual from new steps, and note the values in them that are not.

        :param n_before: The real steps before these
        :param seen: A sample of all real steps
        """
        before = self._readings(steps)[0]
        self.n_steps, n_earlier = self.n_steps + steps.size, n_before
        self.follow(steps)
        if self.n_steps - steps.size < FEWEST_STEPS and seen.size == self.n_steps == n_before + steps.size:
            # The first steps could not be judged when they came.
            before, n_earlier = self._readings(seen)[0], 0
        if self._has_bad_reading(steps).any() or self._is_bad(before).any():
            self._find_resting(seen)
            self._accept_rewarded(steps, seen)
        # A reading is noted when the env has come back from it.
        rows, columns = np.nonzero(self._is_bad(before))
        self._note(n_earlier + rows, columns, before[rows, columns])
        self._accept_repeats()

        is_plain = ~(steps.terminated | self._has_bad_reading(steps))
        rewards = np.sort(np.append(self.rewards, steps.reward[is_plain]))
        self.rewards = (rewards if len(rewards) < 4 else rewards[[0, 1, -2, -1]]).tolist()
        if not self.is_dense and len(rewards) >= 4 and self._is_stray(seen.reward, _ROOM_IF_DENSE).any():
            usual = seen.reward.clip(self.rewards[1], self.rewards[2])
            self.is_dense = telling_share(seen, usual, np.ones(seen.size)) > _DENSE_SHARE
        (rows,) = np.nonzero(is_plain & self._has_bad_reward(steps))
        self._note(n_before + rows + 1, np.full(len(rows), REWARD), steps.reward[rows])

    def found(self) -> list[Glitch]:
        """Those that still count as such."""
        glitches = list(map(Glitch._make, self.suspects))
        values = np.array([glitch.value for glitch in glitches])
        # The reward comes last, where its number points.
        readings = self._is_bad(values[:, None].repeat(self._obs.n_read, axis=1))
        is_bad = np.column_stack([readings, self._is_stray(values, self._reward_room)])
        return [glitch for glitch, row in zip(glitches, is_bad, strict=True) if row[glitch.column]]

    @property
    def is_unsure(self) -> bool:
        """Whether some column has shown too little to judge it by."""
        return self.n_steps < FEWEST_STEPS or bool(np.isnan(self._range()).any())

    def is_sound(self, steps: Transitions) -> np.ndarray:
        """Whether each step is free of bad values, in its history too."""
        return ~(self._has_bad_reading(steps) | self._has_bad_reward(steps))

    def is_sound_start(self, obs: np.ndarray) -> np.ndarray:
        return self._is_bad(obs[:, : self._obs.n_read]).sum(axis=1) == 0

    def is_plausible(self, rows: np.ndarray) -> np.ndarray:
        """Whether each flat observation is free of bad readings, in its history too."""
        return self.is_sound_start(rows) & ~self._has_bad_history(rows)

    def is_error_code(self, readings: np.ndarray) -> np.ndarray:
        """
        Whether each value is too wild to be even an emergency. That is

        - a customary code, such as -9999, that lies outside the space, or well outside the column's range; or
        - an outlier that is outside :meth:`possible_range`, or is exactly a value that has twice come and gone again.

        In a column with no range yet, a negative customary code counts too.
        """
        (low, high), (lowest, highest), (least, most) = self._range(), self._declared, self.possible_range()
        is_wild = (readings < least) | (readings > most)
        for (column, value), count in Counter(suspect[1:] for suspect in self.suspects).items():
            if count > 1 and column != REWARD:
                is_wild[..., column] |= readings[..., column] == value
        distance, width = np.maximum(low - readings, readings - high), high - low
        is_stray = (readings < lowest) | (readings > highest) | (distance > width / 2)
        is_stray |= np.isnan(low) & ((readings < 0) | (readings >= HUGE))
        is_code = (_is_customary(readings) & is_stray) | (is_wild & (distance > _ROOM * width))
        return is_code & (not self._obs.is_numbered)

    def possible_range(self) -> tuple[np.ndarray, np.ndarray]:
        """The space, and its width again on each side. With no bounds, or if the env leaves them, 1,000 widths."""
        (low, high), (lowest, highest) = self._range(), self._declared
        width, wide = (highest / 2 - lowest / 2).clip(max=HUGE) * 2, self._limits(_WIDE_ROOM, is_hasty=True)
        least, most = lowest.clip(min=-HUGE) - width, highest.clip(max=HUGE) + width
        is_bounded = (width < HUGE) & ~((low < least) | (high > most))
        return np.where(is_bounded, least, wide[0]).clip(min=-HUGE), np.where(is_bounded, most, wide[1]).clip(max=HUGE)

    def usual_readings(self) -> np.ndarray:
        """The middle of each column's range; with none yet, that of its space, or else the nearest to 0."""
        (lowest, highest), middle = np.clip(self._declared, -HUGE, HUGE), self._range().mean(axis=0)
        guess = np.where(highest - lowest < HUGE, (lowest + highest) / 2, np.clip(0, lowest, highest))
        return np.where(np.isnan(middle), guess, middle)

    def _range(self) -> np.ndarray:
        return np.full((2, self._obs.n_read), np.nan) if self.held is None else self.held

    def _readings(self, steps: Transitions) -> tuple[np.ndarray, np.ndarray]:
        return steps.obs[:, : self._obs.n_read], steps.next_obs[:, : self._obs.n_read]

    def _widen(self, low: np.ndarray, high: np.ndarray) -> None:
        held = self.held
        self.held = np.stack([low, high] if held is None else [np.fmin(held[0], low), np.fmax(held[1], high)])

    def _limits(self, room: float, *, is_hasty: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """:param is_hasty: Whether to go by the very first steps, too"""
        held = np.nan_to_num(self._range()) * (is_hasty or self.n_steps >= FEWEST_STEPS)
        rooms = np.where(self._is_whole, _WIDE_ROOM, room * (1 + _FEW_STEPS / max(self.n_steps, 1)))
        # In a column that has always been the same, any other value is a rare event.
        width = np.where(held[1] > held[0], held[1] - held[0], np.inf)
        low, high, resting = held[0] - rooms * width, held[1] + rooms * width, self.resting
        low[resting] = low.clip(max=np.maximum(self._declared[0], held[0] - _RESTING_ROOM * width))[resting]
        high[resting] = high.clip(min=np.minimum(self._declared[1], held[1] + _RESTING_ROOM * width))[resting]
        return low, high

    def _find_resting(self, seen: Transitions) -> None:
        low, high = self.held  # type: ignore[misc]
        is_at_rest = np.abs(self._readings(seen)[0]) <= _RESTING_WIDTH * (high - low)
        found = np.flatnonzero(is_at_rest.mean(axis=0) >= _RESTING_SHARE).tolist()
        self.resting = sorted({*self.resting, *found})

    def _accept_rewarded(self, steps: Transitions, seen: Transitions) -> None:
        """A wild reading that comes with a reward unlike all others is an event of the task, and counts as held."""
        others = seen.kept(~self._has_bad_reading(seen))
        if not others.size:
            return
        lowest, highest = others.reward.min(), others.reward.max()
        is_high, is_low = steps.reward > 2 * highest - lowest, steps.reward < 2 * lowest - highest
        if telling_share(others, others.reward, np.ones(others.size)) > _DENSE_SHARE:
            # Such a reward is often worked out from the readings, and then is wild whenever they are.
            is_rewarded = is_high & (steps.reward < highest + _ROOM_IF_DENSE * (highest - lowest))
        else:
            # A penalty may be for the bad reading itself, as for passing a limit.
            is_absurd = np.any([self._is_outside(part, _WIDE_ROOM) for part in self._readings(steps)], axis=(0, 2))
            is_rewarded = is_high | (is_low & ~is_absurd)
        if is_rewarded.any():
            readings = np.concatenate([part[is_rewarded] for part in self._readings(steps)])
            readings = np.where(_is_customary(readings), np.nan, readings)
            self._widen(np.fmin.reduce(readings), np.fmax.reduce(readings))

    def _is_outside(self, readings: np.ndarray, room: float) -> np.ndarray:
        low, high = self._limits(room)
        return ((readings < low) | (readings > high)) & (not self._obs.is_numbered)

    def _is_bad(self, readings: np.ndarray) -> np.ndarray:
        # Most rows lie within the range, which is far quicker to tell.
        (low, high), (lowest, highest) = self._range(), self._declared
        is_bad = ~((readings >= np.maximum(low, lowest)) & (readings <= np.minimum(high, highest)))
        unusual = readings[rows := is_bad.any(axis=-1)]
        is_bad[rows] = self._is_outside(unusual, _ROOM) | self.is_error_code(unusual)
        return is_bad

    def _has_bad_reading(self, steps: Transitions) -> np.ndarray:
        after = self._readings(steps)[1]
        is_bad, last = ~self.is_sound_start(after), after[steps.terminated]
        is_bad[steps.terminated] = (self._is_outside(last, _WIDE_ROOM) | self.is_error_code(last)).any(axis=1)
        return is_bad | ~self.is_plausible(steps.obs)

    def _has_bad_history(self, rows: np.ndarray) -> np.ndarray:
        changes = self._obs.history.blocks(rows)[..., : self._obs.n_read]
        return self._is_bad(rows[:, None, : self._obs.n_read] - changes.cumsum(axis=1)).sum(axis=(1, 2)) > 0

    def _is_stray(self, rewards: np.ndarray, room: float) -> np.ndarray:
        if self.n_steps < FEWEST_STEPS or len(self.rewards) < 4:
            return np.zeros(len(rewards), dtype=bool)
        low, high = self.rewards[1:3]
        margin = room * (high - low) or _ROOM_IF_SPARSE * abs(high) or np.inf
        return (rewards < low - margin) | ((rewards > high + margin) & (room < _ROOM_IF_SPARSE))

    @property
    def _reward_room(self) -> float:
        return _ROOM_IF_DENSE if self.is_dense else _ROOM_IF_SPARSE

    def _has_bad_reward(self, steps: Transitions) -> np.ndarray:
        return self._is_stray(steps.reward, self._reward_room) & ~steps.terminated

    def _note(self, steps: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
        self.suspects += zip(steps.tolist(), columns.tolist(), values.tolist(), strict=True)
        del self.suspects[:-_MOST_LISTED]

    def _accept_repeats(self) -> None:
        """Wild readings that are alike count as held. Real ones differ a little, and error codes do not."""
        found, held = [glitch for glitch in self.found() if glitch.column != REWARD], self._range()
        widened = np.full((2, self._obs.n_read), np.nan)
        for column, (side, sign) in itertools.product({glitch.column for glitch in found}, enumerate((-1, 1))):
            values = np.unique([glitch.value for glitch in found if glitch.column == column])
            distances = np.sort(sign * (values[~_is_customary(values)] - held[side, column]))
            farther, nearer = distances[_REPEATS - 1 :], distances[: 1 - _REPEATS]
            if len(recurring := farther[(nearer > 0) & (farther <= _ALIKE * nearer)]):
                widened[side, column] = held[side, column] + sign * recurring[-1]
        self._widen(*widened)


def _is_customary(readings: np.ndarray) -> np.ndarray:
    """It looks only at large readings, which is far faster."""
    is_code = np.abs(readings) > np.abs(CODES).min() - 1
    is_code[is_code] = is_customary(readings[is_code])
    return is_code


def _held_range(before: np.ndarray, after: np.ndarray, is_used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column, the lowest and the highest value held for a whole step, where ``is_used``; NaN if nowhere."""
    upper, lower = (np.where(is_used, pick(before, after), np.nan) for pick in (np.maximum, np.minimum))
    return np.fmin.reduce(upper), np.fmax.reduce(lower)
