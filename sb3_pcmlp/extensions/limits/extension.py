"""Keeping real steps within the user's limits, and making planning pay for leaving them."""

import functools
from collections.abc import Callable

import numpy as np
import torch as th
from torch import nn

from sb3_pcmlp.agent.extension import Choice, Extension, Fit, Job, Metrics, Parts, Request
from sb3_pcmlp.core.codec import ActionCodec
from sb3_pcmlp.data import replay
from sb3_pcmlp.data.returns import Source
from sb3_pcmlp.diagnosis.report import Remarks
from sb3_pcmlp.extensions.limits.costs import Limits
from sb3_pcmlp.extensions.limits.fallback import Imitation, calling, fallback_actions
from sb3_pcmlp.extensions.limits.shield import Shield, allowed
from sb3_pcmlp.extensions.limits.statelessness import is_stateless
from sb3_pcmlp.extensions.limits.taper import Taper
from sb3_pcmlp.imagination.rollout import Actor
from sb3_pcmlp.world_model import functions
from sb3_pcmlp.world_model.functions import Controller

# What planning pays for a forbidden step, in reward scales. It has to be more than the bonus offers for that step.
_VIOLATION_COST = 30.0
# Until there is a model, a trusted controller acts with this noise, or at random this often: else no step shows what
# another action would do.
_FIRST_NOISE, _FIRST_RANDOM_SHARE = 0.2, 0.1
# Exploring moves take at most this share of `max_deviation`. The rest is room for doing better than the fallback.
_EXPLORING_SHARE = 0.2
_MOST_TESTED = 2000


