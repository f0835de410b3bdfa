"""Hindsight experience replay (Andrychowicz et al., 2017): goals that were reached stand in for those that were set."""

import numpy as np
import torch as th

from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.world_model import functions
from sb3_pcmlp.world_model.model import WorldModel

_HINDSIGHT_SHARE = 0.5
# An object mostly rests, so most copies already meet their goal and teach only to leave it be. They weigh this much.
_WEIGHT_AT_GOAL = 0.03


def with_hindsight(
    world_model: WorldModel, steps: Transitions, probability: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The steps' flat observations, then each again with a goal from later in its episode; and their odds."""
    codec, rows = world_model.codec.obs, np.arange(steps.size)
    (lasts,) = np.nonzero(~steps.continues)
    remaining = lasts[np.searchsorted(lasts, rows)] - rows
    later = rows + (th.rand(steps.size, dtype=th.float64).numpy() * (remaining + 1)).astype(int)
    obs = codec.with_goals(steps.obs, steps.next_obs[later][:, codec.fields["achieved_goal"].columns])
    weights = probability * np.where(is_at_goal(world_model, steps._replace(obs=obs)), _WEIGHT_AT_GOAL, 1.0)
    shares = [(1 - _HINDSIGHT_SHARE) * probability, _HINDSIGHT_SHARE * weights / weights.sum()]
    return np.concatenate([steps.obs, obs]), np.concatenate(shares)


def is_at_goal(world_model: WorldModel, steps: Transitions) -> np.ndarray:
    """Whether staying put at each step's start is paid as much as it would be if the goal were exactly there."""
    codec, reward_fn, action = world_model.codec, world_model.reward_fn, th.as_tensor(steps.action)
    assert reward_fn is not None
    exact = codec.obs.with_goals(steps.obs, steps.obs[:, codec.obs.fields["achieved_goal"].columns])
    paid, best = (functions.evaluate("reward_fn", reward_fn, codec, obs, action, obs) for obs in (steps.obs, exact))
    return paid >= best
