"""How long a sweep will still take. Counting runs would not do: one algorithm can be a hundred times slower."""

import statistics
from collections.abc import Sequence

from sb3_pcmlp.compare.run import Run


def _kind(run: Run) -> tuple[str, str]:
    return run.label, run.env_label


class TimeLeft:
    """:param jobs: How many of the runs go at once"""

    def __init__(self, runs: Sequence[Run], jobs: int) -> None:
        self._runs, self._jobs = runs, jobs
        #: For each run, its reports of seconds and real steps so far; and its seconds in all, once it has ended.
        self._reports: list[list[tuple[float, int]]] = [[] for _ in runs]
        self._durations: dict[int, float] = {}

    def report(self, index: int, seconds: float, steps: int) -> None:
        self._reports[index].append((seconds, steps))

    def finish(self, index: int, seconds: float) -> None:
        self._durations[index] = seconds

    def seconds(self) -> float | None:
        """None until some run has shown its pace. A run that may stop early counts in full, until one like it has."""
        known = {index: total for index in range(len(self._runs)) if (total := self._total(index)) is not None}
        if not known:
            return None
        guesses = {_kind(run): self._guess(run, known) for run in {_kind(run): run for run in self._runs}.values()}
        left = []
        for index, run in enumerate(self._runs):
            if index not in self._durations:
                spent = self._reports[index][-1][0] if self._reports[index] else 0.0
                left.append(max((known.get(index) or guesses[_kind(run)]) - spent, 0.0))
        return max([sum(left) / self._jobs, *left])

    def _total(self, index: int) -> float | None:
        if index in self._durations or not (reports := self._reports[index]):
            return self._durations.get(index)
        # The later half, since start-up and warm-up go at another pace.
        (before, steps_before), (now, steps) = reports[(len(reports) - 1) // 2], reports[-1]
        if steps == steps_before:
            return None
        return now + (now - before) / (steps - steps_before) * max(self._runs[index].steps - steps, 0)

    def _guess(self, run: Run, known: dict[int, float]) -> float:
        """From the most similar runs that have begun."""
        same_algorithm = [index for index in known if self._runs[index].label == run.label]
        same_env = [index for index in same_algorithm if _kind(self._runs[index]) == _kind(run)]
        return run.steps * statistics.mean(known[i] / self._runs[i].steps for i in same_env or same_algorithm or known)
