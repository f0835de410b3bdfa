"""
The problems that are planned for where an object seldom moves.

A model that has seen few contacts lets the object move from afar, and the policy would count on that. So in
imagination it moves only near contact, and there is a penalty for being far from it.
"""

from collections.abc import Callable

import numpy as np
import torch as th

from sb3_pcmlp.core.codec import GOAL_KEYS
from sb3_pcmlp.extensions.goals.contact import Contact
from sb3_pcmlp.extensions.goals.failure import later_steps
from sb3_pcmlp.extensions.goals.workspace import Workspace
from sb3_pcmlp.interfaces import Simulator
from sb3_pcmlp.world_model.model import WorldModel
from sb3_pcmlp.world_model.shaping import ShapedSimulator

# In widths from the middle of the contact box: how far contact is still likely, and how far the task policy may go at
# no cost. With more room it hovers beside the object, where pushing has no slope.
_REACH, _ROOM = 1.5, 0.3
# In units of an unvisited state's bonus: the explorer's cost for keeping away.
_EXPLORER_AWAY = 0.2
# In units of the rewards' range: the task policy's costs for keeping away, and for an object far from its goal.
_TASK_AWAY, _TASK_GAP = 1.0, 2.0

#: Of a step, from the state that it leads to.
Cost = Callable[[th.Tensor], th.Tensor]


class NearContact(ShapedSimulator):
    def __init__(self, simulator: Simulator, contact: Contact, costs: list[Cost], gamma: float) -> None:
        super().__init__(simulator)
        self.contact, self.costs = contact, costs
        self._later_steps = later_steps(gamma)

    def moved(self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor) -> th.Tensor:
        stays = (self.contact.offsets(state) > _REACH).any(dim=1, keepdim=True) & self.contact.rests
        return th.where(stays, state, next_state)

    def shaped(
        self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor, reward: th.Tensor, terminated: th.Tensor
    ) -> th.Tensor:
        # An episode that terminates pays for all later steps too, or failing would be a way to avoid the cost.
        return reward - sum(cost(next_state) for cost in self.costs) * (1 + self._later_steps * terminated)


def exploring_cost(contact: Contact, unit: float) -> Cost:
    """For being far from the object."""
    return lambda state: unit * _EXPLORER_AWAY * contact.offsets(state).norm(dim=1).log1p()


def task_cost(contact: Contact, world_model: WorldModel, workspace: Workspace, rewards: np.ndarray) -> Cost:
    """For being far from the object, and for the object's distance from its goal."""
    unit = float(np.ptp(np.quantile(rewards, [0.1, 1])))
    achieved, desired = (world_model.codec.obs.fields[key].columns for key in GOAL_KEYS)
    usual_gap = max(workspace.distance, float(np.finfo(np.float32).tiny))

    def cost(state: th.Tensor) -> th.Tensor:
        away = (contact.offsets(state) - _ROOM).relu().norm(dim=1).log1p()
        rows = world_model.scaler.unscale(state)
        gap = (rows[:, desired] - rows[:, achieved]).norm(dim=1).float()
        # The gap's cost is bounded, or the risk of a clumsy push would teach the policy not to push at all.
        return unit * (_TASK_AWAY * away + _TASK_GAP * (1 - th.exp(-gap / usual_gap)))

    return cost
