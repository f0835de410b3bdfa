"""Keeping real steps within the user's limits, and making planning pay for leaving them."""

import functools
from collections.abc import Callable

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv

from sb3_pcmlp.agent.extension import Blueprint, Extension, Proposal
from sb3_pcmlp.core.codec import Layout
from sb3_pcmlp.data.returns import Source
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.extensions.limits.costs import Limits
from sb3_pcmlp.extensions.limits.fallback import Imitation, calling, fallback_actions
from sb3_pcmlp.extensions.limits.shield import Shield
from sb3_pcmlp.extensions.limits.statelessness import is_stateless
from sb3_pcmlp.extensions.limits.taper import Taper
from sb3_pcmlp.imagination.episodes import Problem
from sb3_pcmlp.imagination.rollout import Actor
from sb3_pcmlp.sb3.settings import PcmlpSettings
from sb3_pcmlp.world_model import functions
from sb3_pcmlp.world_model.functions import Controller

# What planning pays for a forbidden step, in reward scales. It has to be more than the bonus offers for that step.
_VIOLATION_COST = 30.0
# Until there is a model, a trusted controller acts with this noise, or at random this often: else no step shows what
# another action would do.
_FIRST_NOISE, _FIRST_RANDOM_SHARE = 0.2, 0.1
# Exploring moves take at most this share of `max_deviation`. The rest is room for doing better than the fallback.
_EXPLORING_SHARE = 0.2


