"""PETS (Chua et al., 2018), as a baseline."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback

from sb3_pcmlp.core import checks
from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.scaler import Scaler
from sb3_pcmlp.interfaces import Dynamics, FitData
from sb3_pcmlp.pcmlp import PCMLP
from sb3_pcmlp.sb3.settings import PartDefaults, PcmlpSettings, Setup, function, setting
from sb3_pcmlp.world_model import functions
from sb3_pcmlp.world_model.functions import DynamicsFunction
from sb3_pcmlp.world_model.model import WorldModel


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PetsSettings(PcmlpSettings):
    """``docs/baselines.md`` explains each."""

    steps_per_iteration: int = setting(200, checks.integer, live=True)
    bonus_coef: float | str = setting(0.0, checks.number, live=True)
    dynamics: str | type = setting("gaussian")
    planner: str | type = setting("cem")
    dynamics_fn: DynamicsFunction | str | None = setting(None, function)

    chosen: ClassVar[tuple[str, ...]] = ()
    part_departures: ClassVar[PartDefaults] = {
        "CemPlanner": {
            "horizon": 25,
            "n_samples": 100,
            "n_iterations": 3,
            "n_particles": 2,
            "terminal_value": False,
            "follow_routes": False,
        }
    }

    @classmethod
    def _reconcile(cls, values: dict[str, Any], given: set[str], setup: Setup, part_defaults: PartDefaults) -> None:
        if values["bonus_coef"] != 0 or values["reward_free"]:
            raise ValueError("PETS has no bonus. Remove `bonus_coef` and `reward_free`, or use PCMLP(planner='cem').")
        super()._reconcile(values, given, setup, part_defaults)

    def build_world_model(self, codec: Codec, scaler: Scaler) -> WorldModel:
        if (dynamics_fn := functions.resolve("dynamics_fn", self.dynamics_fn)) is None:
            return super().build_world_model(codec, scaler)
        world = _WorldWithGivenDynamics(codec, scaler, _NothingToLearn())
        world.dynamics_fn = dynamics_fn
        return world


class _NothingToLearn(Dynamics):
    def fit(self, data: FitData, gradient_steps: int, batch_size: int, learning_rate: float) -> dict[str, float]:
        return {}


class _WorldWithGivenDynamics(WorldModel):
    """Its steps are exact, so they are not held near the states that have been seen."""

    dynamics_fn: DynamicsFunction

    def mean_next_state(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        return self.scaler(functions.advance(self.dynamics_fn, self.codec, self.scaler.restore(state), action))

    def biased_next_state(self, state: th.Tensor, action: th.Tensor, bias: th.Tensor) -> th.Tensor:
        return self.with_derived(state, action, self.mean_next_state(state, action) + bias * self.is_regressed)

    def advance(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return self.draw(state, action)

    def draw_unlimited(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return self.mean_next_state(state, action), state.new_zeros(len(state))

    def doubt(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        return th.zeros_like(state)


class PETS(PCMLP):
    """
    Plans every step by CEM, on trajectories sampled from a probabilistic ensemble. It has no bonus and no critic.

    :param dynamics_fn: The true dynamics, ``f(obs, action) -> next_obs`` on NumPy batches, or ``"module:name"``;
        learned if None

    The other arguments are :class:`PCMLP`'s. ``docs/baselines.md`` lists the defaults that differ.
    """

    format_name = "PETS"
    settings_class = PetsSettings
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
        super().__init__(policy, env, **options)

    def _store_arguments(self, given: Mapping[str, Any]) -> None:
        super()._store_arguments({**given, "dynamics_fn": self.dynamics_fn})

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
