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
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.extensions.goals.moves import moves
from sb3_pcmlp.imagination.episodes import Problem, TransitionBatch
from sb3_pcmlp.interfaces import Simulator
from sb3_pcmlp.world_model.shaping import ShapedSimulator

_FEWEST_TOUCHES = 3
# An object that moves in more steps than this share is not hard to find.
_RARE_SHARE = 0.3
# A column's width is that of its middle three fifths. It marks contact if that shrinks to this share during moves.
_QUANTILES = 0.2, 0.5, 0.8
_TELLING_WIDTH, _LEAST_WIDTH = 0.4, 0.1
# In widths: how far from the middle contact is still likely.
_REACH = 1.5
# What an explorer pays for keeping away from the object, against the bonus of what was never seen.
_WEIGHT = 0.2


class Contact(NamedTuple):
    """A box in the states that holds the starts of the object's moves, and little else."""

    columns: th.Tensor
    middle: th.Tensor
    width: th.Tensor
    #: The columns that seldom change: the object's own.
    rests: th.Tensor

    @classmethod
    def of(cls, steps: Transitions, codec: ObservationCodec, scaler: Scaler) -> "Contact | None":
        """None unless ``achieved_goal`` seldom moves in these ordered steps, and some columns tell when."""
        changes, state = steps.next_obs - steps.obs, scaler(steps.obs)
        is_move = moves(changes[:, codec.fields["achieved_goal"].columns])
        # Once it moves, it may slide or fall by itself.
        is_touch = is_move & ~np.append(False, (is_move & steps.continues)[:-1])
        if is_touch.sum() < _FEWEST_TOUCHES or is_move.mean() >= _RARE_SHARE:
            return None
        rests = np.array([moves(column[:, None]).mean() < _RARE_SHARE for column in changes.T])
        levels = th.tensor(_QUANTILES).to(state)
        (low, middle, high), (lowest, _, highest) = (rows.quantile(levels, dim=0) for rows in (state[is_touch], state))
        is_telling = (high - low < _TELLING_WIDTH * (highest - lowest)).cpu().numpy() & ~rests & codec.is_dynamic
        if not is_telling.any():
            return None
        columns = th.as_tensor(np.flatnonzero(is_telling), device=state.device)
        width = (high - low).maximum(_LEAST_WIDTH * (highest - lowest))
        return cls(columns, middle[columns], width[columns], th.as_tensor(rests, device=state.device))

    def offsets(self, state: th.Tensor) -> th.Tensor:
        """From the middle of the box, in widths."""
        return (state[:, self.columns] - self.middle).abs() / self.width


class NearContact(ShapedSimulator):
    """:param weight: What a step costs at about two widths from contact"""

    def __init__(self, simulator: Simulator, contact: Contact, weight: float) -> None:
        super().__init__(simulator)
        self.contact, self.weight = contact, weight

    def advance(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        next_state, drift = self.simulator.advance(state, action)
        stays = (self.contact.offsets(state) > _REACH).any(dim=1, keepdim=True) & self.contact.rests
        return th.where(stays, state, next_state), drift

    def shaped(
        self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor, reward: th.Tensor, terminated: th.Tensor
    ) -> th.Tensor:
        return reward - self.cost(next_state)

    def cost(self, next_state: th.Tensor) -> th.Tensor:
        return self.weight * self.contact.offsets(next_state).norm(dim=1).log1p()


def near_contact(problem: Problem, contact: Contact, bonus_coef: float) -> Problem:
    near, plain = NearContact(problem.simulator, contact, _WEIGHT * bonus_coef * problem.reward_scale), problem.real
    assert plain is not None

    def real() -> TransitionBatch:
        steps = plain()
        return steps._replace(reward=steps.reward - near.cost(steps.next_state))

    return problem._replace(simulator=near, real=real)
