"""When the agent trains, and how much training an iteration gets."""

import math

from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from sb3_pcmlp.core.snapshots import Stateful
from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.sb3.settings import FEW_STEPS, PcmlpSettings
from sb3_pcmlp.world_model.model import MAX_FITS_AT_ONCE


class TrainingSchedule(Stateful):
    """Unless the user has fixed the training of an iteration, it is in proportion to the new real steps."""

    saved = "n_updates", "batch_progress"

    def __init__(self) -> None:
        self.n_updates = 0
        #: The real steps, or episodes, collected towards the next update.
        self.batch_progress = 0

    def advance(self, settings: PcmlpSettings, n_steps: int, n_episodes: int, *, is_last: bool) -> bool:
        """
        Count real steps and the episodes that they ended, and return whether the iteration's batch is complete.

        :param is_last: Whether ``learn`` has now taken all its steps, which completes any batch
        """
        size, advance = settings.steps_per_iteration, n_steps
        if settings.train_freq is not None and settings.train_freq.unit == TrainFrequencyUnit.EPISODE:
            size, advance = settings.train_freq.frequency, n_episodes
        self.batch_progress += advance
        if self.batch_progress < size and not is_last:
            return False
        # Several envs overshoot K. Carrying the excess keeps the number of updates the same as with one.
        self.batch_progress = self.batch_progress % size if self.batch_progress >= size else 0
        return True

    def is_due(self, settings: PcmlpSettings, experience: Experience) -> bool:
        """Whether the warm-up is over, and there are enough new steps to be worth an update."""
        waits = _is_proportional(settings) and self.n_updates and experience.n_unfitted < FEW_STEPS
        return experience.n_seen > settings.learning_starts and not waits

    def effort(self, settings: PcmlpSettings, n_new: int) -> float:
        """The training for ``n_new`` new real steps, as a multiple of that of a usual iteration."""
        if not (_is_proportional(settings) and n_new):
            return 1.0
        return min(max(n_new / settings.effort_steps, 0.0 if self.n_updates else 1.0), MAX_FITS_AT_ONCE)

    def gradient_steps(self, settings: PcmlpSettings, n_new: int, usual: int) -> int:
        """The world model's for ``n_new`` new real steps, given those of a usual iteration."""
        if usual < 0:
            usual = min(n_new, settings.steps_per_iteration)
        if _is_proportional(settings):
            return math.ceil(usual * self.effort(settings, n_new))
        return usual * min(max(n_new // settings.steps_per_iteration, 1), MAX_FITS_AT_ONCE)

    def count_update(self) -> None:
        self.n_updates += 1


def _is_proportional(settings: PcmlpSettings) -> bool:
    return bool(settings.effort_steps) and "gradient_steps" not in settings.given
