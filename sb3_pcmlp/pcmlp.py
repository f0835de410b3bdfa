"""PC-MLP (Song and Sun, 2021) as an SB3 algorithm."""

import itertools
import warnings
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import configure_logger

from sb3_pcmlp.agent import assembly, reshaping
from sb3_pcmlp.agent.behaviour import BehaviourPolicy
from sb3_pcmlp.agent.extension import ActionRequest, Extensions
from sb3_pcmlp.agent.inputs import Architecture, InputSelector
from sb3_pcmlp.agent.lookahead import LookaheadControl, predict_ahead
from sb3_pcmlp.agent.problems import ProblemBuilder
from sb3_pcmlp.agent.recorder import StepRecorder
from sb3_pcmlp.agent.rollback import undone_on_failure
from sb3_pcmlp.agent.schedule import TrainingSchedule
from sb3_pcmlp.agent.streams import Purpose, RandomStreams
from sb3_pcmlp.agent.task_setup import TaskSetup
from sb3_pcmlp.core import checks
from sb3_pcmlp.core.codec import UNREAD, Codec, channels_first
from sb3_pcmlp.core.files import Location
from sb3_pcmlp.core.snapshots import Snapshot, restore_parts, snapshot_parts
from sb3_pcmlp.core.threads import fitting_threads
from sb3_pcmlp.core.timing import PhaseTimer
from sb3_pcmlp.cover.bonus import UNGUIDED_COEF
from sb3_pcmlp.data import datasets, logged, replay, tables
from sb3_pcmlp.data.adapter import Memory
from sb3_pcmlp.data.collector import Collector
from sb3_pcmlp.data.columns import Columns
from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.diagnosis.findings import FEWEST_STEPS
from sb3_pcmlp.diagnosis.forecast import forecast_errors
from sb3_pcmlp.diagnosis.monitor import LearningMonitor
from sb3_pcmlp.diagnosis.report import LearningWarning, Report
from sb3_pcmlp.diagnosis.reporter import Reporter
from sb3_pcmlp.extensions import EXTENSIONS
from sb3_pcmlp.imagination.vec_env import ModelEnv
from sb3_pcmlp.interfaces import Dynamics, FeatureMap
from sb3_pcmlp.planners.base import Planner
from sb3_pcmlp.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_pcmlp.sb3 import arguments
from sb3_pcmlp.sb3.base import ModelBasedAlgorithm
from sb3_pcmlp.sb3.callbacks import IterationCallbacks
from sb3_pcmlp.sb3.former_critic import saved_critic
from sb3_pcmlp.sb3.settings import PcmlpSettings
from sb3_pcmlp.world_model.functions import Controller, LostFunction, TaskFunction

