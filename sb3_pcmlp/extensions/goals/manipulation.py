"""
The problems that are planned for where an object seldom moves.

A model that has seen few contacts lets the object move from afar, and both policies would count on that. So in
imagination it moves only near contact, and keeping away from it costs.
"""

from collections.abc import Callable

import numpy as np
import torch as th

from sb3_pcmlp.extensions.goals.contact import Contact
from sb3_pcmlp.extensions.goals.workspace import Workspace
from sb3_pcmlp.imagination.episodes import Problem, TransitionBatch
from sb3_pcmlp.interfaces import Simulator
from sb3_pcmlp.world_model.model import WorldModel
from sb3_pcmlp.world_model.shaping import ShapedSimulator

# In widths from the middle of the contact box: how far contact is still likely, and how far the task policy may go at
# no cost. It needs that room to get round the object.
_REACH, _ROOM = 1.5, 1.0
# Against the bonus of what was never seen: the explorer's costs for keeping away, and for leaving the workspace.
_EXPLORER_AWAY, _EXPLORER_OUTSIDE = 0.2, 0.5
# Against the range of the rewards: the task policy's costs for keeping away, and for an object far from its goal.
_TASK_AWAY, _TASK_GAP = 1.0, 2.0


class NearContact(ShapedSimulator):
    """:param cost: Of a step, from the state that it leads to"""

    def __init__(self, simulator: Simulator, contact: Contact, cost: Callable[[th.Tensor], th.Tensor]) -> None:
        super().__init__(simulator)
        self.contact, self.cost = contact, cost

    def advance(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        next_state, drift = self.simulator.advance(state, action)
        stays = (self.contact.offsets(state) > _REACH).any(dim=1, keepdim=True) & self.contact.rests
        return th.where(stays, state, next_state), drift

    def shaped(
        self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor, reward: th.Tensor, terminated: th.Tensor
    ) -> th.Tensor:
        return reward - self.cost(next_state)


def for_explorer(
    problem: Problem, world_model: WorldModel, contact: Contact, workspace: Workspace, bonus_coef: float
) -> Problem:
    """The explorer pays for keeping away from the object, and for moving it out of the workspace."""
    unit, achieved = bonus_coef * problem.reward_scale, world_model.codec.obs.fields["achieved_goal"].columns

    def cost(state: th.Tensor) -> th.Tensor:
        away = contact.offsets(state).norm(dim=1).log1p()
        is_outside = th.as_tensor(~workspace.holds(world_model.scaler.restore(state)[:, achieved])).to(state)
        return unit * (_EXPLORER_AWAY * away + _EXPLORER_OUTSIDE * is_outside)

    return _near_contact(problem, NearContact(problem.simulator, contact, cost))


def for_task_policy(problem: Problem, world_model: WorldModel, contact: Contact, workspace: Workspace) -> Problem:
    """The task policy pays for keeping away from the object, and for the object's distance from its goal."""
    assert problem.real is not None
    unit, usual_gap = problem.real().reward_range, max(workspace.distance, float(np.finfo(np.float32).tiny))

    def cost(state: th.Tensor) -> th.Tensor:
        away = (contact.offsets(state) - _ROOM).relu().norm(dim=1).log1p()
        gap = world_model.scaler.unscale(state)[:, world_model.codec.obs.gap].norm(dim=1).float()
        # The gap's cost is bounded, or the risk of a clumsy push would teach the policy not to push at all.
        return unit * (_TASK_AWAY * away + _TASK_GAP * (1 - th.exp(-gap / usual_gap)))

    return _near_contact(problem, NearContact(problem.simulator, contact, cost))


def _near_contact(problem: Problem, simulator: NearContact) -> Problem:
    """``problem`` in this simulator, and with its costs on the real steps too."""
    plain = problem.real
    assert plain is not None

    def real() -> TransitionBatch:
        steps = plain()
        return steps._replace(reward=steps.reward - simulator.cost(steps.next_state))

    return problem._replace(simulator=simulator, real=real)
