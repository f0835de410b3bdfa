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
        inverse = gram.inverse()
        self.weights.copy_(inverse @ (table.T @ targets.double()))
        misses = self(inputs) - targets
        is_useful = misses.abs().mean(dim=0) < targets.abs().mean(dim=0)
        self.weights *= is_useful
        # Leaving a row out divides its residual by one less its leverage.
        leverage = (table[tested] @ inverse * table[tested]).sum(dim=1, keepdim=True)
        return (targets[tested] + misses[tested] / (1 - leverage).clamp(min=1e-6).float()) * is_useful
