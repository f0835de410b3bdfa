"""
What the agent would have earned in place of the real steps' actions.

Real stretches are replayed in the model with what it missed in each step, which holds their noise, their disturbances
and their changes of set point. Under the real actions that gives the real steps back, so only the difference rests on
the model.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy
import torch as th

from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.diagnosis.report import Interval
from sb3_pcmlp.world_model.model import WorldModel

_N_STRETCHES, _LONGEST, _SHORTEST = 20, 120, 5
# Least squares takes its model for true and its misses for independent. Neither holds, so its errors are multiplied.
_INFLATION = 3.0
# The controller is judged in the very model that it plans in. This share of the gain is put down to that.
_LEAST_DOUBT = 0.25

#: From flat observations to action vectors. It may keep a state from one call to the next.
Controller = Callable[[th.Tensor], th.Tensor]


class Gain(NamedTuple):
    #: In reward per step, over the real steps.
    interval: Interval
    #: The length of the replayed stretches.
    horizon: int


@th.no_grad()
def effect_errors(world_model: WorldModel, steps: Transitions, n_draws: int) -> th.Tensor:
    """
    Draws of how wrong the model may be about the effect of each action on each reading, in the env's units.

    Only the part of an action that does not follow from the readings and the step before can show its effect. Under
    pure feedback there is no such part, however long the log.

    :param steps: With ``continues`` set
    :return: Of shape ``(draws, action, readings)``
    """
    state, action = world_model.scaler(steps.obs), th.as_tensor(steps.action, device=world_model.is_physical.device)
    seen, follows = state * world_model.is_physical, th.as_tensor(np.roll(steps.continues, 1), device=state.device)
    known = th.cat([seen, th.cat([seen, action], dim=1).roll(1, dims=0), th.ones_like(seen[:, :1])], dim=1).double()
    known, free = known[follows], action[follows].double()
    free = free - known @ th.linalg.solve(known.T @ known + 1e-6 * th.eye(known.shape[1]).to(known), known.T @ free)
    covariance = th.linalg.inv(free.T @ free + 1e-6 * th.eye(free.shape[1]).to(free))
    noise = _misses(world_model, steps).abs().median(dim=0).values / 0.6745
    white = th.randn(n_draws, free.shape[1], len(noise)).to(free)
    return _INFLATION * th.linalg.cholesky(covariance) @ white * noise


@th.no_grad()
def expected_gain(
    world_model: WorldModel, steps: Transitions, controller: Controller, baseline: Controller | None = None
) -> Gain | None:
    """
    None where there are no stretches to replay, or the readings are categories, to which no miss can be added.

    :param baseline: What it is compared with; by default the real steps' own actions
    """
    steps = steps.with_outcomes().relinked()
    if world_model.codec.obs.has_discrete or steps.size < _N_STRETCHES:
        return None
    ends = np.flatnonzero(~steps.continues)
    n_left = ends[np.searchsorted(ends, np.arange(steps.size))] - np.arange(steps.size) + 1
    if (horizon := min(int(np.quantile(n_left, 0.75)), _LONGEST)) < _SHORTEST:
        return None
    starts = np.flatnonzero(n_left >= horizon)
    starts = starts[np.linspace(0, len(starts) - 1, _N_STRETCHES).astype(int)]
    rows = steps.stretches(starts, horizon)[0]
    # Each stretch is replayed twice: in the model, and in one whose errors the real steps do not rule out.
    errors = effect_errors(world_model, steps, _N_STRETCHES)
    errors = th.cat([th.zeros_like(errors), errors])
    rows = np.tile(rows, 2)
    if baseline:
        # A controller with a state starts cold in mid-episode, so the first steps count for neither.
        own, other = (_replay(world_model, steps, rows, act, errors, horizon // 3) for act in (controller, baseline))
    else:
        own, real = _replay(world_model, steps, rows, controller, errors), rows.ravel()
        paid = mean_outcome(world_model, steps.obs[real], steps.action[real], steps.next_obs[real])[0]
        other = np.stack([paid, np.ones_like(paid)]).reshape(2, *rows.shape).sum(axis=1)
    gains, others = gains_per_step(own, other).reshape(2, -1)
    if not np.isfinite([gains, others]).all():
        return None
    n_independent, mean = min(_N_STRETCHES, steps.size / horizon), float(gains.mean())
    # A short record holds few stretches that do not overlap, which Student's t allows for.
    by_sampling = scipy.stats.t.ppf(0.975, max(n_independent - 1, 1)) * gains.std(ddof=1) / math.sqrt(n_independent)
    doubt = math.hypot(by_sampling, 2 * np.sqrt(np.mean((others - gains) ** 2)), _LEAST_DOUBT * mean)
    return Gain(Interval(mean - doubt, mean, mean + doubt), horizon)


def _replay(
    world_model: WorldModel,
    steps: Transitions,
    rows: np.ndarray,
    controller: Controller,
    errors: th.Tensor,
    skipped: int = 0,
) -> np.ndarray:
    """Rows: the return and the length of each stretch, up to where it would have terminated."""
    codec, scaler, misses = world_model.codec.obs, world_model.scaler, _misses(world_model, steps)
    obs, logged = (th.as_tensor(part, device=misses.device) for part in (steps.obs[rows[0]], steps.action))
    # A hidden column has no bounds of its own.
    unbounded = scaler.mean.new_tensor([[-math.inf], [math.inf]])
    low, high = scaler.unscale(world_model.trusted_bounds).where(scaler.scale > 0, unbounded)[:, : codec.n_read]
    totals, is_running = np.zeros((2, len(obs))), np.ones(len(obs))
    for time, now in enumerate(rows):
        action = controller(obs)
        unforeseen = misses[now] + ((action - logged[now]).to(errors)[:, None] @ errors)[:, 0]
        readings = (_predicted(world_model, obs, action) + unforeseen).clamp(low, high)
        next_obs = codec.history.pushed(obs, action, codec.widened(readings))
        rewards, ends = mean_outcome(world_model, obs.cpu().numpy(), action, next_obs.cpu().numpy())
        # A termination counts even among the skipped steps.
        weights = is_running * (1.0 if time >= skipped else ends)
        totals += np.where(weights > 0, [rewards * weights, weights], 0.0)
        obs, is_running = next_obs, is_running * (1 - ends)
    return totals


def _predicted(world_model: WorldModel, obs: th.Tensor, action: th.Tensor) -> th.Tensor:
    state = world_model.scaler(obs)
    change = world_model.scaler.unscale_difference(world_model.mean_next_state(state, action) - state)
    return (obs + change)[:, : world_model.codec.obs.n_read]


def _misses(world_model: WorldModel, steps: Transitions) -> th.Tensor:
    device = world_model.is_physical.device
    obs, action, next_obs = (th.as_tensor(part, device=device) for part in (steps.obs, steps.action, steps.next_obs))
    return next_obs[:, : world_model.codec.obs.n_read] - _predicted(world_model, obs, action)


def mean_outcome(
    world_model: WorldModel, obs: np.ndarray, action: np.ndarray | th.Tensor, next_obs: np.ndarray
) -> np.ndarray:
    """Rows: the mean reward, without the costs that only planning pays, and the probability of termination."""
    return np.array([part.cpu().numpy() for part in world_model.outcome_of_rows(obs, action, next_obs, "mean")], float)


def gains_per_step(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """
    The differences in return, over the longer of the two mean lengths. Steps after an early end count as 0.

    :param own: Rows: returns and lengths
    """
    return (own[0] - other[0]) / max(own[1].mean(), other[1].mean())
