"""The change of state as a linear map of the inputs, fitted by least squares."""

import torch as th
from torch import nn

# Against the sum of the squared errors. It only has to make collinear inputs solvable.
_RIDGE = 1e-3


class LeastSquares(nn.Module):
    """A column that the map predicts worse than "no change" does, such as a set point that seldom jumps, gets 0."""

    #: The last row is the intercept.
    weights: th.Tensor

    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__()
        self.register_buffer("weights", th.zeros(input_size + 1, output_size))

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return th.addmm(self.weights[-1], inputs, self.weights[:-1])

    def fit(self, inputs: th.Tensor, targets: th.Tensor, tested: th.Tensor) -> th.Tensor:
        """Fit on all rows. Return what each of the ``tested`` rows would be predicted as if it had been left out."""
        table = nn.functional.pad(inputs, (0, 1), value=1.0).double()
        gram = table.T @ table
        gram.diagonal().add_(_RIDGE)
        factor = th.linalg.cholesky(gram)
        weights = th.cholesky_solve(table.T @ targets.double(), factor)
        misses = table @ weights - targets
        is_useful = misses.abs().mean(dim=0) < targets.abs().mean(dim=0)
        self.weights.copy_(weights * is_useful)
        # Leaving a row out divides its residual by one less its leverage.
        leverage = th.linalg.solve_triangular(factor, table[tested].T, upper=False).square().sum(dim=0)[:, None]
        return (targets[tested] + misses[tested] / (1 - leverage).clamp(min=1e-12)).float() * is_useful
