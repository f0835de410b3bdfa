"""PC-MLP (Song and Sun, 2021) as an SB3 algorithm."""

import copy
import functools
import math
import warnings
from contextlib import AbstractContextManager
from enum import IntEnum
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule

from sb3_pcmlp.agent import arguments
from sb3_pcmlp.agent.diagnosis import forecast_errors
from sb3_pcmlp.agent.loop import IterativeAlgorithm, PhaseTimer
from sb3_pcmlp.agent.parameters import undone_on_failure
from sb3_pcmlp.agent.settings import FEW_STEPS, PcmlpSettings
from sb3_pcmlp.core import checks
from sb3_pcmlp.core.encoder import Encoder
from sb3_pcmlp.core.files import Location
from sb3_pcmlp.core.randomness import seeded
from sb3_pcmlp.cover.balance import Balance, new_balance_record
from sb3_pcmlp.cover.bonus import Bonus, BonusSimulator
from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.cover.sampling import fitting_set
from sb3_pcmlp.data import logged, replay
from sb3_pcmlp.data.collector import RealStep
from sb3_pcmlp.data.experience import Experience, new_ledger
from sb3_pcmlp.data.front import Front
from sb3_pcmlp.data.returns import Returns, Source, new_return_record
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.imagination.episodes import Episodes, Problem, RealSteps
from sb3_pcmlp.imagination.routes.router import Router
from sb3_pcmlp.imagination.starts import bonus_scale, exploration_problem, real_steps, task_problem
from sb3_pcmlp.imagination.vec_env import ModelEnv
from sb3_pcmlp.interfaces import Dynamics, FeatureMap
from sb3_pcmlp.planners.base import Memory, Planner, PlannerContext
from sb3_pcmlp.policies import MlpPolicy, MultiInputPolicy
from sb3_pcmlp.world_model.functions import LostFunction, TaskFunction
from sb3_pcmlp.world_model.goal_reward import GoalRecord
from sb3_pcmlp.world_model.model import MAX_FITS_AT_ONCE, WorldModel

FORMAT_VERSION = 3
_SHAPE_THE_BONUS = {
    *("bonus_coef", "bonus_cap", "normalize_bonus", "cover_reg", "steps_per_iteration"),
    *("gamma", "reward_free", "reward_fn"),
}


class _Purpose(IntEnum):
    """Keeps apart the random streams that start at the same point of training."""

    COLLECT, COVER, TRAIN, MODEL_ENV, PLAN = range(5)


