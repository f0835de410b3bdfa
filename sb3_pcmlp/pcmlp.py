"""PC-MLP (Song and Sun, 2021) as an SB3 algorithm."""

import functools
import importlib.util
import itertools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import check_for_correct_spaces
from torch import nn

from sb3_pcmlp.agent import intake, reshaping
from sb3_pcmlp.agent.assembly import build_parts
from sb3_pcmlp.agent.behaviour import BehaviourPolicy
from sb3_pcmlp.agent.extension import Columns, Extension, Extensions, Fit, Job, Metrics
from sb3_pcmlp.agent.problems import ProblemBuilder
from sb3_pcmlp.agent.recorder import StepRecorder
from sb3_pcmlp.agent.schedule import Purpose, TrainingSchedule
from sb3_pcmlp.core import checks
from sb3_pcmlp.core.codec import Codec, Layout, channels_first, is_reset_result
from sb3_pcmlp.core.files import Location
from sb3_pcmlp.core.rules import Rule
from sb3_pcmlp.core.snapshots import Snapshot, restore_parts, snapshot_parts, undone_on_failure
from sb3_pcmlp.core.threads import fitting_threads
from sb3_pcmlp.core.timing import PhaseTimer
from sb3_pcmlp.cover.bonus import UNGUIDED_COEF
from sb3_pcmlp.data import columns, datasets, logged, replay, tables
from sb3_pcmlp.data.adapter import Memory
from sb3_pcmlp.data.collector import Collector
from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.diagnosis.findings import FEWEST_STEPS
from sb3_pcmlp.diagnosis.forecast import forecast_errors
from sb3_pcmlp.diagnosis.report import LearningWarning, Report
from sb3_pcmlp.diagnosis.reporter import Reporter
from sb3_pcmlp.imagination.vec_env import ModelEnv
from sb3_pcmlp.interfaces import Dynamics, FeatureMap, FieldEncoder
from sb3_pcmlp.planners.base import Planner
from sb3_pcmlp.policies import CnnPolicy, MlpPolicy, MultiInputPolicy, Owner
from sb3_pcmlp.sb3 import arguments
from sb3_pcmlp.sb3.base import ModelBasedAlgorithm
from sb3_pcmlp.sb3.callbacks import IterationCallbacks
from sb3_pcmlp.sb3.settings import FUNCTIONS, PcmlpSettings
from sb3_pcmlp.world_model.functions import Controller, LostFunction, TaskFunction, placeholder_steps

FORMAT_VERSION = 8
# PC-MLP itself needs none of them.
EXTENSIONS: dict[str, type[Extension]] = {}
if importlib.util.find_spec("sb3_pcmlp.extensions"):
    from sb3_pcmlp.extensions import EXTENSIONS
_SHAPE_THE_BONUS = {
    *("bonus_coef", "bonus_cap", "normalize_bonus", "cover_reg", "steps_per_iteration"),
    *("gamma", "reward_free", "reward_fn"),
}


