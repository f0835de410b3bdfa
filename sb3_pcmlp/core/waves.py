"""Sines and cosines of a network's inputs, at learned frequencies."""

import math

import torch as th
from torch import nn

# In radians for each standard deviation. A column's waves start spread between these, so that one of them is near
# enough to the true period of an angle for gradient descent to find it.
_LOWEST_FREQUENCY, _HIGHEST_FREQUENCY = 0.4, 3.2
# In standard deviations a step. A slower column may be an angle that has made many turns. It gets no more waves than
# one of this speed, but higher frequencies.
_SLOWEST_SPEED = 0.04
# A column that only crept at first, such as an untouched block, may come to move by many cycles in a step. Its waves
# are then noise, and all are placed anew.
_MOST_RADIANS_IN_A_STEP = 50.0


class Waves(nn.Module):
    """
    With these as inputs, a network learns once what an angle does, and not again for each turn.

    Each wave reads one column of the state.
    """

    #: One-hot, of shape ``(state, waves)``. All zero until :meth:`place`.
    columns: th.Tensor
    phases: th.Tensor
    #: The mean and the scale of the states that the frequencies belong to.
    scaling: th.Tensor

    def __init__(self, state_size: int, n_waves: int) -> None:
        super().__init__()
        # As logarithms, they move by the same share in a gradient step, however many turns an angle has made.
        self.log_frequencies = nn.Parameter(th.zeros(n_waves))
        self.register_buffer("phases", th.zeros(n_waves))
        self.register_buffer("columns", th.zeros(state_size, n_waves))
        self.register_buffer("scaling", th.zeros(2, state_size, dtype=th.float64))

    def forward(self, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """The sines and the cosines."""
        angles = th.addcmul(self.phases, state @ self.columns, self.log_frequencies.exp())
        return angles.sin(), angles.cos()

    @th.no_grad()
    def place(self, speeds: th.Tensor) -> None:
        """
        Share the waves among the columns that move, unless that has been done. Slow ones, such as angles, get most.

        :param speeds: The typical change of each column in a step
        """
        is_noise = self.log_frequencies.exp() * (speeds @ self.columns) > _MOST_RADIANS_IN_A_STEP
        if (self.columns.any() and not is_noise.any()) or not speeds.any():
            return
        self.columns.zero_()
        claims = ((speeds > 0) / speeds.clamp(min=_SLOWEST_SPEED)).cumsum(0)
        numbers = th.arange(self.columns.shape[1], device=speeds.device)
        chosen = th.searchsorted(claims, (numbers + 0.5) / len(numbers) * claims[-1])
        self.columns[chosen, numbers] = 1.0
        ranks = numbers - th.searchsorted(chosen, chosen)
        positions = (ranks + th.rand_like(self.phases)) / self.columns.sum(dim=1)[chosen]
        lowest = _LOWEST_FREQUENCY * (_SLOWEST_SPEED / speeds[chosen]).clamp(min=1)
        self.log_frequencies.copy_(lowest.log() + positions * math.log(_HIGHEST_FREQUENCY / _LOWEST_FREQUENCY))

    @th.no_grad()
    def follow(self, scaling: th.Tensor) -> None:
        """Take states with this new mean and scale, and keep each wave as it is in the env's own units."""
        (old_mean, old_scale), (mean, scale) = self.scaling, scaling
        is_scaled = (old_scale > 0) & (scale > 0)
        shift, stretch = (
            th.where(is_scaled, (mean - old_mean) / old_scale, 0),
            th.where(is_scaled, scale / old_scale, 1),
        )
        self.phases += self.log_frequencies.exp() * (shift.float() @ self.columns)
        self.log_frequencies.add_(stretch.log().float() @ self.columns)
        self.scaling.copy_(scaling)
