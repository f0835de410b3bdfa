"""Model predictive path integral control: the appendix's Algorithm 3."""

from dataclasses import dataclass
from typing import Any

import torch as th

from sb3_pcmlp.core import checks
from sb3_pcmlp.planners.base import PlannerContext
from sb3_pcmlp.planners.shooting.planner import ShootingPlanner
from sb3_pcmlp.planners.shooting.shooter import Samples, UpdateRule


@dataclass
class MppiRule(UpdateRule):
    """Move the plan by the perturbations, weighted by ``exp(-S / λ)`` with ``S = -return + λ aᵀ Σ⁻¹ ε``."""

    temperature: float
    control_cost: float
    normalize_scores: bool

    def __call__(self, plan: th.Tensor, std: th.Tensor, samples: Samples) -> tuple[th.Tensor, th.Tensor]:
        gaps = samples.scores - samples.scores.amax(dim=1, keepdim=True)
        if self.normalize_scores:
            gaps = gaps / gaps.nan_to_num(0.0, 0.0, 0.0).std(dim=1, keepdim=True).clamp(min=1e-300)
        weights = (gaps / self.temperature - self.control_cost * samples.alignment).softmax(dim=1).float()
        return plan + (weights[..., None, None] * samples.noise).sum(dim=1), std


class MppiPlanner(ShootingPlanner):
    """
    It also takes the options of :class:`~sb3_pcmlp.planners.shooting.planner.ShootingPlanner`.

    :param temperature: λ
    :param control_cost: The weight of the term ``λ aᵀ Σ⁻¹ ε``, which pulls the plan towards 0; 1 in the paper
    :param normalize_scores: Measure returns in their own standard deviation, so that λ has no units; off in the paper
    """

    def __init__(
        self,
        context: PlannerContext,
        *,
        temperature: float = 0.2,
        control_cost: float = 0.1,
        normalize_scores: bool = True,
        **options: Any,
    ) -> None:
        rule = MppiRule(
            checks.number("temperature", temperature, exclusive=True),
            checks.number("control_cost", control_cost),
            checks.flag("normalize_scores", normalize_scores),
        )
        super().__init__(context, rule, **options)
