"""Real actions within limits: one that the model cannot show to be safe is replaced."""

from collections.abc import Callable

import numpy as np
import torch as th

from sb3_pcmlp.extensions.limits.costs import Limits
from sb3_pcmlp.imagination.rollout import Actor, after_first, outcomes, rollout
from sb3_pcmlp.world_model.model import WorldModel

# An action is safe if none of this many imagined futures is forbidden, over this many steps after its history's length.
_N_FUTURES, _N_STEPS = 8, 10
# The futures stray this many times as far from the mean as the model expects.
_EXAGGERATION = 2.0
_N_ALTERNATIVES = 8


class Shield:
    """
    Looks ahead from a proposed action, with the way back from it: the fallback's, or else the task policy's.

    :param way_back: Makes an actor that stands for the fallback in this many futures of every env
    :param task_actor: Of a policy that has been planned within the limits
    """

    def __init__(
        self, world_model: WorldModel, way_back: Callable[[int], Actor] | None, task_actor: Actor | None
    ) -> None:
        self.world_model, self.way_back, self.task_actor = world_model, way_back, task_actor
        self.codec = world_model.codec

    @th.no_grad()
    def __call__(self, rows: np.ndarray, actions: th.Tensor) -> tuple[th.Tensor, np.ndarray]:
        """Actions in policy form, and which of the given ones were unsafe. With no fallback, those are replaced."""
        state, action = self.world_model.scaler(rows), self.codec.action
        vectors = action.to_vector(actions).to(state)
        is_unsafe = self._risks(state, vectors) > 0
        unsafe = th.as_tensor(is_unsafe, device=state.device)
        if is_unsafe.any() and self.way_back is None:
            vectors[unsafe] = self._least_risky(state[unsafe], vectors[unsafe])
        return action.from_vector(vectors), is_unsafe

    def _least_risky(self, state: th.Tensor, proposed: th.Tensor) -> th.Tensor:
        drawn = self.codec.action.to_vector(self.codec.action.random(_N_ALTERNATIVES * len(state))).to(state)
        own = self.task_actor(0, state)[0] if self.task_actor else proposed
        candidates = th.cat([own, proposed, drawn]).view(-1, *proposed.shape)
        risks = self._risks(state.repeat(len(candidates), 1), candidates.flatten(0, 1)).reshape(len(candidates), -1)
        return candidates[risks.argmin(axis=0), np.arange(len(state))]

    def _risks(self, state: th.Tensor, first: th.Tensor) -> np.ndarray:
        """For each, how many steps of its futures are forbidden."""
        world, codec = self.world_model, self.codec
        first, actor = first.repeat(_N_FUTURES, 1), self.way_back(_N_FUTURES) if self.way_back else self.task_actor

        def act(time: int, state: th.Tensor) -> tuple[th.Tensor, ...]:
            return (world.limited(state, actor(time, state)[0] if time and actor else first),)

        def advance(state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, ...]:
            next_state, drift = world.advance(state, action)
            if not codec.obs.has_discrete:
                next_state = world.mean_next_state(state, action).lerp(next_state, _EXAGGERATION)
            return next_state, drift

        path = rollout(advance, act, state.repeat(_N_FUTURES, 1), codec.obs.history.length + _N_STEPS)
        obs, next_obs = (world.scaler.restore(states.flatten(0, 1)) for states in (path.states[:-1], path.states[1:]))
        assert isinstance(world.task.limits, Limits)
        is_forbidden = world.task.limits.is_forbidden(codec, obs, path.actions.flatten(0, 1), next_obs)
        is_over = after_first(outcomes(world, path)[1])[:-1]
        is_risky = (th.as_tensor(is_forbidden).view_as(is_over).to(is_over) | ~path.effects[0].isfinite()) & ~is_over
        return is_risky.view(-1, len(state)).sum(dim=0).cpu().numpy()
