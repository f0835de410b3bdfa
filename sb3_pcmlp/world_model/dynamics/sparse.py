"""A small network for each random column, which ignores the inputs that the column does not clearly depend on."""

import math

import torch as th
from torch import nn

from sb3_pcmlp.core.nets import Effort, StackedMlp, draw_batches, minimize, take

_WIDTH = 32
# In typical changes. Without it, the likelihood of a column that is sometimes certain has no bound.
_LEAST_STD = 0.05


class SparseNetworks(nn.Module):
    """
    Each gives the mean and the standard deviation of its column: a change of state, or the reward.

    A dense network takes the noise in the few steps of a rare action for that action's effect, and planning acts on it.
    Here a lasso penalty makes each column pay for the inputs that it uses.
    """

    def __init__(self, n_inputs: int, n_columns: int) -> None:
        super().__init__()
        # A column's first layer is its gains times directions that all share, which keeps wide states affordable.
        self.gains = nn.Parameter(th.ones(n_columns, 1, n_inputs))
        self.directions = nn.Parameter(th.randn(n_inputs, _WIDTH))
        self.biases = nn.Parameter(th.randn(n_columns, 1, _WIDTH) / 2)
        self.rest = StackedMlp(n_columns, [_WIDTH, _WIDTH, 2])
        self.requires_grad_(False)

    def forward(self, inputs: th.Tensor, columns: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Both have the shape ``(B, len(columns))``."""
        weights = self.gains[columns].mT * nn.functional.normalize(self.directions, dim=1)
        hidden = nn.functional.silu(th.baddbmm(self.biases[columns], inputs.expand(len(columns), -1, -1), weights))
        mean, std = self.rest(hidden, columns).permute(2, 1, 0)
        return mean, nn.functional.softplus(std) + _LEAST_STD

    def fit(self, inputs: th.Tensor, values: th.Tensor, columns: th.Tensor, weights: th.Tensor, effort: Effort) -> None:
        """:param weights: How often to draw each step"""
        (n_steps, batch_size, rate), targets = effort, values[:, columns]

        def loss_on(rows: th.Tensor) -> th.Tensor:
            mean, std = self(take(inputs, rows), columns)
            squares, variance = (take(targets, rows) - mean).square(), std.square()
            # The mean gets a squared loss. With the Gaussian likelihood that fits `std`, it would ignore rare events.
            losses = (squares / variance.detach().mean(dim=0) + squares.detach() / variance + variance.log()) / 2
            # The penalty is about the gradient that noise alone gives a useless input: 1 / sqrt(steps).
            return losses.sum() / batch_size + self.gains[columns].abs().sum() / math.sqrt(len(inputs))

        minimize(self, map(loss_on, draw_batches(weights, n_steps, (batch_size,))), n_steps, rate)
