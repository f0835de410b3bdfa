"""Where every step away from the goal has a cost, a crash would be a way to stop paying."""

import numpy as np
import torch as th

from sb3_pcmlp.interfaces import Simulator
from sb3_pcmlp.world_model.shaping import ShapedSimulator


def cost_range(rewards: np.ndarray, terminated: np.ndarray) -> tuple[float, float] | None:
    """The worst reward of a step that goes on, and the best, at most 0. None if an ending can save no cost."""
    if terminated.all() or not terminated.any():
        return None
    worst, best = float(rewards[~terminated].min()), min(float(rewards.max()), 0.0)
    return (worst, best) if worst < best else None


class LastingFailure(ShapedSimulator):
    """
    An episode that terminates goes on paying its last step's shortfall from ``best``, which is nothing at the goal.

    :param worst: What a step pays below this is the price of the crash itself, and is paid once
    """

    def __init__(self, simulator: Simulator, worst: float, best: float, gamma: float) -> None:
        super().__init__(simulator)
        self.worst, self.best, self._later_steps = worst, best, later_steps(gamma)

    def shaped(
        self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor, reward: th.Tensor, terminated: th.Tensor
    ) -> th.Tensor:
        return reward - terminated * self._later_steps * (self.best - reward.clamp(self.worst, self.best))


def later_steps(gamma: float) -> float:
    """The discounted number of steps that follow one."""
    return gamma / max(1 - gamma, 1e-3)
