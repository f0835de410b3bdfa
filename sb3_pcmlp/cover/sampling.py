"""How often each real step is drawn: recent ones are favoured."""

import numpy as np

from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.data.transitions import Transitions

# A step's claim to be recent falls by a factor of e in this many iterations.
_RECENT_ITERATIONS = 3.0


def fitting_set(experience: Experience, cover: Cover, recent_share: float = 0.0) -> tuple[Transitions, np.ndarray]:
    """Real steps from the whole cover, and how often the world model should draw each."""
    steps, ages = experience.aged_steps()
    uniform = np.full(steps.size, 1 / steps.size)
    return steps, favouring_recent(uniform, uniform, ages / cover.steps_per_policy, recent_share)


def favouring_recent(probability: np.ndarray, weights: np.ndarray, ages: np.ndarray, share: float) -> np.ndarray:
    """Move a ``share`` of the probability to the newest steps. ``ages`` count iterations."""
    recent = weights * np.exp(-ages / _RECENT_ITERATIONS)
    return (1 - share) * probability + share * recent / recent.sum()
