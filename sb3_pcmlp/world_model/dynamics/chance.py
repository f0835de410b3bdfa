"""Random changes that are not Gaussian: counted, skewed, rare or many-peaked."""

import math

import torch as th
from torch import nn

from sb3_pcmlp.interfaces import FitData

# Steps are alike if their predicted changes fall in the same one of a few bins, and so do their expected errors.
_N_BINS, _STEPS_IN_A_BIN, _FEWEST_IN_A_BIN = 4, 100, 10
# Each bin's misses are kept as the means of this many equal shares of them. Fewer do for a sum.
_N_SHARES, _N_COARSE = 128, 16
# Within a bin, a miss grows with the expected error, up to this factor.
_MOST_SCALED = 2.0
# A column of whole numbers is a count if its typical change is below this many.
_LARGEST_COUNT = 20
# A random column errs in every state, and a poorly fitted contact only in some. So the 10th percentile of the expected
# errors must reach this share of their mean. And the misses must make up this share of the mean squared change.
_EVENNESS, _LEAST_UNEXPLAINED = 0.3, 0.1
# Tests for noise that is not Gaussian, on misses scaled to a mean size of 1. A Gaussian's mean equals its median, its
# median size is 0.85, and its mean square 1.57. Skew, rare jumps and separate peaks break these, in that order.
_MOST_SKEW, _LEAST_MEDIAN, _LEAST_MEAN_SQUARE = 0.25, 0.45, 1.4
_N_STANDARD_ERRORS = 3.0


class Chance(nn.Module):
    """Knows which columns are random in such a way, and draws their noise from the real misses on similar steps."""

    is_random: th.Tensor
    #: In typical changes, the size of 1 in each column of counts; 0 in the others.
    unit: th.Tensor
    #: Rows: the lowest state that each column can have, and the typical changes in one unit of state.
    floor: th.Tensor
    #: For the predicted change and the expected error of each column, where one bin ends and the next begins.
    edges: th.Tensor
    #: By column and bin: the mean expected error, and the misses, whose mean is 0.
    usual_error: th.Tensor
    misses: th.Tensor

    def __init__(self, state_size: int) -> None:
        super().__init__()
        shapes = {"is_random": (), "unit": (), "usual_error": (_N_BINS**2,), "misses": (_N_BINS**2, _N_SHARES)}
        for name, shape in shapes.items():
            self.register_buffer(name, th.zeros(state_size, *shape))
        self.register_buffer("floor", th.zeros(2, state_size))
        self.register_buffer("edges", th.zeros(2, state_size, _N_BINS - 1))

    def note_counts(self, data: FitData) -> None:
        if data.unit is None or data.lowest is None:
            return
        self.unit.copy_(data.unit * (data.unit > 1 / _LARGEST_COUNT))
        self.floor.copy_(th.stack([data.lowest, 1 / data.change_scale.clamp(min=1e-6)]))
        self.is_random.copy_(self.is_random.maximum(self.unit.sign()))

    def review(self, misses: th.Tensor, errors: th.Tensor) -> bool:
        """
        Judge the columns by the misses and the expected errors on held-out steps. Return whether any verdict changed.

        No verdict is final: an early fit of a deterministic system can look like chance.
        """
        standard = misses / errors
        standard = standard - standard.median(dim=0).values
        standard = standard / standard.abs().mean(dim=0)
        doubt, middle = _N_STANDARD_ERRORS / math.sqrt(len(misses)), standard.abs().median(dim=0).values
        is_odd = standard.mean(dim=0).abs() > _MOST_SKEW + doubt
        is_odd |= (middle < _LEAST_MEDIAN - doubt) | (standard.square().mean(dim=0) < _LEAST_MEAN_SQUARE - doubt)
        is_even = errors.quantile(0.1, dim=0) > _EVENNESS * errors.mean(dim=0)
        is_random = (is_odd & is_even & (misses.square().mean(dim=0) > _LEAST_UNEXPLAINED)) | (self.unit > 0)
        has_changed = bool((is_random != self.is_random).any())
        self.is_random.copy_(is_random)
        return has_changed

    def fit(self, predicted: th.Tensor, errors: th.Tensor, real: th.Tensor) -> None:
        """From held-out steps."""
        n_bins = min(max(math.isqrt(len(real) // _STEPS_IN_A_BIN), 1), _N_BINS)
        levels = th.arange(1, _N_BINS, device=real.device) / n_bins
        edges = th.stack([part.quantile(levels.clamp(max=1), dim=0).T for part in (predicted, errors)])
        self.edges.copy_(edges.masked_fill(levels >= 1, th.finfo(edges.dtype).max))
        bins = self._bins(predicted, errors)
        for column in self.is_random.nonzero()[:, 0].tolist():
            for number in range(_N_BINS**2):
                rows = bins[:, column] == number
                rows = rows if rows.sum() > _FEWEST_IN_A_BIN else th.ones_like(rows)
                misses = (real - predicted)[rows, column].sort().values
                shares = nn.functional.adaptive_avg_pool1d(misses.repeat_interleave(_N_SHARES)[None], _N_SHARES)[0]
                self.misses[column, number] = shares - shares.mean()
                self.usual_error[column, number] = errors[rows, column].mean()

    def forward(self, state: th.Tensor, predicted: th.Tensor, errors: th.Tensor, gaussian: th.Tensor) -> th.Tensor:
        """The noise of each change: a miss in the random columns, and ``gaussian`` in the others."""
        if not self.is_random.any():
            return gaussian
        place = th.arange(len(self.unit), device=errors.device), self._bins(predicted.detach(), errors)
        scale = (errors / self.usual_error[place].clamp(min=1e-12)).clamp(max=_MOST_SCALED)
        # No miss leads below the floor. The positive ones shrink to match, or an empty queue would seem to fill.
        room = ((state - self.floor[0]) * self.floor[1] + predicted).detach().relu()
        sample = self.misses.unflatten(2, (_N_COARSE, -1)).mean(dim=3)[place] * scale[..., None]
        kept = (-sample).relu().minimum(room[..., None]).sum(dim=2) / sample.relu().sum(dim=2).clamp(min=1e-12)
        misses = self.misses[*place, th.randint_like(place[1], _N_SHARES)] * scale
        misses = th.where(misses < 0, misses.maximum(-room), misses * kept)
        # Counts are rounded afterwards. With this added, that keeps their mean.
        return th.where(self.is_random > 0, misses + self.unit * (th.rand_like(errors) - 0.5), gaussian)

    def _bins(self, predicted: th.Tensor, errors: th.Tensor) -> th.Tensor:
        by_change, by_error = (th.stack([predicted, errors])[..., None] > self.edges[:, None]).sum(dim=-1)
        return by_change * _N_BINS + by_error
