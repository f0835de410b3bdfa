"""How far training has come, and what follows from that: when to train, how much, and on which random numbers."""

import math
from contextlib import AbstractContextManager
from enum import IntEnum

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from sb3_pcmlp.core.randomness import seeded
from sb3_pcmlp.core.snapshots import Stateful
from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.sb3.settings import FEW_STEPS, PcmlpSettings
from sb3_pcmlp.world_model.model import MAX_FITS_AT_ONCE, WorldModel

# The first update waits for this many random steps for each dimension of the action, within these bounds. A policy
# that is planned on fewer often ends in a corner, or on its back, where its own steps then teach nothing.
_RANDOM_STEPS_PER_DIMENSION, _FEWEST_RANDOM_STEPS, _MOST_RANDOM_STEPS = 250, 500, 2000
# Once learning has settled, an update waits for this share of the real steps since the return last rose. It is
# small, because a level return may be a poor habit that more planning would break.
_WAITING_SHARE = 0.05
# The model needs a fit if it errs more on new steps than on fitted ones: by this factor, plus this share of a change.
_ERROR_FACTOR, _ERROR_MARGIN = 1.1, 0.02
_COMPARED_STEPS = 1000


class Purpose(IntEnum):
    """Keeps apart the random streams that start at the same point of training."""

    COLLECT, COVER, TRAIN, MODEL_ENV, PLAN, DIAGNOSE, EXPLORE = range(7)


class TrainingSchedule(Stateful):
    """Unless the user has fixed the training of an iteration, it is in proportion to the new real steps."""

    saved = "n_updates", "batch_progress", "n_skipped", "is_planned", "seed"

    def __init__(self) -> None:
        self.device = th.device("cpu")
        self.seed: int | None = None
        #: Whether ``plan`` has been called.
        self.is_planned = False
        self.n_updates = 0
        #: The real steps, or episodes, collected towards the next update.
        self.batch_progress = 0
        #: The real steps since the last update whose own update was skipped.
        self.n_skipped = 0

    def set_seed(self, seed: int | None) -> None:
        """With None, the seed stays as it is, or is drawn if there is none yet."""
        if seed is not None or self.seed is None:
            self.seed = int(np.random.randint(2**31)) if seed is None else seed

    def seeded(self, purpose: Purpose, n_seen: int, *more: int) -> AbstractContextManager[None]:
        """
        Seed the global generators for the block. ``n_seen`` is the number of real steps so far.

        So a resumed run goes on as if it had not stopped, and evaluating does not change training.
        """
        return seeded(self.device, self.seed or 0, n_seen, self.n_updates, purpose, *more)

    def has_task(self, settings: PcmlpSettings) -> bool:
        return self.is_planned or not settings.reward_free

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

    def is_warming_up(self, settings: PcmlpSettings, experience: Experience, world_model: WorldModel) -> bool:
        """Whether actions are still random: for ``learning_starts`` steps, or by default until the first update."""
        if "learning_starts" in settings.given or world_model.is_fitted or not _chooses_when(settings):
            return experience.n_seen < settings.learning_starts
        action = experience.codec.action
        n_steps = _RANDOM_STEPS_PER_DIMENSION * (action.size if action.is_continuous else 1)
        return experience.n_seen < min(max(n_steps, _FEWEST_RANDOM_STEPS), _MOST_RANDOM_STEPS)

    def skips(self, settings: PcmlpSettings, experience: Experience, world_model: WorldModel) -> bool:
        """Whether to leave out an update that is due: at the very start, and once learning has settled."""
        if not _chooses_when(settings):
            return False
        if not world_model.is_fitted:
            return self.is_warming_up(settings, experience, world_model)
        progress, n_new = experience.returns.progress(), experience.n_unfitted
        if not (progress and progress.has_gained and not progress.has_setback):
            return False
        if n_new >= _WAITING_SHARE * (experience.n_seen - progress.rise_time) or _mispredicts(world_model, experience):
            return False
        self.n_skipped = n_new
        return True

    def effort(self, settings: PcmlpSettings, n_new: int) -> float:
        """The training for ``n_new`` new real steps, as a multiple of that of a usual iteration."""
        if not (_is_proportional(settings) and n_new):
            return settings.effort
        n_iterations = (n_new - self.n_skipped or settings.effort_steps) / settings.effort_steps
        return settings.effort * min(max(n_iterations, 0.0 if self.n_updates else 1.0), MAX_FITS_AT_ONCE)

    def gradient_steps(self, settings: PcmlpSettings, n_new: int, usual: int) -> int:
        """The world model's for ``n_new`` new real steps, given those of a usual iteration."""
        if usual < 0:
            usual = min(n_new, settings.steps_per_iteration)
        if not _is_proportional(settings):
            usual *= min(max(n_new // settings.steps_per_iteration, 1), MAX_FITS_AT_ONCE)
        return math.ceil(usual * self.effort(settings, n_new))

    def count_update(self) -> None:
        self.n_updates += 1
        self.n_skipped = 0


def _is_proportional(settings: PcmlpSettings) -> bool:
    return bool(settings.effort_steps) and "gradient_steps" not in settings.given


def _chooses_when(settings: PcmlpSettings) -> bool:
    """Whether the user has left the timing of updates to the agent."""
    return _is_proportional(settings) and not {"steps_per_iteration", "train_freq"} & settings.given


def _mispredicts(world_model: WorldModel, experience: Experience) -> bool:
    """Whether it predicts the states or the rewards of new steps clearly worse than those that it was fitted on."""
    new, held = experience.newest(min(experience.n_unfitted, _COMPARED_STEPS)), experience.reservoir.view()[0]
    old = held.take(np.linspace(0, max(held.size - experience.n_unfitted, 1) - 1, _COMPARED_STEPS, dtype=int))
    if not new.with_outcomes().size:
        return True
    now, before = (world_model.errors(steps.with_outcomes()) for steps in (new, old))
    units = {"dynamics_error": 1.0, "reward_error": float(old.reward.std())}
    return any(now[key] > _ERROR_FACTOR * before[key] + _ERROR_MARGIN * unit for key, unit in units.items())
