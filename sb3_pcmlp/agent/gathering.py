"""How PCMLP comes by real steps: it takes them, proposes them, or is given them."""

import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise

from sb3_pcmlp.agent.assembly import AssembledAlgorithm, Purpose
from sb3_pcmlp.agent.rollback import undone_on_failure
from sb3_pcmlp.agent.shield import Shield, first_actions
from sb3_pcmlp.core.files import Location
from sb3_pcmlp.data import collector, datasets, logged, replay, tables
from sb3_pcmlp.data.collector import EnvStep
from sb3_pcmlp.data.columns import Columns
from sb3_pcmlp.data.experience import Origins
from sb3_pcmlp.data.front import Memory, recalled, remembered
from sb3_pcmlp.data.returns import Source
from sb3_pcmlp.data.rigs import checked_names
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.sb3.function_trials import placeholder_steps
from sb3_pcmlp.world_model import functions


class GatheringAlgorithm(AssembledAlgorithm):
    #: The steps that the cover counted last, until the model has been tested on them.
    _last_batch: Transitions | None = None
    #: Who chose the actions that the envs are taking.
    _sources: np.ndarray
    #: What the planner carried out of the last call of ``explore``, if that got no ``state``.
    _dropped_memory: Memory = None

    def _act(
        self, rows: th.Tensor, memory: Memory, episode_start: np.ndarray, noise: ActionNoise | None
    ) -> tuple[np.ndarray, Memory, np.ndarray]:
        """For whole flat observations: collection's actions in policy form, the planner's memory, and their sources."""
        settings, codec, flat = self.settings, self._codec, rows.cpu().numpy()
        fallback = functions.resolve("fallback_policy", settings.fallback_policy)
        is_warming_up = self._experience.n_seen < settings.learning_starts
        is_trained = self._n_updates > 0 and not is_warming_up
        sources = np.full(len(rows), Source.UNTRAINED)
        if fallback and not is_trained:
            actions, sources = first_actions(fallback, codec, flat), np.full(len(rows), Source.OTHER)
        elif is_warming_up:
            actions = codec.action.random(len(rows))
        else:
            actions, memory = self._planner.explore(self._encoder(rows), memory, episode_start)
        executed = collector.executed(codec, actions.cpu(), noise)
        if is_trained:
            sources[:] = np.where(self._planner.acted_for_task(memory), Source.TASK, Source.OTHER)
        if is_trained and settings.constraint_fn is not None:
            self._bind_task()
            shield = Shield(self.world_model, fallback, self._planner.actor())
            actions, is_replaced = shield(flat, th.as_tensor(executed))
            executed = actions.cpu().numpy()
            self._notes["n_hand_backs"] += int(is_replaced.sum())
        return executed, memory, sources

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        episode_start = np.asarray(self._last_episode_starts)
        rows = th.as_tensor(self._codec.obs.encode(self._raw_obs()))
        rows, memory = recalled(self._codec, rows, self._explorer_memory, episode_start)
        actions, memory, self._sources = self._act(rows, memory, episode_start, action_noise)
        self._explorer_memory = remembered(self._codec, rows, th.as_tensor(actions), memory)
        return self._codec.action.to_env(actions), actions

    def _take_step(self) -> EnvStep:
        """Step 1 of the method: run the newest policy."""
        with self._seeded(Purpose.COLLECT):
            step = self._step_env(self.learning_starts, self.action_noise)
        steps, history = step.steps, self._codec.obs.history
        if history.length and self._explorer_memory:
            ends = self._explorer_memory[-2], steps.action, steps.next_obs
            steps = steps._replace(obs=ends[0], next_obs=history.pushed(*map(th.as_tensor, ends)).numpy())
        reports = map(collector.reported_success, step.variables["infos"])
        success = np.array([np.nan if report is None else np.all(report) for report in reports], dtype=float)
        origins = Origins(step.variables["dones"].copy(), self._sources, np.arange(steps.size), success)
        self._experience.add_fresh(steps, origins)
        return step

    def _propose(self, observation: Any, state: Memory, episode_start: np.ndarray | None) -> tuple[np.ndarray, Memory]:
        self._copy_wrapper_statistics()
        front, experience = self.policy.front, self._experience
        moment = front.recall(observation, state, episode_start)
        self._trials.run(
            self.settings,
            self.world_model,
            lambda: placeholder_steps(self._codec, moment.rows.cpu().numpy()),
            skips_lost=True,
        )
        memory = moment.memory
        if episode_start is None:
            # A caller who never passes `state` on is in the middle of an episode more often than not.
            is_dropped = state is None and self._dropped_memory and len(self._dropped_memory[0]) == len(moment.rows)
            memory = self._dropped_memory if is_dropped else memory
            episode_start = np.full(len(moment.rows), memory is None)
        episode_start = np.broadcast_to(np.asarray(episode_start, dtype=bool), len(moment.rows)).copy()
        with self._seeded(Purpose.EXPLORE, experience.ledger["n_proposals"]):
            actions, memory, sources = self._act(moment.rows, memory, episode_start, self.action_noise)
        self._dropped_memory = memory if state is None else None
        experience.note_proposals(moment.rows.cpu().numpy(), sources)
        env_actions = front.env_action(actions if moment.batched else actions[0], moment.batched)
        return env_actions, front.remember(moment, env_actions, memory)

    def refresh_cover(self) -> dict[str, float]:
        """Step 2, which :class:`CoverCallback` takes: add the newest real steps to ``Σ̂ₙ``. Returns metrics."""
        if (fresh := self._experience.fresh()) is None:
            return {}
        batch, metrics = fresh[0], {}
        if not self.cover.reservoir.is_empty:
            metrics["new_uncertainty"] = float(self.cover.uncertainty(batch.obs, batch.action).mean())
        with self._counting():
            self._count(*fresh, self._experience.n_seen)
            self._experience.clear_fresh()
        self._last_batch = batch
        return metrics | {"information_gain": self.cover.information_gain()}

    @contextmanager
    def _counting(self, n_stored: int = 0) -> Iterator[None]:
        """If the block fails or is interrupted, the steps that it has counted or stored are taken back."""
        with (
            replay.unwritten_on_failure(self.replay_buffer, n_stored),
            undone_on_failure(self._experience, self.cover, self._notes, self._goal_record),
        ):
            yield

    def _count(self, steps: Transitions, origins: Origins, time: int) -> None:
        if self.settings.reward_fn is None and self.env is not None:
            self.world_model.task.check_goal_reward(self.env, steps)
        self._bind_task()
        with self._seeded(Purpose.COVER), self._threads():
            self._intake.count(steps, origins, time)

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

        :param reward: May be None if the agent has a ``reward_fn``
        :param rig: The name or number of the machine that each step came from, or one for all. With None, the rigs of
            a batched ``explore`` are told apart by their observations.
        """
        fields = {"obs": obs, "action": action, "next_obs": next_obs, "terminated": terminated, "truncated": truncated}
        self._add(fields | {"reward": reward}, rig)

    def add_dataset(self, dataset: Any, *, clip_actions: bool = False) -> None:
        """
        Add the steps of a Minari data set.

        :param clip_actions: Whether to move actions outside their bounds onto them, and not refuse them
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
        Add the steps of a pandas DataFrame. A row holds an observation, the action taken on it and the reward that
        this earned. The next row of its episode holds the next observation; after an ending, there need not be one.

        :param obs: The names of its columns, in the order of the space; for a Dict, a dict of such lists
        :param reward: May be None if the agent has a ``reward_fn``
        :param episode: Rows with the same value in this column are one episode, or one rig's. With None, all are.
        :param terminated: True where the row's action ended its episode, other than by a time limit
        :param time: Time stamps or numbers, which put the rows in order and show holes. A ``DatetimeIndex`` serves too.
        :param truncated: True where a time limit ended the episode after the row's action
        :param clip_actions: Whether to move actions outside their bounds onto them, and not refuse them
        """
        names = tables.Names(obs, action, reward, episode, terminated, truncated, time)
        self._add(tables.from_table(frame, self._codec, names, clip_actions), rig=0)

    def _add(self, fields: dict[str, Any], rig: Any) -> None:
        """Everything that can refuse the steps comes before the first change to the agent."""
        is_unpaid, rigs = fields["reward"] is None, self._experience.rigs
        if is_unpaid and self.settings.reward_fn is None:
            raise ValueError("There is no reward. Give one for each step, or give the agent a `reward_fn`.")
        if is_unpaid:
            fields["reward"] = np.zeros(np.shape(fields["terminated"]))
        log = logged.Log(self._codec, self.n_envs, **logged.as_batch(self._codec, fields))
        rig_names = None if rig is None else checked_names(rig, log.size)
        sample = log.sample()
        self._try_functions_on(sample, (steps for _, steps in log.chunks()))
        if is_unpaid:
            log.pay(self.world_model.task_rewards)
            if (n_unknown := np.sum(fields.get("lacks_outcome", 0))) and not self.world_model.is_fitted:
                warnings.warn(
                    f"`reward_fn` cannot judge the last steps of {n_unknown} episode(s), whose outcomes were not "
                    "recorded. Planning uses the model's guess, but the returns that `diagnose()` reports for the "
                    "log leave those rewards out. Name a `reward` column, or add a row with each episode's last "
                    "observation.",
                    stacklevel=3,
                )
        self.refresh_cover()
        with self._counting(log.size):
            self.cover.begin_with(sample)
            log.rigs = None if rig_names is None else rigs.numbers(rig_names)
            for raw, steps in log.chunks():
                raw = raw._replace(rig=rigs.guess(steps, raw.done) if raw.rig is None else raw.rig)
                self._count_added(steps, self._experience.continued(steps, raw.done, raw.rig))
                replay.write(self.replay_buffer, raw)

    def _try_functions_on(self, sample: Transitions, chunks: Iterable[Transitions]) -> None:
        """Counting shows every step to ``reward_fn`` and ``constraint_fn``, and either may fail on just one."""
        self._bind_task()
        self._trials.run(
            self.settings,
            self.world_model,
            lambda: sample.with_outcomes() if sample.has_outcome.any() else sample,
            skips_lost=True,
        )
        if self.settings.reward_fn is not None or self.settings.constraint_fn is not None:
            for steps in chunks:
                self.world_model.task.net_rewards(steps)

    def _count_added(self, steps: Transitions, origins: Origins) -> None:
        ledger, n_logged = self._ledger, int((origins.source == Source.LOG).sum())
        self._count(steps, origins, ledger["n_seen"] + steps.size)
        ledger["n_seen"] += steps.size
        ledger["n_logged"] += n_logged
        ledger["has_new_logs"] |= n_logged > 0

    def save_replay_buffer(self, path: Location) -> None:
        self._experience.sign_buffer()
        super().save_replay_buffer(path)

    def load_replay_buffer(self, path: Location, truncate_last_traj: bool = True) -> None:
        """Load our own buffer or another off-policy algorithm's. The cover counts the steps that are new to it."""
        buffer = logged.read_buffer(path, self._codec)
        with self._counting():
            if n_new := self._experience.n_uncounted(buffer):
                self._count_buffer(buffer, n_new)
                self._experience.mark_counted(buffer)
            self._adopt_buffer(buffer)

    def _count_buffer(self, buffer: ReplayBuffer, n_new: int) -> None:
        codec = self._codec
        sample = logged.newest_steps(buffer, codec, n_new, replay.chunk_size(codec, 1))
        self._try_functions_on(sample, logged.newest_chunks(buffer, codec, n_new))
        self.cover.begin_with(sample)
        for ages in logged.newest_ages(buffer, codec, n_new):
            self._count_added(replay.read(buffer, codec, ages), Origins.of_buffer(buffer, ages))

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_last_batch", "_sources", "_dropped_memory"]
