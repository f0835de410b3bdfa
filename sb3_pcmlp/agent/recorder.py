"""The one way by which real steps are counted, whether they come from ``learn``, from the user or from a buffer."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from sb3_pcmlp.agent.extension import Parts
from sb3_pcmlp.agent.schedule import Purpose
from sb3_pcmlp.core.snapshots import Stateful, undone_on_failure
from sb3_pcmlp.data import replay
from sb3_pcmlp.data.experience import Origins
from sb3_pcmlp.data.transitions import Transitions


class StepRecorder(Stateful):
    """Screens real steps, and adds them to the cover and to the record of episodes."""

    def __init__(self, parts: Parts) -> None:
        self.parts, self._experience, self._cover = parts, parts.experience, parts.cover
        #: The steps of the last :meth:`add_collected`, until the world model has been fitted on them.
        self.last_batch: Transitions | None = None

    @contextmanager
    def all_or_nothing(self, n_stored: int = 0) -> Iterator[None]:
        """If the block fails or is interrupted, what it has counted is taken back, and so are ``n_stored`` steps."""
        with (
            replay.unwritten_on_failure(self._experience.buffer, n_stored),
            undone_on_failure(self, self._experience, self._cover),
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

    def add(self, steps: Transitions, origins: Origins) -> None:
        """Count steps that came from outside ``learn``."""
        self._count(steps, origins, self._experience.n_seen + steps.size)
        self._experience.count_added(origins)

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
        for ages in replay.newest_ages(buffer, codec, experience.n_seen):
            steps = replay.read(buffer, codec, ages).kept(experience.is_current(ages))
            if experience.glitches.is_unsure:
                experience.glitches.observe(steps, n_steps, steps)
            if (sound := steps.kept(experience.glitches.is_sound(steps))).size:
                self._cover.add(sound)
            n_steps += steps.size
        self._clean_cover(is_suspect=False)
        experience.start_over(n_steps if needs_refit else experience.n_unfitted)

    def _count(self, steps: Transitions, origins: Origins, time: int) -> None:
        """:param time: The agent's count of real steps, with these"""
        experience, task = self._experience, self.parts.world_model.task
        with self.parts.schedule.seeded(Purpose.COVER, experience.n_seen):
            rewards, paid = task.net_rewards(steps), task.rewards(steps)
            self._cover.add(steps)
        shown, was_unsure = steps, experience.glitches.is_unsure
        if steps.lacks_outcome.any():
            # A step with no outcome repeats its observation, so a bad reading would seem to last for two steps.
            shown = steps.with_stand_ins(np.median(steps.obs, axis=0))
        experience.glitches.observe(shown, time - steps.size, self._cover.reservoir.view()[0])
        is_sound = experience.glitches.is_sound(steps)
        is_counted = is_sound & np.isfinite(paid)
        experience.returns.step_rewards.add(paid[is_counted], origins.source[is_counted])
        rewards = np.where(is_sound, np.nan_to_num(rewards, posinf=0, neginf=0), 0.0)
        experience.count_episodes(steps, rewards, origins, time)
        self._clean_cover(is_suspect=was_unsure or not is_sound.all())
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
            if not self.parts.world_model.is_fitted:
                self._cover.rescale()
