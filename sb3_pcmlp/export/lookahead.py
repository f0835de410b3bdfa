"""A policy with its lookahead, as one module that can be traced."""

import copy
from typing import Any

import torch as th

from sb3_pcmlp.export.modules import Observation, PlainPolicyWithHistory
from sb3_pcmlp.extensions.lookahead.mppi import Lookahead, Outcome


class PlainLookahead(PlainPolicyWithHistory):
    """
    Its ``state`` is the lookahead's packed carry. It holds its own copy of every network, on the CPU.

    :param outcome: Stands in for the lookahead's own, if that calls the user's functions
    """

    def __init__(self, lookahead: Lookahead, outcome: Outcome | None, **options: Any) -> None:
        super().__init__(lookahead.policy, is_noisy=False, **options)
        # Optimisers and distributions cannot be copied or traced, and the user's functions must not come along.
        task = lookahead.world_model.task
        names = "optimizer", "_optimizer", "action_dist", "owner"
        dropped = [getattr(module, name, None) for module in lookahead.modules() for name in names]
        memo = {id(part): None for part in [*dropped, *([] if outcome is None else [task])]}
        self.lookahead = copy.deepcopy(lookahead, memo).cpu()
        if outcome is not None:
            self.lookahead.outcome = outcome
        if self.dtype == th.float32:
            self.lookahead.float()
        self.eval().requires_grad_(False)

    @property
    def state_size(self) -> int:
        return self.lookahead.state_size

    def forward(self, obs: Observation, state: th.Tensor | None = None) -> Any:  # type: ignore[override]
        if state is None:
            raise ValueError(
                "A policy with a lookahead needs its state: `action, state = module(obs, state)`, starting from "
                "`torch.zeros(batch, module.state_size)`."
            )
        return self.step(self.rows(obs), state, None)

    def step(self, rows: th.Tensor, state: th.Tensor, masks: th.Tensor | None) -> tuple[th.Tensor, th.Tensor]:
        carry = self.lookahead(rows, self.lookahead.unpacked(state.to(self.dtype)))
        action = self.codec.action.to_env_tensor(self.codec.action.from_vector(carry.action), self.action_dtype)
        return action, carry.packed().to(self.state_dtype)
