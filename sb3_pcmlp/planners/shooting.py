"""Planning at every step by sampling action sequences: what MPPI and CEM share."""

from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import get_device
from torch import nn

from sb3_pcmlp import checks
from sb3_pcmlp.codec import Codec
from sb3_pcmlp.imagination import Problem
from sb3_pcmlp.interfaces import Simulator
from sb3_pcmlp.planners.base import Memory, Planner, PlannerContext
from sb3_pcmlp.planners.fast_trpo import state_values
from sb3_pcmlp.planners.trpo import TrpoPlanner
from sb3_pcmlp.randomness import seeded
from sb3_pcmlp.routing import RoutedSimulator

# Larger temporaries would cost page faults.
_SCORED_ROWS = 8192


class Samples(NamedTuple):
    """Scored perturbations of a batch of plans."""

    #: ``(envs, samples, horizon, action)``
    noise: th.Tensor
    #: ``(envs, samples)``: higher is better, and minus infinity stands for a score that was not finite.
    scores: th.Tensor
    #: ``(envs, samples)``: ``aᵀ Σ⁻¹ ε``, for the plan ``a`` and each perturbation ``ε``.
    alignment: th.Tensor


class UpdateRule:
    """What sets one shooting planner apart."""

    def __call__(self, plan: th.Tensor, std: th.Tensor, samples: Samples) -> tuple[th.Tensor, th.Tensor]:
        """The improved plans, and the noise to sample around them with."""
        raise NotImplementedError


class Shooter(nn.Module):
    """Improves plans of shape ``(envs, horizon, action)``. A plan for discrete actions holds a score for each."""

    colouring: th.Tensor
    whitening: th.Tensor

    def __init__(
        self,
        codec: Codec,
        rule: UpdateRule,
        *,
        horizon: int,
        n_samples: int,
        n_iterations: int,
        n_particles: int,
        noise_std: float,
        noise_correlation: float,
        gamma: float,
    ) -> None:
        super().__init__()
        self.codec, self.rule, self.gamma = codec, rule, gamma
        self.horizon = checks.integer("horizon", horizon, high=1024)
        self.n_samples = checks.integer("n_samples", n_samples, 2, 2**16)
        self.n_iterations = checks.integer("n_iterations", n_iterations)
        self.n_particles = checks.integer("n_particles", n_particles, high=256)
        self.noise_std = checks.number("noise_std", noise_std, exclusive=True)
        correlation = checks.number("noise_correlation", noise_correlation, high=0.999)
        time = th.arange(self.horizon, dtype=th.float64)
        colouring = th.linalg.cholesky(correlation ** (time[:, None] - time).abs())
        self.register_buffer("colouring", colouring.float(), persistent=False)
        self.register_buffer("whitening", colouring.inverse().float(), persistent=False)

    @th.no_grad()
    def act(
        self,
        simulator: Simulator,
        critic: nn.Module | None,
        state: th.Tensor,
        memory: Memory,
        episode_start: np.ndarray | None,
        deterministic: bool,
    ) -> tuple[th.Tensor, Memory]:
        """Actions in policy form, and the shifted plans to start the next step from."""
        plan = self._warm_start(state, memory, episode_start)
        std = th.full_like(plan, self.noise_std)
        for _ in range(self.n_iterations):
            white = th.randn(1 if deterministic else len(plan), self.n_samples, *plan.shape[1:], device=plan.device)
            noise = std[:, None] * (self.colouring @ white)
            scores = self.score(simulator, critic, state, plan[:, None] + noise)
            alignment = ((self.whitening @ (plan / std))[:, None] * white).sum(dim=(2, 3))
            lowest = scores.masked_fill(scores == -th.inf, th.inf).amin(dim=1)
            # Scores that are all alike, or all invalid, give no reason to move.
            is_informed = ((scores.amax(dim=1) > lowest) | (lowest.isfinite() & (scores == -th.inf).any(1)))[
                :, None, None
            ]
            new_plan, new_std = self.rule(plan, std, Samples(noise, scores, alignment))
            plan, std = th.where(is_informed, new_plan.clamp(-1, 1), plan), th.where(is_informed, new_std, std)
        action = plan[:, 0] if deterministic else plan[:, 0] + ~is_informed[:, 0] * th.randn_like(plan[:, 0])
        shifted = th.cat([plan[:, 1:], th.zeros_like(plan[:, :1])], dim=1)
        return self.codec.action.from_vector(action), (shifted.cpu().numpy(),)

    def score(self, simulator: Simulator, critic: nn.Module | None, state: th.Tensor, plans: th.Tensor) -> th.Tensor:
        """The discounted return of each of ``(envs, samples)`` plans, with the critic's value for what follows."""
        by_time = plans.flatten(0, 1).repeat_interleave(self.n_particles, dim=0).transpose(0, 1)
        actions = self.codec.action.to_vector(self.codec.action.from_vector(by_time.flatten(0, 1))).view_as(by_time)
        path, drifts = [state.repeat_interleave(plans.shape[1] * self.n_particles, dim=0)], []
        for action in actions:
            next_state, drift = simulator.advance(path[-1], action)
            path.append(next_state)
            drifts.append(drift)
        states = th.stack(path)
        chunks = (part.flatten(0, 1).split(_SCORED_ROWS) for part in (states[:-1], actions, states[1:]))
        outcomes = zip(*map(simulator.outcome, *chunks), strict=True)
        rewards, ends = (th.cat(parts).view(len(actions), -1) for parts in outcomes)
        rewards = rewards.masked_fill(th.stack(drifts).isnan(), th.nan)
        value = th.zeros_like(rewards[0]) if critic is None else state_values(critic, self.codec, path[-1])
        is_over = th.cat([th.zeros_like(ends[:1]), ends]).cumsum(dim=0) > 0
        discounts = self.gamma ** th.arange(len(path), dtype=th.float64, device=state.device)
        returns = discounts @ th.cat([rewards, value[None]]).masked_fill(is_over, 0.0).double()
        return returns.view(*plans.shape[:2], -1).mean(dim=2).nan_to_num(-th.inf, -th.inf, -th.inf)

    def _warm_start(self, state: th.Tensor, memory: Memory, episode_start: np.ndarray | None) -> th.Tensor:
        plan = state.new_zeros(len(state), self.horizon, self.codec.action.size)
        if memory is None or (episode_start is not None and np.all(episode_start)):
            return plan
        if np.shape(memory[0]) != plan.shape:
            raise ValueError(
                f"`state` holds plans of shape {np.shape(memory[0])}, but these observations need {tuple(plan.shape)}. "
                "Pass the state that `predict` returned for the same envs, or None."
            )
        plan.copy_(th.as_tensor(memory[0]))
        if episode_start is not None:
            plan[th.as_tensor(np.asarray(episode_start, dtype=bool)).reshape(-1)] = 0.0
        return plan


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
