"""The real states that imagined episodes start from."""

import numpy as np
import torch as th

from sb3_pcmlp.data.transitions import Transitions

# Enough that the episodes of an update seldom share one.
N_STARTS = 8192
# The steps that lead up to a high reward.
_LEAD_UP = 10


def draw_rows(obs: np.ndarray, claims: np.ndarray) -> np.ndarray:
    """Flat observations, in proportion to their ``claims``."""
    return obs[th.multinomial(th.as_tensor(claims), N_STARTS, replacement=True).numpy()]


def favouring_rewards(probability: np.ndarray, steps: Transitions, rewards: np.ndarray, share: float) -> np.ndarray:
    """Move a ``share`` of the probability to the steps just before high rewards, which may be rare."""
    rewards = np.nan_to_num(rewards, posinf=0, neginf=0)
    ahead = (rewards - np.median(rewards)).clip(min=0) ** 2 * (probability > 0)
    claims = np.zeros(steps.size)
    for _ in range(_LEAD_UP):
        claims += ahead
        ahead = np.append(ahead[1:], 0.0) * steps.continues
    return (1 - share) * probability + share * claims / claims.sum() if claims.any() else probability
