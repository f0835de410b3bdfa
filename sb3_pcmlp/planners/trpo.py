"""Planning by TRPO in the model, with one policy that explores and one for the task."""

import inspect
import math
import warnings
from typing import Any

import numpy as np
import torch as th
from sb3_contrib import TRPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_pcmlp import checks
from sb3_pcmlp._x import X
from sb3_pcmlp.codec import Codec
from sb3_pcmlp.imagination import Episodes, Problem
from sb3_pcmlp.model_env import ModelEnv
from sb3_pcmlp.planners.base import Memory, Planner, PlannerContext
from sb3_pcmlp.planners.fast_trpo import FastTRPO
from sb3_pcmlp.policies import env_facing

# `plan` starts from nothing, so by default it gets the updates of this many iterations.
_ITERATIONS_IN_A_PLAN = 10


def _policy_options(context: PlannerContext) -> dict[str, Any]:
    """The user's ``policy_kwargs``, checked, over our defaults."""
    if not (isinstance(context.policy_class, type) and issubclass(context.policy_class, ActorCriticPolicy)):
        raise ValueError(
            f"The TRPO planner needs an ActorCriticPolicy, got {context.policy_class!r}. Pass 'MlpPolicy', "
            "'MultiInputPolicy' or a subclass of SB3's ActorCriticPolicy."
        )
    options = dict(context.policy_kwargs)
    own = inspect.signature(context.policy_class.__init__).parameters
    valid = [name for name in checks.option_names(context.policy_class, 3) or options if name != "use_sde"]
    if unknown := [key for key in options if key not in valid]:
        raise ValueError(f"Unknown `policy_kwargs` {unknown}: the policy is like PPO's, without gSDE. Valid: {valid}.")
    if isinstance(options.get("net_arch"), dict) and "qf" in options["net_arch"]:
        raise ValueError("`net_arch` has a 'qf' entry, but this critic is a value function. Rename 'qf' to 'vf'.")
    if context.policy_class.__module__.startswith(("stable_baselines3", "sb3_pcmlp")) and "activation_fn" in own:
        # SB3's tanh would take a third of the planner's time.
        options.setdefault("activation_fn", getattr(nn, X.get("act", "Hardtanh")))
        if "optimizer_class" not in options:
            options.setdefault("optimizer_kwargs", {"eps": 1e-5, "fused": True})
    return options


class TrpoPlanner(Planner):
    """
    Each iteration improves the task policy, and then plans a new explorer.

    :param n_updates: TRPO updates of each policy in an iteration
    :param n_envs: Imagined episodes in parallel
    :param n_steps: Steps of each of them in an update
    :param horizon: The most steps in an imagined episode
    :param max_drift: An imagined episode is cut once the model's doubts add up to this many standard deviations
    :param target_kl: The trust region
    :param gae_lambda: As in TRPO
    :param cg_max_steps: As in TRPO
    :param learning_rate: The critic's
    :param batch_size: The critic's
    :param n_critic_updates: The critic's passes over each update's steps
    :param ent_coef: The weight of the entropy, against advantages of unit variance
    :param min_std: The floor on the noise of continuous actions, whose range counts as [-1, 1]
    :param explorer_start: What each explorer is planned from: ``"fresh"`` weights, which escape the task policy's
        habits; a copy of the ``"task"`` policy, which keeps its skills; or ``"alternate"`` between the two
    :param single_policy: Plan one policy on reward plus bonus, which also acts in ``predict``, as in the paper
    :param fast: False plans with sb3-contrib's unmodified TRPO, which has no ``ent_coef``
    """

    n_explorers: th.Tensor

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
        single_policy: bool = False,
        fast: bool = True,
    ) -> None:
        super().__init__()
        self.n_updates = checks.integer("n_updates", n_updates, low=0)
        self.min_std = checks.number("min_std", min_std, exclusive=True)
        self.target_kl = checks.number("target_kl", target_kl, exclusive=True)
        self.single_policy = checks.flag("single_policy", single_policy)
        self.explorer_start = checks.choice("explorer_start", explorer_start, ["alternate", "fresh", "task"])
        self.register_buffer("n_explorers", th.zeros(()))
        self._policy_options = _policy_options(context)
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
            learner.saturation_weight = X.get("sat", 0.05)
            learner.policy.front = context.front
        self.policy, self.explorer = self.task_learner.policy, self.explore_learner.policy

    def update(self, task: Problem | None, exploration: Problem | None) -> dict[str, float]:
        metrics = {}
        if task is not None and not (self.single_policy and exploration):
            metrics |= self._improve("task", self.task_learner, task, X.get("tn", self.n_updates))
        if exploration is None:
            self._copy(self.policy, self.explorer)
        elif self.single_policy:
            metrics |= self._improve("explore", self.task_learner, exploration, self.n_updates)
            self._copy(self.policy, self.explorer)
        else:
            is_tasks_turn = self.explorer_start == "alternate" and self.n_explorers % 2 == 1
            from_task = task is not None and (self.explorer_start == "task" or is_tasks_turn)
            self._copy(self.policy if from_task else self._new_policy(), self.explorer)
            self._raise_noise(self.explorer, X.get("estd0", 0.5))
            self.n_explorers += 1
            metrics |= self._improve("explore", self.explore_learner, exploration, self.n_updates)
            if task is None:
                self._copy(self.explorer, self.policy)
        return metrics

    def plan_task(self, task: Problem, n_updates: int | None, *, is_new: bool) -> dict[str, float]:
        if is_new:
            self._copy(self._new_policy(), self.policy)
        n_updates = _ITERATIONS_IN_A_PLAN * self.n_updates if n_updates is None else n_updates
        return self._improve("task", self.task_learner, task, n_updates)

    @th.no_grad()
    def explore(self, state: th.Tensor, memory: Memory, episode_start: np.ndarray) -> tuple[th.Tensor, Memory]:
        self.explorer.set_training_mode(False)
        return self.explorer.get_distribution(self._codec.obs.for_policy(state)).sample(), None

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
        self.episodes.begin(problem)
        _, callback = learner._setup_learn(1)
        assert learner.env is not None
        n_skipped = 0
        for update in range(n_updates):
            # Every TRPO step is of full size, however noisy. Shrinking them lets the policy end settled.
            learner.target_kl = self.target_kl * min(1.0, X.get("ann", 2) * (1 - update / n_updates)) ** X.get(
                "annp", 1.5
            )
            weights = {key: value.clone() for key, value in learner.policy.state_dict().items()}
            n_invalid = self.episodes.n_invalid_rewards
            learner.collect_rollouts(learner.env, callback, learner.rollout_buffer, learner.n_steps)
            if self.episodes.n_invalid_rewards == n_invalid and not self.episodes.has_signal:
                # TRPO would take a full step on the critic's noise.
                learner.policy.load_state_dict(weights)
            elif self.episodes.n_invalid_rewards > n_invalid or not self._train(learner):
                learner.policy.load_state_dict(weights)
                n_skipped += 1
            self._raise_noise(learner.policy, X.get("estd", 0.3) if name == "explore" else self.min_std)
        if n_updates and n_skipped == n_updates:
            warnings.warn(
                f"Every update of the {name} policy was skipped, because imagined rewards or values were NaN or "
                "infinite. If you gave a `reward_fn`, make it finite for all inputs.",
                stacklevel=2,
            )
        logged = learner.logger.name_to_value
        metrics = self.episodes.metrics() | {"skipped_updates": n_skipped}
        metrics |= {key: logged[f"train/{key}"] for key in ("explained_variance", "std") if f"train/{key}" in logged}
        return {f"{name}/{key}": value for key, value in metrics.items()}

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
