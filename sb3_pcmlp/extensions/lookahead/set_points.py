"""
Finding the set points in a controller's log.

A controller's action is a function of the set point and the readings. So a model that sees both can credit the set
point with what the action did. It then predicts the log well, and is wrong about every other action.
"""

import numpy as np

from sb3_pcmlp.core.codec import ObservationCodec
from sb3_pcmlp.data.transitions import Transitions

# A set point keeps its exact value in at least this share of the steps.
_HELD_SHARE = 0.9
# Without it, no reading's error may grow by more than this factor. Beside a noisy reading it always helps a little.
_HARMLESS = 1.25
# Without the set points, the error of predicting some action grows by at least this factor.
_STEERING = 1.5
# Least squares leaves at least this share of the spread of its changes.
_UNFORESEEN = 0.7
_STEPS_FOR_AN_INPUT = 10


def find_set_points(steps: Transitions, codec: ObservationCodec) -> list[int]:
    """The columns that seldom and suddenly change, that the actions follow, and that the plant does not."""
    changes = (steps.next_obs - steps.obs)[:, : codec.n_read]
    is_held = (changes == 0).mean(axis=0) >= _HELD_SHARE
    can_be = is_held & (np.ptp(steps.obs[:, : codec.n_read], axis=0) > 0)
    for field in codec.fields.values():
        # The model of a category needs its present value.
        can_be[field.columns] &= not field.is_whole
    candidates = np.flatnonzero(can_be).tolist()
    inputs = np.column_stack([steps.obs, steps.action])
    if not candidates or is_held.all() or steps.size < _STEPS_FOR_AN_INPUT * inputs.shape[1]:
        return []
    plant, controller = _Regression(inputs, changes[:, ~is_held]), _Regression(steps.obs, steps.action)
    # One whose changes can be foreseen, as from a schedule in the observation, is worth predicting.
    is_sudden = _Regression(inputs, changes[:, candidates]).errors(without=[]) > _UNFORESEEN
    found: list[int] = []
    most_errors = _HARMLESS * plant.errors(without=[]) + 1e-6
    for column in np.array(candidates)[is_sudden].tolist():
        if (plant.errors(without=codec.copies([*found, column])) <= most_errors).all():
            found.append(column)
    is_followed = controller.errors(without=codec.copies(found)) > _STEERING * controller.errors(without=[]) + 1e-6
    return found if is_followed.any() else []


class _Regression:
    """Least squares on subsets of the inputs."""

    def __init__(self, inputs: np.ndarray, targets: np.ndarray) -> None:
        inputs, targets = (_standardized(part.astype(np.float64)) for part in (inputs, targets))
        self._gram = inputs.T @ inputs / len(inputs) + 1e-9 * np.eye(inputs.shape[1])
        self._moments, self._variances = inputs.T @ targets / len(inputs), targets.var(axis=0)

    def errors(self, without: list[int]) -> np.ndarray:
        """The root mean square error of each target, in its standard deviations."""
        kept = np.setdiff1d(np.arange(len(self._gram)), without)
        weights = np.linalg.solve(self._gram[np.ix_(kept, kept)], self._moments[kept])
        return np.sqrt((self._variances - (weights * self._moments[kept]).sum(axis=0)).clip(min=0))


def _standardized(values: np.ndarray) -> np.ndarray:
    spread = values.std(axis=0)
    return (values - values.mean(axis=0)) / np.where(spread > 0, spread, 1.0)
