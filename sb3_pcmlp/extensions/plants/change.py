"""Noticing that the plant has changed: the model is suddenly wrong where it has been right."""

import math
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.world_model.model import WorldModel

# A step is familiar if an old one started within this distance: a root mean square over the columns, in their scales.
_NEAR = 0.3
_FEWEST_FAMILIAR = 30
_MOST_COMPARED = 8192
# The typical error on familiar steps has to be this many times that of any recent batch and that on the old steps
# beside them, and the model's own doubt, and this share of a typical change.
_JUMP, _LEAST_ERROR = 3.0, 0.05
# The quantile that counts as typical. A new regime, such as a first contact, spoils fewer steps than a change does.
_TYPICAL = 0.35
# The model of a former plant must have this many times less error than the current one, for that plant to be back.
_CLEARLY_BETTER = 2.0


class FamiliarErrors(NamedTuple):
    """
    The model's errors on new steps that are like old ones, in units of a typical change of state.

    ``on_new`` is exceeded by most of those new steps, and ``on_old`` is the mean on the old ones nearest to them.
    """

    on_new: float
    on_old: float
    #: What the model's doubt exceeds on most new steps. Where it is high, they only look familiar.
    doubt: float
    #: The share of the new steps that came before the errors rose.
    unchanged_share: float

    def is_change(self, earlier: list[float]) -> bool:
        """:param earlier: ``on_new`` of the last few batches"""
        return bool(earlier) and self.on_new > max(_JUMP * max(*earlier, self.on_old, self.doubt), _LEAST_ERROR)

    def midpoint(self, before: float) -> float:
        """The geometric mean of the errors before and after a change. The lowest ones all count as equally good."""
        return math.sqrt(max(before, _LEAST_ERROR / _JUMP) * self.on_new)


@th.no_grad()
def errors_on_familiar(world_model: WorldModel, new: Transitions, old: Transitions) -> FamiliarErrors | None:
    """
    None if too few of the ``new`` steps are familiar.

    :param new: In the order of time. The model has been fitted on ``old``, and not on these.
    """
    is_used, new, old = world_model.change_scale > 0, new.with_outcomes(), old.with_outcomes()
    if not (is_used.any() and old.size and new.size >= _FEWEST_FAMILIAR):
        return None
    old = old.take(np.arange(max(old.size - _MOST_COMPARED, 0), old.size))
    # With discrete actions, another one is another step.
    weight = 0.0 if world_model.codec.action.is_continuous else float(is_used.sum())
    inputs = (world_model.scaler(steps.obs)[:, is_used] for steps in (new, old))
    actions = (weight * th.as_tensor(steps.action, device=is_used.device) for steps in (new, old))
    new_points, old_points = (th.cat(pair, dim=1) for pair in zip(inputs, actions, strict=True))
    distances, nearest = th.cdist(new_points, old_points).min(dim=1)
    (rows,) = np.nonzero((distances <= _NEAR * is_used.sum().sqrt()).cpu().numpy())
    # A long rest in one new spot must count once.
    rows = np.sort(rows[np.unique(nearest.cpu().numpy()[rows], return_index=True)[1]])
    if len(rows) < _FEWEST_FAMILIAR:
        return None
    errors, beside = (_errors(world_model, steps) for steps in (new.take(rows), old.take(nearest.cpu().numpy()[rows])))
    # The running sum of log errors less a threshold is lowest where they step up.
    logs = np.log(errors + 1e-6)
    threshold = (np.median(logs) + np.log(np.median(beside) + 1e-6)) / 2
    split = np.append(0, np.cumsum(logs - threshold))[: len(rows) // 2 + 1].argmin()
    on_new, doubt = np.quantile([errors, _doubts(world_model, new.take(rows))], _TYPICAL, axis=1).tolist()
    return FamiliarErrors(on_new, float(np.mean(beside)), doubt, rows[split] / new.size)


class PlantMatch(NamedTuple):
    """Typical errors on the new steps, and the share of them that came before the former plant was back."""

    of_former_model: float
    of_current_model: float
    unchanged_share: float


@th.no_grad()
def match_former_plant(
    former: WorldModel, current: WorldModel, new: Transitions, most_error: float
) -> PlantMatch | None:
    """
    None unless the model of a former plant predicts the new steps well, and clearly better than the current one.

    :param new: In the order of time
    """
    if (new := new.with_outcomes()).size < _FEWEST_FAMILIAR:
        return None
    errors = [_errors(model, new, former) for model in (former, current)]
    own, other = np.quantile(errors, _TYPICAL, axis=1).tolist()
    # The running count of the former model's wins less its losses is lowest where its plant came back. A tie goes to
    # the later step, since a false step does more harm than a lost one.
    counts = np.append(0, np.cumsum(np.sign(errors[1] - errors[0])))[:-1]
    split = np.flatnonzero(counts == counts.min())[-1]
    return PlantMatch(own, other, split / new.size) if own < most_error and _CLEARLY_BETTER * own < other else None


def _errors(world_model: WorldModel, steps: Transitions, yardstick: WorldModel | None = None) -> np.ndarray:
    """The root mean square for each step, in the typical changes that ``yardstick`` or else the model has seen."""
    state, yardstick = world_model.scaler(steps.obs), yardstick or world_model
    next_state = world_model.mean_next_state(state, th.as_tensor(steps.action).to(state))
    miss = yardstick.scaler.difference(world_model.moved(steps.obs, state, next_state) - steps.next_obs)
    is_used = yardstick.change_scale > 0
    return (miss[:, is_used] / yardstick.change_scale[is_used]).square().mean(dim=1).sqrt().cpu().numpy()


def _doubts(world_model: WorldModel, steps: Transitions) -> np.ndarray:
    """In the same units."""
    state, is_used = world_model.scaler(steps.obs), world_model.change_scale > 0
    doubt = world_model.doubt(state, th.as_tensor(steps.action).to(state))
    return doubt[:, is_used].square().mean(dim=1).sqrt().cpu().numpy()
