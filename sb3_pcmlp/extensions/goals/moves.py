"""The steps in which ``achieved_goal`` moves. An arm seldom touches its block, so they can be rare."""

import numpy as np

from sb3_pcmlp.data.transitions import Transitions

# As a share of the root mean square of all changes.
_LEAST_MOVE = 0.5
# The share that goes to moves, and to the steps before one. Their claim falls by a factor of e in this many steps.
_MOVE_SHARE, _LEAD_UP = 0.6, 5.0
# An object moves in less than this share of random steps.
_RARE_SHARE = 0.2
# It also really rests: its median change is below this share of the mean. An angle that wraps round has rare jumps too.
_RESTING_SHARE = 0.1


def moves(changes: np.ndarray) -> np.ndarray:
    """Whether each row of changes is a move, and not just a jitter."""
    lengths = np.linalg.norm(changes, axis=1)
    return lengths > _LEAST_MOVE * np.sqrt(np.mean(lengths**2))


def seldom_moves(changes: np.ndarray) -> bool:
    """Whether these rows of changes are those of an object that rests until it is touched."""
    lengths = np.linalg.norm(changes, axis=1)
    return bool(moves(changes).mean() < _RARE_SHARE and np.median(lengths) <= _RESTING_SHARE * lengths.mean())


def favouring_moves(probability: np.ndarray, steps: Transitions, columns: slice) -> np.ndarray:
    """Favour the steps that move these columns, and those that lead up to one."""
    (moving,) = np.nonzero(moves(steps.next_obs[:, columns] - steps.obs[:, columns]))
    if not len(moving):
        return probability
    rows, episodes = np.arange(steps.size), np.cumsum(np.append(False, ~steps.continues[:-1]))
    coming = moving[np.searchsorted(moving, rows).clip(max=len(moving) - 1)]
    claims = (
        probability * np.exp(-np.abs(coming - rows) / _LEAD_UP) * ((coming >= rows) & (episodes[coming] == episodes))
    )
    return (1 - _MOVE_SHARE) * probability + _MOVE_SHARE * claims / claims.sum()
