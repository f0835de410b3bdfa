"""The cover's bonus for any SB3 algorithm."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_pcmlp import legacy
from sb3_pcmlp.core import checks
from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.features import FEATURE_MAPS
from sb3_pcmlp.core.randomness import seeded
from sb3_pcmlp.core.scaler import Scaler
from sb3_pcmlp.cover.bonus import Bonus, reward_scale
from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.data import collector, transitions
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.interfaces import FeatureMap

_CPU = th.device("cpu")


class VecCoverBonus(VecEnvWrapper):
    """
    Adds PCMLP's exploration bonus to the rewards, and reports it as ``info["bonus"]``.

    A ``Monitor`` inside this wrapper still records the env's own rewards.

    :param venv: The envs, with ``VecNormalize``, if any, outside this wrapper
    :param steps_per_iteration: The steps, summed over all envs, between updates of the bonus, which is 0 until the
        first update
    :param seed: Seeds the random features

    The other arguments are as in PCMLP, except that ``bonus_coef`` must be a number.
    """

    def __init__(
        self,
        venv: VecEnv,
        *,
        bonus_coef: float = 15.0,
        steps_per_iteration: int = 500,
        normalize_bonus: bool = True,
        bonus_cap: float | None = None,
        cover_reg: float = 0.01,
        feature_map: str | type[FeatureMap] = "rff",
        feature_map_kwargs: dict[str, Any] | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(venv, VecEnv):
            raise ValueError(f"VecCoverBonus wraps an SB3 VecEnv, got {venv!r}. Make one with `make_vec_env`.")
        if unwrap_vec_normalize(venv) is not None:
            raise ValueError(
                "VecCoverBonus needs observations whose scaling does not change. Put VecNormalize outside: "
                "VecNormalize(VecCoverBonus(env))."
            )
        super().__init__(venv)
        self._codec = codec = Codec(self.observation_space, self.action_space)
        if codec.obs.is_numbered:
            raise ValueError(
                f"{self.observation_space} has too many values to be one-hot. Use PCMLP, which has a table."
            )
        self._seed = checks.integer("seed", seed, 0, 2**32 - 1)
        with seeded(_CPU, self._seed):
            size = codec.obs.size + codec.action.size
            features = checks.build_part("feature_map", feature_map, feature_map_kwargs or {}, FEATURE_MAPS, size)
        reg = checks.number("cover_reg", cover_reg, exclusive=True)
        batch_size = checks.integer("steps_per_iteration", steps_per_iteration)
        self._cover = Cover(codec, Scaler(codec.obs.size), features, reg, batch_size)
        cap = None if bonus_cap is None else checks.number("bonus_cap", bonus_cap, exclusive=True)
        coef, is_unit_free = checks.number("bonus_coef", bonus_coef), checks.flag("normalize_bonus", normalize_bonus)
        self._bonus = Bonus(self._cover, coef, cap, is_unit_free)
        self._fresh: list[Transitions] = []
        self._n_steps = 0

    def reset(self) -> VecEnvObs:
        obs = self.venv.reset()
        self._obs, self._starts = self._codec.obs.encode(obs), np.ones(self.num_envs, dtype=bool)
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = self._codec.action.to_vector(th.as_tensor(self._codec.action.from_env(actions)))
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        codec = self._codec
        next_obs = codec.obs.encode(collector.with_last_observations(codec, obs, dones, infos))
        if found := transitions.first_non_finite({"observation": self._obs + next_obs, "reward": rewards}):
            raise ValueError(f"The {found[0]} of env {found[1]} is NaN or infinite. Fix the env.")
        with th.no_grad():
            bonuses = self._bonus(self._cover.scaler(self._obs), self._actions).numpy()
        ends, unlinked = collector.terminations(dones, infos), np.zeros(self.num_envs, dtype=bool)
        action = self._actions.numpy()
        self._count(Transitions(self._obs, action, rewards.astype(np.float64), next_obs, ends, self._starts, unlinked))
        self._obs, self._starts = codec.obs.encode(obs), dones.copy()
        infos = [info | {"bonus": bonus} for info, bonus in zip(infos, bonuses.tolist(), strict=True)]
        return obs, rewards + bonuses, dones, infos

    def _count(self, steps: Transitions) -> None:
        self._fresh.append(steps)
        self._n_steps += steps.size
        if self._n_steps % self._cover.steps_per_policy >= steps.size:
            return
        with seeded(_CPU, self._seed, self._n_steps):
            self._cover.add(transitions.concatenate(self._fresh))
        self._fresh = []
        self._cover.rescale()
        held, weights = self._cover.reservoir.view()
        self._bonus.calibrate(reward_scale(held.reward, weights))

    def state_dict(self) -> dict[str, th.Tensor]:
        """The visit statistics and the bonus as of its last update, for ``torch.save``."""
        return self._parts().state_dict()

    def load_state_dict(self, state: dict[str, th.Tensor]) -> None:
        """Go on from the :meth:`state_dict` of a wrapper that was built with the same arguments."""
        self._parts().load_state_dict(legacy.without_whitener(state))

    def _parts(self) -> th.nn.Module:
        return th.nn.ModuleDict({"cover": self._cover, "bonus": self._bonus})
