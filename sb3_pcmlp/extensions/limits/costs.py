"""What the user forbids or frowns on, as costs that planning pays."""

from typing import NamedTuple

import numpy as np
import torch as th

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.world_model import functions
from sb3_pcmlp.world_model.functions import TaskFunction


class Limits(NamedTuple):
    constraint_fn: TaskFunction | None = None
    #: For a forbidden step, in the units of rewards.
    violation_cost: float = 0.0
    #: For the squared change from one action to the next, on their scale of [-1, 1].
    action_change_cost: float = 0.0

    @property
    def are_set(self) -> bool:
        return self.constraint_fn is not None or self.action_change_cost > 0

    def is_forbidden(self, codec: Codec, obs: np.ndarray, action: th.Tensor, next_obs: np.ndarray) -> np.ndarray:
        if self.constraint_fn is None:
            return np.zeros(len(obs), dtype=bool)
        # What cannot be judged is not allowed.
        return ~(functions.evaluate("constraint_fn", self.constraint_fn, codec, obs, action, next_obs) <= 0)

    def costs(self, codec: Codec, obs: np.ndarray, action: th.Tensor, next_obs: np.ndarray) -> dict[str, np.ndarray]:
        costs = {"violation_cost": self.violation_cost * self.is_forbidden(codec, obs, action, next_obs)}
        if self.action_change_cost > 0:
            costs["change_cost"] = self.change_costs(codec, th.as_tensor(obs), action.cpu()).numpy()
        return costs

    def change_costs(self, codec: Codec, obs: th.Tensor, action: th.Tensor) -> th.Tensor:
        last, has_last = codec.obs.history.last_action(obs)
        return self.action_change_cost * has_last.to(obs) * (action - last).square().sum(dim=1)
