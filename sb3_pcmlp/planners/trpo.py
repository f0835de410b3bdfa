"""Planning by TRPO in the model, with one policy that explores and one for the task."""

import math
import warnings
from typing import Any

import numpy as np
import torch as th
from sb3_contrib import TRPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_pcmlp import checks
from sb3_pcmlp.codec import Codec
from sb3_pcmlp.imagination import Episodes, Problem
from sb3_pcmlp.model_env import ModelEnv
from sb3_pcmlp.planners.base import Memory, Planner, PlannerContext
from sb3_pcmlp.planners.fast_trpo import FastTRPO
from sb3_pcmlp.planners.policy_options import policy_options
from sb3_pcmlp.planners.sharpening import sharpen
from sb3_pcmlp.policies import env_facing

# `plan` starts from nothing, so by default it gets the updates of this many iterations.
_ITERATIONS_IN_A_PLAN = 10
# Rewards that spread this much more widely than an iteration before mean that a new one has been found.
_DISCOVERY_FACTOR = 3.0
# The explorer's least noise, as it starts and from then on, in units of `min_std`.
_EXPLORER_START_NOISE = 2.5
_EXPLORER_NOISE = 1.5
_SATURATION_WEIGHT = 0.05


class TrpoPlanner(Planner):
    """
    Each iteration improves the task policy, and then plans a new explorer.

    :param n_updates: TRPO updates of each policy in an iteration
    :param n_envs: Imagined episodes in parallel
    :param n_steps: Steps of each of them in an update
    :param horizon: The most steps in an imagined episode
    :param max_drift: An imagined episode is cut once the model's doubts add up to this many standard deviations
    :param target_kl: The trust region, summed over the action's dimensions
    :param gae_lambda: As in TRPO
    :param cg_max_steps: As in TRPO
    :param learning_rate: The critic's
    :param batch_size: The critic's
    :param n_critic_updates: The critic's passes over each update's steps
    :param ent_coef: The weight of the entropy, against advantages of unit variance
    :param min_std: The floor on the noise of continuous actions, whose range counts as [-1, 1]
    :param explorer_start: What each explorer is planned from: ``"fresh"`` weights, which escape the task policy's
        habits; a copy of the ``"task"`` policy, which keeps its skills; or ``"alternate"`` between the two
    :param task_share: The most of an iteration's real steps that the task policy takes, so that the model errors
        which it exploits get corrected
    :param single_policy: Plan one policy on reward plus bonus, which also acts in ``predict``, as in the paper
    :param fast: False plans with sb3-contrib's unmodified TRPO, which has no ``ent_coef``
    :param follow_routes: In an env that is slow to cross, plan on a map of where real steps have led
    """

    n_explorers: th.Tensor
    reward_scale: th.Tensor
    task_steps_left: th.Tensor

    def __init__(
        self,
        context: PlannerContext,
        *,
        n_updates: int = 20,
        n_envs: int = 256,
        n_steps: int = 16,
        horizon: int = 32,
        max_drift: float = 1.0,
        target_kl: float = 0.05,
        gae_lambda: float = 0.95,
        cg_max_steps: int = 10,
        learning_rate: float = 5e-3,
        batch_size: int = 256,
        n_critic_updates: int = 2,
        ent_coef: float = 0.05,
        min_std: float = 0.2,
        explorer_start: str = "alternate",
        task_share: float = 0.25,
        single_policy: bool = False,
        fast: bool = True,
        follow_routes: bool = True,
    ) -> None:
        super().__init__()
        self.n_updates = checks.integer("n_updates", n_updates, low=0)
        self.min_std = checks.number("min_std", min_std, exclusive=True)
        # SB3 averages a Gaussian's KL over the action's dimensions, and ours is their sum.
        n_dimensions = context.front.codec.action.size if context.front.codec.action.is_continuous else 1
        self.target_kl = checks.number("target_kl", target_kl, exclusive=True) / n_dimensions
        self.single_policy = checks.flag("single_policy", single_policy)
        self._router = context.router if checks.flag("follow_routes", follow_routes) else None
        self.explorer_start = checks.choice("explorer_start", explorer_start, ["alternate", "fresh", "task"])
        self.task_share = checks.number("task_share", task_share, high=1)
        self._task_steps = self.task_share * context.steps_per_iteration
        self.register_buffer("task_steps_left", th.zeros(()))
        self.register_buffer("n_explorers", th.zeros(()))
        self.register_buffer("reward_scale", th.zeros(()))
        self._policy_options = policy_options(context)
        self._codec = codec = context.front.codec
        n_envs, n_steps = checks.integer("n_envs", n_envs, 2, 65536), checks.integer("n_steps", n_steps, 1, 4096)
        checks.integer("n_envs * n_steps * observation size", n_envs * n_steps * codec.obs.size, high=2**28)
        self.episodes = Episodes(
            n_envs, checks.integer("horizon", horizon), checks.number("max_drift", max_drift, exclusive=True)
        )
        settings = {
            "n_steps": n_steps,
            "gamma": context.gamma,
            "gae_lambda": checks.number("gae_lambda", gae_lambda, high=1),
            "cg_damping": 0.1 / n_dimensions,
            "cg_max_steps": checks.integer("cg_max_steps", cg_max_steps),
            "learning_rate": checks.number("the planner's learning_rate", learning_rate),
            "batch_size": min(checks.integer("the planner's batch_size", batch_size), n_envs * n_steps),
            "n_critic_updates": checks.integer("n_critic_updates", n_critic_updates),
            "policy_kwargs": self._policy_options,
            "device": context.device,
        }
        env = ModelEnv(self.episodes, Codec(codec.obs.policy_space, codec.action.policy_space))
        learner_class: Any = FastTRPO if checks.flag("fast", fast) else TRPO
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You have specified a mini-batch size")
            self.task_learner, self.explore_learner = (
                learner_class(env_facing(context.policy_class), env, seed=None, **settings) for _ in range(2)
            )
        for learner in (self.task_learner, self.explore_learner):
            learner.set_logger(Logger(None, []))
            learner.entropy_weight = checks.number("ent_coef", ent_coef)
            learner.saturation_weight = _SATURATION_WEIGHT
            learner.policy.attach(context.front)
        self.policy, self.explorer = self.task_learner.policy, self.explore_learner.policy

    def update(self, task: Problem | None, exploration: Problem | None) -> dict[str, float]:
        metrics: dict[str, float] = {}
        if task is not None and not (self.single_policy and exploration):
            metrics |= self._improve_task(task)
        if exploration is None:
            self._copy(self.policy, self.explorer)
        elif self.single_policy:
            metrics |= self._improve("explore", self.task_learner, exploration, self.n_updates)
            self._copy(self.policy, self.explorer)
        else:
            is_tasks_turn = self.explorer_start == "alternate" and self.n_explorers % 2 == 1
            from_task = task is not None and (self.explorer_start == "task" or is_tasks_turn)
            self._copy(self.policy if from_task else self._new_policy(), self.explorer)
            self._raise_noise(self.explorer, _EXPLORER_START_NOISE * self.min_std)
            self.n_explorers += 1
            metrics |= self._improve("explore", self.explore_learner, exploration, self.n_updates)
            if task is None:
                self._copy(self.explorer, self.policy)
        return metrics

    def plan_task(self, task: Problem, n_updates: int | None, *, is_new: bool) -> dict[str, float]:
        if is_new:
            self._copy(self._new_policy(), self.policy)
        self.reward_scale.fill_(task.reward_scale)
        n_updates = _ITERATIONS_IN_A_PLAN * self.n_updates if n_updates is None else n_updates
        return self._improve("task", self.task_learner, task, n_updates)

    @th.no_grad()
    def explore(self, state: th.Tensor, memory: Memory, episode_start: np.ndarray) -> tuple[th.Tensor, Memory]:
        observation, n_envs = self._codec.obs.for_policy(state), len(state)
        # The task policy takes over some envs as their episodes start, until it has had its share of the iteration.
        is_tasks = np.where(episode_start, np.arange(n_envs) < self.task_share * n_envs, memory[0] if memory else False)
        is_tasks &= bool(self.task_steps_left > 0)
        self.explorer.set_training_mode(False)
        actions = self.explorer.get_distribution(observation).sample()
        if is_tasks.any():
            self.task_steps_left -= int(is_tasks.sum())
            self.policy.set_training_mode(False)
            rows = th.as_tensor(is_tasks)
            actions[rows] = self.policy.get_distribution(observation).sample()[rows]
        return actions, (is_tasks,)

    def _improve_task(self, task: Problem) -> dict[str, float]:
        is_discovery = 0 < _DISCOVERY_FACTOR * self.reward_scale < task.reward_scale
        self.reward_scale.fill_(task.reward_scale)
        if is_discovery:
            # The task policy has settled on small change, while the explorer knows the way to the new reward.
            self._copy(self.explorer, self.policy)
        metrics = self._improve("task", self.task_learner, task, self.n_updates * (2 if is_discovery else 1))
        self.task_steps_left.fill_(self._task_steps * self.episodes.has_signal)
        return metrics

    def _new_policy(self) -> ActorCriticPolicy:
        learner = self.task_learner
        spaces = learner.observation_space, learner.action_space
        return learner.policy_class(*spaces, learner.lr_schedule, **self._policy_options)

    @staticmethod
    def _copy(source: ActorCriticPolicy, target: ActorCriticPolicy) -> None:
        target.load_state_dict({"value_scale": th.zeros(2)} | source.state_dict(), strict=False)
        target.optimizer.state.clear()

    @staticmethod
    def _raise_noise(policy: ActorCriticPolicy, std: float) -> None:
        if hasattr(policy, "log_std"):
            policy.log_std.data.clamp_(math.log(std), max(math.log(std), policy.log_std_init, 0.0))

    def _improve(self, name: str, learner: TRPO, problem: Problem, n_updates: int) -> dict[str, float]:
        routed = self._router.simulator(explores=name == "explore") if self._router and n_updates else None
        if self._router and routed:
            problem = self._router.problem(problem, routed)
            # The critic's scale is 0 until a policy's first update.
            if learner.policy.get_buffer("value_scale")[1] == 0:
                sharpen(learner.policy, routed.routes)
        self.episodes.begin(problem)
        _, callback = learner._setup_learn(1)
        n_skipped = 0
        for update in range(n_updates):
            # Every TRPO step is of full size, however noisy. Shrinking them lets the policy end settled.
            learner.target_kl = self.target_kl * min(1.0, 2 * (1 - update / n_updates)) ** 1.5
            weights = {key: value.clone() for key, value in learner.policy.state_dict().items()}
            n_invalid = self.episodes.n_invalid_rewards
            self._imagine(learner, callback)
            if self.episodes.n_invalid_rewards == n_invalid and not self.episodes.has_signal:
                # TRPO would take a full step on the critic's noise.
                learner.policy.load_state_dict(weights)
            elif self.episodes.n_invalid_rewards > n_invalid or not self._train(learner):
                learner.policy.load_state_dict(weights)
                n_skipped += 1
            self._raise_noise(learner.policy, self.min_std * (_EXPLORER_NOISE if name == "explore" else 1))
        if n_updates and n_skipped == n_updates:
            warnings.warn(
                f"Every update of the {name} policy was skipped, because imagined rewards or values were NaN or "
                "infinite. If you gave a `reward_fn`, make it finite for all inputs.",
                stacklevel=2,
            )
        logged = learner.logger.name_to_value
        metrics = self.episodes.metrics() | {"skipped_updates": n_skipped, "follows_routes": int(routed is not None)}
        metrics |= {key: logged[f"train/{key}"] for key in ("explained_variance", "std") if f"train/{key}" in logged}
        return {f"{name}/{key}": value for key, value in metrics.items()}

    @staticmethod
    def _imagine(learner: Any, callback: BaseCallback) -> None:
        learner.policy.is_planning = True
        try:
            learner.collect_rollouts(learner.env, callback, learner.rollout_buffer, learner.n_steps)
        finally:
            learner.policy.is_planning = False

    @staticmethod
    def _train(learner: TRPO) -> bool:
        """Take one TRPO step, and say whether its result can be used."""
        if not np.isfinite(learner.rollout_buffer.returns).all():
            return False
        try:
            with np.errstate(invalid="ignore"):
                learner.train()
        except (ValueError, ZeroDivisionError):
            # Upstream's step size is 0/0 for a zero gradient, and torch's distributions then refuse the NaN.
            return False
        if all(parameter.isfinite().all() for parameter in learner.policy.parameters()):
            return True
        learner.policy.optimizer.state.clear()
        return False