FORMAT_VERSION = 6
# Assigning to one of these would do nothing, and leave the user relying on a limit that is not there.
_FIXED_WHEN_BUILT = "lookahead", "max_action_change", "max_deviation", "action_change_cost", "action_mask_fn"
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
    :param dynamics: ``"hybrid"``, ``"noisy"``, ``"ensemble"``, ``"gaussian"``, ``"knr"`` or a class, built with
        ``dynamics_kwargs``
    :param feature_map: ``"rff"``, ``"random_net"`` or a class, built with ``feature_map_kwargs``
    :param planner: ``"trpo-slope"``, ``"trpo"``, ``"mppi"``, ``"cem"`` or a class, built with ``planner_kwargs``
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
    _function_names = (*ModelBasedAlgorithm._function_names, "constraint_fn", "fallback_policy", "action_mask_fn")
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
        # SB3's constructor sets `_n_updates`, which the schedule holds.
        self._schedule = TrainingSchedule()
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
        self._streams, self._inputs = RandomStreams(self.device, self._schedule), InputSelector()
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
            self._monitor.note_env(self.env)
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
        self._bind_task()
        with self._threads():
            return self._recorder.add_collected()

    def train(self, gradient_steps: int, batch_size: int) -> None:
        """Steps 3 and 4: fit the model on data from the whole cover, and plan in it on reward plus bonus."""
        self._require_data()
        timer = PhaseTimer()
        with self._seeded(Purpose.TRAIN), self._threads(), undone_on_failure(self):
            self._bind_task()
            with timer("model"):
                metrics = forecast_errors(self.world_model, self._recorder.last_batch, self.n_envs)
                self._review_new_steps()
                is_first = not self.world_model.is_fitted
                metrics |= self._fit_model(gradient_steps, batch_size)
            with timer("plan"):
                metrics |= self._plan_policy(is_first)
            self._count_update()
        metrics |= self._extensions.metrics()
        self._log(metrics | timer.metrics | {"train/n_updates": self._n_updates})
        self._warn_of_findings()

    def _review_new_steps(self) -> None:
        """Test the model, the policy and the choice of inputs on the new steps, before anything is trained on them."""
        if self._extensions.revise_columns():
            self._adopt_columns()
        settings, experience, world_model = self.settings, self._experience, self.world_model
        if (change := self._monitor.measure_new_steps()) and world_model.dynamics.is_stochastic:
            self._recorder.switch_plant(change)
        self._planner.review()
        self._monitor.check_returns(self._planner.actor(is_collecting=True))
        if self._inputs.probe(settings, experience, world_model, self._monitor.one_step_errors):
            can_reshape = assembly.takes_any_inputs(settings, self.policy_class)
            can_hide = not self._extensions.reads_any_column()
            if architecture := self._inputs.adopt(settings, experience, self.cover, can_reshape, can_hide):
                self._rebuild(architecture)

    def _fit_model(self, gradient_steps: int, batch_size: int) -> dict[str, float]:
        """Step 3."""
        n_new, total = self._experience.n_unfitted, self._total_timesteps
        gradient_steps = self._schedule.gradient_steps(self.settings, n_new, gradient_steps)
        # A fit gets the rate from the start of its batch, or a linear schedule would give the last one a rate of 0.
        learning_rate = self.lr_schedule(max(1 - max(self.num_timesteps - n_new, 0) / total, 0.0) if total else 1.0)
        metrics = {"learning_rate": learning_rate}
        # A model that cannot adapt must keep the scaling that it was fitted under.
        if (gradient_steps > 0 and learning_rate > 0) or not self.world_model.is_fitted:
            self.cover.rescale()
            steps, probability = self._problems.fitting_set(self.settings.recent_share)
            with self._lookahead.fitting(self.settings):
                metrics |= self.world_model.fit(steps, probability, gradient_steps, batch_size, learning_rate)
            self._extensions.fit(gradient_steps, batch_size, learning_rate)
        return {f"train/{name}": value for name, value in metrics.items()}

    def _plan_policy(self, is_first: bool) -> dict[str, float]:
        """Step 4: improve the policy, on the reward and on reward plus bonus."""
        settings, experience = self.settings, self._experience
        has_teacher = experience.is_all_logged or settings.fallback_policy is not None
        metrics = self._problems.calibrate_bonus(settings)
        rewarding_share = 0.0 if settings.reward_free else self._planner.rewarding_share
        task = self._problems.task(settings.recent_share, rewarding_share, follows_log=is_first and has_teacher)
        task = task._replace(effort=self._schedule.effort(settings, experience.n_unfitted))
        exploration = self._problems.with_bonus(task) if self.bonus_coef > 0 else None
        has_task = self._task_setup.is_planned or not settings.reward_free
        metrics |= self._planner.update(task if has_task else None, exploration)
        if progress := experience.returns.progress():
            metrics["task/real_return"] = progress.recent
        return metrics

    def _count_update(self) -> None:
        self._schedule.count_update()
        self._recorder.mark_fitted()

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
        self._bind_to_act()
        acting = self._acting(obs, is_collecting=True, action_masks=action_masks)
        with self._seeded(Purpose.EXPLORE, self._experience.n_proposals), acting:
            return self._behaviour.propose(self.policy.front, obs, state, episode_start, self.settings)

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
        obs: Columns | Mapping[str, Columns],
        action: Columns,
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
        :param time: A column of time stamps or numbers, used to sort the rows and to detect missing ones. A
            ``DatetimeIndex`` is used without being named.
        :param truncated: A column that is True where a time limit ended the episode after the row's action
        :param clip_actions: Clip actions that are out of bounds, instead of raising an error
        """
        names = tables.Names(obs, action, reward, episode, terminated, truncated, time)
        self._add(tables.from_table(frame, self._codec, names, clip_actions), rig=0)
        self._experience.labels.adopt(obs, action)

    def _add(self, fields: dict[str, Any], rig: Any) -> None:
        self._bind_task()
        log = self._recorder.check_log(fields, rig, self.n_envs)
        self.refresh_cover()
        with self._threads():
            self._recorder.add_log(log)

    def update(self) -> Self:
        """Fit the world model on the steps stored so far, and train the policy in it. It takes no real step."""
        if not hasattr(self, "_logger"):
            self._logger = configure_logger(self.verbose, self.tensorboard_log, self.format_name, False)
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
        is_new = bool(given) or (self.settings.reward_free and not self._task_setup.is_planned)
        is_offline = self._experience.is_all_logged
        with self._seeded(Purpose.PLAN), self._threads(), undone_on_failure(self):
            vars(self).update(given)
            self._bind_task()
            self._review_new_steps()
            if self._experience.n_unfitted:
                self._fit_model(self.gradient_steps, self.batch_size)
            # The newest steps get no extra share if they were taken for another task, or by another controller.
            recent_share = 0.0 if is_new or is_offline else self.settings.recent_share
            self._problems.calibrate_bonus(self.settings)
            task = self._problems.task(recent_share, self._planner.rewarding_share, follows_log=is_offline)
            task = task._replace(effort=self.settings.effort)
            self._monitor.note_plan(self._planner.plan_task(task, n_updates, is_new=is_new))
            self._task_setup.mark_planned()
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
        with self._acting(observation, is_collecting=False, action_masks=action_masks):
            if lookahead := self._lookahead.build(self.settings):
                self._bind_task()
                return predict_ahead(lookahead, observation, state, episode_start, deterministic)
            return self.policy.predict(observation, state, episode_start, deterministic)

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
            return self._problems.model_env(n_envs, self.settings, has_bonus=bonus and self.bonus_coef > 0)

    def diagnose(self) -> Report:
        """Report whether learning works, and if not, why. It takes no real step, and does not affect training."""
        self._bind_task()
        with self._seeded(Purpose.DIAGNOSE), self._threads():
            return self._reporter.report(self.settings, self.lr_schedule)

    def _warn_of_findings(self, *, is_final: bool = False) -> None:
        self._bind_task()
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
        # The seed and the choice of inputs are needed before the other parts can be built.
        restore_parts(vars(self), snapshots)
        settings = self._resolve_settings()
        self._setup_lr_schedule()
        self.set_random_seed(settings.seed)
        # The snapshots are restored again once the parts are built, which must not undo the seed.
        snapshots = {**snapshots, "streams": self._streams.snapshot()}
        self.replay_buffer = self.replay_buffer or self._new_buffer(settings.buffer_size)
        # Orthogonal weights would round differently on more threads.
        with fitting_threads():
            self._build_parts(snapshots)

    def _build_parts(self, snapshots: Mapping[str, Snapshot]) -> None:
        """Build all that depends on the shapes of the networks, and give each part its earlier values."""
        settings, streams = self.settings, self._streams
        plain = Codec(self.observation_space, self.action_space, UNREAD)
        blueprint = assembly.blueprint(settings, self.policy_class, plain, vars(self).get("_experience"))
        self._extensions = extensions = Extensions(EXTENSIONS, blueprint)
        self._codec = assembly.build_codec(settings, plain, extensions)
        self._experience = experience = Experience(self._codec, self.replay_buffer)
        cover, world_model, exploring, planner = assembly.build_networks(
            settings, self.policy_class, self.device, experience, self._inputs, extensions
        )
        self.cover, self.world_model, self.policy = cover, world_model, planner.policy
        self._planner, self._exploring, self._bonus = planner, exploring, exploring.bonus
        self._task_setup = TaskSetup(world_model, self._trials, settings, extensions)
        self._lookahead = LookaheadControl(world_model, planner, experience, self._task_setup)
        self._behaviour = BehaviourPolicy(
            planner, self._lookahead, world_model, experience, self._schedule, self._trials, extensions
        )
        self._recorder = StepRecorder(experience, cover, world_model, self._task_setup, streams, extensions)
        self._problems = ProblemBuilder(world_model, exploring, cover, experience, extensions)
        self._monitor = LearningMonitor(experience, world_model, settings.build_world_model)
        self._reporter = Reporter(self._monitor, planner, self._lookahead, self._inputs, extensions)
        restore_parts(vars(self), snapshots)

    def _build_with(self, architecture: Architecture) -> None:
        self.history = architecture.history
        self._choose_settings_again(architecture.former)
        self._setup_lr_schedule()
        self._build_parts(snapshot_parts(vars(self)))

    def _rebuild(self, architecture: Architecture, *, needs_refit: bool = True) -> None:
        """Go on with untrained networks of other shapes, and give them the task and all the real steps."""
        previous = self._behaviour
        self._build_with(architecture)
        self._bind_task()
        self._collector = self._collector and Collector(self._collector.env, self._codec)
        self._recorder.recount(needs_refit=needs_refit)
        self._monitor.forget_comparisons()
        self._behaviour.take_over(previous, self.n_envs)

    def _adopt_columns(self) -> None:
        """Observations are flattened in another way now, so all that was learned of the old columns is void."""
        self._extensions.forget_columns()
        self._experience.forget_columns()
        self._inputs.forget()
        self._monitor.forget_errors()
        self._rebuild(Architecture(self.settings.history))

    def _seeded(self, purpose: Purpose, *more: int) -> AbstractContextManager[None]:
        return self._streams.seeded(purpose, self._experience.n_seen, *more)

    def _threads(self) -> AbstractContextManager[None]:
        return fitting_threads(self.world_model, self._planner)

    def _acting(self, obs: Any, *, is_collecting: bool, **options: Any) -> AbstractContextManager[None]:
        request = ActionRequest(lambda: self.policy.front.checked_rows(obs)[0].cpu().numpy(), options, is_collecting)
        return self._extensions.acting(request)

    def _is_due(self) -> bool:
        return self._schedule.is_due(self.settings, self._experience)

    def _skips_update(self, *, is_last: bool) -> bool:
        self._bind_task()
        return not is_last and self._schedule.skips(self.settings, self._experience, self.world_model)

    def _bind_task(self) -> None:
        self._task_setup.bind(self.settings, self.env)

    def _bind_to_act(self) -> None:
        """Acting needs the task only to look ahead. Binding it may query the env, which is slow for every step."""
        if self.settings.constraint_fn is not None or self.settings.lookahead:
            self._bind_task()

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
        if name in _FIXED_WHEN_BUILT and "_experience" in vars(self) and value is not self._settings[name]:
            raise AttributeError(f"`{name}` cannot be assigned. Give it to the constructor, or to `load`.")
        super().__setattr__(name, value)
        # SB3's users may assign a buffer of their own.
        if name == "replay_buffer" and "_experience" in vars(self):
            self._experience.buffer = value

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        self._streams.set_seed(seed)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        self._bind_to_act()
        episode_start = np.asarray(self._last_episode_starts)
        with self._extensions.acting(ActionRequest(self._flat_obs, {}, is_collecting=True, env=self.env)):
            actions = self._behaviour.act(self._raw_obs(), episode_start, self.settings, action_noise)
        return self._codec.action.to_env(actions), actions

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "`collect_rollouts` is not supported: the agent would not count its steps for the exploration bonus. Call "
            "`learn(n, reset_num_timesteps=False)`, or collect in a loop of your own and call `add_transitions`."
        )

    def save_replay_buffer(self, path: Location) -> None:
        self._experience.sign_buffer()
        super().save_replay_buffer(path)

    def load_replay_buffer(self, path: Location, truncate_last_traj: bool = True) -> None:
        """
        Load a buffer saved by PCMLP or another off-policy algorithm. Steps that the agent has seen count only once.

        It warns of a buffer filled with ``handle_timeout_termination=False``, whose time limits look like terminations,
        and skips steps with an observation that was too large for the buffer's dtype.
        """
        buffer = logged.read_buffer(path, self._codec)
        self._bind_task()
        with self._threads(), self._recorder.all_or_nothing():
            self._recorder.add_buffer(buffer)
            self._adopt_buffer(buffer)

    def _prepare_for_parameters(self, parameters: dict[str, Any], exact_match: bool) -> dict[str, Any]:
        reshaping.reshape_for(self, parameters, exact_match)
        if former_critic := saved_critic(parameters.get("_planner")):
            self._lookahead.restore({"former_critic": former_critic})
        return super()._prepare_for_parameters(parameters, exact_match)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "_planner", "world_model", "cover", "_bonus"], []

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_exploring"]

    def _prepare_to_save(self) -> None:
        super()._prepare_to_save()
        self._copy_wrapper_statistics()

    @classmethod
    def _attributes_to_load(
        cls, data: dict[str, Any], custom_objects: dict[str, Any], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        return super()._attributes_to_load(data, custom_objects, arguments.for_pcmlp_load(data, custom_objects, kwargs))

    def _finish_loading(self, changed: set[str]) -> None:
        super()._finish_loading(changed)
        has_reward = not isinstance(self.settings.reward_fn, LostFunction)
        if changed & _SHAPE_THE_BONUS and self.world_model.is_fitted and has_reward:
            self._problems.calibrate_bonus(self.settings)
