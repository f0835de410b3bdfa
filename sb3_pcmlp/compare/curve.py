"""A run's evaluations, and the rules that say when it is solved and when it ends."""

from itertools import pairwise
from typing import NamedTuple

from sb3_pcmlp.compare.run import Run


class Evaluation(NamedTuple):
    """One point of a run's curve. The times are those of training up to ``step``."""

    step: int
    mean_return: float
    std_return: float
    success_rate: float | None
    cpu_seconds: float
    wall_seconds: float


def passes(run: Run, evaluation: Evaluation) -> bool:
    """Return whether an evaluation reaches the run's threshold."""
    return run.threshold is not None and evaluation.mean_return >= run.threshold


def solved_at(run: Run, curve: list[Evaluation]) -> Evaluation | None:
    """Return the first of the first two passes in a row."""
    return next((first for first, second in pairwise(curve) if passes(run, first) and passes(run, second)), None)


def next_step(run: Run, curve: list[Evaluation]) -> int | None:
    """Return the real step of the next evaluation, or ``None`` if the run is over."""
    last = curve[-1].step if curve else 0
    solved = solved_at(run, curve) is not None
    if solved and run.stop_when_solved:
        return None
    if last < run.steps:
        return min(last + run.eval_every, run.steps)
    # A first pass at the very end of the budget still gets the evaluation that may confirm it.
    if last == run.steps and not solved and passes(run, curve[-1]):
        return last + run.eval_every
    return None
