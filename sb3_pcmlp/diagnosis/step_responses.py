"""What the world model expects after a step in each action."""

from typing import NamedTuple

import numpy as np
import torch as th

from sb3_pcmlp.core.randomness import seeded
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.diagnosis.counterfactual import effect_errors
from sb3_pcmlp.imagination.rollout import Actor, rollout
from sb3_pcmlp.world_model.model import WorldModel

_N_DRAWS = 64


class StepResponses(NamedTuple):
    """In the env's units. The responses are differences from holding the action, of shape (time, action, reading)."""

    mean: np.ndarray
    #: Among the model's members, and among the errors that the real steps do not rule out.
    std: np.ndarray
    #: The step in each action.
    sizes: np.ndarray


@th.no_grad()
def step_responses(
    world_model: WorldModel, steps: Transitions, actor: Actor | None, rows: np.ndarray, length: int, size: float
) -> StepResponses:
    """
    :param actor: Gives the action to step from. With None, it is that of the nearest real step.
    :param rows: One flat observation, at which the plant is taken to have rested
    :param size: As a share of each action's range
    """
    codec, scaler = world_model.codec, world_model.scaler
    distances = (scaler(steps.obs) - scaler(rows))[:, : codec.obs.n_read].norm(dim=1)
    start = th.as_tensor(rows, device=distances.device)
    held = th.as_tensor(steps.action[[int(distances.argmin())]], device=start.device)
    for _ in range(codec.obs.history.length):
        start = codec.obs.history.pushed(start, held, start)
    held = actor(0, scaler(start))[0] if actor else held
    for _ in range(codec.obs.history.length):
        start = codec.obs.history.pushed(start, held, start)
    moves = th.where(held[0] + 2 * size > 1, -2 * size, 2 * size)
    errors = effect_errors(world_model, steps.with_outcomes().relinked(), _N_DRAWS)
    errors = scaler.difference(th.nn.functional.pad(errors, (0, codec.obs.size - codec.obs.n_read)))

    def paths(move: th.Tensor, is_drawn: bool) -> th.Tensor:
        def advance(state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor]:
            if not is_drawn:
                return (world_model.mean_next_state(state, action),)
            return (world_model.with_derived(state, action, world_model.advance(state, action)[0] + move @ errors),)

        count = _N_DRAWS if is_drawn else 1
        # With common random numbers, the noise of a step cancels in the difference of two paths.
        with seeded(start.device, 0):
            path = rollout(
                advance, lambda *_: ((held + move).expand(count, -1),), scaler(start).expand(count, -1), length
            )
        return scaler.unscale(path.states)[..., : codec.obs.n_read]

    def responses(is_drawn: bool) -> th.Tensor:
        unmoved = paths(0 * moves, is_drawn)
        return th.stack([paths(move, is_drawn) - unmoved for move in moves.diag()], dim=1)

    mean, std = responses(is_drawn=False)[:, :, 0], responses(is_drawn=True).std(dim=2)
    return StepResponses(mean.cpu().numpy(), std.cpu().numpy(), moves.cpu().numpy() * codec.action.half_range)
