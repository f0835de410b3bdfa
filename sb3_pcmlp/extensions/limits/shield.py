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
# An action whose own step is forbidden gives way to the nearest of this many others.
_N_CANDIDATES = 256


@th.no_grad()
def allowed(
    world_model: WorldModel,
    rows: np.ndarray,
    actions: th.Tensor,
    bounds: tuple[th.Tensor, th.Tensor] | None = None,
    masks: th.Tensor | None = None,
) -> th.Tensor:
    """
    Actions in policy form whose own step is not forbidden, as far as there are any. Equal calls give equal results.

    The step leads where the model expects or, until there is one, nowhere.

    :param bounds: The lowest and the highest that an action may be
    :param masks: True for the legal choices
    """
    codec, limits, actions = world_model.codec, world_model.task.limits, actions.clone()
    assert isinstance(limits, Limits)

    def is_forbidden(obs: np.ndarray, vectors: th.Tensor) -> th.Tensor:
        next_obs, state = obs, world_model.scaler(obs)
        if world_model.is_fitted:
            next_obs = world_model.moved(obs, state, world_model.mean_next_state(state, vectors.to(state)))
        return th.as_tensor(limits.is_forbidden(codec, obs, vectors, next_obs))

    vectors = codec.action.to_vector(actions)
    is_illegal = th.zeros(len(rows), dtype=th.bool) if masks is None else ((vectors > 0) & ~masks).any(dim=1)
    for row in (is_forbidden(rows, vectors) | is_illegal).nonzero()[:, 0].tolist():
        draws = th.rand(_N_CANDIDATES, codec.action.size + 1, generator=th.Generator().manual_seed(0))
        obs, others = rows[[row] * _N_CANDIDATES], draws[:, 1:] + (0 if masks is None else masks[row])
        if codec.action.is_continuous:
            # At all distances from the action, and some on the bounds.
            others = vectors[row].lerp(4 * others - 2, draws[:, :1]).clamp(-1, 1)
            others = codec.limited(
                th.as_tensor(obs), others.clamp(bounds[0][row], bounds[1][row]) if bounds else others
            )
        others = codec.action.to_vector(codec.action.from_vector(others))
        distances = (others - vectors[row]).norm(dim=1).masked_fill(is_forbidden(obs, others), th.inf)
        if distances.isfinite().any():
            actions[row] = codec.action.from_vector(others)[distances.argmin()]
    return actions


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
        is_unsafe = self._risks(rows, vectors) > 0
        unsafe = th.as_tensor(is_unsafe, device=state.device)
        if is_unsafe.any() and self.way_back is None:
            vectors[unsafe] = self._least_risky(rows[is_unsafe], vectors[unsafe])
        return action.from_vector(vectors), is_unsafe

    def _least_risky(self, rows: np.ndarray, proposed: th.Tensor) -> th.Tensor:
        state = self.world_model.scaler(rows)
        drawn = self.codec.action.to_vector(self.codec.action.random(_N_ALTERNATIVES * len(state))).to(state)
        own = self.task_actor(0, state)[0] if self.task_actor else proposed
        candidates = th.cat([own, proposed, drawn]).view(-1, *proposed.shape)
        risks = self._risks(np.tile(rows, (len(candidates), 1)), candidates.flatten(0, 1))
        return candidates[risks.reshape(len(candidates), -1).argmin(axis=0), np.arange(len(state))]

    def _risks(self, rows: np.ndarray, first: th.Tensor) -> np.ndarray:
        """For each, how many steps of its futures are forbidden."""
        world, codec, state = self.world_model, self.codec, self.world_model.scaler(rows)
        first, actor = first.repeat(_N_FUTURES, 1), self.way_back(_N_FUTURES) if self.way_back else self.task_actor

        def act(time: int, state: th.Tensor) -> tuple[th.Tensor, ...]:
            return (world.limited(state, actor(time, state)[0] if time and actor else first),)

        def advance(state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, ...]:
            next_state, drift = world.advance(state, action)
            if not codec.obs.has_discrete:
                next_state = world.mean_next_state(state, action).lerp(next_state, _EXAGGERATION)
            return next_state, drift

        path = rollout(advance, act, state.repeat(_N_FUTURES, 1), codec.obs.history.length + _N_STEPS)
        # A column that the states hide or cannot show keeps its real value.
        real = world.moved(np.tile(rows, (_N_FUTURES, 1)), path.states[0], path.states)
        obs, next_obs = (part.reshape(-1, rows.shape[1]) for part in (real[:-1], real[1:]))
        assert isinstance(world.task.limits, Limits)
        is_forbidden = world.task.limits.is_forbidden(codec, obs, path.actions.flatten(0, 1), next_obs)
        is_over = after_first(outcomes(world, path)[1])[:-1]
        is_risky = (th.as_tensor(is_forbidden).view_as(is_over).to(is_over) | ~path.effects[0].isfinite()) & ~is_over
        return is_risky.view(-1, len(state)).sum(dim=0).cpu().numpy()
