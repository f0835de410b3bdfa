"""Finding out where an object that seldom moves can be moved, such as a block that an arm has to touch."""

from typing import NamedTuple

import numpy as np
import torch as th

from sb3_pcmlp.core.codec import ObservationCodec
from sb3_pcmlp.core.scaler import Scaler
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.extensions.goals.moves import moves

_FEWEST_MOVES = 3
# A column is the object's own if, while the object rests, it changes by less than this share of what it does in a move.
_RESTING_CHANGE = 0.15
# Another column marks contact if its range during moves is less than this share of its range in all steps. The two
# ranges leave out these tails.
_TELLING_WIDTH, _MOVE_TAIL, _OVERALL_TAIL = 0.4, 0.1, 0.01
# The box is at least this many typical changes wide. That leaves out speeds, which cross their range in a few steps.
_LEAST_STEPS = 4.0


class Contact(NamedTuple):
    """A box in the states that holds the object's moves, and little else."""

    columns: th.Tensor
    middle: th.Tensor
    width: th.Tensor
    #: The object's own columns.
    rests: th.Tensor

    @classmethod
    def of(cls, steps: Transitions, codec: ObservationCodec, scaler: Scaler) -> "Contact | None":
        """None unless some columns of these steps tell when ``achieved_goal`` moves."""
        changes, state = steps.next_obs - steps.obs, scaler(steps.obs)
        is_move = moves(changes[:, codec.fields["achieved_goal"].columns])
        if is_move.sum() < _FEWEST_MOVES or is_move.all():
            return None
        rests = np.abs(changes[~is_move]).mean(axis=0) <= _RESTING_CHANGE * np.abs(changes[is_move]).mean(axis=0)
        low, high = state[is_move].quantile(th.tensor([_MOVE_TAIL, 1 - _MOVE_TAIL]).to(state), dim=0)
        lowest, highest = state.quantile(th.tensor([_OVERALL_TAIL, 1 - _OVERALL_TAIL]).to(state), dim=0)
        width = (high - low).maximum(_LEAST_STEPS * scaler.difference(changes).square().mean(dim=0).sqrt())
        is_telling = (width < _TELLING_WIDTH * (highest - lowest)).cpu().numpy() & ~rests & codec.is_dynamic
        if not is_telling.any():
            return None
        columns = th.as_tensor(np.flatnonzero(is_telling), device=state.device)
        return cls(columns, (low + high)[columns] / 2, width[columns], th.as_tensor(rests, device=state.device))

    def offsets(self, state: th.Tensor) -> th.Tensor:
        """From the middle of the box, in widths."""
        return (state[:, self.columns] - self.middle).abs() / self.width
