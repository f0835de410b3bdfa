"""A simulator that wraps another, and changes its rewards."""

import torch as th

from sb3_pcmlp.interfaces import Simulator


class ShapedSimulator(Simulator):
    """Subclasses give :meth:`shaped`."""

    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator

    def shaped(
        self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor, reward: th.Tensor, terminated: th.Tensor
    ) -> th.Tensor:
        """The new reward of a step. ``terminated`` may be a probability."""
        raise NotImplementedError

    def advance(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return self.simulator.advance(state, action)

    def with_derived(self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor) -> th.Tensor:
        return self.simulator.with_derived(state, action, next_state)

    def outcome(self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        reward, terminated = self.simulator.outcome(state, action, next_state)
        return self.shaped(state, action, next_state, reward, terminated), terminated

    def expected_outcome(
        self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor
    ) -> tuple[th.Tensor, th.Tensor]:
        reward, terminated = self.simulator.expected_outcome(state, action, next_state)
        return self.shaped(state, action, next_state, reward, terminated), terminated
