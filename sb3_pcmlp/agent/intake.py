"""The one way by which real steps are counted, whoever took them."""

import numpy as np

from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.data import logged, replay
from sb3_pcmlp.data.experience import Experience, Origins, reservoir_ages
from sb3_pcmlp.data.front import Memory
from sb3_pcmlp.data.glitches import FEWEST_STEPS
from sb3_pcmlp.data.plants import FormerPlant
from sb3_pcmlp.data.reservoir import thin
from sb3_pcmlp.data.transitions import Transitions, surprise
from sb3_pcmlp.diagnosis.notes import Notes
from sb3_pcmlp.diagnosis.watch import PlantChange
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
        ledger["n_unfitted"] = 0
        for ages in logged.newest_ages(buffer, codec, experience.n_seen):
            steps = replay.read(buffer, codec, ages).kept(experience.is_current(ages))
            if (sound := steps.kept(experience.glitches.is_sound(steps))).size:
                self.cover.add(sound)
            ledger["n_unfitted"] += steps.size
        # Their models do not fit the new shapes.
        experience.plants.former.clear()
        self._clean_cover(is_suspect=False)
        experience.rigs.renew_tails(buffer)
        experience.returns.forget(keeps_baseline=True)

    def memory_of_newest(self, n_envs: int) -> Memory:
        """What collection would carry from each env's newest step, if it carries a history."""
        newest = replay.newest(self.experience.buffer, self.experience.codec, 1)
        return (
            (newest.obs, newest.action) if self.experience.codec.obs.history.length and newest.size == n_envs else None
        )

    def switch_plant(self, change: PlantChange) -> None:
        """Put the steps before a change aside, so that their places count as unexplored. A former plant's come back."""
        experience, plants = self.experience, self.experience.plants
        steps, weights = self.cover.reservoir.read()
        is_old = reservoir_ages(weights) >= change.n_steps_since
        old, new = steps.kept(is_old), steps.kept(~is_old)
        if change.former_plant is not None:
            back = plants.former[change.former_plant]
            self.cover.keep(Transitions(*back["steps"]), back["weights"])
            self.cover.add(new, weights[~is_old])
        elif (n_kept := max(int(_OLD_SHARE * change.n_steps_since), 1)) < old.size:
            rows = np.append(thin(1 / old.size + surprise(old), n_kept)[0], np.flatnonzero(~is_old))
            self.cover.keep(steps.take(rows), np.where(is_old, 1.0, weights)[rows])
        model = {key: tensor.cpu().numpy().copy() for key, tensor in self.world_model.state_dict().items()}
        left = FormerPlant(steps=old.arrays(), weights=weights[is_old], model=model, most_error=change.most_error)
        plants.switch(experience.n_seen - change.n_steps_since, left, change.former_plant)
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
