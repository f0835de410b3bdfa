"""PC-MLP (Song and Sun, 2021) as an SB3 algorithm."""

import copy
import uuid
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager
from enum import IntEnum
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule

from sb3_pcmlp import arguments, checks, collection, logged_data, persistence, replay, transitions
from sb3_pcmlp.bonus import Bonus, BonusSimulator
from sb3_pcmlp.codec import Codec
from sb3_pcmlp.cover import Cover
from sb3_pcmlp.dynamics import DYNAMICS
from sb3_pcmlp.features import FEATURE_MAPS
from sb3_pcmlp.goal_reward import GoalReward, pickle_compute_reward
from sb3_pcmlp.imagination import Episodes
from sb3_pcmlp.interfaces import Dynamics, FeatureMap
from sb3_pcmlp.loop import LearningLoop, PhaseTimer
from sb3_pcmlp.model_env import ModelEnv
from sb3_pcmlp.persistence import Location
from sb3_pcmlp.planners import PLANNERS, Planner
from sb3_pcmlp.planners.base import Memory, PlannerContext
from sb3_pcmlp.policies import Front, MlpPolicy, MultiInputPolicy
from sb3_pcmlp.problems import exploration_problem, fitting_set, return_gap, task_problem
from sb3_pcmlp.randomness import seeded
from sb3_pcmlp.routing import Router
from sb3_pcmlp.scaler import Scaler
from sb3_pcmlp.task_functions import TaskFunction
from sb3_pcmlp.transitions import Transitions
from sb3_pcmlp.world_model import MAX_FITS_AT_ONCE, WorldModel

FORMAT_VERSION = 2


class _Purpose(IntEnum):
    """Keeps apart the random streams that start at the same point of training."""

    COLLECT, COVER, TRAIN, MODEL_ENV, PLAN = range(5)


