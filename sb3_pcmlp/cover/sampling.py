"""How often each real step is drawn: recent ones, and moves of an object, are favoured."""

import numpy as np

from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.data.transitions import Transitions, moves

# A step's claim to be recent falls by a factor of e in this many iterations.
_RECENT_ITERATIONS = 3.0
# The share that goes to moves, and to the steps before one. Their claim falls by a factor of e in this many steps.
_MOVE_SHARE, _LEAD_UP = 0.6, 5.0


def fitting_set(experience: Experience, cover: Cover, recent_share: float = 0.0) -> tuple[Transitions, np.ndarray]:
    """Real steps from the whole cover, and how often the world model should draw each."""
    steps, ages = experience.aged_steps()
    uniform = np.full(steps.size, 1 / steps.size)
    probability = favouring_recent(uniform, uniform, ages / cover.steps_per_policy, recent_share)
    codec = experience.codec.obs
    if codec.layout.shows_gap:
        probability = favouring_moves(probability, steps, codec.fields["achieved_goal"].columns)
    return steps, probability


def favouring_moves(probability: np.ndarray, steps: Transitions, columns: slice) -> np.ndarray:
    """Favour the steps that move these columns, and those that lead up to one. An arm seldom touches its block."""
    (moving,) = np.nonzero(moves(steps.next_obs[:, columns] - steps.obs[:, columns]))
    if not len(moving):
        return probability
    rows, episodes = np.arange(steps.size), np.cumsum(np.append(False, ~steps.continues[:-1]))
    coming = moving[np.searchsorted(moving, rows).clip(max=len(moving) - 1)]
    claims = (
        probability * np.exp(-np.abs(coming - rows) / _LEAD_UP) * ((coming >= rows) & (episodes[coming] == episodes))
    )
    return (1 - _MOVE_SHARE) * probability + _MOVE_SHARE * claims / claims.sum()


def favouring_recent(probability: np.ndarray, weights: np.ndarray, ages: np.ndarray, share: float) -> np.ndarray:
    """Move a ``share`` of the probability to the newest steps. ``ages`` count iterations."""
    recent = weights * np.exp(-ages / _RECENT_ITERATIONS)
    return (1 - share) * probability + share * recent / recent.sum()