class PCMLP(IterativeAlgorithm):
    """
    Model-based RL that explores where the policies so far have not been. ``docs/parameters.md`` has the details.

    An argument left at None takes its default, and :attr:`settings` shows what is in force.

    :param policy: ``"MlpPolicy"``, ``"MultiInputPolicy"`` for Dict observations, or an ``ActorCriticPolicy`` class
    :param env: The env to learn from, or its id
    :param steps_per_iteration: K: the real steps between updates, summed over all envs
    :param train_freq: K per env, in SB3's spelling. Give this or ``steps_per_iteration``.
    :param bonus_coef: The size of the bonus: ``"auto"`` follows the evidence, and 0 turns exploration off
    :param normalize_bonus: Whether ``bonus_coef`` is free of units, or the paper's ``c`` in the paper's formula
    :param bonus_cap: H: the largest bonus, in the units of ``bonus_coef``
    :param cover_reg: λ: the regulariser of the cover's covariance
    :param recent_share: The share of the model's batches and of the imagined starts that goes to the newest steps
    :param reward_free: Explore on the bonus alone; :meth:`plan` then sets a task
    :param reward_fn: ``f(obs, action, next_obs) -> (B,)`` on NumPy batches, or ``"module:name"``; learned if None
    :param termination_fn: Likewise
    :param dynamics: ``"noisy"``, ``"ensemble"``, ``"gaussian"``, ``"knr"`` or a class, built with ``dynamics_kwargs``
    :param feature_map: ``"rff"``, ``"random_net"`` or a class, built with ``feature_map_kwargs``
    :param planner: ``"trpo"``, ``"trpo-q"``, ``"mppi"``, ``"cem"`` or a class, built with ``planner_kwargs``
    :param learning_rate: The world model's, or a schedule
    :param batch_size: The world model's
    :param gradient_steps: The world model's in each iteration; 0 freezes it, and -1 takes one for each real step
    :param learning_starts: Actions are uniformly random, and nothing is trained, for this many steps
    :param action_noise: Added to the exploring policy's actions, on their scale of [-1, 1]

    The other arguments are as in SB3's SAC.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    format_name, format_version = "PCMLP", FORMAT_VERSION
    settings_class = PcmlpSettings
    policy: Any

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        *,
        steps_per_iteration: int | None = None,
        train_freq: int | tuple[int, str] | None = None,
        bonus_coef: float | str | None = None,
        normalize_bonus: bool | None = None,
        bonus_cap: float | None = None,
        cover_reg: float | None = None,
        recent_share: float | None = None,
        reward_free: bool | None = None,
        reward_fn: TaskFunction | str | None = None,
        termination_fn: TaskFunction | str | None = None,
        dynamics: str | type[Dynamics] | None = None,
        dynamics_kwargs: dict[str, Any] | None = None,
        feature_map: str | type[FeatureMap] | None = None,
        feature_map_kwargs: dict[str, Any] | None = None,
        planner: str | type[Planner] | None = None,
        planner_kwargs: dict[str, Any] | None = None,
        learning_rate: float | Schedule | None = None,
        batch_size: int | None = None,
        gradient_steps: int | None = None,
        gamma: float | None = None,
        buffer_size: int | None = None,
        learning_starts: int | None = None,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **unknown: Any,
    ) -> None:
        given = dict(locals())
        arguments.refuse_unknown(type(self), unknown)
        if steps_per_iteration is not None and train_freq is not None:
            raise ValueError("`train_freq` is `steps_per_iteration` for each env. Give only one of them.")
        arguments.require_env(env, _init_setup_model)
        super().__init__(
            policy,
            env,  # type: ignore[arg-type]
            learning_rate=0.0,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=device,
            support_multi_env=True,
            sde_support=False,
        )
        self._store_arguments(given)
        self._ledger = new_ledger()
        self._return_record, self._balance_record = new_return_record(), new_balance_record()
        self._goal_record = GoalRecord(is_true=None, pickled=b"")
        self._stream_seed: int | None = None
        self._batch_progress = 0
        self._explorer_memory: Memory = None
        self._has_planned_task = False
        if _init_setup_model:
            self._setup_model()

    def _get_policy_from_name(self, policy_name: str) -> type[BasePolicy]:
        if policy_name not in self.policy_aliases:
            raise ValueError(
                f"Policy {policy_name!r} is not supported. Use 'MlpPolicy', or 'MultiInputPolicy' for Dict "
                "observations; encode images to a vector in a wrapper first."
            )
        return self.policy_aliases[policy_name]

    def _setup_model(self) -> None:
        settings, codec = self._resolve_settings(), self._codec
        self._setup_lr_schedule()
        self.set_random_seed(settings.seed)
        self.replay_buffer = self.replay_buffer or self._new_buffer(settings.buffer_size)
        self._experience = Experience(codec, self.replay_buffer, self._ledger, Returns(self._return_record))
        self._encoder = encoder = Encoder(codec)
        features = settings.build("feature_map", codec.obs.size + codec.action.size)
        size, reservoir = settings.steps_per_iteration, self._experience.reservoir
        self.cover = Cover(codec, encoder, features, settings.cover_reg, size, reservoir).to(self.device)
        self.world_model = self._new_world_model(encoder).to(self.device)
        self.world_model.task.goal_record = self._goal_record
        # The paper caps the bonus at the horizon, which discounting makes 1 / (1 - γ).
        horizon = None if settings.normalize_bonus or settings.gamma == 1 else 1 / (1 - settings.gamma)
        self._bonus = Bonus(self.cover, self.bonus_coef, settings.bonus_cap or horizon, settings.normalize_bonus)
        self._exploring = BonusSimulator(self.world_model, self._bonus, settings.reward_free)
        self._balance = Balance(self._balance_record, size)
        context = PlannerContext(
            Front(codec, encoder).to(self.device),
            self.policy_class,
            dict(settings.policy_kwargs),
            settings.gamma,
            size,
            self.device,
            self.world_model,
            self._exploring,
            Router(self.world_model, self._exploring, self.cover),
            self._experience,
            self._balance,
        )
        self._planner: Planner = settings.build("planner", context)
        self.policy = self._planner.policy
        self._last_batch: Transitions | None = None

    def _new_world_model(self, encoder: Encoder) -> WorldModel:
        codec = encoder.codec
        return WorldModel(codec, encoder, self.settings.build("dynamics", codec.obs.size, codec.action.size))

    @property
    def bonus_coef(self) -> float:
        """The weight in force. Assigning a number fixes it, and ``"auto"`` frees it again."""
        given = vars(self)["bonus_coef"]
        return self._balance_record["coef"] if given == "auto" else given

    @bonus_coef.setter
    def bonus_coef(self, value: float | str) -> None:
        vars(self)["bonus_coef"] = value

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # SB3's users may assign a buffer of their own.
        if name == "replay_buffer" and "_experience" in vars(self):
            self._experience.buffer = value

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None or self._stream_seed is None:
            self._stream_seed = int(np.random.randint(2**31)) if seed is None else seed

    def _seeded(self, purpose: _Purpose) -> AbstractContextManager[None]:
        """Randomness that depends on the seed and on how far training has come, and on nothing else."""
        return seeded(self.device, self._stream_seed or 0, self._experience.n_seen, self._n_updates, purpose)

    # The four steps of the method.

    def learn(
        self,
        total_timesteps: int = 10_000,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str = "PCMLP",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """
        Train for ``total_timesteps`` real steps, with an update after every K of them and after the last.

        :param log_interval: Counts iterations, not episodes
        """
        total_timesteps = self._checked_timesteps(total_timesteps)
        if self._experience.n_seen and not replay.count(self.replay_buffer):
            warnings.warn(
                "The replay buffer is empty, so learning goes on from the sample of past steps that is saved with the "
                "agent. To use all of them, call `load_replay_buffer` first.",
                stacklevel=2,
            )
        with self._collecting():
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            self.policy.front.copy_statistics(self._vec_normalize_env)
            self._run_iterations(total_timesteps, callback, log_interval)
            self._copy_wrapper_statistics()
            callback.on_training_end()
        return self

    def _take_step(self) -> RealStep:
        """Step 1: run the newest policy."""
        with self._seeded(_Purpose.COLLECT):
            step = self._step_env(self.learning_starts, self.action_noise)
        is_trained = self._n_updates > 0 and self._experience.n_seen >= self.learning_starts
        sources = np.where(self._planner.acted_for_task(self._explorer_memory), Source.TASK, Source.OTHER)
        sources = np.broadcast_to(sources if is_trained else Source.UNTRAINED, self.n_envs).copy()
        self._experience.add_fresh(step.steps, step.variables["dones"].copy(), sources)
        return step

    def _choose_actions(self, obs: Any, learning_starts: int) -> th.Tensor:
        if self._experience.n_seen < learning_starts:
            return self._codec.action.random(self.n_envs)
        episode_start = np.asarray(self._last_episode_starts)
        memory = None if episode_start.all() else self._explorer_memory
        actions, self._explorer_memory = self._planner.explore(self._encoder.encode(obs), memory, episode_start)
        return actions

    def _is_due(self) -> bool:
        waits = self.settings.effort_steps and self._n_updates and self._ledger["n_unfitted"] < FEW_STEPS
        return self._experience.n_seen > self.learning_starts and not waits

    def _effort(self) -> float:
        """How many usual iterations of training the new steps have earned."""
        settings, n_new = self.settings, self._ledger["n_unfitted"]
        if not settings.effort_steps or settings.given & {"gradient_steps"} or not n_new:
            return 1.0
        return min(max(n_new / settings.effort_steps, 0.0 if self._n_updates else 1.0), MAX_FITS_AT_ONCE)

    def refresh_cover(self) -> dict[str, float]:
        """Step 2, which :class:`CoverCallback` takes: add the newest real steps to ``Σ̂ₙ``. Returns metrics."""
        if (batch := self._experience.fresh()) is None:
            return {}
        metrics = {}
        if not self.cover.reservoir.is_empty:
            metrics["new_uncertainty"] = float(self.cover.uncertainty(batch.obs, batch.action).mean())
        self._count(batch)
        self._last_batch = batch
        self._bind_task()
        self._experience.settle_fresh(self.world_model.task_rewards(batch))
        return metrics | {"information_gain": self.cover.information_gain()}

    def _count(self, steps: Transitions) -> None:
        with self._seeded(_Purpose.COVER):
            self.cover.add(steps)
        self._ledger["n_unfitted"] += steps.size
        if self.settings.reward_fn is None and self.env is not None:
            self.world_model.task.check_goal_reward(self.env, steps)

    def train(self, gradient_steps: int, batch_size: int) -> None:
        """Steps 3 and 4: fit the model on data from the whole cover, and plan in it on reward plus bonus."""
        self._require_data()
        timer = PhaseTimer()
        with self._seeded(_Purpose.TRAIN), undone_on_failure(self):
            self._bind_task()
            self._planner.review()
            with timer("model"):
                metrics = forecast_errors(self.world_model, self._last_batch, self.n_envs)
                metrics |= self._fit_model(gradient_steps, batch_size)
            with timer("plan"):
                metrics |= self._plan_iteration()
        self._n_updates += 1
        self._last_batch, self._ledger["n_unfitted"] = None, 0
        for name, value in (metrics | timer.metrics | {"train/n_updates": self._n_updates}).items():
            self.logger.record(name, value)

    def _fit_model(self, gradient_steps: int, batch_size: int) -> dict[str, float]:
        settings, n_new = self.settings, self._ledger["n_unfitted"]
        if gradient_steps < 0:
            gradient_steps = min(n_new, settings.steps_per_iteration)
        if settings.effort_steps and "gradient_steps" not in settings.given:
            gradient_steps = math.ceil(gradient_steps * self._effort())
        else:
            gradient_steps *= min(max(n_new // settings.steps_per_iteration, 1), MAX_FITS_AT_ONCE)
        learning_rate = self.lr_schedule(self._progress_remaining_before(n_new))
        metrics = {"learning_rate": learning_rate}
        # A model that cannot adapt must keep the scaling that it was fitted under.
        if (gradient_steps > 0 and learning_rate > 0) or not self.world_model.is_fitted:
            self.cover.rescale()
            steps, probability = fitting_set(self.replay_buffer, self.cover, self._codec, settings.recent_share)
            metrics |= self.world_model.fit(steps, probability, gradient_steps, batch_size, learning_rate)
        return {f"train/{name}": value for name, value in metrics.items()}

    def _plan_iteration(self) -> dict[str, float]:
        settings = self.settings
        task = self._task_problem(settings.recent_share)._replace(effort=self._effort())
        exploration = None
        metrics: dict[str, float] = {}
        self._weigh_bonus()
        if self.bonus_coef > 0:
            exploration, metrics = exploration_problem(
                task, self._exploring, self.cover, self._codec, settings.recent_share
            )
        has_task = self._has_planned_task or not settings.reward_free
        metrics |= self._planner.update(task if has_task else None, exploration)
        if progress := self._experience.returns.progress():
            metrics["task/real_return"] = progress.recent
        return metrics | {"cover/bonus_coef": self.bonus_coef, "explore/share": self._balance_record["share"]}

    def _weigh_bonus(self) -> None:
        if self.settings.bonus_coef == "auto" and not self.settings.reward_free:
            steps, weights = self.cover.reservoir.view()
            rewards, experience = self.world_model.task_rewards(steps), self._experience
            self._balance.follow(steps, rewards, weights, experience.returns.progress(), experience.n_seen)
        else:
            self._balance.hold()
        self._bonus.coef = self.bonus_coef

    def _task_problem(self, recent_share: float) -> Problem:
        @functools.cache
        def real() -> RealSteps:
            return real_steps(self.world_model, *fitting_set(self.replay_buffer, self.cover, self._codec, recent_share))

        return task_problem(self.world_model, self.cover, recent_share)._replace(real=real)

    def _calibrate_bonus(self) -> None:
        """Outside an iteration, let the bonus catch up with the cover, the task and the settings."""
        self._bonus.coef = self.bonus_coef
        self._bonus.calibrate(bonus_scale(self._exploring, self.world_model, self.cover))

    # What users ask of a trained agent.

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Act for the task, with no bonus. Under ``reward_free`` it explores until :meth:`plan` is called."""
        self._copy_wrapper_statistics()
        return self.policy.predict(observation, state, episode_start, deterministic)

    def _copy_wrapper_statistics(self) -> None:
        if self._vec_normalize_env is not None:
            self.policy.front.copy_statistics(self._vec_normalize_env, self._experience.reservoir)

    def uncertainty(self, obs: Any, action: np.ndarray) -> np.ndarray:
        """``sqrt(φᵀ Σ̂ₙ⁻¹ φ)``, from which the bonus is made, for a batch in the env's own units."""
        return self.cover.uncertainty(*logged.checked_inputs(self._codec, obs, action))

    def imagine(self, obs: Any, action: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
        """The model's mean ``(next_obs, reward, terminated)``, with no bonus, for a batch in the env's own units."""
        self._require_model()
        next_obs, reward, terminated = self.world_model.predict(*logged.checked_inputs(self._codec, obs, action))
        return self._codec.obs.decode(next_obs), reward, terminated

    def make_model_env(self, n_envs: int, *, bonus: bool = True) -> ModelEnv:
        """The learned world as it now stands, in the env's own units. Further learning does not change it."""
        self._require_model()
        with self._seeded(_Purpose.MODEL_ENV):
            functions = self.world_model.reward_fn, self.world_model.termination_fn
            shared = {id(function): function for function in functions}
            world_model, cover, exploring = copy.deepcopy((self.world_model, self.cover, self._exploring), shared)
            problem = task_problem(world_model, cover)
            if bonus and self.bonus_coef > 0:
                exploring.bonus.coef = self.bonus_coef
                problem, _ = exploration_problem(problem, exploring, cover, self._codec)
            episodes = Episodes(checks.integer("n_envs", n_envs))
            episodes.begin(problem)
        return ModelEnv(episodes, self._codec, cover.scaler)

    def plan(
        self,
        reward_fn: TaskFunction | str | None = None,
        termination_fn: TaskFunction | str | None = None,
        *,
        n_updates: int | None = None,
    ) -> Self:
        """
        Plan the task policy in the learned model, with no real step.

        :param reward_fn: Becomes the agent's task, for later ``learn`` and ``save`` too; None keeps the current one
        :param termination_fn: Likewise
        :param n_updates: The planner's updates; by default those of ten iterations
        """
        if n_updates is not None:
            n_updates = checks.integer("n_updates", n_updates, low=0)
        self.refresh_cover()
        self._require_data()
        given = {"reward_fn": reward_fn, "termination_fn": termination_fn}
        given = {name: function for name, function in given.items() if function not in (None, getattr(self, name))}
        is_new = bool(given) or (self.settings.reward_free and not self._has_planned_task)
        try:
            with self._seeded(_Purpose.PLAN), undone_on_failure(self):
                vars(self).update(given)
                self._bind_task()
                self._planner.review()
                if self._ledger["n_unfitted"]:
                    self._fit_model(self.gradient_steps, self.batch_size)
                # The newest steps were taken for the old task.
                task = self._task_problem(0.0 if is_new else self.settings.recent_share)
                self._calibrate_bonus()
                self._planner.plan_task(task, n_updates, is_new=is_new)
        finally:
            # After a failure, the world model has to go back to the old task too.
            self._bind_task()
        self._has_planned_task, self._ledger["n_unfitted"] = True, 0
        self._n_updates += 1
        return self

    def add_transitions(
        self, obs: Any, action: np.ndarray, reward: np.ndarray, next_obs: Any, terminated: Any, truncated: Any
    ) -> None:
        """Add logged steps, in order and in the env's own units. ``plan`` and ``learn`` then fit the model on them."""
        flags = {"terminated": terminated, "truncated": truncated}
        log = logged.Log(self._codec, self.n_envs, obs=obs, action=action, reward=reward, next_obs=next_obs, **flags)
        self.cover.begin_with(log.sample())
        for raw, steps in log.chunks():
            self._count_logged(steps)
            replay.write(self.replay_buffer, raw)

    def _count_logged(self, steps: Transitions) -> None:
        self._count(steps)
        self._ledger["n_seen"] += steps.size

    def _require_data(self) -> None:
        if self.cover.reservoir.is_empty:
            raise ValueError("The agent has no data yet. Call `learn` or `add_transitions` first.")

    # Saving and loading.

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_encoder", "_experience", "_exploring", "_balance", "_last_batch"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "_planner", "world_model", "cover", "_bonus"], []

    def _prepare_to_save(self) -> None:
        super()._prepare_to_save()
        self._copy_wrapper_statistics()

    @classmethod
    def _attributes_to_load(
        cls, data: dict[str, Any], custom_objects: dict[str, Any], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        # A saved `train_freq` would overrule the new K.
        kwargs = ({"train_freq": None} if "steps_per_iteration" in kwargs else {}) | kwargs
        return super()._attributes_to_load(data, custom_objects, kwargs)

    def _finish_loading(self, changed: set[str]) -> None:
        super()._finish_loading(changed)
        has_reward = not isinstance(self.settings.reward_fn, LostFunction)
        if changed & _SHAPE_THE_BONUS and self.world_model.is_fitted and has_reward:
            self._calibrate_bonus()

    def save_replay_buffer(self, path: Location) -> None:
        self._experience.sign_buffer()
        super().save_replay_buffer(path)

    def load_replay_buffer(self, path: Location, truncate_last_traj: bool = True) -> None:
        """Load our own buffer or another off-policy algorithm's. The cover counts the steps that are new to it."""
        buffer = logged.read_buffer(path, self._codec)
        if n_new := self._experience.n_uncounted(buffer):
            self.cover.begin_with(logged.newest_steps(buffer, self._codec, n_new, replay.chunk_size(self._codec, 1)))
            for steps in logged.newest_chunks(buffer, self._codec, n_new):
                self._count_logged(steps)
            self._experience.mark_counted(buffer)
        self._adopt_buffer(buffer)
