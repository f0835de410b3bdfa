"""The planner that shoots at every step."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch as th

from sb3_pcmlp.core import checks
from sb3_pcmlp.imagination.episodes import Problem
from sb3_pcmlp.planners.base import Memory, Planner, PlannerContext
from sb3_pcmlp.planners.shooting.policy import ShootingPolicy
from sb3_pcmlp.planners.shooting.shooter import Shooter, UpdateRule
from sb3_pcmlp.planners.trpo.bonus_policy import with_flag
from sb3_pcmlp.planners.trpo.planner import TrpoPlanner


def _critic_options(single_policy: bool) -> dict[str, Any]:
    # The critic is used only where there is no pay for progress.
    return {"single_policy": single_policy, "fast": True, "follow_routes": False, "averaging": 0.0}


class ShootingPlanner(Planner):
    """
    :param horizon: The steps in a plan
    :param n_samples: The plans tried at each step
    :param n_iterations: The updates of the plan at each step
    :param n_particles: The rollouts that each plan's score is the mean of
    :param noise_std: Of the perturbations, on the actions' scale of [-1, 1]
    :param noise_correlation: Between one step's perturbation and the next; 0 in the paper
    :param terminal_value: Add a critic's value of the last state, which lets a short plan see a far goal. The critic
        is the TRPO planner's. The paper has none.
    :param critic_kwargs: Options of that TRPO planner
    :param single_policy: Let ``predict`` act on reward plus bonus, as in the paper
    :param follow_routes: In an env that is slow to cross, plan on a map of where real steps have led
    """

    has_bonus: th.Tensor

    def __init__(
        self,
        context: PlannerContext,
        rule: UpdateRule,
        /,
        *,
        horizon: int = 12,
        n_samples: int = 64,
        n_iterations: int = 1,
        n_particles: int = 1,
        noise_std: float = 0.5,
        noise_correlation: float = 0.8,
        terminal_value: bool = True,
        critic_kwargs: dict[str, Any] | None = None,
        single_policy: bool = False,
        follow_routes: bool = True,
    ) -> None:
        super().__init__()
        self.single_policy = checks.flag("single_policy", single_policy)
        self.guide: TrpoPlanner | None = None
        if checks.flag("terminal_value", terminal_value):
            options = (critic_kwargs or {}) | _critic_options(single_policy)
            self.guide = checks.build_part("critic", TrpoPlanner, options, {}, context)
        elif context.policy_kwargs or critic_kwargs:
            given = "policy_kwargs" if context.policy_kwargs else "critic_kwargs"
            raise ValueError(f"With `terminal_value=False` the planner has no network. Remove `{given}`.")
        shooter = Shooter(
            context.front.codec,
            rule,
            horizon=horizon,
            n_samples=n_samples,
            n_iterations=n_iterations,
            n_particles=n_particles,
            noise_std=noise_std,
            noise_correlation=noise_correlation,
            gamma=context.gamma,
        )
        self.follows_routes = checks.flag("follow_routes", follow_routes)
        self.policy = ShootingPolicy(context, shooter, self.guide and self.guide.policy)
        self.register_buffer("has_bonus", th.zeros(()))
        self.to(context.device)

    @staticmethod
    def inner_parts(options: Mapping[str, Any]) -> dict[str, tuple[type, dict[str, Any]]]:
        fixed = _critic_options(options["single_policy"])
        return {"critic_kwargs": (TrpoPlanner, fixed)} if options["terminal_value"] else {}

    def review(self) -> None:
        if self.guide:
            self.guide.review()

    def prepare(self, *, is_new: bool) -> None:
        self.policy.forget_routes()
        if self.guide:
            self.guide.prepare(is_new=is_new)

    def use_router(self, router: Any) -> None:
        self.policy._router = router
        self.policy.forget_routes()

    @property
    def learner(self) -> TrpoPlanner | None:
        return self.guide

    def update(self, task: Problem | None, exploration: Problem | None) -> dict[str, float]:
        self.has_bonus.fill_(exploration is not None)
        self.policy.acts_on_bonus.fill_(exploration is not None and (task is None or self.single_policy))
        return self.guide.update(task, exploration) if self.guide else {}

    def plan_task(self, task: Problem, n_updates: int | None, *, is_new: bool) -> dict[str, float]:
        self.policy.acts_on_bonus.zero_()
        return self.guide.plan_task(task, n_updates, is_new=is_new) if self.guide else {}

    def explore(self, state: th.Tensor, memory: Memory, episode_start: np.ndarray) -> tuple[th.Tensor, Memory]:
        simulator, critic = self.policy.guidance(bool(self.has_bonus), self._exploring_values if self.guide else None)
        return self.policy.shooter.act(simulator, critic, state, memory, episode_start, deterministic=False)

    def _exploring_values(self, state: th.Tensor) -> th.Tensor:
        assert self.guide is not None
        return self.guide.learning.values(with_flag(state, 1.0))
