"""A time limit that the env raises as ``terminated``. No state explains it, so a model would learn it as bad luck."""

from typing import TypedDict

import numpy as np

from sb3_pcmlp.data.transitions import Transitions, marks

# This many of the longest episodes must have terminated at the same step; or two, if no episode was shorter.
_FEWEST_ENDINGS = 3
# Where terminations are common, the longest episodes often end at the same step by chance. The odds of that must be
# below the first of these, or below the second if no episode was shorter.
_ODDS, _ODDS_IF_NONE_SHORTER = 1e-6, 1e-3
_MOST_COMPARED = 50
_MOST_MARKS = 100_000


class ClockRecord(TypedDict):
    """Saved in the agent's zip as plain data."""

    longest: int
    has_shorter: bool
    #: Whether an episode of that length was truncated, which makes it a declared limit.
    is_declared: bool
    #: Of the longest episodes, if they terminated: the latest last observations, and the marks of all.
    endings: list[np.ndarray]
    marks: list[int]
    is_clock: bool


def new_clock_record() -> ClockRecord:
    return ClockRecord(longest=0, has_shorter=False, is_declared=False, endings=[], marks=[], is_clock=False)


class Clock:
    def __init__(self, record: ClockRecord, n_read: int) -> None:
        self.record, self._n_read = record, n_read

    @property
    def time_limit(self) -> int | None:
        """As far as the episodes have shown one."""
        return self.record["longest"] if self.record["is_clock"] or self.record["is_declared"] else None

    def observe(self, length: int, last_obs: np.ndarray, terminated: bool) -> None:
        """Count an episode that has ended."""
        record = self.record
        if length > record["longest"]:
            record.update(new_clock_record() | {"longest": length, "has_shorter": record["longest"] > 0})
        if length < record["longest"]:
            record["has_shorter"] = True
        elif terminated:
            record["endings"] = [*record["endings"][-_MOST_COMPARED:], last_obs[: self._n_read].copy()]
            record["marks"] += marks(last_obs[None, : self._n_read])
            del record["marks"][:-_MOST_MARKS]
        else:
            record["is_declared"] = True

    def judge(self, seen: Transitions) -> None:
        """:param seen: A sample of all real steps"""
        record = self.record
        n_needed = _FEWEST_ENDINGS if record["has_shorter"] else 2
        if record["is_clock"] or record["is_declared"] or len(record["endings"]) < n_needed or seen.terminated.all():
            return
        if seen.terminated.mean() ** len(record["marks"]) > (_ODDS if record["has_shorter"] else _ODDS_IF_NONE_SHORTER):
            return
        ordinary = seen.next_obs[~seen.terminated, : self._n_read]
        # The state explains an ending if it is one that no episode has ever gone on from.
        endings = np.stack(record["endings"])
        is_explained = ((endings < ordinary.min(axis=0)) | (endings > ordinary.max(axis=0))).any(axis=1)
        record["is_clock"] = bool(is_explained.mean() <= 0.5)

    def relabelled(self, steps: Transitions) -> Transitions:
        """With the clock's terminations taken back. The same object, if there are none."""
        if not (self.record["is_clock"] and steps.terminated.any()):
            return steps
        terminated = steps.terminated.copy()
        terminated[terminated] = ~np.isin(marks(steps.next_obs[terminated, : self._n_read]), self.record["marks"])
        return steps if np.array_equal(terminated, steps.terminated) else steps._replace(terminated=terminated)
