"""
Teaching the task policy the way to its destination on a route map, by example.

Policy gradients leave it heading straight for each goal: one step aside gains next to nothing, since the policy then
turns back to the same wall.
"""

import copy
from typing import Any

import torch as th

from sb3_pcmlp.agent.imitation import imitate
from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.extensions.routes.router import RoutedSimulator
from sb3_pcmlp.imagination.episodes import Problem
from sb3_pcmlp.imagination.rollout import Actor, after_first, open_loop, outcomes, rollout

# With more, it is a body that has to walk, and no one action that is held takes it anywhere.
_MOST_ACTIONS = 4
_HELD_STEPS = 5
_CHUNK_ROWS = 2048
_JUDGED_STARTS, _JUDGED_STEPS = 256, 200


def can_steer(problem: Problem, codec: Codec) -> bool:
    """Whether to imitate the shortest road. It ignores costs and failures, so the map must have none."""
    destination = problem.simulator.destination if isinstance(problem.simulator, RoutedSimulator) else None
    if destination is None or destination.has_hazards or problem.explores:
        return False
    return codec.action.is_continuous and codec.action.size <= _MOST_ACTIONS


def steer(policy: Any, problem: Problem, codec: Codec) -> None:
    """Fit the policy to the actions that shorten the road most, and keep that if it ends nearer its destination."""
    simulator, starts = problem.simulator, problem.starts
    assert isinstance(simulator, RoutedSimulator)

    def act(_time: int, state: th.Tensor) -> tuple[th.Tensor]:
        return (codec.action.to_vector(policy.get_distribution(codec.obs.for_policy(state)).sample()),)

    before, weights = _road_left(simulator, act, starts[:_JUDGED_STARTS]), copy.deepcopy(policy.state_dict())
    actions = th.cat([_downhill(simulator, states, codec.action.size) for states in starts.split(_CHUNK_ROWS)])
    imitate(policy, codec, starts, actions)
    if not _road_left(simulator, act, starts[:_JUDGED_STARTS]) < before:
        policy.load_state_dict(weights)


@th.no_grad()
def _road_left(simulator: RoutedSimulator, act: Actor, starts: th.Tensor) -> float:
    """
    The mean length of road from where imagined episodes end to their destinations.

    Judging by return would favour a policy that is quick to reach near goals, and stays at a wall for all others.
    """
    assert simulator.destination is not None
    path = rollout(simulator.advance, act, starts, _JUDGED_STEPS)
    n_steps = (~after_first(outcomes(simulator, path)[1])[:-1]).sum(dim=0)
    ends = path.states[n_steps, th.arange(len(starts))]
    lengths = simulator.destination.lengths(starts)
    at_start, at_end = (simulator.routes.road_ahead(state, lengths) for state in (starts, ends))
    # Where no road leads to the goal, the length is infinite. An episode that ends in such a place has gained nothing.
    return th.where(at_end.isinf(), at_start, at_end)[at_start.isfinite()].mean().item()


@th.no_grad()
def _downhill(simulator: RoutedSimulator, states: th.Tensor, n_actions: int) -> th.Tensor:
    """Each action in proportion to the road that it saves, if it is held at one bound and not at the other."""
    assert simulator.destination is not None
    lengths = simulator.destination.lengths(states)

    def road_after(action: th.Tensor) -> th.Tensor:
        path = open_loop(simulator.advance, states, action.expand(_HELD_STEPS, len(states), -1))
        return simulator.routes.road_ahead(path.states[-1], lengths)

    saved = th.stack([road_after(-push) - road_after(push) for push in th.eye(n_actions).to(states)], dim=1)
    # Where no road leads to the goal, both are infinite.
    saved = saved.nan_to_num(0.0, 0.0, 0.0)
    return saved / saved.abs().amax(dim=1, keepdim=True).clamp(min=1e-6)
