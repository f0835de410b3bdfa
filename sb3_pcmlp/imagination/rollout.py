"""The one loop that imagines steps. It stays in tensors, and never branches on a value."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_pcmlp.interfaces import Simulator
from sb3_pcmlp.world_model.model import WorldModel

#: The most values that planners may ask of one rollout: a gigabyte.
MAX_VALUES = 2**28
# Larger temporaries would cost page faults.
_SCORED_ROWS = 8192
# Whole episodes are imagined this many steps at a time, until all have ended.
_STRETCH = 50

#: From the time and the states to action vectors, followed by whatever else is to be kept of the choice.
Actor = Callable[[int, th.Tensor], tuple[th.Tensor, ...]]
#: From states and action vectors to the states to go on from, followed by whatever else is to be kept of the step.
Advance = Callable[[th.Tensor, th.Tensor], tuple[th.Tensor, ...]]


class Rollout(NamedTuple):
    """Tensors of shape ``(time, batch, ...)``."""

    #: One more than there are steps.
    states: th.Tensor
    actions: th.Tensor
    #: The further results of the actor, and of advancing.
    choices: list[th.Tensor]
    effects: list[th.Tensor]


def rollout(advance: Advance, act: Actor, start: th.Tensor, length: int, first_time: int = 0) -> Rollout:
    states, chosen, effects = [start], [], []
    for time in range(first_time, first_time + length):
        chosen.append(act(time, states[-1]))
        state, *effect = advance(states[-1], chosen[-1][0])
        states.append(state)
        effects.append(effect)
    actions, *choices = map(th.stack, zip(*chosen, strict=True))
    return Rollout(th.stack(states), actions, choices, list(map(th.stack, zip(*effects, strict=True))))


def open_loop(advance: Advance, start: th.Tensor, actions: th.Tensor) -> Rollout:
    """The rollout of action vectors that are fixed beforehand."""
    return rollout(advance, lambda time, _: (actions[time],), start, len(actions))


def outcomes(simulator: Simulator, path: Rollout) -> tuple[th.Tensor, th.Tensor]:
    """The rewards and terminations of a rollout with no restarts. One large batch is far cheaper than one a step."""
    parts = path.states[:-1], path.actions, path.states[1:]
    scored = map(simulator.outcome, *(part.flatten(0, 1).split(_SCORED_ROWS) for part in parts))
    rewards, ends = (th.cat(chunks).view(len(path.actions), -1) for chunks in zip(*scored, strict=True))
    return rewards, ends


def lambda_returns(
    rewards: th.Tensor,
    terminated: th.Tensor,
    truncated: th.Tensor,
    next_values: th.Tensor,
    gamma: float,
    gae_lambda: float,
) -> th.Tensor:
    """
    ``G = r + γ (1 − terminated) ((1 − λ) V(s') + λ G')`` over ``(time, env)`` tensors (Sutton and Barto, eq. 12.18).

    After a truncated step, and after the last, ``G'`` is ``V(s')``. ``terminated`` may be a probability.
    """
    steps = rewards, gamma * (1 - terminated.float()), gae_lambda * ~truncated, next_values
    returns = [next_values[-1]]
    for reward, discount, weight, value in reversed(list(zip(*steps, strict=True))):
        returns.append(reward + discount * value.lerp(returns[-1], weight))
    return th.stack(returns[:0:-1])


def after_first(flags: th.Tensor) -> th.Tensor:
    """For each of a rollout's states, whether a step before it is flagged."""
    return th.cat([th.zeros_like(flags[:1]), flags]).cumsum(dim=0) > 0


@th.no_grad()
def replayed(world_model: WorldModel, obs: np.ndarray, actions: np.ndarray) -> Rollout:
    """The model's mean path from flat observations, under real action vectors of shape ``(time, batch, action)``."""
    start = world_model.scaler(obs)
    return open_loop(lambda *step: (world_model.mean_next_state(*step),), start, th.as_tensor(actions).to(start))


@th.no_grad()
def episode_rewards(simulator: Simulator, act: Actor, start: th.Tensor, length: int) -> th.Tensor:
    """Of one imagined episode from each start, by time. They are 0 after its end."""
    rewards, is_over = start.new_zeros(length, len(start)), start.new_zeros(1, len(start), dtype=th.bool)
    for first in range(0, length, _STRETCH):
        stretch = rewards[first : first + _STRETCH]
        path = rollout(simulator.advance, act, start, len(stretch), first)
        paid, ends = outcomes(simulator, path)
        start, is_over = path.states[-1], after_first(ends) | is_over[-1]
        stretch.copy_(paid.masked_fill(is_over[:-1], 0.0))
        if is_over[-1].all():
            break
    return rewards
