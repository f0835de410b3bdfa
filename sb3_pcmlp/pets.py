"""PETS (Chua et al., 2018), as a baseline."""

from typing import Any, Self

import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback

from sb3_pcmlp import checks, task_functions
from sb3_pcmlp.interfaces import Dynamics, FitData
from sb3_pcmlp.pcmlp import PCMLP
from sb3_pcmlp.planners.cem import CemPlanner
from sb3_pcmlp.scaler import Scaler
from sb3_pcmlp.task_functions import DynamicsFunction
from sb3_pcmlp.world_model import WorldModel

_STEPS_PER_ITERATION = 200
_CEM_DEFAULTS = {
    "horizon": 25,
    "n_samples": 100,
    "n_iterations": 3,
    "n_particles": 2,
    "terminal_value": False,
    "follow_routes": False,
}


class _NothingToLearn(Dynamics):
    def fit(self, data: FitData, gradient_steps: int, batch_size: int, learning_rate: float) -> dict[str, float]:
        return {}


class _WorldWithGivenDynamics(WorldModel):
    """Its steps are exact, so they are not held near the states that have been seen."""

    dynamics_fn: DynamicsFunction

    def mean_next_state(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        return self.scaler(task_functions.advance(self.dynamics_fn, self.codec, self.scaler.restore(state), action))

    def advance(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return self.mean_next_state(state, action), state.new_zeros(len(state))


class PETS(PCMLP):
    """
    Plans every step by CEM, on trajectories sampled from a probabilistic ensemble. It has no bonus and no critic.

    :param dynamics_fn: The true dynamics, ``f(obs, action) -> next_obs`` on NumPy batches, or ``"module:name"``;
        learned if None

    The other arguments are :class:`PCMLP`'s. ``docs/baselines.md`` lists the defaults that differ.
    """

    format_name = "PETS"
    _function_names = (*PCMLP._function_names, "dynamics_fn")

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        *,
        dynamics_fn: DynamicsFunction | str | None = None,
        **options: Any,
    ) -> None:
        self.dynamics_fn = dynamics_fn
        defaults: dict[str, Any] = {"bonus_coef": 0.0, "planner": "cem", "dynamics": "gaussian"}
        if options.get("train_freq") is None:
            defaults["steps_per_iteration"] = _STEPS_PER_ITERATION
        super().__init__(policy, env, **defaults | options)

    def learn(
        self,
        total_timesteps: int = 10_000,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str = "PETS",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    def _setup_model(self) -> None:
        if self.bonus_coef != 0 or self.reward_free:
            raise ValueError("PETS has no bonus. Remove `bonus_coef` and `reward_free`, or use PCMLP(planner='cem').")
        self._part_defaults.setdefault(CemPlanner.__name__, checks.defaults(CemPlanner) | _CEM_DEFAULTS)
        super()._setup_model()

    def _new_world_model(self, scaler: Scaler) -> WorldModel:
        if (dynamics_fn := task_functions.resolve("dynamics_fn", self.dynamics_fn)) is None:
            return super()._new_world_model(scaler)
        world = _WorldWithGivenDynamics(self._codec, scaler, _NothingToLearn())
        world.dynamics_fn = dynamics_fn
        return world
