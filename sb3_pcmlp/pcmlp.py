"""PC-MLP (Song and Sun, 2021) as an SB3 algorithm."""

import copy
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import configure_logger

from sb3_pcmlp.agent.assembly import Purpose
from sb3_pcmlp.agent.loop import PhaseTimer
from sb3_pcmlp.agent.reporting import ReportingAlgorithm
from sb3_pcmlp.agent.rollback import undone_on_failure
from sb3_pcmlp.agent.shield import Controller
from sb3_pcmlp.core import checks
from sb3_pcmlp.cover.balance import new_balance_record
from sb3_pcmlp.cover.sampling import fitting_set
from sb3_pcmlp.data import collector, logged, replay
from sb3_pcmlp.data.experience import new_ledger
from sb3_pcmlp.data.front import Memory
from sb3_pcmlp.diagnosis.findings import FEWEST_STEPS
from sb3_pcmlp.diagnosis.forecast import forecast_errors
from sb3_pcmlp.diagnosis.notes import new_notes
from sb3_pcmlp.imagination.contact import Contact
from sb3_pcmlp.imagination.episodes import Episodes, Problem, RealSteps
from sb3_pcmlp.imagination.starts import bonus_scale, exploration_problem, has_new_prize, real_steps, task_problem
from sb3_pcmlp.imagination.vec_env import ModelEnv
from sb3_pcmlp.interfaces import Dynamics, FeatureMap
from sb3_pcmlp.planners.base import Planner
from sb3_pcmlp.policies import MlpPolicy, MultiInputPolicy
from sb3_pcmlp.sb3 import arguments
from sb3_pcmlp.sb3.settings import FEW_STEPS, PcmlpSettings
from sb3_pcmlp.world_model.functions import LostFunction, TaskFunction
from sb3_pcmlp.world_model.goal_reward import GoalRecord
from sb3_pcmlp.world_model.model import MAX_FITS_AT_ONCE

FORMAT_VERSION = 4
_SHAPE_THE_BONUS = {
    *("bonus_coef", "bonus_cap", "normalize_bonus", "cover_reg", "steps_per_iteration"),
    *("gamma", "reward_free", "reward_fn"),
}
# What planning pays for a forbidden step, in reward scales: more than the bonus offers for it.
_VIOLATION_COST = 30.0


