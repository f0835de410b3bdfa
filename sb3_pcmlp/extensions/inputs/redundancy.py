"""
The columns of a wide observation that are not needed to predict the rest, such as a robot's inertias beside its joints.

The model would spend its capacity on them, and pass their errors on to the columns that matter.
"""

import numpy as np

# A column is kept if it explains this much more variance than the kept ones do. That is summed over its own next value,
# the kept columns' changes and the outcomes, which each have a variance of 1. One that was hidden needs twice as much.
_LEAST_GAIN = 0.25
# An outcome counts as this many columns.
_OUTCOME_WEIGHT = 3.0
# Below this, the variance that is left of a column is rounding.
_LEAST_VARIANCE = 1e-4
# If the search keeps more columns than this, it stops and hides none.
_MOST_KEPT = 256


def redundant_columns(
    action: np.ndarray,
    obs: np.ndarray,
    next_obs: np.ndarray,
    change: np.ndarray,
    outcomes: np.ndarray,
    hidden: list[int],
) -> list[int]:
    """
    Forward selection by least squares, on standardised tables.

    The candidates for hiding are the columns that move: one that has not moved yet may be a set point. It returns
    those that were not selected, or none if it selects over half of them.

    :param outcomes: The reward and the termination
    :param hidden: The last result. If there is one, its columns are the candidates.
    """
    n_columns, moving = obs.shape[1], np.flatnonzero(np.ptp(obs, axis=0))
    candidates = np.array(hidden) if hidden else moving
    # The action is no regressor here: under feedback it would stand in for the columns that the controller reads.
    table = np.column_stack([obs, next_obs, change, outcomes])
    covariance = (obs - obs.mean(axis=0, dtype=np.float64)).T @ table / len(table)
    # Views, which the sweeps below turn into covariances given the kept columns.
    with_obs, with_next, with_change, with_outcomes = np.split(covariance, n_columns * np.arange(1, 4), axis=1)
    difficulty, is_kept = _difficulty(action, obs, change), np.zeros(n_columns, dtype=bool)
    waiting = np.setdiff1d(moving, candidates).tolist()
    while is_kept[candidates].sum() <= min(len(candidates) / 2, _MOST_KEPT):
        variance = with_obs.diagonal().clip(min=_LEAST_VARIANCE)
        gain = with_next.diagonal() ** 2 + (with_change[:, is_kept] ** 2).sum(axis=1)
        gain += _OUTCOME_WEIGHT * (with_outcomes**2).sum(axis=1)
        is_useful = (gain > _LEAST_GAIN * (1 + bool(hidden)) * variance) & (variance > _LEAST_VARIANCE)
        if not (waiting or is_useful.any()):
            targets = np.column_stack([change[:, is_kept], outcomes])
            is_useful = _interaction(action, obs, is_kept, targets) > _LEAST_GAIN
        if not (waiting or is_useful.any()):
            return candidates[~is_kept[candidates]].tolist()
        column = waiting.pop() if waiting else int(np.where(is_useful, difficulty, np.inf).argmin())
        is_kept[column] = True
        covariance -= np.outer(with_obs[:, column] / variance[column], covariance[column])
    return []


def _difficulty(action: np.ndarray, obs: np.ndarray, change: np.ndarray) -> np.ndarray:
    """
    The variance of each column's change that the action and the best other column leave unexplained.

    Of columns that stand in for each other, this prefers a position, whose change is just its speed.
    """
    obs, change = _residuals(obs, action), _residuals(change, action)
    explained = (obs.T @ change / len(obs)) ** 2 / obs.var(axis=0).clip(min=_LEAST_VARIANCE)[:, None]
    np.fill_diagonal(explained, 0.0)
    return change.var(axis=0) - explained.max(axis=0)


def _interaction(action: np.ndarray, obs: np.ndarray, is_kept: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """For each column, the most variance of a target that it explains through its product with an action."""
    own, targets = _residuals(obs, obs[:, is_kept]), _residuals(targets, np.column_stack([action, obs[:, is_kept]]))
    most = np.zeros(obs.shape[1])
    for factor in action.T:
        products = own * factor[:, None]
        explained = (products.T @ targets / len(obs)) ** 2 / products.var(axis=0).clip(min=_LEAST_VARIANCE)[:, None]
        most = np.maximum(most, explained.max(axis=1))
    return most * ~is_kept


def _residuals(values: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    inputs = np.column_stack([inputs, np.ones(len(inputs))])
    return values - inputs @ np.linalg.lstsq(inputs, values, rcond=None)[0]


def fit_readout(obs: np.ndarray, redundant: list[int]) -> tuple[np.ndarray, ...]:
    """
    How the redundant columns follow from the others.

    :return: The other columns that move; every column's slopes on them, 0 unless it is redundant; and its range
    """
    spread = obs.std(axis=0)
    sources = np.setdiff1d(np.flatnonzero(np.ptp(obs, axis=0)), redundant)
    centred, slopes = obs - obs.mean(axis=0), np.zeros((len(sources), obs.shape[1]))
    standard = np.linalg.lstsq(centred[:, sources] / spread[sources], centred[:, redundant], rcond=_LEAST_VARIANCE**0.5)
    slopes[:, redundant] = standard[0] / spread[sources, None]
    return sources, slopes, np.stack([obs.min(axis=0), obs.max(axis=0)])