class PCMLP(OffPolicyAlgorithm):
    """
    Model-based RL that explores where the policies so far have not been. ``docs/parameters.md`` has the details.

    :param policy: ``"MlpPolicy"``, ``"MultiInputPolicy"`` for Dict observations, or an ``ActorCriticPolicy`` class
    :param env: The env to learn from, or its id
    :param steps_per_iteration: K: the real steps between updates, summed over all envs (default 500)
    :param train_freq: K per env, in SB3's spelling. Give this or ``steps_per_iteration``.
    :param bonus_coef: The size of the bonus; 0 turns exploration off
    :param normalize_bonus: Whether ``bonus_coef`` is free of units, or the paper's ``c`` in the paper's formula
    :param bonus_cap: H: the largest bonus, in the units of ``bonus_coef``
    :param cover_reg: λ: the regulariser of the cover's covariance
    :param recent_share: The share of the model's batches and of the imagined starts that goes to the newest steps
    :param reward_free: Explore on the bonus alone; :meth:`plan` then sets a task
    :param reward_fn: ``f(obs, action, next_obs) -> (B,)`` on NumPy batches, or ``"module:name"``; learned if None
    :param termination_fn: Likewise
    :param dynamics: ``"ensemble"``, ``"gaussian"``, ``"knr"`` or a class, built with ``dynamics_kwargs``
    :param feature_map: ``"rff"``, ``"random_net"`` or a class, built with ``feature_map_kwargs``
    :param planner: ``"trpo"``, ``"mppi"``, ``"cem"`` or a class, built with ``planner_kwargs``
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
    format_name = "PCMLP"
    _function_names: ClassVar[tuple[str, ...]] = ("reward_fn", "termination_fn")
    policy: Any
    replay_buffer: ReplayBuffer

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        *,
        steps_per_iteration: int | None = None,
        train_freq: int | tuple[int, str] | None = None,
        bonus_coef: float = 15.0,
        normalize_bonus: bool = True,
        bonus_cap: float | None = None,
        cover_reg: float = 0.01,
        recent_share: float = 0.0,
        reward_free: bool = False,
        reward_fn: TaskFunction | str | None = None,
        termination_fn: TaskFunction | str | None = None,
        dynamics: str | type[Dynamics] = "ensemble",
        dynamics_kwargs: dict[str, Any] | None = None,
        feature_map: str | type[FeatureMap] = "rff",
        feature_map_kwargs: dict[str, Any] | None = None,
        planner: str | type[Planner] = "trpo",
        planner_kwargs: dict[str, Any] | None = None,
        learning_rate: float | Schedule = 1e-2,
        batch_size: int = 256,
        gradient_steps: int = 300,
        gamma: float = 0.99,
        buffer_size: int = 1_000_000,
        learning_starts: int = 0,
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
        arguments.refuse_unknown(type(self), unknown)
        if steps_per_iteration is not None and train_freq is not None:
            raise ValueError("`train_freq` is `steps_per_iteration` for each env. Give only one of them.")
        arguments.require_env(env, _init_setup_model)
        super().__init__(
            policy,
            env,  # type: ignore[arg-type]
            learning_rate,
            buffer_size=buffer_size,
            learning_starts=learning_starts,
            batch_size=batch_size,
            gamma=gamma,
            train_freq=train_freq,  # type: ignore[arg-type]
            gradient_steps=gradient_steps,
            action_noise=action_noise,
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=replay_buffer_kwargs,
            policy_kwargs=policy_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=device,
            seed=seed,
            support_multi_env=True,
            sde_support=False,
        )
        self.steps_per_iteration = (
            arguments.DEFAULT_STEPS_PER_ITERATION if steps_per_iteration is None else steps_per_iteration
        )
        self.bonus_coef, self.normalize_bonus, self.bonus_cap = bonus_coef, normalize_bonus, bonus_cap
        self.cover_reg, self.recent_share, self.reward_free = cover_reg, recent_share, reward_free
        self.reward_fn, self.termination_fn = reward_fn, termination_fn
        self.dynamics, self.dynamics_kwargs = dynamics, dynamics_kwargs or {}
        self.feature_map, self.feature_map_kwargs = feature_map, feature_map_kwargs or {}
        self.planner, self.planner_kwargs = planner, planner_kwargs or {}
        self.format_name, self.format_version = type(self).format_name, FORMAT_VERSION
        self._lineage = uuid.uuid4().hex
        self._stream_seed: int | None = None
        # Unlike `num_timesteps`, this count is never reset, and includes logged data.
        self._n_steps_seen = 0
        self._n_steps_unfitted = 0
        self._batch_progress = 0
        # The fields of the Transitions that the cover has yet to count.
        self._fresh: list[tuple[np.ndarray, ...]] = []
        # For each origin of a loaded buffer, how many of its steps have been counted.
        self._buffers_counted: dict[str, int] = {}
        self._part_defaults: dict[str, dict[str, Any]] = {}
        self._explorer_memory: Memory = None
        self._has_planned_task = False
        self._uses_goal_reward: bool | None = None
        self._pickled_goal_reward = b""
        if _init_setup_model:
            self._setup_model()

    _wrap_env = staticmethod(collection.wrap_env)

    def _get_policy_from_name(self, policy_name: str) -> type[BasePolicy]:
        if policy_name not in self.policy_aliases:
            raise ValueError(
                f"Policy {policy_name!r} is not supported. Use 'MlpPolicy', or 'MultiInputPolicy' for Dict "
                "observations; encode images to a vector in a wrapper first."
            )
        return self.policy_aliases[policy_name]

    def _setup_model(self) -> None:
        self._codec = codec = Codec(self.observation_space, self.action_space)
        arguments.settle(self, codec)
        replay.check_settings(codec, self.buffer_size, self.replay_buffer_class, self.replay_buffer_kwargs)
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self.replay_buffer = self.replay_buffer or replay.new_buffer(self, codec, self.buffer_size)
        scaler = Scaler(codec.obs.size)
        features = arguments.build_part(self, "feature_map", FEATURE_MAPS, codec.obs.size + codec.action.size)
        self.cover = Cover(codec, scaler, features, self.cover_reg, self.steps_per_iteration).to(self.device)
        self.world_model = self._new_world_model(scaler).to(self.device)
        # The paper caps the bonus at the horizon, which discounting makes 1 / (1 - γ).
        horizon = None if self.normalize_bonus or self.gamma == 1 else 1 / (1 - self.gamma)
        self._bonus = Bonus(self.cover, self.bonus_coef, self.bonus_cap or horizon, self.normalize_bonus)
        self._exploring = BonusSimulator(self.world_model, self._bonus, self.reward_free)
        front = Front(codec, scaler).to(self.device)
        context = PlannerContext(
            front,
            self.policy_class,
            self.policy_kwargs,
            self.gamma,
            self.steps_per_iteration,
            self.device,
            self.world_model,
            self._exploring,
            Router(self.world_model, self._exploring, self.cover),
        )
        self._planner: Planner = arguments.build_part(self, "planner", PLANNERS, context)
        self.policy = self._planner.policy
        self._collector: collection.Collector | None = None
        self._goal_reward: GoalReward | None = None
        self._last_batch: Transitions | None = None

    def _new_world_model(self, scaler: Scaler) -> WorldModel:
        dynamics = arguments.build_part(self, "dynamics", DYNAMICS, self._codec.obs.size, self._codec.action.size)
        return WorldModel(self._codec, scaler, dynamics)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None or self._stream_seed is None:
            self._stream_seed = int(np.random.randint(2**31)) if seed is None else seed

    def _seeded(self, purpose: _Purpose) -> AbstractContextManager[None]:
        """Randomness that depends on the seed and on how far training has come, and on nothing else."""
        return seeded(self.device, self._stream_seed or 0, self._n_steps_seen, self._n_updates, purpose)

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
        total_timesteps = arguments.steps_to_learn(self, total_timesteps)
        if self._n_steps_seen and not replay.count(self.replay_buffer):
            warnings.warn(
                "The replay buffer is empty, so learning goes on from the sample of past steps that is saved with the "
                "agent. To use all of them, call `load_replay_buffer` first.",
                stacklevel=2,
            )
        self._collector = collection.Collector.of(self, self._codec, self._collector)
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        LearningLoop(self, callback, log_interval).run(total_timesteps)
        return self

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "SB3's collection would bypass the cover. Call `learn(n, reset_num_timesteps=False)`, or collect in a "
            "loop of your own and call `add_transitions`."
        )

    def _take_step(self) -> dict[str, Any]:
        """Step 1: run the newest policy."""
        assert self._collector is not None
        with self._seeded(_Purpose.COLLECT):
            obs = self._collector.observation()
            _, buffer_actions = self._sample_action(self.learning_starts, self.action_noise, self.n_envs)
            steps, variables = self._collector.step(obs, buffer_actions)
        self._fresh.append(tuple(steps))
        self._n_steps_seen += steps.size
        return variables

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        codec = self._codec
        if self._n_steps_seen < learning_starts:
            actions = codec.action.random(n_envs)
        else:
            obs = self._last_obs if self._vec_normalize_env is None else self._last_original_obs
            state = self.cover.scaler(codec.obs.encode(obs))
            episode_start = np.asarray(self._last_episode_starts)
            memory = None if episode_start.all() else self._explorer_memory
            actions, self._explorer_memory = self._planner.explore(state, memory, episode_start)
            actions = actions.cpu()
        executed = collection.executed(codec, actions, action_noise)
        return codec.action.to_env(executed), executed

    def refresh_cover(self) -> dict[str, float]:
        """Step 2, which :class:`CoverCallback` takes: add the newest real steps to ``Σ̂ₙ``. Returns metrics."""
        if not self._fresh:
            return {}
        batch = self._last_batch = transitions.concatenate(self._fresh)
        metrics = {}
        if not self.cover.reservoir.is_empty:
            metrics["new_uncertainty"] = float(self.cover.uncertainty(batch.obs, batch.action).mean())
        self._count(batch)
        self._fresh = []
        return metrics | {"information_gain": self.cover.information_gain()}

    def _count(self, steps: Transitions) -> None:
        with self._seeded(_Purpose.COVER):
            self.cover.add(steps)
        self._n_steps_unfitted += steps.size
        if self._uses_goal_reward is not False and self.reward_fn is None and self.env is not None:
            goal_reward = GoalReward.of_env(self.env, self._codec)
            self._uses_goal_reward = goal_reward is not None and goal_reward.explains(steps, self._codec)
            if self._uses_goal_reward and not self._pickled_goal_reward:
                self._pickled_goal_reward = pickle_compute_reward(self.env)

    def train(self, gradient_steps: int, batch_size: int) -> None:
        """Steps 3 and 4: fit the model on data from the whole cover, and plan in it on reward plus bonus."""
        self._require_data()
        timer = PhaseTimer()
        metrics: dict[str, float] = {}
        with self._seeded(_Purpose.TRAIN), persistence.undone_on_failure(self):
            self._bind_task()
            with timer("model"):
                if self._last_batch is not None and self.world_model.is_fitted:
                    metrics |= {f"model/{k}": v for k, v in self.world_model.errors(self._last_batch).items()}
                    metrics |= return_gap(self.world_model, self._last_batch, self.n_envs)
                metrics |= self._fit_model(gradient_steps, batch_size)
            with timer("plan"):
                metrics |= self._plan_iteration()
        self._n_updates += 1
        self._last_batch = None
        for name, value in (metrics | timer.metrics | {"train/n_updates": self._n_updates}).items():
            self.logger.record(name, value)

    def _fit_model(self, gradient_steps: int, batch_size: int) -> dict[str, float]:
        if gradient_steps < 0:
            gradient_steps = min(self._n_steps_unfitted, self.steps_per_iteration)
        gradient_steps *= min(max(self._n_steps_unfitted // self.steps_per_iteration, 1), MAX_FITS_AT_ONCE)
        learning_rate = self.lr_schedule(self._current_progress_remaining)
        metrics = {"learning_rate": learning_rate}
        # A model that cannot adapt must keep the scaling that it was fitted under.
        if (gradient_steps > 0 and learning_rate > 0) or not self.world_model.is_fitted:
            self.cover.rescale()
            steps, probability = fitting_set(self.replay_buffer, self.cover, self._codec, self.recent_share)
            metrics |= self.world_model.fit(steps, probability, gradient_steps, batch_size, learning_rate)
        self._n_steps_unfitted = 0
        return {f"train/{name}": value for name, value in metrics.items()}

    def _plan_iteration(self) -> dict[str, float]:
        task = task_problem(self.world_model, self.cover, self.recent_share)
        exploration = None
        metrics: dict[str, float] = {}
        # A callback may have changed it.
        self._bonus.coef = self.bonus_coef
        if self.bonus_coef > 0:
            exploration, metrics = exploration_problem(
                task, self._exploring, self.cover, self._codec, self.recent_share
            )
        has_task = self._has_planned_task or not self.reward_free
        return metrics | self._planner.update(task if has_task else None, exploration)

    def _bind_task(self) -> None:
        reward_fn = self.reward_fn
        if reward_fn is None and self._uses_goal_reward:
            live = self.env and GoalReward.of_env(self.env, self._codec)
            reward_fn = self._goal_reward = live or self._goal_reward or GoalReward.of_pickle(self._pickled_goal_reward)
        self.world_model.set_task(reward_fn, self.termination_fn)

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
            self.policy.front.copy_statistics(self._vec_normalize_env)

    def uncertainty(self, obs: Any, action: np.ndarray) -> np.ndarray:
        """``sqrt(φᵀ Σ̂ₙ⁻¹ φ)``, from which the bonus is made, for a batch in the env's own units."""
        return self.cover.uncertainty(*logged_data.checked_inputs(self._codec, obs, action))

    def imagine(self, obs: Any, action: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
        """The model's mean ``(next_obs, reward, terminated)``, with no bonus, for a batch in the env's own units."""
        self._require_model()
        next_obs, reward, terminated = self.world_model.predict(*logged_data.checked_inputs(self._codec, obs, action))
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
        is_new = bool(given) or (self.reward_free and not self._has_planned_task)
        try:
            with self._seeded(_Purpose.PLAN), persistence.undone_on_failure(self):
                vars(self).update(given)
                self._bind_task()
                if self._n_steps_unfitted:
                    self._fit_model(self.gradient_steps, self.batch_size)
                # The newest steps were taken for the old task.
                task = task_problem(self.world_model, self.cover, 0.0 if is_new else self.recent_share)
                self._planner.plan_task(task, n_updates, is_new=is_new)
        finally:
            # After a failure, the world model has to go back to the old task too.
            self._bind_task()
        self._has_planned_task = True
        self._n_updates += 1
        return self

    def add_transitions(
        self, obs: Any, action: np.ndarray, reward: np.ndarray, next_obs: Any, terminated: Any, truncated: Any
    ) -> None:
        """Add logged steps, in order and in the env's own units. ``plan`` and ``learn`` then fit the model on them."""
        raw = logged_data.checked_steps(self._codec, obs, action, reward, next_obs, terminated, truncated)
        steps = raw.encode(self._codec)
        self._count(steps)
        replay.write(self.replay_buffer, raw)
        self._n_steps_seen += steps.size

    def _require_data(self) -> None:
        if self.cover.reservoir.is_empty:
            raise ValueError("The agent has no data yet. Call `learn` or `add_transitions` first.")

    def _require_model(self) -> None:
        if not self.world_model.is_fitted:
            raise ValueError("The world model has not been fitted yet. Call `learn`, or `add_transitions` and `plan`.")
        self._bind_task()

    # Saving and loading.

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_codec", "_collector", "_exploring", "_goal_reward", "_last_batch"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "_planner", "world_model", "cover", "_bonus"], []

    def save(self, path: Location, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save as SB3 does, but atomically: a failure leaves the previous file whole."""
        self._copy_wrapper_statistics()
        save = super().save
        persistence.save_atomically(path, "zip", lambda file: save(file, exclude, include))

    @classmethod
    def load(
        cls,
        path: Location,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load as SB3 does. That runs pickled code, so load only files that you trust."""
        data = persistence.read_checked(path, cls.format_name, FORMAT_VERSION)
        arguments.refuse_unknown(cls, [name for name in kwargs if name not in arguments.public_arguments(cls)])
        if "steps_per_iteration" in kwargs:
            kwargs.setdefault("train_freq", None)
        replaced = persistence.replacements(data, cls._function_names, custom_objects, kwargs)
        agent = super().load(path, env, device, replaced, print_system_info, force_reset, **kwargs)
        # Version 1 lacks only `recent_share`, whose default does what that version did.
        agent.format_version = FORMAT_VERSION
        agent._bind_task()
        return agent

    def save_replay_buffer(self, path: Location) -> None:
        self.replay_buffer.pcmlp_origin = self._lineage, self._n_steps_seen  # type: ignore[attr-defined]
        persistence.save_atomically(path, "pkl", super().save_replay_buffer)

    def load_replay_buffer(self, path: Location, truncate_last_traj: bool = True) -> None:
        """Load our own buffer or another off-policy algorithm's. The cover counts the steps that are new to it."""
        buffer = logged_data.read_buffer(path, self._codec)
        origin, n_steps = logged_data.origin(buffer)
        n_counted = (self._buffers_counted | {self._lineage: self._n_steps_seen}).get(origin, 0)
        new_steps = logged_data.newest_steps(buffer, self._codec, max(n_steps - n_counted, 0))
        if new_steps.size:
            self._count(new_steps)
            self._n_steps_seen += new_steps.size
            self._buffers_counted[origin] = n_steps
        self.replay_buffer = logged_data.adopted(buffer, self, self._codec)
