"""A state observer: it filters noisy readings through the model, and tracks the model's bias."""

import numpy as np
import torch as th
from torch import nn

from sb3_pcmlp.core.error_codes import CODES, is_customary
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


def steady_gain(correlation: np.ndarray) -> np.ndarray:
    """
    The steady Kalman gain for a random walk that is read with noise, from the correlation of successive misses.

    Those misses are a moving average ``e[t] - θ e[t-1]``, whose correlation is ``-θ / (1 + θ²)``.
    The gain is ``1 - θ``.
    """
    correlation = correlation.clip(-0.5, 0.0)
    return 1 + 2 * correlation / (1 + np.sqrt(1 - 4 * correlation**2))


@th.no_grad()
def _gain_and_largest_miss(world_model: WorldModel, steps: Transitions) -> tuple[np.ndarray, np.ndarray]:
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
    return gain, largest


class Observer(nn.Module):
    """It works on the env's own columns and in their units, so its memory outlasts a change of the scaling."""

    #: For each column: the weight of a reading against the model's prediction of it.
    gain: th.Tensor
    #: It is 0 for a column that is mostly predicted exactly, such as a set point. That is neither filtered nor biased.
    largest_miss: th.Tensor
    #: Readings outside these are error codes.
    low: th.Tensor
    high: th.Tensor
    is_set_point: th.Tensor
    is_calibrated: th.Tensor
    codes: th.Tensor

    def __init__(self, n_read: int) -> None:
        super().__init__()
        for name in ("gain", "largest_miss", "low", "high", "is_set_point"):
            self.register_buffer(name, th.zeros(n_read, dtype=th.float64))
        self.register_buffer("is_calibrated", th.zeros(()))
        self.register_buffer("codes", th.tensor(CODES), persistent=False)

    @property
    def set_points(self) -> list[int]:
        """The columns that are hidden from the dynamics."""
        return (self.is_set_point == 1).nonzero()[:, 0].tolist()

    @set_points.setter
    def set_points(self, columns: list[int]) -> None:
        self.is_set_point.zero_()[columns] = 1.0

    def calibrate(self, world_model: WorldModel, steps: Transitions, possible: tuple[np.ndarray, np.ndarray]) -> None:
        """:param steps: Real ones, oldest first"""
        measured = *_gain_and_largest_miss(world_model, steps), *possible
        for buffer, values in zip((self.gain, self.largest_miss, self.low, self.high), measured, strict=True):
            buffer.copy_(th.as_tensor(values))
        self.is_calibrated.fill_(1.0)

    def is_plausible(self, reading: th.Tensor) -> th.Tensor:
        """Whether each value is no error code. A set point or an emergency may be far from all real steps."""
        return (reading >= self.low) & (reading <= self.high) & ~is_customary(reading, self.codes)

    def forward(self, reading: th.Tensor, predicted: th.Tensor, bias: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """
        The estimate, and the new bias. The prediction stands in for an error code.

        :param predicted: From the last estimate and action, with the bias
        """
        reading = th.where(self.is_plausible(reading), reading, predicted)
        miss = (reading - predicted).minimum(self.largest_miss).maximum(-self.largest_miss)
        return reading - (1 - self.gain) * miss, bias + _BIAS_RATE * miss
