"""The steps in which ``achieved_goal`` moves. An arm seldom touches its block, so they can be rare."""

import numpy as np

from sb3_pcmlp.data.transitions import Transitions

# As a share of the root mean square of all changes.
_LEAST_MOVE = 0.5
# The share that goes to moves, and to the steps before one. Their claim falls by a factor of e in this many steps.
_MOVE_SHARE, _LEAD_UP = 0.6, 5.0
# Between these shares, moves, or goals beyond their range, turn from few to many.
_FEW, _MANY = 0.1, 0.4
_FEW_MOVES, _MANY_MOVES = 0.03, 0.1
# As a share of that range. A goal may lie on a limit that is never quite reached, such as a sine of 1.
_SLACK = 0.01
# An object has to be touched if it moves in less than this share of the first steps, which are about random.
_RARE_SHARE, _FIRST_STEPS = 0.2, 1000


def moves(changes: np.ndarray) -> np.ndarray:
    """Whether each row of changes is a move, and not just a jitter."""
    lengths = np.linalg.norm(changes, axis=1)
    return lengths > _LEAST_MOVE * np.sqrt(np.mean(lengths**2))


def seldom_moves(steps: Transitions, columns: slice) -> bool:
    changes = steps.next_obs[:_FIRST_STEPS, columns] - steps.obs[:_FIRST_STEPS, columns]
    return bool(moves(changes).mean() < _RARE_SHARE)


def favouring_moves(probability: np.ndarray, steps: Transitions, columns: slice) -> np.ndarray:
    """Favour the steps that move these columns, and those that lead up to one."""
    probability = probability / probability.sum()
    (moving,) = np.nonzero(moves(steps.next_obs[:, columns] - steps.obs[:, columns]))
    if not len(moving):
        return probability
    rows, episodes = np.arange(steps.size), np.cumsum(np.append(False, ~steps.continues[:-1]))
    coming = moving[np.searchsorted(moving, rows).clip(max=len(moving) - 1)]
    claims = (
        probability * np.exp(-np.abs(coming - rows) / _LEAD_UP) * ((coming >= rows) & (episodes[coming] == episodes))
    )
    return (1 - _MOVE_SHARE) * probability + _MOVE_SHARE * claims / claims.sum()


def exploration_need(steps: Transitions, weights: np.ndarray, achieved: slice, desired: slice) -> float:
    """Hindsight pays for every move, so explore only for as long as moves are rare or goals lie beyond them."""
    reached, goals = steps.next_obs[:, achieved], steps.obs[:, desired]
    is_move = moves(reached - steps.obs[:, achieved])
    slack = _SLACK * np.ptp(reached, axis=0)
    is_beyond = ((goals < reached.min(axis=0) - slack) | (goals > reached.max(axis=0) + slack)).any(axis=1)
    moving = np.interp(np.average(is_move, weights=weights), (_FEW_MOVES, _MANY_MOVES), (0, 1))
    beyond = np.interp(np.average(is_beyond, weights=weights), (_FEW, _MANY), (0, 1))
    return float(max(1 - moving, beyond))