class PCMLP(ModelBasedAlgorithm[PcmlpSettings]):
    """
    Model-based RL that explores where the policies so far have not been. ``docs/parameters.md`` has the details.

    Each *iteration* takes real steps in the env, fits a world model, and trains a policy in it (*planning*). While
    collecting, the policy also seeks a *bonus* for states and actions that are unlike those in the *cover*: the record
    of where all policies so far have been. In ``predict`` it seeks the reward alone.

    An argument left at None takes its default, and :attr:`settings` shows the values in use.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"``, or an ``ActorCriticPolicy`` class
    :param env: The env to learn from, or its id
    :param steps_per_iteration: The real steps between updates, summed over all envs (the paper's K)
    :param effort: Multiplies the amount of training per real step, of both the world model and the policy
    :param train_freq: The same interval for each env, as in SAC. Give this or ``steps_per_iteration``.
    :param bonus_coef: The weight of the bonus; 0 turns it off. ``"auto"`` is high while rewards are rare.
    :param normalize_bonus: If True, ``bonus_coef`` is relative to the scale of the rewards. If False, it is the
        paper's ``c``, in reward units.
    :param bonus_cap: The largest bonus, in the units of ``bonus_coef`` (the paper's H)
    :param cover_reg: The regulariser of the cover's feature covariance (the paper's λ)
    :param recent_share: The share of the model's batches, and of the start states of imagined episodes, that is drawn
        from the newest real steps
    :param reward_free: Explore on the bonus alone, ignoring the reward. Call :meth:`plan` afterwards to solve a task.
    :param reward_fn: ``f(obs, action, next_obs) -> (B,)`` on NumPy batches, or ``"module:name"``; learned if None
    :param termination_fn: In the same form, true where a step terminates the episode; learned if None
    :param constraint_fn: In the same form, true where a step is forbidden
    :param fallback_policy: ``f(obs) -> action`` on NumPy batches: a controller that you trust. While collecting, it
        acts until the first update, on implausible readings, and when an action may violate ``constraint_fn``.
    :param action_change_cost: A penalty in planning on the squared change between successive actions, scaled to [-1, 1]
    :param max_action_change: A hard limit on that change, in the action's units: a number, or one for each dimension
    :param max_deviation: A hard limit, in that form, on the distance from ``fallback_policy``'s action while collecting
    :param action_mask_fn: ``f(obs) -> (B, n)`` on NumPy batches, true where an action is legal; learned if None
    :param history: How many past steps the networks see; ``"auto"`` adds them if they lower the model's error
    :param lookahead: How many steps ``predict`` and ``explore`` plan ahead in the model, from the policy's own actions
    :param hide_noise: Whether columns that are just noise, or redundant, are hidden from the networks
    :param follow_changes: Whether older steps are set aside when the env's dynamics change
    :param imitate_logs: Whether the policy starts from the behaviour in a log, or from ``fallback_policy``'s
    :param hindsight: Whether, in a goal env, goals that were reached are planned for too, and failures go on paying
    :param dynamics: ``"hybrid"``, ``"noisy"``, ``"ensemble"``, ``"gaussian"``, ``"knr"``, ``"table"`` or a class,
        built with ``dynamics_kwargs``
    :param feature_map: ``"rff"``, ``"random_net"`` or a class, built with ``feature_map_kwargs``
    :param planner: ``"trpo-slope"``, ``"trpo"``, ``"mppi"``, ``"cem"``, ``"table"`` or a class, built with
        ``planner_kwargs``
    :param learning_rate: The world model's learning rate, or a schedule
    :param batch_size: The world model's batch size
    :param gradient_steps: The world model's gradient steps per update; 0 freezes it, and -1 takes one per real step
    :param learning_starts: Actions are uniformly random, and nothing is trained, for this many steps
    :param action_noise: Added to the collected actions, scaled to [-1, 1]

    The other arguments are as in SB3's SAC.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    format_name, format_version = "PCMLP", FORMAT_VERSION
    settings_class = PcmlpSettings
    _function_names: ClassVar[tuple[str, ...]] = FUNCTIONS
    takes_masks = True
    policy: Any

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        *,
        steps_per_iteration: int | None = None,
        effort: float | None = None,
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
        max_action_change: ArrayLike | None = None,
        max_deviation: ArrayLike | None = None,
        action_mask_fn: Callable[[Any], np.ndarray] | str | None = None,
        history: int | str | None = None,
        lookahead: int | None = None,
        hide_noise: bool | None = None,
        follow_changes: bool | None = None,
        imitate_logs: bool | None = None,
        hindsight: bool | None = None,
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
        given = dict(locals()) | ({"history": None, "adds_history": True} if history == "auto" else {})
        arguments.refuse_unknown(type(self), unknown)
        if steps_per_iteration is not None and train_freq is not None:
            raise ValueError("`train_freq` is `steps_per_iteration` for each env. Give only one of them.")
        arguments.require_env(env, _init_setup_model)
        # SB3's constructor sets `_n_updates`, which the schedule holds.
        self._schedule = TrainingSchedule()
        super().__init__(
            policy,
            env,  # type: ignore[arg-type]
            learning_rate=0.0,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=checks.device(device),
            support_multi_env=True,
            sde_support=False,
        )
        self._store_arguments(given)
        if _init_setup_model:
            self._setup_model()

    def _get_policy_from_name(self, policy_name: str) -> type[BasePolicy]:
        if policy_name not in self.policy_aliases:
            raise ValueError(f"Policy {policy_name!r} is not supported. Use one of {list(self.policy_aliases)}.")
        return self.policy_aliases[policy_name]

    @classmethod
    def from_spaces(cls, observation_space: spaces.Space, action_space: spaces.Space, **arguments: Any) -> Self:
        """Make an agent with no env, to use with :meth:`explore`, :meth:`add_transitions` and :meth:`update`."""
        if not (isinstance(observation_space, spaces.Space) and isinstance(action_space, spaces.Space)):
            raise ValueError(f"Expected two Gymnasium spaces, got {observation_space!r} and {action_space!r}.")
        default = "MultiInputPolicy" if isinstance(observation_space, spaces.Dict) else "MlpPolicy"
        agent = cls(arguments.pop("policy", default), None, _init_setup_model=False, **arguments)
        agent.observation_space, agent.action_space, agent.n_envs = channels_first(observation_space), action_space, 1
        agent._setup_model()
        return agent

    # The method.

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
        Train for ``total_timesteps`` real steps, with an update after each ``steps_per_iteration`` and after the last.

        With the default settings, the first update waits for 500 to 2,000 random steps, and updates become rarer once
        the return has levelled off. An update runs before ``on_step`` is called for the step that triggers it, so an
        evaluation there sees the updated agent.

        :param log_interval: Counts iterations, not episodes
        """
        total_timesteps = self._checked_timesteps(total_timesteps)
        if self._experience.lacks_steps:
            warnings.warn(
                "The replay buffer lacks earlier steps, so learning goes on from the sample of them that is saved with "
                "the agent. To use them all, call `load_replay_buffer` first.",
                stacklevel=2,
            )
        n_before = self._experience.n_seen
        with self._collecting():
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            if self.num_timesteps < total_timesteps and self._experience.has_new_logs and self._is_due():
                self.train(self.gradient_steps, self.batch_size)
            self.policy.front.copy_statistics(self._vec_normalize_env)
            callback = IterationCallbacks(callback)
            self._iterate(total_timesteps, callback, log_interval)
            self._copy_wrapper_statistics()
            callback.on_training_end()
        self._warn_of_findings(is_final=self._experience.n_seen - n_before >= FEWEST_STEPS)
        return self

    def _iterate(self, total_timesteps: int, callback: IterationCallbacks, log_interval: int | None) -> None:
        """The paper's loop."""
        callback.on_training_start(dict(locals()), globals())
        n_iterations, goes_on = 0, self.num_timesteps < total_timesteps
        while goes_on:
            timer = PhaseTimer()
            # 1. Collect K real steps with the newest policy.
            if not self._collect(callback, timer):
                break
            goes_on = callback.on_step()
            # 2. Add them to the cover. `CoverCallback` does that on this event.
            with timer("cover"):
                callback.on_rollout_end()
            # 3 and 4. Fit the model, and plan on reward plus bonus.
            if self._is_due() and not self._skips_update(is_last=self.num_timesteps >= total_timesteps):
                with callback.showing_progress():
                    self.train(self.gradient_steps, self.batch_size)
            self._log(timer.metrics)
            goes_on &= callback.on_update_end()
            n_iterations, goes_on = n_iterations + 1, goes_on and self.num_timesteps < total_timesteps
            if log_interval and (n_iterations % log_interval == 0 or not goes_on):
                self.dump_logs()

    def _collect(self, callback: IterationCallbacks, timer: PhaseTimer) -> bool:
        """Step 1: take real steps until the batch is complete. Returns False if a callback stops training first."""
        callback.on_rollout_start()
        for n_steps in itertools.count(1):
            with timer("collect"), self._seeded(Purpose.COLLECT):
                step = self._step_env(self.learning_starts, self.action_noise)
                self._experience.add_pending(*self._behaviour.annotate(step))
            variables = step.variables | {"replay_buffer": self.replay_buffer, "num_collected_steps": n_steps}
            n_episodes, is_last = int(step.variables["dones"].sum()), self.num_timesteps >= self._total_timesteps
            is_rollout_end = self._schedule.advance(self.settings, self.n_envs, n_episodes, is_last=is_last)
            callback.update_locals(variables | {"is_rollout_end": is_rollout_end})
            if is_rollout_end:
                return True
            if not callback.on_step():
                break
        return False

    def refresh_cover(self) -> dict[str, float]:
        """Step 2: add the newest real steps to the cover, and return metrics. :class:`CoverCallback` calls this."""
        if not self._experience.pending:
            return {}
        with self._threads():
            return self._recorder.add_collected()

    def train(self, gradient_steps: int, batch_size: int) -> None:
        """Steps 3 and 4: fit the model on data from the whole cover, and plan in it on reward plus bonus."""
        self._require_data()
        timer = PhaseTimer()
        with self._seeded(Purpose.TRAIN), self._threads(), self._undone_on_failure():
            with timer("model"):
                metrics = forecast_errors(self.world_model, self._recorder.last_batch, self.n_envs)
                self._review_new_steps()
                is_first = not self.world_model.is_fitted
                metrics |= self._fit_model(gradient_steps, batch_size)
            with timer("plan"):
                metrics |= self._plan_policy(is_first)
            self._count_update()
        self._log(metrics | self._reporter.remarks().metrics | timer.metrics | {"train/n_updates": self._n_updates})
        self._warn_of_findings()

    def _review_new_steps(self) -> None:
        """Test the model, the policy and the choice of columns on the new steps, before anything is trained on them."""
        self._monitor.measure_new_steps()
        self._planner.review()
        self._monitor.check_returns(self._planner.actor(is_collecting=True))
        while (wanted := self._extensions.around("columns", self._columns, lambda same: same)) != self._columns:
            self._adopt_columns(wanted)

    def _fit_model(self, gradient_steps: int, batch_size: int) -> Metrics:
        """Step 3."""
        n_new, total = self._experience.n_unfitted, self._total_timesteps
        gradient_steps = self._schedule.gradient_steps(self.settings, n_new, gradient_steps)
        # A fit gets the rate from the start of its batch, or a linear schedule would give the last one a rate of 0.
        learning_rate = self.lr_schedule(max(1 - max(self.num_timesteps - n_new, 0) / total, 0.0) if total else 1.0)
        fit = Fit(gradient_steps * (learning_rate > 0), batch_size, learning_rate)
        metrics = self._extensions.around("learn", fit, self._fit) | {"learning_rate": learning_rate}
        return {f"train/{name}": value for name, value in metrics.items()}

    def _fit(self, fit: Fit) -> Metrics:
        # A model that cannot adapt must keep the scaling that it was fitted under.
        if self.world_model.is_fitted and not fit.gradient_steps:
            return {}
        self.cover.rescale()
        steps, probability = self._experience.weighted_steps(self.settings.recent_share, self.cover.steps_per_policy)
        return self.world_model.fit(steps, fit.weigh(steps, probability), *fit[:3])

    def _plan_policy(self, is_first: bool) -> Metrics:
        """Step 4: improve the policy, on the reward and on reward plus bonus."""
        settings, experience = self.settings, self._experience
        metrics = self._problems.calibrate_bonus()
        rewarding_share = 0.0 if settings.reward_free else self._planner.rewarding_share
        effort = self._schedule.effort(settings, experience.n_unfitted)
        job = self._problems.pose(settings.recent_share, rewarding_share, effort, has_bonus=self.bonus_coef > 0)
        task = job.task if self._schedule.has_task(settings) else None
        metrics |= self._improve(job._replace(task=task, is_first=is_first))
        if progress := experience.returns.progress():
            metrics["task/real_return"] = progress.recent
        return metrics

    def _improve(self, job: Job) -> Metrics:
        def by_the_planner(job: Job) -> Metrics:
            if job.is_final and job.task:
                return self._planner.plan_task(job.task, job.n_updates, is_new=job.is_new) or {}
            return self._planner.update(job.task, job.exploration)

        self._planner.prepare(is_new=job.is_new)
        return self._extensions.around("plan", job, by_the_planner)

    def _count_update(self) -> None:
        self._schedule.count_update()
        self._recorder.mark_fitted()
        self._link_policy()

    # The same steps, for a loop of the user's own or for logged data.

    def explore(
        self, obs: Any, state: Memory = None, episode_start: np.ndarray | None = None, action_masks: Any = None
    ) -> tuple[np.ndarray, Memory]:
        """
        Return the action that :meth:`learn` would take to collect a step, and the ``state`` for the next call.

        The arguments are as in :meth:`predict`. If the agent has a log but is still untrained, it first trains on that.
        """
        if self._experience.has_new_logs and not self._n_updates and self._is_due():
            self.update()
        self._copy_wrapper_statistics()
        inputs = self.policy.front.recall(obs, state, episode_start)
        rows, codec = inputs.rows.cpu().numpy(), self._codec
        self._trials.run(self.settings, codec, lambda: placeholder_steps(codec, rows), skips_lost=True)
        with self._seeded(Purpose.EXPLORE, self._experience.n_proposals):
            return self._behaviour.propose(inputs, state is not None, episode_start, action_masks)

    def add_transitions(
        self,
        obs: Any,
        action: np.ndarray,
        reward: np.ndarray | None,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        rig: Any = None,
    ) -> None:
        """
        Add real steps, in order and in the env's own units: a batch, or one step. An episode may span calls.

        If any row is bad, a ``ValueError`` names it and nothing is added. The agent's functions, such as ``reward_fn``,
        are tried on a few rows first.

        :param reward: May be None if the agent has a ``reward_fn``
        :param rig: The name or number of the machine that each step came from, or one for all. With None, steps
            that follow a batched ``explore`` are matched to their machines by their observations.
        """
        fields = {"obs": obs, "action": action, "next_obs": next_obs, "terminated": terminated, "truncated": truncated}
        self._add(fields | {"reward": reward}, rig)

    def add_dataset(self, dataset: Any, *, clip_actions: bool = False) -> None:
        """
        Add the steps of a Minari data set, which must have the agent's spaces.

        It is read in chunks, which need at most 300 MB of memory besides the data set and the replay buffer.

        :param clip_actions: Clip actions that are out of bounds, instead of raising an error
        """
        self._add(datasets.from_dataset(dataset, self._codec, clip_actions), rig=0)

    def add_table(
        self,
        frame: Any,
        *,
        obs: columns.Columns | Mapping[str, columns.Columns],
        action: columns.Columns,
        reward: Hashable | None = None,
        episode: Hashable | None = None,
        terminated: Hashable | None = None,
        time: Hashable | None = None,
        truncated: Hashable | None = None,
        clip_actions: bool = False,
    ) -> None:
        """
        Add the steps of a pandas DataFrame. A row holds an observation, the action taken on it and the resulting
        reward. The next row of its episode holds the next observation; after an ending, there need not be one.

        Spaces around cells and column names are ignored. ``docs/rig.md`` covers bad cells, gaps and joined files.

        :param obs: The names of the observation's columns, in the order of the space; for a Dict, a dict of such lists
        :param action: The names of the action's columns
        :param reward: The reward's column. May be None if the agent has a ``reward_fn``.
        :param episode: A column that labels each episode, or each machine. With None, the rows form one sequence.
        :param terminated: A column that is True where the row's action ended its episode, other than by a time limit
        :param time: A column of time stamps or numbers, used to sort the rows and to detect missing ones. Time stamps
            are used without being named.
        :param truncated: A column that is True where a time limit ended the episode after the row's action
        :param clip_actions: Clip actions that are out of bounds, instead of raising an error
        """
        names = tables.Names(obs, action, reward, episode, terminated, truncated, time)
        self._add(tables.from_table(frame, self._codec, names, clip_actions), rig=0)
        self._experience.labels.adopt(obs, action)

    def _add(self, fields: dict[str, Any], rig: Any) -> None:
        self.replay_buffer = self._experience.buffer
        with self._threads():
            intake.add_steps(self._recorder, self._trials, fields, rig)

    def update(self) -> Self:
        """Fit the world model on the steps stored so far, and train the policy in it. It takes no real step."""
        if not hasattr(self, "_logger"):
            self._open_logger(self.format_name, False)
        self._log({f"cover/{name}": value for name, value in self.refresh_cover().items()})
        self.train(self.gradient_steps, self.batch_size)
        self.logger.dump(self._experience.n_seen)
        return self

    def plan(
        self,
        reward_fn: TaskFunction | str | None = None,
        termination_fn: TaskFunction | str | None = None,
        *,
        n_updates: int | None = None,
    ) -> Self:
        """
        Train the task policy in the learned model, after fitting that on any new steps. It takes no real step.

        :param reward_fn: Becomes the agent's task, for later ``learn`` and ``save`` too; None keeps the current one
        :param termination_fn: Likewise
        :param n_updates: The number of policy updates; by default as many as in ten iterations. Only a quarter are run
            if the policy first imitates shortest routes, as in a maze (see ``sb3_pcmlp.extensions.routes``).
        """
        if n_updates is not None:
            n_updates = checks.integer("n_updates", n_updates, low=0)
        self.refresh_cover()
        self._require_data()
        given = {"reward_fn": reward_fn, "termination_fn": termination_fn}
        given = {name: function for name, function in given.items() if function not in (None, getattr(self, name))}
        is_new, is_offline = bool(given) or not self._schedule.has_task(self.settings), self._experience.is_all_logged
        with self._seeded(Purpose.PLAN), self._threads(), self._undone_on_failure():
            for name, function in given.items():
                setattr(self, name, function)
            self._review_new_steps()
            if self._experience.n_unfitted:
                self._fit_model(self.gradient_steps, self.batch_size)
            # The newest steps get no extra share if they were taken for another task, or by another controller.
            recent_share = 0.0 if is_new or is_offline else self.settings.recent_share
            self._problems.calibrate_bonus()
            job = self._problems.pose(
                recent_share, self._planner.rewarding_share, self.settings.effort, has_bonus=False
            )
            self._improve(job._replace(is_final=True, is_new=is_new, n_updates=n_updates))
            self._schedule.is_planned = True
            self._count_update()
        self._warn_of_findings(is_final=is_offline)
        return self

    # What users ask of a trained agent.

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """
        As in SB3, with the task policy. With ``reward_free=True``, it explores until :meth:`plan` is called.

        Pass the returned ``state`` to the next call: an agent with a history or a lookahead needs it.

        :param action_masks: As in sb3-contrib: for each observation, true where an action is legal
        """
        self._copy_wrapper_statistics()
        if is_reset_result(observation) or not (self._extensions.act_in_predict or action_masks is not None):
            return self.policy.predict(observation, state, episode_start, deterministic)
        inputs = self.policy.front.recall(observation, state, episode_start)
        return self._behaviour.predict(inputs, episode_start, deterministic, action_masks)

    def uncertainty(self, obs: Any, action: np.ndarray) -> np.ndarray:
        """
        How unlike the real steps so far each observation and action is, for a batch in the env's own units.

        This is ``sqrt(φᵀ Σ̂ₙ⁻¹ φ)``, from which the bonus is made: ``φ`` are the features, and ``Σ̂ₙ`` their covariance.
        """
        return self.cover.uncertainty(*logged.checked_inputs(self._codec, obs, action))

    def imagine(self, obs: Any, action: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
        """The model's mean ``(next_obs, reward, terminated)``, with no bonus, for a batch in the env's own units."""
        self._require_model()
        next_obs, reward, terminated = self.world_model.predict(*logged.checked_inputs(self._codec, obs, action))
        return self._codec.obs.decode(next_obs), reward, terminated

    def make_model_env(self, n_envs: int, *, bonus: bool = True) -> ModelEnv:
        """
        A ``VecEnv`` that runs a copy of the world model, in the env's own units. Further learning does not change it.

        :param bonus: Whether its rewards include the exploration bonus
        """
        self._require_model()
        with self._seeded(Purpose.MODEL_ENV):
            n_envs = checks.integer("n_envs", n_envs)
            return self._problems.model_env(n_envs, has_bonus=bonus and self.bonus_coef > 0)

    def diagnose(self, baseline: Any = None, env: GymEnv | str | None = None, *, n_episodes: int = 20) -> Report:
        """
        Report whether learning works, and if not, why. It does not affect training, unless ``env`` is the agent's.

        :param baseline: Your own controller, for the report's ``verdict``: a function of one observation, or anything
            with SB3's ``predict``. It gets the env's own readings.
        :param env: Where both play ``n_episodes`` real episodes, on the same seeds. With None, they are compared in the
            model, and no real step is taken.
        """
        if baseline is None and env is not None:
            raise ValueError("`env` is for a comparison. Give a `baseline` too.")
        rule = None if baseline is None else Rule(baseline, self.observation_space, self.action_space)
        if env is not None:
            env, n_episodes = self._wrap_env(env, 0, False), checks.integer("n_episodes", n_episodes, low=2)
            check_for_correct_spaces(env, self.observation_space, self.action_space)
        self._copy_wrapper_statistics()
        with self._seeded(Purpose.DIAGNOSE), self._threads():
            report = self._reporter.report(self.settings, self.lr_schedule)
            return self._reporter.compared(report, self, rule, env, n_episodes) if rule else report

    def _warn_of_findings(self, *, is_final: bool = False) -> None:
        with self._seeded(Purpose.DIAGNOSE), self._threads():
            found = self._reporter.findings_to_warn_of(self.settings, self.lr_schedule, is_final=is_final)
        for kind, message in found:
            self._reporter.mark_warned(kind)
            warnings.warn(f"{kind}: {message}", LearningWarning, stacklevel=3)

    @property
    def bonus_coef(self) -> float:
        """The current weight of the bonus. Assign a number to fix it, or ``"auto"`` to let the agent adapt it."""
        if not isinstance(given := vars(self)["bonus_coef"], str):
            return given
        # A subclass's constructor may ask before `load` has built the parts.
        return self._problems.auto_coef if "_problems" in vars(self) else UNGUIDED_COEF

    @bonus_coef.setter
    def bonus_coef(self, value: float | str) -> None:
        vars(self)["bonus_coef"] = value

    # The parts.

    def _setup_model(self) -> None:
        snapshots = self._take_snapshots()
        # The seed is needed before the other parts can be built.
        restore_parts(vars(self), snapshots)
        settings = self._resolve_settings()
        self._setup_lr_schedule()
        self._schedule.device = self.device
        self.set_random_seed(settings.seed)
        self.replay_buffer = self.replay_buffer or self._new_buffer(settings.buffer_size)
        # Orthogonal weights would round differently on more threads.
        with fitting_threads():
            self._build_parts({**snapshots, "schedule": self._schedule.snapshot()}, {})

    def _build_parts(self, snapshots: Mapping[str, Snapshot], encoders: Mapping[str, FieldEncoder]) -> None:
        """Build all that depends on the shapes of the networks, and give each part its earlier values."""
        settings, env_spaces = self.settings, (self.observation_space, self.action_space)
        plain = Codec(*env_spaces, Layout(encoders=encoders, is_numbered=settings.is_tabular))
        self._extensions = extensions = Extensions(EXTENSIONS, settings, plain, self.policy_class)
        encoders = {key: each for owner in extensions.by_name.values() for key, each in owner.encoders.items()}
        change = None if settings.max_action_change is None else tuple(np.ravel(settings.max_action_change).tolist())
        layout = Layout(settings.history, settings.shows_gap, change, encoders, settings.is_tabular)
        self._codec = Codec(*env_spaces, layout)
        self._experience = Experience(self._codec, self.replay_buffer or self._new_buffer(settings.buffer_size))
        self._parts = parts = build_parts(settings, self.policy_class, self.device, self._experience, self._schedule)
        self.cover, self.world_model, self.policy = parts.cover, parts.world_model, parts.planner.policy
        self._planner, self._bonus, self._monitor = parts.planner, parts.exploring.bonus, parts.monitor
        learned = {name: each.learned for name, each in extensions.by_name.items() if each.learned is not None}
        self._learned = nn.ModuleDict(learned).to(self.device)
        self._behaviour, self._recorder = BehaviourPolicy(parts, extensions), StepRecorder(parts)
        self._problems = ProblemBuilder(parts)
        self._reporter = Reporter(parts.monitor, parts.planner, functools.partial(extensions.around, "report"))
        restore_parts(vars(self), snapshots)
        self.cover.hide(self._experience.ignored, self._experience.inert)
        self._bind()

    def _bind(self) -> None:
        self._parts.settings, self._parts.env = self.settings, self.env
        self._parts.exploring.reward_free = self.settings.reward_free
        self._monitor.note_env(self.env)
        super()._bind()
        self._extensions.attach(self._parts)
        self._link_policy()

    def _link_policy(self) -> None:
        """``policy.save`` takes the agent along wherever a network alone would act otherwise."""
        is_network = isinstance(self.policy, ActorCriticPolicy) and not self._codec.obs.encoders
        is_network &= not self.settings.is_tabular
        changes_actions = self._extensions.act_in_predict
        self.policy.owner = None if is_network and not changes_actions else Owner(self, changes_actions)

    @property
    def _columns(self) -> Columns:
        return Columns(
            self.settings.history, self._codec.obs.encoders, self._experience.ignored, self._experience.inert
        )

    def _adopt_columns(self, wanted: Columns) -> None:
        experience, before = self._experience, self._columns
        experience.ignored, experience.inert = wanted.ignored, wanted.inert
        if wanted[:2] != before[:2]:
            self._rebuild({"history": wanted.history}, wanted.encoders)
            return
        self.cover.hide(wanted.ignored, wanted.inert)
        self.cover.rescale(anew=True)
        # The model has to be fitted again, even if no step is new.
        experience.n_unfitted = experience.n_unfitted or min(self.settings.steps_per_iteration, experience.n_seen)

    def _build_with(self, changes: Mapping[str, Any], encoders: Mapping[str, FieldEncoder]) -> None:
        """:param changes: Of the attributes that the settings are resolved from"""
        snapshots = snapshot_parts(vars(self), networks=True, columns=encoders != self._codec.obs.encoders)
        vars(self).update(changes)
        self._adopt_settings(vars(self), self._given)
        self._setup_lr_schedule()
        self._build_parts(snapshots, encoders)

    def _rebuild(
        self, changes: Mapping[str, Any], encoders: Mapping[str, FieldEncoder], *, needs_refit: bool = True
    ) -> None:
        """Go on with untrained networks of other shapes, and give them all the real steps."""
        previous = self._behaviour
        self._build_with(changes, encoders)
        self._collector = self._collector and Collector(self._collector.env, self._codec)
        self._recorder.recount(needs_refit=needs_refit)
        self._behaviour.take_over(previous, self.n_envs)

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        try:
            with undone_on_failure(self):
                yield
        except BaseException:
            self._bind()
            raise

    def _seeded(self, purpose: Purpose, *more: int) -> AbstractContextManager[None]:
        return self._schedule.seeded(purpose, self._experience.n_seen, *more)

    def _threads(self) -> AbstractContextManager[None]:
        return fitting_threads(self.world_model, self._planner)

    def _is_due(self) -> bool:
        return self._schedule.is_due(self.settings, self._experience)

    def _skips_update(self, *, is_last: bool) -> bool:
        return not is_last and self._schedule.skips(self.settings, self._experience, self.world_model)

    def _copy_wrapper_statistics(self) -> None:
        if self._vec_normalize_env is not None:
            self.policy.front.copy_statistics(self._vec_normalize_env, self._experience.reservoir)

    def _require_data(self) -> None:
        if self.cover.reservoir.is_empty:
            raise ValueError("The agent has no data yet. Call `learn` or `add_transitions` first.")

    # SB3's contract.

    @property
    def _n_updates(self) -> int:
        return self._schedule.n_updates

    @_n_updates.setter
    def _n_updates(self, value: int) -> None:
        self._schedule.n_updates = value

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # SB3's users may assign a buffer of their own, or None to free its memory.
        if name == "replay_buffer" and "_experience" in vars(self):
            self._experience.buffer = value or self._new_buffer(self.buffer_size)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        self._schedule.set_seed(seed)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        actions = self._behaviour.act(self._raw_obs(), np.asarray(self._last_episode_starts))
        return self._codec.action.to_env(actions), actions

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "`collect_rollouts` is not supported: the agent would not count its steps for the exploration bonus. Call "
            "`learn(n, reset_num_timesteps=False)`, or collect in a loop of your own and call `add_transitions`."
        )

    def save_replay_buffer(self, path: Location) -> None:
        self.replay_buffer = self._experience.buffer
        self._experience.sign_buffer()
        super().save_replay_buffer(path)

    def load_replay_buffer(self, path: Location, truncate_last_traj: bool = True) -> None:
        """
        Load a buffer of PCMLP or another off-policy algorithm. Its steps join the agent's own, and none counts twice.

        It warns of a buffer filled with ``handle_timeout_termination=False``, whose time limits look like terminations,
        and skips steps with an observation that was too large for the buffer's dtype.
        """
        buffer, experience = logged.read_buffer(path, self._codec), self._experience
        is_new = experience.uncounted(buffer)
        with self._threads(), self._recorder.all_or_nothing():
            if is_new.any():
                intake.add_buffer(self._recorder, self._trials, replay.part(buffer, self._codec, is_new))
                experience.mark_counted(buffer)
            self._merge_buffer(experience.buffer, buffer, is_new)

    def _reshape_for(self, parameters: dict[str, Any], exact_match: bool) -> None:
        reshaping.reshape_for(self, parameters, exact_match)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "_planner", "_learned", "world_model", "cover", "_bonus"], []

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_parts"]

    def _prepare_to_save(self) -> None:
        self._copy_wrapper_statistics()

    @classmethod
    def _attributes_to_load(
        cls, data: dict[str, Any], custom_objects: dict[str, Any], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        return super()._attributes_to_load(data, custom_objects, arguments.for_pcmlp_load(data, custom_objects, kwargs))

    def _finish_loading(self, changed: set[str]) -> None:
        has_reward = not isinstance(self.settings.reward_fn, LostFunction)
        if changed & _SHAPE_THE_BONUS and self.world_model.is_fitted and has_reward:
            self._problems.calibrate_bonus()
