"""The world model for numbered states and actions."""

from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.scaler import Scaler
from sb3_pcmlp.interfaces import Dynamics
from sb3_pcmlp.world_model.dynamics.table import Table
from sb3_pcmlp.world_model.heads import Heads
from sb3_pcmlp.world_model.model import WorldModel


class TableModel(WorldModel):
    """There is nothing to fit: :class:`~sb3_pcmlp.cover.counts.CountingCover` adds each real step to the table."""

    dynamics: Table

    def __init__(self, codec: Codec, scaler: Scaler, dynamics: Dynamics) -> None:
        super().__init__(codec, scaler, dynamics)
        self.heads = self.task.heads = _TableHeads(self)

    def numbers(self, state: th.Tensor) -> np.ndarray:
        return (self.scaler.restore(state)[:, 0] - self.codec.obs.low[0]).round().astype(np.int64)

    def states(self, numbers: np.ndarray) -> th.Tensor:
        return self.scaler(numbers[:, None] + self.codec.obs.low)

    def pairs(self, state: th.Tensor, action: th.Tensor) -> np.ndarray:
        return self.numbers(state) * self.dynamics.n_actions + action.argmax(dim=1).cpu().numpy()

    def fit(self, *_: Any, **__: Any) -> dict[str, float]:
        self.change_scale.fill_(1.0)
        self.is_fitted.fill_(1.0)
        return {}

    def advance(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """The drift is infinite where the action was never tried."""
        pairs = self.pairs(state, action)
        drift = th.as_tensor(np.where(self.dynamics.visits(pairs) > 0, 0.0, np.inf)).to(state)
        return self.states(self.dynamics.next_states(pairs, draws=True)), drift

    draw_unlimited = advance

    def mean_next_state(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        return self.states(self.dynamics.next_states(self.pairs(state, action), draws=False))


class _TableHeads(Heads):
    def __init__(self, model: TableModel) -> None:
        nn.Module.__init__(self)
        # Not a submodule, since it holds this one.
        self._model = (model,)

    def _predict(self, inputs: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        (model,), (next_state, state, action) = self._model, inputs[:, :-1].tensor_split([1, 2], dim=1)
        outcomes = model.dynamics.outcomes(model.pairs(state, action), model.numbers(next_state))
        reward, probability = (th.as_tensor(values).to(inputs) for values in outcomes)
        return reward[:, None].expand(-1, 2), probability

    def _draw(self, probability: th.Tensor) -> th.Tensor:
        return th.rand_like(probability) < probability