class PCMLP(ReportingAlgorithm):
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
    :param constraint_fn: Likewise, true where a step is forbidden
    :param fallback_policy: ``f(obs) -> action`` on NumPy batches: a controller that you trust
    :param action_change_cost: What planning pays for the squared change between two actions, on their scale of [-1, 1]
    :param history: How many past steps the state holds; ``"auto"`` adds them if they lower the model's error
    :param dynamics: ``"hybrid"``, ``"noisy"``, ``"ensemble"``, ``"gaussian"``, ``"knr"`` or a class, built with
        ``dynamics_kwargs``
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
    _function_names = (*ReportingAlgorithm._function_names, "constraint_fn", "fallback_policy")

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
        constraint_fn: TaskFunction | str | None = None,
        fallback_policy: Controller | str | None = None,
        action_change_cost: float | None = None,
        history: int | str | None = None,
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
        given = dict(locals()) | {"history": None if history == "auto" else history}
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
        self._notes, self._balance_record = new_notes(), new_balance_record()
        self._goal_record = GoalRecord(is_true=None, pickled=b"")
        self._stream_seed = self._explorer_memory = None
        self._batch_progress = 0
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

    @classmethod
    def from_spaces(cls, observation_space: spaces.Space, action_space: spaces.Space, **arguments: Any) -> Self:
        """An agent with no env, for :meth:`explore`, :meth:`add_transitions` and :meth:`update`."""
        if not (isinstance(observation_space, spaces.Space) and isinstance(action_space, spaces.Space)):
            raise ValueError(f"Expected two Gymnasium spaces, got {observation_space!r} and {action_space!r}.")
        default = "MultiInputPolicy" if isinstance(observation_space, spaces.Dict) else "MlpPolicy"
        agent = cls(arguments.pop("policy", default), None, _init_setup_model=False, **arguments)
        agent.observation_space, agent.action_space, agent.n_envs = observation_space, action_space, 1
        agent._setup_model()
        return agent

    # The method: take real steps and count them in the cover (agent/gathering.py), fit the model, and plan.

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
        n_before = self._experience.n_seen
        with self._collecting():
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            self._notes["time_limit"] = collector.time_limit(self.env)
            if self.num_timesteps < total_timesteps and self._ledger["has_new_logs"] and self._is_due():
                self.train(self.gradient_steps, self.batch_size)
            self.policy.front.copy_statistics(self._vec_normalize_env)
            self._run_iterations(total_timesteps, callback, log_interval)
            self._copy_wrapper_statistics()
            callback.on_training_end()
        self._warn_of_findings(is_final=self._experience.n_seen - n_before >= FEWEST_STEPS)
        return self

    def explore(
        self, obs: Any, state: Memory = None, episode_start: np.ndarray | None = None
    ) -> tuple[np.ndarray, Memory]:
        """:meth:`predict`'s twin: the action that collection would take now, and the ``state`` for the next call."""
        if self._ledger["has_new_logs"] and not self._n_updates and self._is_due():
            self.update()
        return self._propose(obs, state, episode_start)

    def update(self) -> Self:
        """One iteration on the steps stored so far, with no real step."""
        if not hasattr(self, "_logger"):
            self._logger = configure_logger(self.verbose, self.tensorboard_log, self.format_name, False)
        for name, value in self.refresh_cover().items():
            self.logger.record(f"cover/{name}", value)
        self.train(self.gradient_steps, self.batch_size)
        self.logger.dump(self._experience.n_seen)
        return self

    def _is_due(self) -> bool:
        waits = self._follows_effort and self._n_updates and self._ledger["n_unfitted"] < FEW_STEPS
        return self._experience.n_seen > self.learning_starts and not waits

    @property
    def _follows_effort(self) -> bool:
        return bool(self.settings.effort_steps) and "gradient_steps" not in self.settings.given

    def _effort(self) -> float:
        """How many usual iterations of training the new steps have earned."""
        settings, n_new = self.settings, self._ledger["n_unfitted"]
        if not (self._follows_effort and n_new):
            return 1.0
        return min(max(n_new / settings.effort_steps, 0.0 if self._n_updates else 1.0), MAX_FITS_AT_ONCE)

    def train(self, gradient_steps: int, batch_size: int) -> None:
        """Steps 3 and 4: fit the model on data from the whole cover, and plan in it on reward plus bonus."""
        self._require_data()
        # Looking at the new steps may change the default.
        timer, is_default = PhaseTimer(), gradient_steps == self.gradient_steps
        with self._seeded(Purpose.TRAIN), self._threads(), undone_on_failure(self):
            self._bind_task()
            with timer("model"):
                metrics = forecast_errors(self.world_model, self._last_batch, self.n_envs)
                self._look_at_new_steps()
                is_first = not self.world_model.is_fitted
                metrics |= self._fit_model(self.gradient_steps if is_default else gradient_steps, batch_size)
            with timer("plan"):
                metrics |= self._plan_iteration(is_first)
            self._count_update()
        if self.settings.constraint_fn is not None:
            metrics |= {f"limits/{name}": self._notes[f"n_{name}"] for name in ("violations", "hand_backs")}  # type: ignore[literal-required]
        for name, value in (metrics | timer.metrics | {"train/n_updates": self._n_updates}).items():
            self.logger.record(name, value)
        self._warn_of_findings()

    def _look_at_new_steps(self) -> None:
        """Judge the model, the policy and the choice of inputs by them, before anything follows them."""
        if (change := self._monitor.measure_new_steps()) and self.world_model.dynamics.has_chance:
            self._intake.switch_plant(change)
        self._planner.review()
        self._monitor.check_returns(self._planner.actor(is_collecting=True))
        self._choose_inputs()

    def _count_update(self) -> None:
        self._n_updates += 1
        self._last_batch = None
        self._ledger.update({"n_unfitted": 0, "has_new_logs": False})

    def _fit_model(self, gradient_steps: int, batch_size: int) -> dict[str, float]:
        settings, n_new = self.settings, self._ledger["n_unfitted"]
        if gradient_steps < 0:
            gradient_steps = min(n_new, settings.steps_per_iteration)
        if self._follows_effort:
            gradient_steps = math.ceil(gradient_steps * self._effort())
        else:
            gradient_steps *= min(max(n_new // settings.steps_per_iteration, 1), MAX_FITS_AT_ONCE)
        learning_rate = self.lr_schedule(self._progress_remaining_before(n_new))
        metrics = {"learning_rate": learning_rate}
        # A model that cannot adapt must keep the scaling that it was fitted under.
        if (gradient_steps > 0 and learning_rate > 0) or not self.world_model.is_fitted:
            self.cover.rescale()
            steps, probability = fitting_set(self._experience, self.cover, settings.recent_share)
            metrics |= self.world_model.fit(steps, probability, gradient_steps, batch_size, learning_rate)
        return {f"train/{name}": value for name, value in metrics.items()}

    def _plan_iteration(self, is_first: bool) -> dict[str, float]:
        settings = self.settings
        has_teacher = self._experience.is_all_logged or settings.fallback_policy is not None
        task = self._task_problem(settings.recent_share, is_first and has_teacher)
        is_found = has_new_prize(self.world_model, self.cover, self._ledger["n_unfitted"])
        task = task._replace(effort=self._effort(), has_new_prize=is_found)
        exploration = None
        metrics: dict[str, float] = {}
        self._weigh_bonus()
        if self.bonus_coef > 0:
            exploration, metrics = self._exploration_problem(task)
        has_task = self._has_planned_task or not settings.reward_free
        metrics |= self._planner.update(task if has_task else None, exploration)
        if progress := self._experience.returns.progress():
            metrics["task/real_return"] = progress.recent
        return metrics | {"cover/bonus_coef": self.bonus_coef, "cover/explorer_share": self._balance_record["share"]}

    def _weigh_bonus(self) -> None:
        (steps, weights), codec = self.cover.reservoir.view(), self._codec.obs
        if self.settings.bonus_coef != "auto" or self.settings.reward_free:
            self._balance.hold()
        elif codec.layout.shows_gap and self.world_model.reward_fn is not None:
            achieved, desired = (codec.fields[f"{name}_goal"].columns for name in ("achieved", "desired"))
            self._balance.follow_goals(steps, weights, achieved, desired)
        else:
            rewards, experience = self.world_model.task_rewards(steps), self._experience
            self._balance.follow(steps, rewards, weights, experience.returns.progress(), experience.n_seen)
        self._bonus.coef = self.bonus_coef

    def _task_problem(self, recent_share: float, follows_log: bool = False) -> Problem:
        real = self._real_steps(recent_share, has_hindsight=True)
        task = task_problem(self.world_model, self.cover, recent_share)
        self._notes["violation_cost"] = max(_VIOLATION_COST, 2 * self.bonus_coef) * task.reward_scale
        self._bind_task()
        # The paper's model goes with the paper's way, which starts from nothing.
        return task._replace(real=real, follows_log=follows_log and self.world_model.dynamics.has_chance)

    def _exploration_problem(self, task: Problem) -> tuple[Problem, dict[str, float]]:
        codec, recent_share, contact = self._codec, self.settings.recent_share, None
        if codec.obs.layout.shows_gap:
            # Most hindsight goals pay for leaving things where they lie, which would teach the explorer to keep away.
            task = task._replace(real=self._real_steps(recent_share, has_hindsight=False))
            contact = Contact.of(self._experience.aged_steps()[0], codec.obs, self.cover.scaler)
        return exploration_problem(task, self._exploring, self.cover, codec, recent_share, contact)

    def _real_steps(self, recent_share: float, *, has_hindsight: bool) -> Callable[[], RealSteps]:
        @functools.cache
        def real() -> RealSteps:
            # The same whichever policy asks first.
            with self._seeded(Purpose.REAL_STEPS):
                steps, probability = fitting_set(self._experience, self.cover, recent_share)
                steps = self.world_model.completed(steps)
                return real_steps(self.world_model, steps, probability, has_hindsight=has_hindsight)

        return real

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
        with self._seeded(Purpose.MODEL_ENV):
            functions = self.world_model.reward_fn, self.world_model.termination_fn, self.world_model.task.limits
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
        is_offline = self._experience.is_all_logged
        with self._seeded(Purpose.PLAN), self._threads(), undone_on_failure(self):
            vars(self).update(given)
            self._bind_task()
            self._look_at_new_steps()
            if self._ledger["n_unfitted"]:
                self._fit_model(self.gradient_steps, self.batch_size)
            # The newest steps were taken for the old task.
            task = self._task_problem(0.0 if is_new or is_offline else self.settings.recent_share, is_offline)
            self._calibrate_bonus()
            metrics = self._planner.plan_task(task, n_updates, is_new=is_new)
            self._has_planned_task, self._notes["action_spread"] = True, (metrics or {}).get("log/action_spread")
            self._count_update()
        self._warn_of_findings(is_final=is_offline)
        return self

    # Loading.

    @classmethod
    def _attributes_to_load(
        cls, data: dict[str, Any], custom_objects: dict[str, Any], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        # A saved `train_freq` would overrule the new K.
        if kwargs.get("history", "auto") not in ("auto", data.get("history", 0)):
            raise ValueError("`history` shapes every network, so `load` cannot change it. Make a new agent.")
        kwargs = {name: value for name, value in kwargs.items() if (name, value) != ("history", "auto")}
        kwargs = ({"train_freq": None} if "steps_per_iteration" in kwargs else {}) | kwargs
        return super()._attributes_to_load(data, custom_objects, kwargs)

    def _finish_loading(self, changed: set[str]) -> None:
        super()._finish_loading(changed)
        has_reward = not isinstance(self.settings.reward_fn, LostFunction)
        if changed & _SHAPE_THE_BONUS and self.world_model.is_fitted and has_reward:
            self._calibrate_bonus()
