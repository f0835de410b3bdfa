"""The cover for numbered states and actions."""

import numpy as np
import torch as th

from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.data.reservoir import Reservoir
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.interfaces import FeatureMap
from sb3_pcmlp.world_model.table import TableModel


class _NoFeatures(FeatureMap):
    n_features = 1


class CountingCover(Cover):
    """
    With one-hot features, ``Σ̂ₙ`` is diagonal: ``λ + n/K`` for a state and an action that were seen ``n`` times.

    The counts are the model's table. So ``gram`` stays 0, and :meth:`embed` gives the one number that leads to the same
    uncertainty with it.
    """

    def __init__(self, model: TableModel, reg: float, steps_per_policy: int, reservoir: Reservoir) -> None:
        super().__init__(model.codec, model.scaler, _NoFeatures(), reg, steps_per_policy, reservoir)
        # Not a submodule: the model has a state dict of its own.
        self._model = (model,)
        # Held by a list, where an update that is undone finds it.
        self._table = [model.dynamics]
        model.scaler.follow(np.stack([model.codec.obs.low, model.codec.obs.high]), np.ones(2))

    def embed(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        visits = self._table[0].visits(self._model[0].pairs(state, action))
        return th.as_tensor((1 + visits / (self.reg * self.steps_per_policy)) ** -0.5).to(state)[:, None]

    def information_gain(self) -> float:
        visits = self._table[0].visits(np.unique(self._table[0].steps()[0]))
        return float(np.log1p(visits / (self.reg * self.steps_per_policy)).sum())

    def keep(self, steps: Transitions, weights: np.ndarray) -> None:
        self._table[0].clear()
        super().keep(steps, weights)

    def narrow(self, is_narrow: bool) -> None:
        """Counts have no kernel."""

    def _follow(self, steps: Transitions, weights: np.ndarray, anew: bool = False) -> bool:
        return False

    def _gram_of(self, steps: Transitions, weights: np.ndarray) -> th.Tensor:
        """It is called once for each step, and counts it."""
        (model,), action = self._model, th.as_tensor(steps.action)
        pairs, next_states = model.pairs(self.scaler(steps.obs), action), model.numbers(self.scaler(steps.next_obs))
        # An episode's last step may lack its outcome, which matters only if the episode would have gone on.
        is_known = steps.has_outcome | steps.terminated
        model.dynamics.add(pairs[is_known], next_states[is_known], steps.kept(is_known), weights[is_known])
        return th.zeros_like(self.gram)
