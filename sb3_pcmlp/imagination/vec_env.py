"""Imagined episodes as an SB3 ``VecEnv``."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.randomness import seeded
from sb3_pcmlp.core.scaler import Scaler
from sb3_pcmlp.imagination.episodes import Episodes


class ModelEnv(VecEnv):
    """
    The learned world, for any SB3 algorithm to train in. Get one from ``PCMLP.make_model_env``.

    Episodes start from real states. They are truncated at a horizon, or earlier where the model is uncertain.

    :param scaler: Takes states back to the env's units; None shows them as they are
    """

    def __init__(self, episodes: Episodes, codec: Codec, scaler: Scaler | None = None) -> None:
        self.render_mode = None
        self.num_envs = episodes.n_envs
        super().__init__(episodes.n_envs, codec.obs.decoded_space, codec.action.space)
        self.episodes = episodes
        self._codec = codec
        self._scaler = scaler
        self._seed: int | None = None
        self._n_draws = 0

    def reset(self) -> VecEnvObs:
        if self._seeds[0] is not None:
            self._seed, self._n_draws = self._seeds[0], 0
        self._reset_seeds()
        self._reset_options()
        with self._randomness():
            self.episodes.begin(*self.episodes.problems)
        return self._observe(self.episodes.state)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = self._codec.action.from_env(actions)

    @th.no_grad()
    def step_wait(self) -> VecEnvStepReturn:
        device = self.episodes.state.device
        with self._randomness():
            step = self.episodes.step(self._codec.action.to_vector(th.as_tensor(self._actions, device=device)))
        terminated = (step.terminated > 0.5).cpu().numpy()
        truncated = step.truncated.cpu().numpy() & ~terminated
        dones = terminated | truncated
        infos: list[dict[str, Any]] = [{"TimeLimit.truncated": bool(flag)} for flag in truncated]
        last = self._codec.obs.split(self._observe(step.next_state))
        for index in np.flatnonzero(dones):
            infos[index]["terminal_observation"] = self._codec.obs.join({key: last[key][index] for key in last})
        return self._observe(self.episodes.state), step.reward.cpu().numpy().copy(), dones, infos

    def _randomness(self) -> AbstractContextManager[None]:
        self._n_draws += 1
        device = self.episodes.state.device
        return nullcontext() if self._seed is None else seeded(device, self._seed, self._n_draws)

    def _observe(self, state: th.Tensor) -> Any:
        return self._codec.obs.decode(state.cpu().numpy() if self._scaler is None else self._scaler.restore(state))

    def close(self) -> None:
        """There is nothing to release."""

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        setattr(self, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        raise AttributeError(f"A ModelEnv holds no Gymnasium envs to call `{method_name}` on. Call the real env.")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def get_images(self) -> Sequence[np.ndarray | None]:
        return [None] * self.num_envs
