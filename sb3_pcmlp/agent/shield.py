"""Real actions within limits: one that the model cannot show to be safe is replaced."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.imagination.rollout import Actor, after_first, outcomes, rollout
from sb3_pcmlp.world_model.model import WorldModel

#: ``f(obs) -> action``, on NumPy batches in the env's own format and units.
Controller = Callable[[Any], np.ndarray]

# An action is safe if none of this many imagined futures is forbidden, over this many steps after its history's length.
_N_FUTURES, _N_STEPS = 8, 10
# The futures stray this many times as far from the mean as the model expects.
_EXAGGERATION = 2.0
_N_ALTERNATIVES = 8
# Until there is a model, a trusted controller acts with this noise, or at random this often: else no step shows what
# another action would do.
_FIRST_NOISE, _FIRST_RANDOM_SHARE = 0.2, 0.1


def fallback_actions(fallback: Controller, codec: Codec, rows: np.ndarray) -> th.Tensor:
    """In policy form, for flat observations."""
    actions = np.asarray(fallback(codec.obs.decode(rows)))
    expected = len(rows), *codec.action.shape
    if actions.shape != expected or actions.dtype.kind not in "biuf" or not np.isfinite(actions).all():
        raise ValueError(
            f"`fallback_policy` must return a finite action for each row of its batch: expected shape {expected}, got "
            f"{actions.dtype} of shape {actions.shape}. Index columns as obs[:, i]."
        )
    return th.as_tensor(codec.action.from_env(actions))


def first_actions(fallback: Controller, codec: Codec, rows: np.ndarray) -> th.Tensor:
    actions = fallback_actions(fallback, codec, rows)
    if codec.action.is_continuous:
        return actions + _FIRST_NOISE * th.randn_like(actions)
    return th.where(th.rand(len(rows), 1) < _FIRST_RANDOM_SHARE, codec.action.random(len(rows)), actions)


class Shield:
    """
    Looks ahead from a proposed action, with the way back from it: the fallback's, or else the task policy's.

    :param task_actor: Of a policy that has been planned within the limits
    """

    def __init__(self, world_model: WorldModel, fallback: Controller | None, task_actor: Actor | None) -> None:
        self.world_model, self.fallback, self.task_actor = world_model, fallback, task_actor
        self.codec = world_model.codec

    @th.no_grad()
    def __call__(self, rows: np.ndarray, actions: th.Tensor) -> tuple[th.Tensor, np.ndarray]:
        """The actions to take from flat observations, in policy form, and which of them were replaced."""
        state, action = self.world_model.scaler(rows), self.codec.action
        vectors = action.to_vector(actions).to(state)
        is_unsafe = self._risks(state, vectors) > 0
        unsafe = th.as_tensor(is_unsafe, device=state.device)
        if is_unsafe.any() and self.fallback is not None:
            vectors[unsafe] = action.to_vector(fallback_actions(self.fallback, self.codec, rows[is_unsafe])).to(state)
        elif is_unsafe.any():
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
        first = first.repeat(_N_FUTURES, 1)

        def act(time: int, state: th.Tensor) -> tuple[th.Tensor, ...]:
            if time and self.fallback is not None:
                actions = fallback_actions(self.fallback, codec, world.scaler.restore(state))
                return (codec.action.to_vector(actions).to(state),)
            return self.task_actor(time, state) if time and self.task_actor else (first,)

        def advance(state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, ...]:
            next_state, drift = world.advance(state, action)
            if not codec.obs.has_discrete:
                next_state = world.mean_next_state(state, action).lerp(next_state, _EXAGGERATION)
            return next_state, drift

        path = rollout(advance, act, state.repeat(_N_FUTURES, 1), codec.obs.history.length + _N_STEPS)
        obs, next_obs = (world.scaler.restore(states.flatten(0, 1)) for states in (path.states[:-1], path.states[1:]))
        is_forbidden = world.task.limits.is_forbidden(codec, obs, path.actions.flatten(0, 1), next_obs)
        is_over = after_first(outcomes(world, path)[1])[:-1]
        is_risky = (th.as_tensor(is_forbidden).view_as(is_over).to(is_over) | ~path.effects[0].isfinite()) & ~is_over
        return is_risky.view(-1, len(state)).sum(dim=0).cpu().numpy()
