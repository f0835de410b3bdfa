"""Putting a plant's steps aside when it changes, and taking them back when it returns."""

import itertools
import math
from collections.abc import Callable
from typing import TypedDict

import numpy as np
import torch as th

from sb3_pcmlp.agent.extension import Columns, Extension
from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.data.experience import reservoir_ages
from sb3_pcmlp.data.reservoir import thin
from sb3_pcmlp.data.transitions import Transitions, rare_outcome_weights
from sb3_pcmlp.diagnosis.report import Remarks
from sb3_pcmlp.extensions.plants.change import errors_on_familiar, match_former_plant
from sb3_pcmlp.sb3.settings import PcmlpSettings

# Each takes as much room in the agent's zip as the cover and the model do. Earlier plants are forgotten.
_MOST_REMEMBERED = 3
_MOST_TESTED, _BATCHES_REMEMBERED = 2000, 5
# After a change, old steps are kept to this share of the new ones: enough to remember a rare reward.
_OLD_SHARE = 0.1


class FormerPlant(TypedDict):
    """What it takes to recognise a plant again, and to count its steps in the cover again."""

    #: The fields of its ``Transitions``, and how many real steps each stands for.
    steps: tuple[np.ndarray, ...]
    weights: np.ndarray
    #: The world model's state dict from before the change.
    model: dict[str, np.ndarray]
    #: The plant cannot be back while that model's typical error on new steps is above this.
    most_error: float


class PlantChanges(Extension):
    """The versions of the plant are numbered from 0. Times are counts of real steps."""

    saved = "timeline", "former", "familiar_errors", "changes", "tested_at"
    of_networks = "former", "familiar_errors"

    def __init__(self) -> None:
        #: For each change that was followed: its time, and the number of the plant after it.
        self.timeline = [(0, 0)]
        self.tested_at = 0
        self.former: dict[int, FormerPlant] = {}
        #: For the last few batches, the model's typical error on steps that were like earlier ones.
        self.familiar_errors: list[float] = []
        #: For each change to report: the time, the error before and after, and whether old steps were put aside.
        self.changes: list[tuple[int, float, float, bool]] = []

    @classmethod
    def for_agent(cls, settings: PcmlpSettings, codec: Codec, policy_class: type) -> Extension | None:
        return None if settings.is_tabular else cls()

    def columns(self, columns: Columns, proceed: Callable[[Columns], Columns]) -> Columns:
        """A change has to be known before the steps are searched for a history that would explain it."""
        experience, is_due = self.parts.experience, self.tested_at < self.parts.experience.n_seen
        new = experience.newest(min(experience.n_unfitted, _MOST_TESTED) * is_due)
        self.tested_at = experience.n_seen
        if self.parts.world_model.is_fitted and new.size:
            # The steps come one env after another. Put them in the order of time.
            places = np.arange(new.size) % math.ceil(new.size / experience.buffer.n_envs)
            if not self._find_former(new := new.take(np.argsort(places, kind="stable"))):
                self._find_change(new)
        return proceed(columns)

    def _find_former(self, new: Transitions) -> bool:
        for number, plant in reversed(self.former.items()):
            model = self.parts.world_model.copied()
            model.load_state_dict({key: th.as_tensor(array) for key, array in plant["model"].items()})
            if back := match_former_plant(model, self.parts.world_model, new, plant["most_error"]):
                errors = max(self.familiar_errors, default=back.of_former_model), back.of_current_model
                self._switch(self._note(new.size, back.unchanged_share, errors), plant["most_error"], number)
                self.familiar_errors = [back.of_former_model]
                if number == 0:
                    # All is as it was at first, so there is nothing to report.
                    self.changes = []
                return True
        return False

    def _find_change(self, new: Transitions) -> None:
        held, weights = self.parts.experience.reservoir.view()
        old = held.kept(reservoir_ages(weights) >= self.parts.experience.n_unfitted)
        if (familiar := errors_on_familiar(self.parts.world_model, new, old)) is None:
            return
        if not familiar.is_change(self.familiar_errors):
            self.familiar_errors = [*self.familiar_errors, familiar.on_new][-_BATCHES_REMEMBERED:]
            return
        before = max(self.familiar_errors)
        n_since = self._note(new.size, familiar.unchanged_share, (before, familiar.on_new))
        if self.parts.settings.follow_changes:
            self._switch(n_since, familiar.midpoint(before), None)

    def _note(self, n_tested: int, unchanged_share: float, errors: tuple[float, float]) -> int:
        """Return the number of real steps since the change."""
        experience, n_before = self.parts.experience, round(unchanged_share * n_tested)
        n_since = n_tested - n_before if n_before else experience.n_unfitted
        self.changes.append((experience.n_seen - n_since, *errors, self.parts.settings.follow_changes))
        self.familiar_errors = []
        self.parts.monitor.forget_returns()
        return n_since

    def _switch(self, n_since: int, most_error: float, number: int | None) -> None:
        """
        Put the steps before a change aside, so that their places count as unexplored.

        :param number: That of the former plant whose steps come back; None for a new one
        """
        experience, cover = self.parts.experience, self.parts.cover
        steps, weights = cover.reservoir.read()
        is_old = reservoir_ages(weights) >= n_since
        old, new = steps.kept(is_old), steps.kept(~is_old)
        if number is not None:
            back = self.former.pop(number)
            cover.keep(Transitions(*back["steps"]), back["weights"])
            cover.add(new, weights[~is_old])
        elif (n_kept := max(int(_OLD_SHARE * n_since), 1)) < old.size:
            rows = np.append(thin(1 / old.size + rare_outcome_weights(old), n_kept)[0], np.flatnonzero(~is_old))
            cover.keep(steps.take(rows), np.where(is_old, 1.0, weights)[rows])
        model = {key: tensor.cpu().numpy().copy() for key, tensor in self.parts.world_model.state_dict().items()}
        left = FormerPlant(steps=old.arrays(), weights=weights[is_old], model=model, most_error=most_error)
        self.former = dict([*self.former.items(), (self.timeline[-1][1], left)][-_MOST_REMEMBERED:])
        self.timeline.append((experience.n_seen - n_since, len(self.timeline) if number is None else number))
        periods = itertools.pairwise(self.timeline)
        experience.set_aside = [(start, stop) for (start, of), (stop, _) in periods if of != self.timeline[-1][1]]
        experience.returns.forget()

    def report(self, remarks: Remarks, proceed: Callable[[Remarks], Remarks]) -> Remarks:
        for time, before, after, adapts in self.changes[-1:]:
            remedy = "Older steps are set aside until the change reverses" if adapts else "Train a new agent"
            remarks.add_finding(
                "plant_changed",
                f"The env's dynamics seem to have changed at about step {time}: the model's error on familiar states "
                f"rose from {before:.2g} to {after:.2g} times the typical change of state in one step. {remedy}. "
                "If the env was not meant to change, check it.",
            )
        return proceed(remarks)
