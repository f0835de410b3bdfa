"""How well the world model foresaw the newest real steps."""

from typing import NamedTuple

import numpy as np

from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.imagination.rollout import after_first, replayed
from sb3_pcmlp.world_model.model import WorldModel

# Half the planner's horizon, from every third step: long enough for errors to compound, and cheap.
_REPLAYED_STEPS = 16
_STRIDE = 3
SEVERAL_STEPS = 10


class Errors(NamedTuple):
    """Mean absolute errors in the env's units, for each of its columns, on steps that the model was not fitted on."""

    one_step: np.ndarray
    #: After ``SEVERAL_STEPS`` under the real actions; NaN if no episode was that long.
    several_steps: np.ndarray
    #: Of predicting no change, likewise.
    one_step_unchanged: np.ndarray
    several_steps_unchanged: np.ndarray
    #: ``one_step`` over the error of the better of "no change" and "the usual value", averaged over the columns.
    ratio: float
    reward: float
    #: The mean of imagined less real rewards.
    reward_bias: float


def column_errors(world_model: WorldModel, steps: Transitions) -> Errors:
    n_read, starts = world_model.codec.obs.n_read, np.arange(0, steps.size, _STRIDE)
    next_obs, rewards, _ = world_model.predict(steps.obs, steps.action)
    rows, lasts = steps.stretches(starts, SEVERAL_STEPS)
    states = replayed(world_model, steps.obs[starts], steps.action[rows]).states
    imagined, real = world_model.moved(steps.obs[starts], states[0], states[-1]), steps.next_obs[rows[-1]]

    def mean(errors: np.ndarray) -> np.ndarray:
        return np.abs(errors[:, :n_read]).mean(axis=0) if len(errors) else np.full(n_read, np.nan)

    known = steps.with_outcomes()
    one_step, unchanged = mean(next_obs[steps.has_outcome] - known.next_obs), mean(known.next_obs - known.obs)
    naive = np.minimum(unchanged, mean(known.next_obs - np.median(steps.next_obs, axis=0)))
    counts = (naive > 0) & (world_model.change_scale[:n_read] > 0).cpu().numpy()
    ratio = float(np.mean(np.minimum(one_step[counts] / naive[counts], 2.0))) if counts.any() else 0.0
    is_whole = lasts[-1] & steps.has_outcome[rows[-1]]
    several, several_unchanged = (mean((real - other)[is_whole]) for other in (imagined, steps.obs[starts]))
    miss = rewards - world_model.task_rewards(steps)
    return Errors(
        one_step, several, unchanged, several_unchanged, ratio, float(np.abs(miss).mean()), float(miss.mean())
    )


def forecast_errors(world_model: WorldModel, batch: Transitions | None, n_envs: int) -> dict[str, float]:
    """Metrics on a batch that the model has not been fitted on; none if there is no batch, or no model yet."""
    if batch is None or not world_model.is_fitted:
        return {}
    errors = {f"model/{name}": value for name, value in world_model.errors(batch).items()}
    return errors | return_gap(world_model, batch, n_envs)


def return_gap(world_model: WorldModel, batch: Transitions, n_envs: int) -> dict[str, float]:
    """The mean return of short real stretches, and of the same actions replayed in the model from their starts."""
    starts = np.arange(0, batch.size, _STRIDE)
    # The envs take turns in the batch.
    rows = starts + n_envs * np.arange(_REPLAYED_STEPS)[:, None]
    is_inside, rows = rows < batch.size, rows.clip(max=batch.size - 1)
    lasts = np.logical_and.accumulate(is_inside & (~batch.first[rows] | (rows == starts)))
    path = replayed(world_model, batch.obs[starts], batch.action[rows])
    state, action, next_state = (part.flatten(0, 1) for part in (path.states[:-1], path.actions, path.states[1:]))
    # With these, the outcome is the likeliest one, and no limit is charged.
    observed = world_model.scaler.restore(state), world_model.scaler.restore(next_state)
    rewards, ends = (part.view(rows.shape) for part in world_model.outcome(state, action, next_state, observed))
    imagined = rewards.masked_fill(after_first(ends)[:-1], 0.0).detach().cpu().numpy()
    returns = {"model/real_return": batch.reward[rows], "model/imagined_return": imagined}
    return {name: float(values[lasts].sum()) / len(starts) for name, values in returns.items()}
