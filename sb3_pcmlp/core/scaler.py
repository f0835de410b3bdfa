"""From observations to *states*, the flat and standardised vectors that every network sees."""

from collections.abc import Sequence

import numpy as np
import torch as th
from torch import nn

# Keeps every observed value within this many scales of the mean, even in a column that seldom moves.
_MAX_SCALES_IN_RANGE = 8.0
# Networks have to adapt to every change of scale, so smaller drifts than this are not followed.
_TOLERATED_DRIFT = 0.2
# It keeps a network's outputs finite, and is far beyond any set point.
STATE_LIMIT = 1e4
# A layer keeps its outputs while a column's scale grows by up to this factor. What it made of a column that had hardly
# moved, such as an untouched block's, would be far too large on the new range.
_MOST_STRETCH = 2.0


class Scaler(nn.Module):
    """
    Standardises flat observations to float32 *states*. It works in float64, so large offsets lose nothing.

    A column that has never moved has scale 0 and state 0. The statistics change only in :meth:`follow`.
    """

    mean: th.Tensor
    scale: th.Tensor
    #: Columns that :meth:`follow` treats as if they had never moved.
    ignored: Sequence[int] = ()
    _readout: tuple[th.Tensor, ...] | None = None

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", th.zeros(size, dtype=th.float64))
        self.register_buffer("scale", th.zeros(size, dtype=th.float64))

    def forward(self, obs: np.ndarray | th.Tensor) -> th.Tensor:
        return self.difference(th.as_tensor(obs, device=self.mean.device) - self.mean).clamp(-STATE_LIMIT, STATE_LIMIT)

    def difference(self, difference: np.ndarray | th.Tensor) -> th.Tensor:
        """A difference of observations, in the units of states."""
        inverse = th.where(self.scale > 0, 1 / self.scale, 0.0)
        return (th.as_tensor(difference, device=self.mean.device) * inverse).float()

    def restore(self, state: th.Tensor) -> np.ndarray:
        """The flat observations that ``state`` stands for."""
        return self.exact(self.unscale(state.detach()), state)

    def exact(self, obs: th.Tensor, state: th.Tensor) -> np.ndarray:
        """Round the values whose nearest integer scales to exactly ``state``. A user's function may test a count."""
        if self._readout is not None:
            # A hidden column's estimate is linear, and could leave the range that the column really has.
            slopes, ranges = (part.to(obs) for part in self._readout[1:])
            obs = obs.where((self.scale > 0) | ~slopes.any(dim=0), obs.clamp(*ranges))
        # The sum turns -0.0 into 0.0.
        whole = obs.round() + 0.0
        return th.where((self.difference(whole - self.mean) == state) & (self.scale > 0), whole, obs).cpu().numpy()

    def unscale(self, state: th.Tensor) -> th.Tensor:
        """:meth:`restore` on the device, to within rounding."""
        return self.unscale_difference(state) + self.mean

    def unscale_difference(self, difference: th.Tensor) -> th.Tensor:
        """A difference of states, in the units of observations."""
        difference = difference.to(self.mean.dtype) * self.scale
        if self._readout is None:
            return difference
        sources, slopes = (part.to(difference.device) for part in self._readout[:2])
        return th.where(self.scale > 0, difference, difference[..., sources] @ slopes.to(difference.dtype))

    def read_out(self, readout: tuple[np.ndarray, ...] | None) -> None:
        """
        Estimate the ignored columns from others when states are unscaled. With None, they are taken as constant.

        :param readout: The numbers of those others, the slopes of all the env's columns on them, and their ranges
        """
        self._readout = None
        if readout:
            sources, slopes, ranges = map(th.as_tensor, readout)
            padding = 0, len(self.scale) - slopes.shape[1]
            self._readout = sources, nn.functional.pad(slopes, padding), nn.functional.pad(ranges, padding)

    def converted(self, state: th.Tensor, source: "Scaler") -> th.Tensor:
        """Another scaler's states, as this one's."""
        return state if source is self else self(source.unscale(state))

    def statistics(self) -> th.Tensor:
        """A copy of the mean and the scale, as two rows."""
        return th.stack([self.mean, self.scale])

    def follow(self, obs: np.ndarray, weights: np.ndarray) -> bool:
        """Adopt the weighted statistics of ``obs`` if they have drifted from the current ones, and say so."""
        spread = np.ptp(obs, axis=0)
        offsets = obs - obs[0]
        mean_offset = np.average(offsets, axis=0, weights=weights)
        std = np.sqrt(np.average((offsets - mean_offset) ** 2, axis=0, weights=weights))
        mean = th.as_tensor(obs[0] + mean_offset).to(self.mean)
        scale = th.as_tensor(np.maximum(std, spread / _MAX_SCALES_IN_RANGE)).to(self.scale)
        if self.ignored:
            scale[self.ignored] = 0.0
            self.mean[self.ignored] = mean[self.ignored]
        drift = th.maximum((mean - self.mean).abs(), (scale - self.scale).abs())
        if (drift <= _TOLERATED_DRIFT * scale).all():
            return False
        self.mean.copy_(mean)
        self.scale.copy_(scale)
        return True


@th.no_grad()
def fold(weight: th.Tensor, bias: th.Tensor, old: th.Tensor, new: th.Tensor) -> None:
    """
    Change a linear layer whose first inputs are a state, so that new statistics leave its outputs as they were.

    :param old: As from :meth:`Scaler.statistics`. Before any data they are all 0, and there is nothing to keep.
    """
    if old[1].any():
        of_state = weight[:, : old.shape[1]]
        inverse = th.where(old[1] > 0, 1 / old[1].maximum(new[1] / _MOST_STRETCH), 0.0)
        bias += of_state @ ((new[0] - old[0]) * inverse).float()
        of_state *= th.where(new[1] == old[1], 1.0, new[1] * inverse).float()
