"""The one way by which real steps are counted, whoever took them."""

import numpy as np

from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.data import logged, replay
from sb3_pcmlp.data.experience import Experience, Origins, reservoir_ages
from sb3_pcmlp.data.front import Memory
from sb3_pcmlp.data.glitches import FEWEST_STEPS
from sb3_pcmlp.data.reservoir import thin
from sb3_pcmlp.data.transitions import Transitions, surprise
from sb3_pcmlp.diagnosis.notes import Notes
from sb3_pcmlp.world_model.model import WorldModel

# After a change of the plant, old steps are kept to this share of the new ones: enough to remember a rare reward.
_OLD_SHARE = 0.1


class Intake:
    def __init__(self, experience: Experience, cover: Cover, world_model: WorldModel, notes: Notes) -> None:
        self.experience, self.cover, self.world_model, self.notes = experience, cover, world_model, notes

    def count(self, steps: Transitions, origins: Origins, time: int) -> None:
        """
        Add steps to the cover and to the record of episodes, and screen them.

        :param time: The agent's count of real steps, with these
        """
        experience, task = self.experience, self.world_model.task
        # The user's functions come first, so that nothing has changed if one raises.
        rewards, n_violations = task.net_rewards(steps), int(task.is_forbidden(steps).sum())
        self.cover.add(steps)
        shown = steps
        if steps.lacks_outcome.any():
            # A bad reading that is its own stand-in would seem to have lasted for two steps.
            shown = steps.with_stand_ins(np.median(steps.obs, axis=0))
        experience.glitches.observe(shown, time - steps.size, self.cover.reservoir.view()[0])
        is_sound = experience.glitches.is_sound(steps)
        rewards = np.where(is_sound, np.nan_to_num(rewards, posinf=0, neginf=0), 0.0)
        experience.count_episodes(steps, rewards, origins, time)
        self._clean_cover(is_suspect=not is_sound.all() or time - steps.size < FEWEST_STEPS)
        self.notes["n_violations"] += n_violations
        experience.ledger["n_unfitted"] += steps.size

    def recount(self) -> None:
        """Fill a new cover from replay."""
        experience = self.experience
        buffer, codec, ledger = experience.buffer, experience.codec, experience.ledger
        ledger["n_unfitted"] = min(replay.count(buffer), experience.n_seen - ledger["changed_at"])
        for steps in logged.newest_chunks(buffer, codec, ledger["n_unfitted"]):
            self.cover.add(steps.kept(experience.glitches.is_sound(steps)))
        self._clean_cover(is_suspect=False)
        experience.rigs.renew_tails(buffer)
        experience.returns.forget(keeps_baseline=True)

    def memory_of_newest(self, n_envs: int) -> Memory:
        """What collection would carry from each env's newest step, if it carries a history."""
        newest = replay.newest(self.experience.buffer, self.experience.codec, 1)
        return (
            (newest.obs, newest.action) if self.experience.codec.obs.history.length and newest.size == n_envs else None
        )

    def put_aside(self, n_new: int) -> None:
        """All but the newest ``n_new`` steps are of a plant that is no more. Their places count as unexplored again."""
        experience = self.experience
        steps, weights = self.cover.reservoir.read()
        is_old = reservoir_ages(weights) >= n_new
        if (n_kept := max(int(_OLD_SHARE * n_new), 1)) < is_old.sum():
            old = steps.kept(is_old)
            rows = np.append(thin(1 / old.size + surprise(old), n_kept)[0], np.flatnonzero(~is_old))
            self.cover.keep(steps.take(rows), np.where(is_old, 1.0, weights)[rows])
        experience.ledger["changed_at"] = experience.n_seen - n_new
        experience.returns.forget()

    def _clean_cover(self, *, is_suspect: bool) -> None:
        """Take back what has turned out to be a bad reading, or a clock's termination."""
        experience, reservoir = self.experience, self.cover.reservoir
        held, weights = reservoir.view()
        # Where an ending is known only by the observation before it, the other steps must be judged by theirs too.
        experience.clock.judge(held._replace(next_obs=held.obs) if held.lacks_outcome.any() else held)
        relabelled = experience.clock.relabelled(held)
        is_sound = experience.glitches.is_sound(held) if is_suspect else np.ones(held.size, dtype=bool)
        if is_sound.any() and (relabelled is not held or not is_sound.all()):
            self.cover.keep(relabelled.take(np.flatnonzero(is_sound)), weights[is_sound])
            reservoir.keep_episode_starts(experience.glitches.is_sound_start(reservoir.read_episode_starts()))
            if not self.world_model.is_fitted:
                self.cover.rescale()
