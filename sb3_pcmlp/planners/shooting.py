"""The planner that shoots at every step, and its policy."""

from typing import Any

import cloudpickle
import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import get_device

from sb3_pcmlp import checks
from sb3_pcmlp.imagination import Problem
from sb3_pcmlp.interfaces import Simulator
from sb3_pcmlp.planners.base import Memory, Planner, PlannerContext
from sb3_pcmlp.planners.shooter import Shooter, UpdateRule
from sb3_pcmlp.planners.trpo import TrpoPlanner
from sb3_pcmlp.randomness import seeded
from sb3_pcmlp.routing import RoutedSimulator


class ShootingPolicy(BasePolicy):
    """Plans in the world model at every ``predict``. The plan travels in ``state``."""

    acts_on_bonus: th.Tensor

    def __init__(self, context: PlannerContext, shooter: Shooter, critic: Any) -> None:
        super().__init__(context.front.codec.obs.space, context.front.codec.action.space)
        self.front, self.shooter, self.critic = context.front, shooter, critic
        # In a tuple, the simulators stay out of the state dict: the agent saves them itself.
        self.simulators = context.task_simulator, context.exploration_simulator
        self._router = context.router
        self._routed: dict[bool, RoutedSimulator | None] = {}
        self.register_load_state_dict_post_hook(ShootingPolicy.forget_routes)
        self.register_buffer("acts_on_bonus", th.zeros(()))
        self.optimizer = th.optim.SGD([th.zeros(1)]) if critic is None else critic.optimizer

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Policies that were saved before route maps existed have neither.
        super().__setstate__({"_router": None, "_routed": {}} | state)

    def forget_routes(self, *_: Any) -> None:
        """Have the map made anew when it is next needed."""
        self._routed.clear()

    def guidance(self, explores: bool, critic: Any) -> tuple[Simulator, Any]:
        """What to plan in, and the critic, unless pay for progress on a route map takes its place."""
        if explores not in self._routed:
            self._routed[explores] = self._router.simulator(explores=explores) if self._router else None
        routed = self._routed[explores]
        return routed or self.simulators[explores], None if routed and routed.destination else critic

    def _predict(self, observation: Any, deterministic: bool = False) -> th.Tensor:
        raise NotImplementedError("A shooting policy has no network to call. Use `predict`.")

    def predict(
        self,
        observation: Any,
        state: Memory = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, Memory]:
        states, batched = self.front.observe(observation)
        simulator, critic = self.guidance(bool(self.acts_on_bonus), self.critic)
        with seeded(states.device, 0 if deterministic else int(th.randint(2**31, ()))):
            actions, state = self.shooter.act(simulator, critic, states, state, episode_start, deterministic)
        return self.front.env_action(actions.cpu().numpy() if batched else actions[0].cpu().numpy(), batched), state

    def save(self, path: str) -> None:
        """Save the policy together with the world model that it plans in."""
        th.save(self, path, pickle_module=cloudpickle)

    @classmethod
    def load(cls, path: str, device: th.device | str = "auto") -> Any:
        return th.load(path, map_location=get_device(device), weights_only=False)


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
            # The critic is used only where there is no pay for progress.
            options = (critic_kwargs or {}) | {"single_policy": single_policy, "fast": True, "follow_routes": False}
            self.guide = checks.build_part("critic", TrpoPlanner, options, {}, context)
        elif context.policy_kwargs or critic_kwargs:
            raise ValueError("With `terminal_value=False` there is no network to shape. Remove `policy_kwargs`.")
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
        if not checks.flag("follow_routes", follow_routes):
            context = context._replace(router=None)
        self.policy = ShootingPolicy(context, shooter, self.guide and self.guide.policy)
        self.register_buffer("has_bonus", th.zeros(()))
        self.to(context.device)

    def update(self, task: Problem | None, exploration: Problem | None) -> dict[str, float]:
        self.policy.forget_routes()
        self.has_bonus.fill_(exploration is not None)
        self.policy.acts_on_bonus.fill_(exploration is not None and (task is None or self.single_policy))
        return self.guide.update(task, exploration) if self.guide else {}

    def plan_task(self, task: Problem, n_updates: int | None, *, is_new: bool) -> dict[str, float]:
        self.policy.forget_routes()
        self.policy.acts_on_bonus.zero_()
        return self.guide.plan_task(task, n_updates, is_new=is_new) if self.guide else {}

    def explore(self, state: th.Tensor, memory: Memory, episode_start: np.ndarray) -> tuple[th.Tensor, Memory]:
        simulator, critic = self.policy.guidance(bool(self.has_bonus), self.guide and self.guide.explorer)
        return self.policy.shooter.act(simulator, critic, state, memory, episode_start, deterministic=False)
