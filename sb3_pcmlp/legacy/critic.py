"""The critic of 0.2.0's and 0.3.0's default planner. A lookahead that they saved uses it until the agent trains."""

from collections.abc import Callable, Mapping
from typing import Any

import torch as th
from torch import nn

from sb3_pcmlp.core.nets import StackedMlp

_PREFIX = "critics.0."


def saved_critic(planner_state: Any) -> dict[str, Any]:
    """The task's ``Q`` network in a planner's state dict, as plain data. It is empty if there is none."""
    items = planner_state.items() if isinstance(planner_state, Mapping) else ()
    return {key.removeprefix(_PREFIX): value.cpu().numpy() for key, value in items if key.startswith(_PREFIX)}


class QCritic(nn.Module):
    """
    :param act: From states to the policy's action vectors
    :param activation: Its name in ``torch.nn.functional``; None for the default of the release that saved it
    """

    scale: th.Tensor

    def __init__(self, act: Callable, arrays: Mapping[str, Any], activation: str | None = None) -> None:
        super().__init__()
        self.act = act
        shapes = [array.shape for key, array in arrays.items() if key.startswith("net.weights.")]
        n_members = shapes[0][0]
        with th.random.fork_rng([]):
            self.net = StackedMlp(n_members, [*(shape[2] for shape in shapes), 1], is_normalized=True)
        self.net.activation = getattr(nn.functional, activation or ("silu" if n_members == 1 else "relu"))
        self.register_buffer("scale", th.zeros(2))
        self.load_state_dict({key: th.as_tensor(arrays[key]) for key in self.state_dict()})

    def forward(self, state: th.Tensor) -> th.Tensor:
        return self.net(th.cat([state, self.act(state)], dim=-1)).mean(dim=0)[:, 0] * self.scale[1] + self.scale[0]
