"""A state observer: it filters noisy readings through the model, and tracks the model's bias."""

from typing import NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.world_model.model import WorldModel

# This share of each miss is added to all later predictions, which gives integral action.
_BIAS_RATE = 0.15
# In median misses, which is about four standard deviations. What lies beyond is a jump, and neither noise nor bias.
_LARGEST_MISS = 6.0
# In standard errors. A weaker correlation between successive misses counts as none.
_SIGNIFICANT = 3.0
_LEAST_GAIN = 0.25
_MOST_MEASURED = 4000


class Calibration(NamedTuple):
    """For each column that the env gives, in its own units."""

    #: The weight of a reading against the model's prediction of it.
    gain: np.ndarray
    #: It is 0 for a column that is mostly predicted exactly, such as a set point. That is neither filtered nor biased.
    largest_miss: np.ndarray
    #: Readings outside these are implausible.
    low: np.ndarray
    high: np.ndarray


def steady_gain(correlation: np.ndarray) -> np.ndarray:
    """
    The steady Kalman gain for a random walk that is read with noise, from the correlation of successive misses.

    Those misses are a moving average ``e[t] - θ e[t-1]``, whose correlation is ``-θ / (1 + θ²)``.
    The gain is ``1 - θ``.
    """
    correlation = correlation.clip(-0.5, 0.0)
    return 1 + 2 * correlation / (1 + np.sqrt(1 - 4 * correlation**2))


@th.no_grad()
def calibrate(world_model: WorldModel, steps: Transitions, plausible: tuple[np.ndarray, np.ndarray]) -> Calibration:
    """:param steps: Real ones, oldest first"""
    codec = world_model.codec.obs
    steps = steps.kept(steps.has_outcome & (np.arange(steps.size) >= steps.size - _MOST_MEASURED))
    gain, largest = np.ones(codec.n_read), np.zeros(codec.n_read)
    if steps.size > 1:
        state = world_model.scaler(steps.obs)
        predicted = world_model.mean_next_state(state, th.as_tensor(steps.action, device=state.device))
        misses = np.nan_to_num(steps.next_obs - world_model.moved(steps.obs, state, predicted))[:, : codec.n_read]
        is_held = np.median(np.abs(steps.next_obs - steps.obs), axis=0)[: codec.n_read] == 0
        largest = _LARGEST_MISS * np.median(np.abs(misses), axis=0) * (codec.is_dynamic[: codec.n_read] & ~is_held)
        for field in codec.fields.values():
            largest[field.columns] *= not field.is_whole
        misses, follows = misses.clip(-largest, largest), steps.relinked().continues[:-1]
        products, squares = (misses[1:] * misses[:-1])[follows].sum(axis=0), (misses[1:][follows] ** 2).sum(axis=0)
        correlation = products / np.where(squares > 0, squares, 1.0)
        gain = steady_gain(correlation * (correlation * np.sqrt(follows.sum()) < -_SIGNIFICANT)).clip(min=_LEAST_GAIN)
    return Calibration(gain, largest, *plausible)


class Observer(nn.Module):
    """It works on the env's own columns and in their units, so its memory outlasts a change of the scaling."""

    gain: th.Tensor
    largest_miss: th.Tensor
    low: th.Tensor
    high: th.Tensor

    def __init__(self, calibration: Calibration) -> None:
        super().__init__()
        for name, values in calibration._asdict().items():
            self.register_buffer(name, th.tensor(values, dtype=th.float64))

    def is_plausible(self, reading: th.Tensor) -> th.Tensor:
        """For each value. NaN is not."""
        return (reading >= self.low) & (reading <= self.high)

    def forward(self, reading: th.Tensor, predicted: th.Tensor, bias: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """
        The estimate, and the new bias. The prediction stands in for an implausible reading.

        :param predicted: From the last estimate and action, with the bias
        """
        reading = th.where(self.is_plausible(reading), reading, predicted)
        miss = (reading - predicted).minimum(self.largest_miss).maximum(-self.largest_miss)
        return reading - (1 - self.gain) * miss, bias + _BIAS_RATE * miss
