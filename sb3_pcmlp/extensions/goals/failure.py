"""Where steps away from the goal have a cost, a crash would be a way to stop paying."""

import numpy as np
import torch as th


def cost_range(rewards: np.ndarray, terminated: np.ndarray) -> tuple[float, float] | None:
    """
    The worst reward of a step that goes on, and the reward from which an ending is a success.

    None if steps have no cost, or every ending so far was a success. The model only roughly knows where episodes end,
    so it would otherwise charge the steps just short of the goal as failures.
    """
    if not len(going_on := rewards[~terminated]):
        return None
    # Where those steps all pay the same, only the endings show what a success pays.
    worst, best = float(going_on.min()), min(float((going_on if np.ptp(going_on) else rewards).max()), 0.0)
    return (worst, best) if worst < best and (rewards[terminated] < best).any() else None


def lasting_cost(worst: float, best: float, gamma: float, reward: th.Tensor) -> th.Tensor:
    """
    What an episode's last reward falls short of ``best``, paid again at every later step.

    The part below ``worst`` is the price of the crash itself, and is not repeated.
    """
    return later_steps(gamma) * (best - reward.nan_to_num(best).clamp(worst, best))


def later_steps(gamma: float) -> float:
    """The discounted number of steps that follow one."""
    return gamma / max(1 - gamma, 1e-3)
