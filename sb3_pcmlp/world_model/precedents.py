"""In a wholly discrete world, a step that has really been taken needs no network: its real outcomes are drawn."""

import torch as th

from sb3_pcmlp.core.encoder import Scaler
from sb3_pcmlp.data.reservoir import Reservoir

# Rows are told apart by a sum of their whole values times whole numbers below this, which float64 holds exactly.
_LARGEST_FACTOR = 2**30


class Precedents:
    """An index into the reservoir, so there is nothing in it to save."""

    def __init__(self, reservoir: Reservoir, scaler: Scaler) -> None:
        self._reservoir, self._scaler = reservoir, scaler
        self._source: th.Tensor | None = None

    def draw(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Next states, and for which rows there was one."""
        self._catch_up()
        if not len(self._keys):
            return state.clone(), th.zeros_like(state[:, 0], dtype=th.bool)
        keys = self._keys_of(self._scaler.unscale(state), action)
        first, stop = (th.searchsorted(self._keys, keys, side=side) for side in ("left", "right"))
        points = self._totals[first].lerp(self._totals[stop], th.rand_like(keys))
        rows = (th.searchsorted(self._totals, points, side="right") - 1).minimum(stop - 1)
        return self._next_states[rows], stop > first

    def _keys_of(self, obs: th.Tensor, action: th.Tensor) -> th.Tensor:
        return th.cat([obs, action], dim=1).round() @ self._factors

    def _catch_up(self) -> None:
        weights, scaler = self._reservoir.weights, self._scaler
        source = th.cat([weights.sum()[None], self._reservoir.table[:, -2].sum()[None], scaler.mean, scaler.scale])
        if self._source is not None and th.equal(source, self._source):
            return
        steps, held = self._reservoir.view()
        steps, held = steps.with_outcomes(), held[steps.has_outcome]
        obs, action, counts = (th.as_tensor(part).to(weights) for part in (steps.obs, steps.action, held))
        size, generator = obs.shape[1] + action.shape[1], th.Generator().manual_seed(0)
        self._factors = th.randint(_LARGEST_FACTOR, (size,), generator=generator).to(weights)
        self._keys, order = self._keys_of(scaler.unscale(scaler(obs)), action).sort(stable=True)
        self._totals = th.cat([weights.new_zeros(1), counts[order].cumsum(0)])
        self._next_states, self._source = scaler(steps.next_obs)[order], source
