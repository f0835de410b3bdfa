"""
Figures across envs, as in Agarwal et al., "Deep RL at the edge of the statistical precipice" (2021).

*Scores* are an array of shape ``(seeds, envs)`` for each algorithm, which is also what their library rliable takes.
"""

from collections.abc import Callable

import numpy as np
from scipy import stats

from sb3_pcmlp.compare.groups import by_env, within_budget
from sb3_pcmlp.compare.results import Result
from sb3_pcmlp.compare.statistics import Estimate

_N_RESAMPLES = 2000


def normalised_scores(results: list[Result]) -> tuple[list[str], dict[str, np.ndarray]]:
    """
    The envs, and the scores of each algorithm that has run on them all, with as many seeds as it has on each.

    A final return scores 0 at that of random actions, and 1 at the best algorithm's mean. Where that is no higher, or
    random actions were not measured, 0 is at the worst run.
    """
    envs = by_env(results)
    scores: dict[str, list[np.ndarray]] = {}
    # Of rows that share a label, the one with the most seeds counts.
    for groups in (sorted(groups, key=len) for groups in envs.values()):
        finals = {group[0].run.label: np.array([within_budget(r)[-1].mean_return for r in group]) for group in groups}
        randoms = [r.random_return for group in groups for r in group if r.random_return is not None]
        best = max(values.mean() for values in finals.values())
        zero = np.mean(randoms) if randoms and np.mean(randoms) < best else min(map(min, finals.values()))
        for label, values in finals.items():
            scores.setdefault(label, []).append((values - zero) / (best - zero) if best > zero else 1 + 0 * values)
    order = dict.fromkeys(group[0].run.label for groups in envs.values() for group in groups)
    complete = {label: scores[label] for label in order if len(scores[label]) == len(envs)}
    return list(envs), {label: np.array(list(zip(*columns, strict=False))) for label, columns in complete.items()}


def iqm(scores: np.ndarray) -> np.ndarray:
    return stats.trim_mean(scores, 0.25, axis=None)


def profile(scores: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """The performance profile: the share of runs that score above each level."""
    return (scores.ravel() > levels[:, None]).mean(axis=1)


def improvement(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The probability that a run beats one of the other algorithm's on a random env. A tie counts half."""
    return (np.sign(scores[:, None] - others).mean() + 1) / 2


def stratified(statistic: Callable[..., np.ndarray], *scores: np.ndarray) -> Estimate:
    """With its 95% percentile bootstrap interval, for which the seeds are drawn anew within each env."""
    generator = np.random.default_rng(0)

    def resampled(values: np.ndarray) -> np.ndarray:
        return np.take_along_axis(values, generator.integers(len(values), size=values.shape), axis=0)

    draws = [statistic(*map(resampled, scores)) for _ in range(_N_RESAMPLES)]
    return Estimate(statistic(*scores), *np.percentile(draws, [2.5, 97.5], axis=0))
