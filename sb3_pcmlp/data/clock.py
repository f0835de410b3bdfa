"""A time limit that the env raises as ``terminated``. No state explains it, so a model would learn it as noise."""

import numpy as np

from sb3_pcmlp.core.snapshots import Stateful
from sb3_pcmlp.data.transitions import Transitions, marks

# This many of the longest episodes must have terminated at the same step; or two, if no episode was shorter.
_FEWEST_ENDINGS = 3
# Where terminations are common, the longest episodes often end at the same step by chance. The odds of that must be
# below the first of these, or below the second if no episode was shorter.
_ODDS, _ODDS_IF_NONE_SHORTER = 1e-6, 1e-3
# A clock strikes suddenly. If this share of the episodes that came within a step of the longest ended there, the env is
# running out by itself, as a board that fills does.
_GRADUAL_SHARE = 0.25
_MOST_COMPARED = 50
_MOST_MARKS = 100_000


class Clock(Stateful):
    """Finds the env's time limit from the episodes, even if the env reports it as a termination."""

    saved = "longest", "has_shorter", "is_declared", "endings", "marks", "is_clock", "n_just_shorter"
    of_columns = "endings", "marks"

    def __init__(self, n_read: int) -> None:
        self._n_read = n_read
        self._start_over(0, has_shorter=False)
        #: The episodes that were one step shorter than the longest.
        self.n_just_shorter = 0

    def _start_over(self, longest: int, *, has_shorter: bool) -> None:
        self.longest, self.has_shorter = longest, has_shorter
        #: Whether an episode of the longest length was truncated, which makes that a declared limit.
        self.is_declared = False
        #: Of the longest episodes, if they terminated: the latest last observations, and the hashes of all.
        self.endings: list[np.ndarray] = []
        self.marks: list[int] = []
        #: Whether those terminations are really a time limit.
        self.is_clock = False

    @property
    def time_limit(self) -> int | None:
        """As far as the episodes have shown one."""
        return self.longest if self.is_clock or self.is_declared else None

    def observe(self, length: int, last_obs: np.ndarray, terminated: bool) -> None:
        """Count an episode that has ended."""
        if length > self.longest:
            self.n_just_shorter = len(self.marks) if length == self.longest + 1 else 0
            self._start_over(length, has_shorter=self.longest > 0)
        if length < self.longest:
            self.has_shorter = True
            self.n_just_shorter += length == self.longest - 1
        elif terminated:
            self.endings = [*self.endings[-_MOST_COMPARED:], last_obs[: self._n_read].copy()]
            self.marks += marks(last_obs[None, : self._n_read])
            del self.marks[:-_MOST_MARKS]
        else:
            self.is_declared = True

    def judge(self, seen: Transitions) -> None:
        """:param seen: A sample of all real steps"""
        n_needed = _FEWEST_ENDINGS if self.has_shorter else 2
        if self.is_clock or self.is_declared or len(self.endings) < n_needed or seen.terminated.all():
            return
        if seen.terminated.mean() ** len(self.marks) > (_ODDS if self.has_shorter else _ODDS_IF_NONE_SHORTER):
            return
        if self.n_just_shorter >= _GRADUAL_SHARE * (self.n_just_shorter + len(self.marks)):
            return
        ordinary = seen.next_obs[~seen.terminated, : self._n_read]
        # The state explains an ending if it is one that no episode has ever gone on from.
        endings = np.stack(self.endings)
        is_explained = ((endings < ordinary.min(axis=0)) | (endings > ordinary.max(axis=0))).any(axis=1)
        self.is_clock = bool(is_explained.mean() <= 0.5)

    def relabelled(self, steps: Transitions) -> Transitions:
        """With the clock's terminations taken back. The same object, if there are none."""
        if not (self.is_clock and steps.terminated.any()):
            return steps
        terminated = steps.terminated.copy()
        terminated[terminated] = ~np.isin(marks(steps.next_obs[terminated, : self._n_read]), self.marks)
        return steps if np.array_equal(terminated, steps.terminated) else steps._replace(terminated=terminated)
