"""
Finding the few numbers that say most about a frame.

They are linear in the pixels, so one eigenproblem gives them: the combinations that best predict the next frame and the
reward (canonical correlations; Wu and Noé, 2020). An object covers other pixels wherever it goes, so a linear code can
be any function of its place. Most of those functions repeat each other, and only ones that add something are kept.
"""

import math

import numpy as np
import torch as th

# A frame is first reduced to this many cosines along each side, for each channel. With many channels it takes fewer,
# since the time of a fit grows with the cube of their total.
_N_COSINES, _MOST_COSINES = 16, 1024
# Weights are taken to be smooth, with a cosine's size falling by this power of its frequency. A code then goes on
# sensibly into parts of the picture where nothing has been yet.
_SMOOTHNESS = 3.0
# As shares of the variance of all cosines together. The first gives smooth numbers of what is large in the picture, and
# the later ones find small things. Each offers this many candidates.
_RIDGES, _N_CANDIDATES = (1e-2, 1e-4, 1e-6), 6
# A candidate whose squared correlation with the next step is below this is noise.
_LEAST_PREDICTED = 0.1
# A number adds something if the numbers before it leave this share of its variance unexplained.
_LEAST_NEW = 0.3
_N_NEIGHBOURS, _MOST_COMPARED = 4, 1500


def cosine_basis(length: int, most: int) -> tuple[th.Tensor, th.Tensor]:
    """Rows of cosines along one side of a frame, and their frequencies."""
    frequencies = th.arange(min(most, length), dtype=th.float32)
    return th.cos(math.pi * frequencies[:, None] * (th.arange(length) + 0.5) / length) / length, frequencies


class Cosines:
    """The low frequencies of frames of shape ``(channels, height, width)``, scaled by how far they are trusted."""

    def __init__(self, channels: int, height: int, width: int) -> None:
        most = min(_N_COSINES, math.isqrt(_MOST_COSINES // channels))
        (self._down, vertical), (self._across, horizontal) = cosine_basis(height, most), cosine_basis(width, most)
        self._prior = (1 + vertical[:, None] ** 2 + horizontal**2) ** (-_SMOOTHNESS / 2)

    def __call__(self, frames: th.Tensor) -> th.Tensor:
        return (self._down @ (frames.float() @ self._across.T) * self._prior).flatten(1)

    def on_pixels(self, weights: th.Tensor) -> th.Tensor:
        """For rows of weights on the cosines, the weights on the pixels that give the same numbers."""
        return self._down.T @ (weights.float().view(len(weights), -1, *self._prior.shape) * self._prior) @ self._across


def predictive_directions(before: th.Tensor, after: th.Tensor, reward: th.Tensor) -> th.Tensor:
    """Rows of weights on the features of frames, from the one that tells most about a step downwards."""
    before, after = before.double(), after.double()
    mean = (before.mean(dim=0) + after.mean(dim=0)) / 2
    before, after = before - mean, after - mean
    variances, axes = th.linalg.eigh((before.T @ before + after.T @ after) / (2 * len(before)))
    onward = axes.T @ (before.T @ after / len(before)) @ axes
    paid = ((reward - reward.mean()) / (reward.std(correction=0) + 1e-30)).double() @ after @ axes / len(after)
    found = []
    for ridge in _RIDGES:
        scale = (variances.clamp(min=0) + ridge * variances.sum() + 1e-30).rsqrt()
        found.append(_best_predictors(scale[:, None] * onward * scale, scale * paid) * scale @ axes.T)
    return th.cat(found)


def _best_predictors(onward: th.Tensor, paid: th.Tensor) -> th.Tensor:
    """From the correlations of white features with their next values, and with the reward."""
    predicted = (onward @ onward.T + onward.T @ onward) / 2
    # A reward that the next frame already predicts must not count twice, so it only fills the room that is left.
    room = 1 - paid @ predicted @ paid / (paid @ paid + 1e-30)
    scores, directions = th.linalg.eigh(predicted + room * paid[:, None] * paid)
    best = scores.argsort(descending=True)[:_N_CANDIDATES]
    return directions[:, best[scores[best] > _LEAST_PREDICTED]].T


def unexplained(known: th.Tensor, values: th.Tensor) -> th.Tensor:
    """For each column of ``values``, the share of its variance that remains among rows of like ``known``."""
    # Where frames repeat, as on a grid, a row would be explained by its own copies.
    rows = th.as_tensor(np.unique(values[:, 0].numpy().round(6), return_index=True)[1])
    rows = rows[th.randperm(len(rows))[:_MOST_COMPARED]]
    if len(rows) < 2:
        return values.new_zeros(values.shape[1])
    known, values = ((part[rows] - part.mean(dim=0)) / (part.std(dim=0) + 1e-30) for part in (known, values))
    distances = th.cdist(known, known).fill_diagonal_(th.inf)
    neighbours = distances.topk(min(_N_NEIGHBOURS, len(rows) - 1), largest=False).indices
    return (values - values[neighbours].mean(dim=1)).square().mean(dim=0)


def without_repeats(candidates: th.Tensor, most: int) -> list[int]:
    """Of the columns, in their order, those that are no function of the ones chosen before them."""
    chosen = [0] if candidates.shape[1] else []
    while 0 < len(chosen) < most:
        is_new = unexplained(candidates[:, chosen], candidates) > _LEAST_NEW
        is_new[: chosen[-1] + 1] = False
        if not is_new.any():
            break
        chosen.append(int(is_new.nonzero()[0]))
    return chosen
