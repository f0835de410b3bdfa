"""The next values of an observation's categories and bits, as distributions."""

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_pcmlp.core.codec import ObservationCodec
from sb3_pcmlp.core.nets import StackedMlp, draw_batches, minimize, take, with_slope_of

_HIDDEN_WIDTHS = (96, 96)


def variables(codec: ObservationCodec) -> list[list[int]]:
    """For each, the column that is 1 for each of its values. A bit that is off has none, which -1 stands for."""
    found: list[list[int]] = []
    for field in codec.fields.values():
        columns = np.arange(field.columns.start, field.columns.stop)
        if field.categories is not None:
            found += [part.tolist() for part in np.split(columns, np.cumsum(field.categories[0])[:-1])]
        elif isinstance(field.space, spaces.MultiBinary) or field.space.dtype == bool:
            found += [[-1, column] for column in columns.tolist()]
    return [variable for variable in found if codec.is_dynamic[variable[-1]]]


class Categories(nn.Module):
    """A softmax for each of the :func:`variables`. They are drawn independently, given the state and the action."""

    #: The variable of each output.
    _owners: th.Tensor
    _columns: th.Tensor
    #: 0 for the values that have been seen, and hugely negative for the rest.
    prior: th.Tensor

    def __init__(self, found: list[list[int]], input_size: int) -> None:
        super().__init__()
        self._n_variables = len(found)
        owners = [number for number, variable in enumerate(found) for _ in variable]
        self.register_buffer("_owners", th.tensor(owners), persistent=False)
        self.register_buffer("_columns", th.tensor([column for v in found for column in v]), persistent=False)
        self.register_buffer("prior", th.zeros(len(owners)))
        self.net = StackedMlp(1, [input_size, *_HIDDEN_WIDTHS, len(owners)])

    @property
    def columns(self) -> th.Tensor:
        return self._columns[self._columns >= 0]

    def forward(self, inputs: th.Tensor, draws: bool) -> th.Tensor:
        """The 0 or 1 of each of :attr:`columns`: drawn, or the likeliest. Its slope is that of its probability."""
        logits = self.net(inputs)[0] + self.prior
        scores = (logits - th.empty_like(logits).exponential_().log() if draws else logits).detach()
        chosen = (scores == self._over_variable(scores, "amax")).float()
        if inputs.requires_grad:
            chosen = with_slope_of(self._log_probabilities(logits).exp(), chosen)
        return chosen[:, self._columns >= 0].double()

    def fit(
        self,
        inputs: th.Tensor,
        next_obs: np.ndarray,
        probability: th.Tensor,
        gradient_steps: int,
        batch_size: int,
        learning_rate: float,
    ) -> None:
        wanted = th.as_tensor(next_obs).to(inputs)[:, self._columns]
        wanted = th.where(self._columns >= 0, wanted, 1 - wanted.roll(-1, dims=1))
        self.prior.copy_(th.where(wanted.any(dim=0), 0.0, -1e4))

        def cross_entropy(rows: th.Tensor) -> th.Tensor:
            log_probabilities = self._log_probabilities(self.net(take(inputs, rows))[0] + self.prior)
            return -(take(wanted, rows) * log_probabilities).sum(dim=1).mean()

        batches = draw_batches(probability, gradient_steps, (batch_size,))
        minimize(self.net, map(cross_entropy, batches), gradient_steps, learning_rate)

    def _log_probabilities(self, logits: th.Tensor) -> th.Tensor:
        logits = logits - self._over_variable(logits.detach(), "amax")
        return logits - self._over_variable(logits.exp(), "sum").log()

    def _over_variable(self, values: th.Tensor, reduction: str) -> th.Tensor:
        """For each output, the reduction over those of its variable."""
        reduced = values.new_zeros(len(values), self._n_variables)
        return reduced.scatter_reduce_(1, self._owners.expand_as(values), values, reduction, include_self=False)[
            :, self._owners
        ]