class Limiter(Extension):
    """Functions may be assigned to an agent at any time, so every agent has this. With no limit it changes nothing."""

    saved = "violation_cost", "n_violations", "n_replaced", "last_readings", "imitation", "taper"

    def __init__(self, settings: PcmlpSettings) -> None:
        self._settings = settings
        #: What planning pays for a forbidden step, in the units of rewards.
        self.violation_cost = 0.0
        #: The real steps that ``constraint_fn`` forbids, and the actions that were replaced.
        self.n_violations = self.n_replaced = 0
        #: For each env, what the fallback was last shown, or would have been.
        self.last_readings: np.ndarray | None = None
        self.imitation, self.taper = Imitation(), Taper()
        #: The fallback's actions in the last :meth:`first_actions`.
        self._first = th.zeros(0)

    @classmethod
    def for_agent(cls, blueprint: Blueprint) -> "Limiter":
        return cls(blueprint.settings)

    def layout(self, layout: Layout) -> Layout:
        change = self._settings.max_action_change
        return layout if change is None else layout._replace(max_change=tuple(np.ravel(change).tolist()))

    def forget_columns(self) -> None:
        self.last_readings, self.imitation, self.taper = None, Imitation(), Taper()

    # Planning.

    def bind(self, settings: PcmlpSettings, env: VecEnv | None) -> None:
        self._settings = settings
        self.parts.world_model.task.limits = self._costs()

    def _costs(self) -> Limits:
        constraint_fn = functions.resolve("constraint_fn", self._settings.constraint_fn)
        return Limits(constraint_fn, self.violation_cost, self._settings.action_change_cost)

    def shape(self, problem: Problem) -> Problem:
        if not problem.explores:
            bonus_coef = self.parts.exploring.bonus.coef
            self.violation_cost = max(_VIOLATION_COST, 2 * bonus_coef) * problem.reward_scale
            self.parts.world_model.task.limits = self._costs()
            self.taper.review()
        return problem

    # Real steps.

    def first_actions(self, rows: np.ndarray, settings: PcmlpSettings) -> th.Tensor | None:
        if (fallback := functions.resolve("fallback_policy", settings.fallback_policy)) is None:
            return None
        action = self.parts.experience.codec.action
        self._first = actions = self._consult(fallback, rows)()
        if action.is_continuous:
            return actions + _FIRST_NOISE * th.randn_like(actions)
        return th.where(th.rand(len(rows), 1) < _FIRST_RANDOM_SHARE, action.random(len(rows)), actions)

    def supervise(self, proposal: Proposal, settings: PcmlpSettings) -> Proposal:
        """
        Apply the limits, the weakest first: ``max_deviation``, the hand-over to the fallback, ``max_action_change``.

        The last is also applied before the shield, which has to judge the action that would really be taken.
        """
        fallback = functions.resolve("fallback_policy", settings.fallback_policy)
        codec, rows, actions = self.parts.experience.codec, proposal.rows, proposal.actions
        own: Callable[[], th.Tensor] | None = None
        if fallback:
            # Before the first update there is no `best`, and `first_actions` has already made this step's one call.
            own = self._consult(fallback, rows) if proposal.best else lambda: self._first
        if settings.max_deviation is not None:
            if own is None:
                raise ValueError("`max_deviation` needs a `fallback_policy` to stay near. Assign one to the agent.")
            room = th.as_tensor(codec.action.scaled_distance(settings.max_deviation)).float()
            best, move = proposal.best() if proposal.best else own(), _EXPLORING_SHARE * self.taper.share * room
            actions = actions.clamp(best - move, best + move).clamp(own() - room, own() + room)
            if proposal.best:
                proposal = proposal._replace(sources=np.full(len(rows), Source.TASK))
        actions = codec.limited(th.as_tensor(rows), actions)
        is_replaced = ~self._is_usual(rows) if own else np.zeros(len(rows), dtype=bool)
        if proposal.best and settings.constraint_fn is not None:
            way_back = functools.partial(self._way_back, fallback, len(rows)) if fallback else None
            actions, is_unsafe = Shield(self.parts.world_model, way_back, proposal.task_actor)(rows, actions)
            is_replaced |= is_unsafe
        if own and is_replaced.any():
            actions = th.where(th.as_tensor(is_replaced)[:, None], own(), actions.cpu())
        self.n_replaced += int(is_replaced.sum())
        return proposal._replace(actions=codec.limited(th.as_tensor(rows), actions.cpu()))

    def _consult(self, fallback: Controller, rows: np.ndarray) -> Callable[[], th.Tensor]:
        """The fallback's actions for a real step. One with a state is called now, and any other only if need be."""
        codec, shown = self.parts.experience.codec, self._without_error_codes(rows)
        actions = functools.cache(lambda: fallback_actions(fallback, codec, shown))
        if not is_stateless(fallback):
            self.imitation.record(codec, shown, codec.action.to_vector(actions()).numpy(), self._is_usual(rows))
        return actions

    def _way_back(self, fallback: Controller, n_envs: int, n_futures: int) -> Actor:
        codec, scaler = self.parts.experience.codec, self.parts.world_model.scaler
        if is_stateless(fallback):
            return calling(fallback, codec, scaler)
        return self.imitation.actor(codec, scaler, np.tile(np.arange(n_envs), n_futures))

    def _is_usual(self, rows: np.ndarray) -> np.ndarray:
        """Whether each flat observation is plausible, in its history too."""
        return self.parts.experience.glitches.is_plausible(rows)

    def _without_error_codes(self, rows: np.ndarray) -> np.ndarray:
        """The readings, with the last value in place of an error code. The fallback has to see a real emergency."""
        experience = self.parts.experience
        readings, last = rows[:, : experience.codec.obs.n_read], self.last_readings
        if last is None or last.shape != readings.shape:
            last = self.parts.world_model.scaler.mean[: readings.shape[1]].cpu().numpy()
        self.last_readings = np.where(experience.glitches.is_error_code(readings), last, readings)
        return self.last_readings

    def observe(self, steps: Transitions) -> None:
        world_model, codec = self.parts.world_model, self.parts.experience.codec
        if not (known := steps.with_outcomes()).size:
            return
        action = th.as_tensor(known.action)
        self.n_violations += int(self._costs().is_forbidden(codec, known.obs, action, known.next_obs).sum())
        if self._settings.max_deviation is not None and world_model.is_fitted:
            state = world_model.scaler(known.obs)
            predicted = world_model.moved(
                known.obs, state, world_model.mean_next_state(state, action.to(state)).detach()
            )
            self.taper.record((known.next_obs - predicted)[:, : codec.obs.n_read])

    # Reporting.

    def metrics(self) -> dict[str, float]:
        counts = {"limits/violations": self.n_violations, "limits/hand_backs": self.n_replaced}
        metrics: dict[str, float] = {} if self._settings.constraint_fn is None else dict(counts)
        return metrics | ({} if self._settings.max_deviation is None else {"limits/exploration": self.taper.share})

    def notes(self) -> list[str]:
        notes = []
        if self._settings.constraint_fn is not None:
            notes.append(
                f"Real steps that violated `constraint_fn`: {self.n_violations}. "
                f"Actions replaced for safety: {self.n_replaced}."
            )
        elif self.n_replaced:
            notes.append(f"Steps handed to the fallback for an implausible reading: {self.n_replaced}.")
        if self._settings.max_deviation is not None:
            notes.append(f"Exploration noise is at {self.taper.share:.0%} of its maximum, a fifth of `max_deviation`.")
        return notes
