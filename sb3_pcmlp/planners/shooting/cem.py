"""The cross-entropy method."""

from dataclasses import dataclass
from typing import Any

import torch as th

from sb3_pcmlp.core import checks
from sb3_pcmlp.planners.base import PlannerContext
from sb3_pcmlp.planners.shooting.planner import ShootingPlanner
from sb3_pcmlp.planners.shooting.shooter import Samples, UpdateRule

# Keeps the samples of a converged plan apart.
_MIN_STD = 0.01


@dataclass
class CemRule(UpdateRule):
    """Refit the plan and its noise to the best samples."""

    elite_fraction: float

    def __call__(self, plan: th.Tensor, std: th.Tensor, samples: Samples) -> tuple[th.Tensor, th.Tensor]:
        n_elites = max(1, round(self.elite_fraction * samples.scores.shape[1]))
        threshold = samples.scores.topk(n_elites, dim=1).values[:, -1:]
        is_elite = (samples.scores >= threshold) & samples.scores.isfinite()
        # Where most samples tie, as with a sparse reward, the few that do better must not drown among them.
        is_better = samples.scores > threshold
        is_tied = (is_elite.sum(dim=1, keepdim=True) > n_elites) & is_better.any(dim=1, keepdim=True)
        is_elite = th.where(is_tied, is_better, is_elite)
        weights = (is_elite / is_elite.sum(dim=1, keepdim=True))[..., None, None]
        shift = (weights * samples.noise).sum(dim=1)
        variance = (weights * (samples.noise - shift[:, None]) ** 2).sum(dim=1)
        return plan + shift, variance.sqrt().clamp(min=_MIN_STD)


class CemPlanner(ShootingPlanner):
    """
    It also takes the options of :class:`~sb3_pcmlp.planners.shooting.planner.ShootingPlanner`.

    :param elite_fraction: The share of the samples that the plan is refitted to
    """

    def __init__(
        self, context: PlannerContext, *, elite_fraction: float = 0.1, n_iterations: int = 2, **options: Any
    ) -> None:
        rule = CemRule(checks.number("elite_fraction", elite_fraction, high=1, exclusive=True))
        super().__init__(context, rule, n_iterations=n_iterations, **options)
