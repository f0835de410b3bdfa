"""The real states that imagined episodes start from."""

import math

import numpy as np
import torch as th

from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.data.transitions import Transitions

# Enough that the episodes of an update seldom share one.
N_STARTS = 8192
# The steps that lead up to a high reward.
_LEAD_UP = 10
# Of the explorer's starts, under a dominant bonus. Where rewards guide, these are where the model errs most.
_FRONTIER_SHARE = 0.3


def draw_rows(obs: np.ndarray, claims: np.ndarray, n_rows: int = N_STARTS) -> np.ndarray:
    """Flat observations, in proportion to their ``claims``."""
    return obs[th.multinomial(th.as_tensor(claims), n_rows, replacement=True).numpy()]


def favouring_rewards(probability: np.ndarray, steps: Transitions, rewards: np.ndarray, share: float) -> np.ndarray:
    """Move a ``share`` of the probability to the steps just before high rewards, which may be rare."""
    rewards = np.nan_to_num(rewards, posinf=0, neginf=0)
    ahead = (rewards - np.median(rewards)).clip(min=0) ** 2 * (probability > 0)
    claims = np.zeros(steps.size)
    for _ in range(_LEAD_UP):
        claims += ahead
        ahead = np.append(ahead[1:], 0.0) * steps.continues
    return (1 - share) * probability + share * claims / claims.sum() if claims.any() else probability


def with_frontier(starts: th.Tensor, cover: Cover, dominance: float) -> th.Tensor:
    """For the explorer: some of the start states give way to real ones, in proportion to their squared uncertainty."""
    steps, weights = cover.reservoir.view()
    claims = weights * cover.uncertainty(steps.obs, steps.action, th.float32) ** 2 + 1e-300
    frontier = cover.scaler(draw_rows(steps.obs, claims, math.ceil(_FRONTIER_SHARE * dominance * len(starts)) or 1))
    return th.cat([frontier, starts[len(frontier) :]])