class Limiter(Extension):
    """Functions may be assigned to an agent at any time, so every agent has this."""

    saved = "n_checked", "n_violations", "n_replaced", "last_readings", "imitation", "taper"
    of_columns = "last_readings", "imitation", "taper"
    learned: nn.ParameterDict

    def __init__(self) -> None:
        #: What planning pays for a forbidden step, in the units of rewards.
        self.learned = nn.ParameterDict({"violation_cost": nn.Parameter(th.zeros(()), requires_grad=False)})
        #: The real steps that have been checked, those that ``constraint_fn`` forbids, and the replaced actions.
        self.n_checked = self.n_violations = self.n_replaced = 0
        #: For each env, what the fallback was last shown, or would have been.
        self.last_readings: np.ndarray | None = None
        self.imitation, self.taper = Imitation(), Taper()

    def attach(self, parts: Parts) -> None:
        super().attach(parts)
        settings, cost = parts.settings, self.learned["violation_cost"].item()
        constraint_fn = functions.resolve("constraint_fn", settings.constraint_fn)
        self._fallback = functions.resolve("fallback_policy", settings.fallback_policy)
        self._limits = parts.world_model.task.limits = Limits(constraint_fn, cost, settings.action_change_cost)
        self.is_idle, self.acts_in_predict = not (constraint_fn or self._fallback), constraint_fn is not None

    def learn(self, fit: Fit, proceed: Callable[[Fit], Metrics]) -> Metrics:
        world_model, experience = self.parts.world_model, self.parts.experience
        if self.parts.settings.max_deviation is not None and world_model.is_fitted:
            if (new := experience.newest(min(experience.n_unfitted, _MOST_TESTED)).with_outcomes()).size:
                misses = new.next_obs - world_model.predict(new.obs, new.action)[0]
                self.taper.record(misses[:, : experience.codec.obs.n_read])
            self.taper.review()
        return proceed(fit)

    def plan(self, job: Job, proceed: Callable[[Job], Metrics]) -> Metrics:
        scale = next(filter(None, (job.task, job.exploration))).reward_scale
        self.learned["violation_cost"].fill_(max(_VIOLATION_COST, 2 * self.parts.exploring.bonus.coef) * scale)
        self.attach(self.parts)
        return proceed(job)

    def act(self, request: Request, proceed: Callable[[Request], Choice]) -> Choice:
        """
        Apply the limits, the weakest first: ``max_deviation``, the hand-over to the fallback, ``max_action_change``.

        The last is also applied before the others, which have to judge the action that would really be taken.
        """
        choice, settings, codec = proceed(request), self.parts.settings, self.parts.experience.codec
        rows, actions = request.rows.cpu().numpy(), choice.actions
        # An evaluation must not disturb a fallback that has a state.
        own = self._consult(self._fallback, rows) if self._fallback and request.is_collecting else None
        if own and not choice.best:
            actions, choice = (
                _with_first_noise(codec.action, own()),
                choice._replace(sources=np.full(len(rows), Source.FALLBACK)),
            )
        bounds = None
        if own and settings.max_deviation is not None:
            room = th.as_tensor(codec.action.scaled_distance(settings.max_deviation)).float()
            best, move = choice.best() if choice.best else own(), _EXPLORING_SHARE * self.taper.share * room
            bounds = own() - room, own() + room
            actions = actions.clamp(best - move, best + move).clamp(*bounds)
        actions = codec.limited(request.rows.cpu(), actions)
        is_usual = self._is_usual(rows)
        is_replaced = ~is_usual if own else np.zeros(len(rows), dtype=bool)
        if request.is_collecting and choice.best and self._limits.constraint_fn:
            way_back = functools.partial(self._way_back, self._fallback, len(rows)) if self._fallback else None
            actions, is_unsafe = Shield(self.parts.world_model, way_back, self.parts.planner.actor())(rows, actions)
            is_replaced |= is_unsafe
        if own and is_replaced.any():
            actions = th.where(th.as_tensor(is_replaced)[:, None], own(), actions.cpu())
        actions = codec.limited(request.rows.cpu(), actions.cpu())
        if self._limits.constraint_fn:
            screened = allowed(self.parts.world_model, rows, actions, bounds, request.action_masks)
            # Once the fallback has taken over, it is trusted above the model.
            is_changed = (screened != actions).any(dim=1).numpy() & ~(is_replaced & (own is not None))
            actions, is_replaced = (
                th.where(th.as_tensor(is_changed)[:, None], screened, actions),
                is_replaced | is_changed,
            )
        self.n_replaced += int(is_replaced.sum()) * request.is_collecting
        return choice._replace(actions=actions)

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
            last = experience.glitches.usual_readings()
        self.last_readings = np.where(experience.glitches.is_error_code(readings), last, readings)
        return self.last_readings

    def report(self, remarks: Remarks, proceed: Callable[[Remarks], Remarks]) -> Remarks:
        if self._limits.constraint_fn:
            self._count_violations()
            remarks.metrics.update({"limits/violations": self.n_violations, "limits/hand_backs": self.n_replaced})
            remarks.notes.append(
                f"Real steps that violated `constraint_fn`: {self.n_violations}. "
                f"Actions replaced for safety: {self.n_replaced}."
            )
        elif self.n_replaced:
            remarks.notes.append(f"Steps handed to the fallback for an implausible reading: {self.n_replaced}.")
        if self.parts.settings.max_deviation is not None:
            share = remarks.metrics["limits/exploration"] = self.taper.share
            remarks.notes.append(f"Exploration noise is at {share:.0%} of its maximum, a fifth of `max_deviation`.")
        return proceed(remarks)

    def _count_violations(self) -> None:
        experience, codec = self.parts.experience, self.parts.experience.codec
        for steps in replay.newest_chunks(experience.buffer, codec, experience.n_seen - self.n_checked):
            if (known := steps.with_outcomes()).size:
                is_forbidden = self._limits.is_forbidden(codec, known.obs, th.as_tensor(known.action), known.next_obs)
                self.n_violations += int(is_forbidden.sum())
        self.n_checked = experience.n_seen


def _with_first_noise(codec: ActionCodec, actions: th.Tensor) -> th.Tensor:
    if codec.is_continuous:
        return codec.to_vector(actions + _FIRST_NOISE * th.randn_like(actions))
    return th.where(th.rand(len(actions), 1) < _FIRST_RANDOM_SHARE, codec.random(len(actions)), actions)
