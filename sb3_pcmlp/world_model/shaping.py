"""A simulator that wraps another, and changes its rewards or its moves."""

import torch as th

from sb3_pcmlp.interfaces import Simulator


class ShapedSimulator(Simulator):
    """Subclasses give :meth:`shaped`, and perhaps :meth:`moved`."""

    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator

    def shaped(
        self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor, reward: th.Tensor, terminated: th.Tensor
    ) -> th.Tensor:
        """The new reward of a step. ``terminated`` may be a probability."""
        raise NotImplementedError

    def moved(self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor) -> th.Tensor:
        """Where a step leads instead."""
        return next_state

    def advance(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        next_state, drift = self.simulator.advance(state, action)
        return self.moved(state, action, next_state), drift

    def draw(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        next_state, drift = self.simulator.draw(state, action)
        return self.moved(state, action, next_state), drift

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
