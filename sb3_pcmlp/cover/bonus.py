"""The exploration bonus, made from the cover."""

import math
from collections.abc import Callable

import numpy as np
import torch as th
from torch import nn

from sb3_pcmlp.core import linalg
from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.data.transitions import Transitions, telling_share
from sb3_pcmlp.interfaces import Simulator
from sb3_pcmlp.world_model.shaping import ShapedSimulator

#: What ``bonus_coef="auto"`` stands for while no reward shows the way, and once some do.
UNGUIDED_COEF, GUIDED_COEF = 15.0, 1.0
#: What it stands for while rewards vary only as a cost of acting. Full effort can cost several standard deviations.
COSTLY_COEF = 60.0
# The real steps between switches of the kernel's length, unless an iteration is longer.
_SEARCH_STEPS = 1000


def reward_scale(rewards: np.ndarray, weights: np.ndarray) -> float:
    """The rewards' standard deviation; their size if they are all the same; 1 if they are all 0."""
    finite = np.isfinite(rewards)
    if not finite.any():
        return 1.0
    rewards, weights = rewards[finite], weights[finite]
    if np.ptp(rewards) == 0:
        return abs(float(rewards[0])) or 1.0
    return math.sqrt(np.average((rewards - np.average(rewards, weights=weights)) ** 2, weights=weights))


def bonus_scale(steps: Transitions, rewards: np.ndarray, weights: np.ndarray) -> float:
    """The scale of the rewards that end no episode, if any is not 0. A prize would make the bonus swamp them."""
    goes_on = ~steps.terminated if rewards[~steps.terminated].any() else slice(None)
    return reward_scale(rewards[goes_on], weights[goes_on])


def auto_coef(steps: Transitions, rewards: np.ndarray, weights: np.ndarray) -> float:
    """A reward that ends the episode shows no way: it may be a decoy, and says nothing of the steps before it."""
    if telling_share(steps, rewards, weights):
        return GUIDED_COEF
    return COSTLY_COEF if len(np.unique(rewards[~steps.terminated & np.isfinite(rewards)])) > 1 else UNGUIDED_COEF


def searches_gaps(steps: Transitions, n_seen: int, steps_per_iteration: int) -> bool:
    """
    Whether the kernel should be narrow: in every other stretch, while all rewards are equal and nothing has terminated.

    A wide kernel leads outwards, but treats a place as visited if its surroundings are. A narrow one finds such gaps.
    """
    stretch = n_seen // max(_SEARCH_STEPS, steps_per_iteration)
    return bool(stretch and stretch % 2 == 0 and np.ptp(steps.reward) == 0 and not steps.terminated.any())


class Bonus(nn.Module):
    """
    ``min(gain · sqrt(φᵀ Σ̂ₙ⁻¹ φ), cap) − offset``, for the cover as it stood at the last :meth:`calibrate`.

    In the paper's form, the gain is ``coef`` and the offset 0. In the unit-free form, what was never seen earns about
    ``coef`` reward scales, and less as the cover fills. Its mean on the data is 0, so that the bonus is no reason to
    end or to prolong an episode.

    :param cap: In the units of ``coef``; None for no cap
    """

    scaled_whitener: th.Tensor
    limit: th.Tensor
    offset: th.Tensor

    def __init__(self, cover: Cover, coef: float, cap: float | None, is_unit_free: bool) -> None:
        super().__init__()
        # Not a submodule: the cover has a state dict of its own.
        self._cover = (cover,)
        self.coef, self.cap, self.is_unit_free = coef, cap, is_unit_free
        self.register_buffer("scaled_whitener", th.zeros_like(cover.whitener, dtype=th.float32))
        self.register_buffer("limit", cover.input_weights.new_zeros(()))
        self.register_buffer("offset", cover.input_weights.new_zeros(()))

    @property
    def dominance(self) -> float:
        """From 0 to 1, as its weight nears that for a task with no guiding reward. Aids to exploring follow it."""
        return min(self.coef / UNGUIDED_COEF, 1.0) if self.is_unit_free else 1.0

    def forward(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        features = self._cover[0].embed(state, action)
        return linalg.elliptical_norm(features, self.scaled_whitener).minimum(self.limit) - self.offset

    def calibrate(self, reward_scale: float) -> dict[str, float]:
        """Catch up with the cover, and return the size of the bonus on its data, before the offset."""
        (cover,) = self._cover
        steps, weights = cover.reservoir.view()
        gain = self.coef * (reward_scale * math.sqrt(cover.reg) if self.is_unit_free else 1.0)
        limit = math.inf if self.cap is None else self.cap * (reward_scale if self.is_unit_free else 1.0)
        on_data = np.minimum(gain * cover.uncertainty(steps.obs, steps.action, th.float32), limit)
        mean = float(np.average(on_data, weights=weights))
        self.scaled_whitener.copy_(gain * cover.whitener)
        self.limit.fill_(min(limit, th.finfo(th.float32).max))
        self.offset.fill_(mean if self.is_unit_free else 0.0)
        return {"bonus_mean": mean, "bonus_max": float(on_data.max())}


class BonusSimulator(ShapedSimulator):
    """Adds a bonus to a simulator's reward or, if ``reward_free``, pays the bonus alone."""

    #: From states and action vectors to whether each may earn a bonus. The others get the least that there is.
    is_eligible: Callable[[th.Tensor, th.Tensor], th.Tensor] | None = None

    def __init__(self, simulator: Simulator, bonus: Bonus, reward_free: bool) -> None:
        super().__init__(simulator)
        self.bonus, self.reward_free = bonus, reward_free

    def shaped(
        self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor, reward: th.Tensor, terminated: th.Tensor
    ) -> th.Tensor:
        bonus = self.bonus(state, action)
        if self.is_eligible is not None:
            bonus = th.where(self.is_eligible(state, action), bonus, -self.bonus.offset)
        return bonus if self.reward_free else reward + bonus
