"""Sorting results into the groups that share a row of a table and a line of a plot."""

from dataclasses import replace

import numpy as np

from sb3_pcmlp.compare.curve import Evaluation, solved_at
from sb3_pcmlp.compare.results import Result


def by_env(results: list[Result]) -> dict[str, list[list[Result]]]:
    """Return each env's groups, PCMLP's first. Runs are pooled only if they differ in nothing but the seed."""
    envs: dict[str, list[list[Result]]] = {}
    for result in sorted(results, key=lambda r: (r.run.env_label, r.run.algo != "pcmlp", r.run.label, r.run.seed)):
        groups = envs.setdefault(result.run.env_label, [])
        for group in groups:
            if replace(group[0].run, seed=result.run.seed) == result.run:
                group.append(result)
                break
        else:
            groups.append([result])
    return envs


def within_budget(result: Result) -> list[Evaluation]:
    """Return a run's evaluations, less the one after the budget that only confirms a pass."""
    return [evaluation for evaluation in result.curve if evaluation.step <= result.run.steps]


def spent_to_solve(group: list[Result], cost: str) -> tuple[list[float], np.ndarray]:
    """Return what each run had spent when it was solved, or else at its budget; and which runs are unsolved.

    :param cost: A field of ``Evaluation``, such as ``"step"``.
    """
    firsts = [solved_at(result.run, result.curve) for result in group]
    spent = [getattr(first or within_budget(result)[-1], cost) for first, result in zip(firsts, group, strict=True)]
    return spent, np.array([first is None for first in firsts])
