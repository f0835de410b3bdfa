"""The one way by which real steps are counted, whether they come from ``learn``, from the user or from a buffer."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_pcmlp.agent.extension import Extension
from sb3_pcmlp.agent.rollback import undone_on_failure
from sb3_pcmlp.agent.streams import Purpose, RandomStreams
from sb3_pcmlp.agent.task_setup import TaskSetup
from sb3_pcmlp.core.snapshots import Stateful
from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.data import logged, replay
from sb3_pcmlp.data.experience import Experience, Origins, reservoir_ages
from sb3_pcmlp.data.glitches import FEWEST_STEPS
from sb3_pcmlp.data.plants import FormerPlant, PlantChange
from sb3_pcmlp.data.reservoir import thin
from sb3_pcmlp.data.rigs import checked_names
from sb3_pcmlp.data.transitions import Transitions, rare_outcome_weights
from sb3_pcmlp.world_model.model import WorldModel

# After a change of the plant, old steps are kept to this share of the new ones: enough to remember a rare reward.
_OLD_SHARE = 0.1


class CheckedLog(NamedTuple):
    """Steps from the user that have passed every check, and are ready to be added."""

    log: logged.Log
    sample: Transitions
    #: As from :func:`checked_names`; None if the user named no rigs.
    rig_names: tuple[list[str], np.ndarray] | None


class StepRecorder(Stateful):
    """Screens real steps, and adds them to the cover and to the record of episodes."""

    def __init__(
        self,
        experience: Experience,
        cover: Cover,
        world_model: WorldModel,
        task_setup: TaskSetup,
        streams: RandomStreams,
        extensions: Extension,
    ) -> None:
        self._experience, self._cover, self._world_model = experience, cover, world_model
        self._task_setup, self._streams, self._extensions = task_setup, streams, extensions
        #: The steps of the last :meth:`add_collected`, until the world model has been fitted on them.
        self.last_batch: Transitions | None = None

    @contextmanager
    def all_or_nothing(self, n_stored: int = 0) -> Iterator[None]:
        """If the block fails or is interrupted, what it has counted is taken back, and so are ``n_stored`` steps."""
        with (
            replay.unwritten_on_failure(self._experience.buffer, n_stored),
            undone_on_failure(self, self._experience, self._cover, self._task_setup, self._extensions),
        ):
            yield

    def add_collected(self) -> dict[str, float]:
        """Count the steps that ``learn`` has taken since the last call, and return the cover's metrics."""
        experience, cover, metrics = self._experience, self._cover, {}
        steps, origins = experience.pending_steps()
        if not cover.reservoir.is_empty:
            metrics["new_uncertainty"] = float(cover.uncertainty(steps.obs, steps.action).mean())
        with self.all_or_nothing():
            self._count(steps, origins, experience.n_seen)
            experience.clear_pending()
        self.last_batch = steps
        return metrics | {"information_gain": cover.information_gain()}

    def check_log(self, fields: dict[str, Any], rig: Any, n_envs: int) -> CheckedLog:
        """Do everything that can refuse the user's steps, and change nothing."""
        codec, is_unpaid = self._experience.codec, fields["reward"] is None
        if is_unpaid and not self._task_setup.has_reward_fn:
            raise ValueError("There is no reward. Give one for each step, or give the agent a `reward_fn`.")
        if is_unpaid:
            fields = fields | {"reward": np.zeros(np.shape(fields["terminated"]))}
        log = logged.Log(codec, n_envs, **logged.as_batch(codec, fields))
        rig_names = None if rig is None else checked_names(rig, log.size)
        sample = log.sample()
        self._task_setup.try_on(sample, (steps for _, steps in log.chunks()))
        if is_unpaid:
            log.pay(self._world_model.task_rewards)
            if (n_unknown := np.sum(fields.get("lacks_outcome", 0))) and not self._world_model.is_fitted:
                _warn_of_unknown_rewards(n_unknown)
        return CheckedLog(log, sample, rig_names)

    def add_log(self, checked: CheckedLog) -> None:
        """Count the user's steps, and store them in replay."""
        (log, sample, rig_names), experience = checked, self._experience
        with self.all_or_nothing(log.size):
            self._cover.begin_with(sample)
            log.rigs = None if rig_names is None else experience.rigs.numbers(rig_names)
            for raw, steps in log.chunks():
                raw = raw._replace(rig=experience.rigs.guess(steps, raw.done) if raw.rig is None else raw.rig)
                self._count_added(steps, experience.continued(steps, raw.done, raw.rig))
                replay.write(experience.buffer, raw)

    def add_buffer(self, buffer: ReplayBuffer) -> None:
        """Count those steps of a loaded replay buffer that are new to the agent."""
        experience, codec = self._experience, self._experience.codec
        if not (n_new := experience.n_uncounted(buffer)):
            return
        sample = logged.newest_steps(buffer, codec, n_new, replay.chunk_size(codec, 1))
        self._task_setup.try_on(sample, logged.newest_chunks(buffer, codec, n_new))
        self._cover.begin_with(sample)
        for ages in logged.newest_ages(buffer, codec, n_new):
            self._count_added(replay.read(buffer, codec, ages), Origins.of_buffer(buffer, ages))
        experience.mark_counted(buffer)

    def mark_fitted(self) -> None:
        self.last_batch = None
        self._experience.mark_fitted()

    def recount(self, *, needs_refit: bool) -> None:
        """
        Fill a new cover from replay.

        :param needs_refit: Whether the world model is untrained, so that all the steps are new to it
        """
        experience, n_steps = self._experience, 0
        buffer, codec = experience.buffer, experience.codec
        for ages in logged.newest_ages(buffer, codec, experience.n_seen):
            steps = replay.read(buffer, codec, ages).kept(experience.is_current(ages))
            if (sound := steps.kept(experience.glitches.is_sound(steps))).size:
                self._cover.add(sound)
            n_steps += steps.size
        self._clean_cover(is_suspect=False)
        experience.start_over(n_steps if needs_refit else experience.n_unfitted)

    def switch_plant(self, change: PlantChange) -> None:
        """Put the steps before a change aside, so that their places count as unexplored. A former plant's come back."""
        experience, plants = self._experience, self._experience.plants
        steps, weights = self._cover.reservoir.read()
        is_old = reservoir_ages(weights) >= change.n_steps_since
        old, new = steps.kept(is_old), steps.kept(~is_old)
        if change.former_plant is not None:
            back = plants.former[change.former_plant]
            self._cover.keep(Transitions(*back["steps"]), back["weights"])
            self._cover.add(new, weights[~is_old])
        elif (n_kept := max(int(_OLD_SHARE * change.n_steps_since), 1)) < old.size:
            rows = np.append(thin(1 / old.size + rare_outcome_weights(old), n_kept)[0], np.flatnonzero(~is_old))
            self._cover.keep(steps.take(rows), np.where(is_old, 1.0, weights)[rows])
        model = {key: tensor.cpu().numpy().copy() for key, tensor in self._world_model.state_dict().items()}
        left = FormerPlant(steps=old.arrays(), weights=weights[is_old], model=model, most_error=change.most_error)
        plants.switch(experience.n_seen - change.n_steps_since, left, change.former_plant)
        experience.returns.forget()

    def _count_added(self, steps: Transitions, origins: Origins) -> None:
        self._count(steps, origins, self._experience.n_seen + steps.size)
        self._experience.count_added(origins)

    def _count(self, steps: Transitions, origins: Origins, time: int) -> None:
        """:param time: The agent's count of real steps, with these"""
        self._extensions.observe(steps)
        with self._streams.seeded(Purpose.COVER, self._experience.n_seen):
            self._screen_and_add(steps, origins, time)

    def _screen_and_add(self, steps: Transitions, origins: Origins, time: int) -> None:
        experience, task = self._experience, self._world_model.task
        # The user's functions come first, so that nothing has changed if one raises.
        rewards, paid = task.net_rewards(steps), task.rewards(steps)
        self._cover.add(steps)
        shown = steps
        if steps.lacks_outcome.any():
            # A step with no outcome repeats its observation, so a bad reading would seem to last for two steps.
            shown = steps.with_stand_ins(np.median(steps.obs, axis=0))
        experience.glitches.observe(shown, time - steps.size, self._cover.reservoir.view()[0])
        is_sound = experience.glitches.is_sound(steps)
        is_counted = is_sound & np.isfinite(paid)
        experience.returns.step_rewards.add(paid[is_counted], origins.source[is_counted])
        rewards = np.where(is_sound, np.nan_to_num(rewards, posinf=0, neginf=0), 0.0)
        experience.count_episodes(steps, rewards, origins, time)
        self._clean_cover(is_suspect=not is_sound.all() or time - steps.size < FEWEST_STEPS)
        experience.mark_unfitted(steps.size)

    def _clean_cover(self, *, is_suspect: bool) -> None:
        """Remove steps that have turned out to hold bad readings, and terminations that were really a time limit."""
        experience, reservoir = self._experience, self._cover.reservoir
        held, weights = reservoir.view()
        # Where an ending is known only by the observation before it, the other steps must be judged by theirs too.
        experience.clock.judge(held._replace(next_obs=held.obs) if held.lacks_outcome.any() else held)
        relabelled = experience.clock.relabelled(held)
        is_sound = experience.glitches.is_sound(held) if is_suspect else np.ones(held.size, dtype=bool)
        if is_sound.any() and (relabelled is not held or not is_sound.all()):
            self._cover.keep(relabelled.take(np.flatnonzero(is_sound)), weights[is_sound])
            reservoir.keep_episode_starts(experience.glitches.is_sound_start(reservoir.read_episode_starts()))
            if not self._world_model.is_fitted:
                self._cover.rescale()


def _warn_of_unknown_rewards(n_episodes: int) -> None:
    warnings.warn(
        f"`reward_fn` cannot be computed on the last steps of {n_episodes} episode(s), which have no next observation. "
        "Planning uses the model's guess, but the returns that `diagnose()` reports for the log leave those rewards "
        "out. Name a `reward` column, or add a row with each episode's last observation.",
        stacklevel=5,
    )
