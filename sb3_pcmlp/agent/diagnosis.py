"""How well the world model foresaw the newest real steps."""

import numpy as np

from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.imagination.rollout import after_first, outcomes, replayed
from sb3_pcmlp.world_model.model import WorldModel

# Half the planner's horizon, from every third step: long enough for errors to compound, and cheap.
_REPLAYED_STEPS = 16
_STRIDE = 3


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
    rewards, ends = outcomes(world_model, replayed(world_model, batch.obs[starts], batch.action[rows]))
    imagined = rewards.masked_fill(after_first(ends)[:-1], 0.0).detach().cpu().numpy()
    returns = {"model/real_return": batch.reward[rows], "model/imagined_return": imagined}
    return {name: float(values[lasts].sum()) / len(starts) for name, values in returns.items()}
