"""
Exploring an object that seldom moves, such as a block that an arm has to touch.

A model that has seen few contacts lets the object move from afar, and an explorer would collect its bonus that way.
So it is kept to where the real moves were.
"""

from typing import NamedTuple

import numpy as np
import torch as th

from sb3_pcmlp.core.codec import ObservationCodec
from sb3_pcmlp.core.encoder import Scaler
from sb3_pcmlp.data.transitions import Transitions, moves
from sb3_pcmlp.interfaces import Simulator

_FEWEST_MOVES = 5
# An object that moves in more steps than this share is not hard to find.
_RARE_SHARE = 0.3
# A column's width is that of its middle three fifths. It marks contact if that shrinks to this share during moves.
_QUANTILES = 0.2, 0.5, 0.8
_TELLING_WIDTH, _LEAST_WIDTH = 0.4, 0.1
# In widths: how far from the middle contact is still likely.
_REACH = 1.5
_GATE = True


class Contact(NamedTuple):
    """A box in the states that holds the object's moves, and little else."""

    columns: th.Tensor
    middle: th.Tensor
    width: th.Tensor
    #: The columns that seldom change: the object's own.
    rests: th.Tensor

    @classmethod
    def of(cls, steps: Transitions, codec: ObservationCodec, scaler: Scaler) -> "Contact | None":
        """None unless ``achieved_goal`` seldom moves, and some columns tell when."""
        changes, state = steps.next_obs - steps.obs, scaler(steps.obs)
        is_move = moves(changes[:, codec.fields["achieved_goal"].columns])
        if not _FEWEST_MOVES <= is_move.sum() < _RARE_SHARE * steps.size:
            return None
        rests = np.array([moves(column[:, None]).mean() < _RARE_SHARE for column in changes.T])
        levels = th.tensor(_QUANTILES).to(state)
        (low, middle, high), (lowest, _, highest) = (rows.quantile(levels, dim=0) for rows in (state[is_move], state))
        is_telling = (high - low < _TELLING_WIDTH * (highest - lowest)).cpu().numpy() & ~rests & codec.is_dynamic
        if not is_telling.any():
            return None
        columns, width = np.flatnonzero(is_telling), (high - low).maximum(_LEAST_WIDTH * (highest - lowest))
        columns_, rests_ = (th.as_tensor(array, device=state.device) for array in (columns, rests))
        return cls(columns_, middle[columns_], width[columns_], rests_)

    def distance(self, state: th.Tensor) -> th.Tensor:
        """From the box, in widths; 0 inside it."""
        return ((state[:, self.columns] - self.middle).abs() / self.width - _REACH).clamp(min=0).norm(dim=1)


class NearContact(Simulator):
    """:param weight: What a step costs at about two widths from contact"""

    def __init__(self, simulator: Simulator, contact: Contact, weight: float) -> None:
        self.simulator, self.contact, self.weight = simulator, contact, weight

    def advance(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        next_state, drift = self.simulator.advance(state, action)
        if not _GATE:
            return next_state, drift
        stays = (self.contact.distance(state) > 0)[:, None] & self.contact.rests
        return th.where(stays, state, next_state), drift

    def outcome(self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        reward, terminated = self.simulator.outcome(state, action, next_state)
        return reward - self.cost(next_state), terminated

    def cost(self, next_state: th.Tensor) -> th.Tensor:
        return self.weight * self.contact.distance(next_state).log1p()
