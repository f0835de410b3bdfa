"""Stepping the real env, so that every stored transition is a true one."""

import copy
import warnings
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_pcmlp.core.codec import UNREAD, Codec
from sb3_pcmlp.data import transitions
from sb3_pcmlp.data.transitions import Transitions


class _CopyObservation(gym.ObservationWrapper):
    """Some envs return one array for ever, so that a reset would overwrite the episode's last observation."""

    def observation(self, observation: Any) -> Any:
        return copy.deepcopy(observation)


def wrap_env(env: GymEnv | str, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
    """SB3's wrapping, after our own refusals: SB3 would fail on some spaces first, less clearly."""
    env = maybe_make_env(env, verbose)
    if not isinstance(env, gym.Env | VecEnv):
        raise ValueError(f"`env` must be a Gymnasium env, its id, or an SB3 VecEnv (see make_vec_env), got {env!r}.")
    Codec(env.observation_space, env.action_space, UNREAD)
    if isinstance(env, gym.Env):
        env = _CopyObservation(env)
    elif (wrapper := unwrap_vec_normalize(env)) and wrapper.observation_space != env.observation_space:
        raise ValueError(
            "A wrapper outside VecNormalize changes the observations, so their raw values cannot be recovered. Make "
            "VecNormalize the outermost wrapper, as in VecNormalize(VecFrameStack(env, n)), or remove it: "
            "observations are standardised anyway."
        )
    elif wrapper and wrapper.norm_obs and any(moments.mean.ndim == 3 for moments in _statistics(wrapper)):
        warnings.warn(
            "VecNormalize turns images into floats, so each pixel counts as a variable of its own. Give it "
            "`norm_obs=False`, or `norm_obs_keys` without the images.",
            stacklevel=2,
        )
    wrapped = BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)
    if unwrap_vec_normalize(wrapped) and wrapped.observation_space != env.observation_space:
        raise ValueError(
            "SB3 would transpose the images outside VecNormalize, so their raw values cannot be recovered. Use "
            "VecNormalize(VecTransposeImage(env), norm_obs=False), or remove it: observations are standardised anyway."
        )
    return wrapped


def _statistics(wrapper: VecNormalize) -> list[Any]:
    return list(wrapper.obs_rms.values()) if isinstance(wrapper.obs_rms, dict) else [wrapper.obs_rms]


def time_limit(env: VecEnv | None) -> int | None:
    """That of the env's spec, if it has one."""
    # A worker process would die of a spec that cannot be pickled.
    is_local = env is not None and isinstance(env.unwrapped, DummyVecEnv)
    return getattr(env.unwrapped.envs[0].spec, "max_episode_steps", None) if is_local else None  # type: ignore[union-attr]


def executed(codec: Codec, actions: th.Tensor, noise: ActionNoise | None) -> np.ndarray:
    """Actions in policy form as the env will get them: with their noise, and within their bounds."""
    if noise is not None:
        actions = actions.clamp(-1, 1) + th.as_tensor(noise()).reshape(len(actions), -1)
    return codec.action.from_vector(codec.action.to_vector(actions)).numpy()


def terminations(dones: np.ndarray, infos: list[dict[str, Any]]) -> np.ndarray:
    """The ends of episodes, less those at a time limit."""
    return dones & ~np.array([info.get("TimeLimit.truncated", False) for info in infos], dtype=bool)


def reported_success(info: dict[str, Any]) -> Any:
    """None if there is no report. Gymnasium-Robotics' mazes say `success` where SB3 looks for `is_success`."""
    return info.get("is_success", info.get("success"))


def with_last_observations(
    codec: Codec, raw_obs: Any, dones: np.ndarray, infos: list[dict[str, Any]], wrapper: VecNormalize | None = None
) -> Any:
    """A copy of a step's observations, with each ended episode's last in place of the next one's first."""
    next_obs = copy.deepcopy(raw_obs)
    for index in np.flatnonzero(dones):
        last = infos[index].get("terminal_observation")
        if last is None:
            raise ValueError(
                f"Env {index} ended an episode without info['terminal_observation'], so its reset would count as a "
                "step. Make the VecEnv report it, as SB3's own do."
            )
        last = codec.obs.split(last if wrapper is None else wrapper.unnormalize_obs(last))
        for key, array in codec.obs.split(next_obs).items():
            array[index] = last[key]
    return next_obs


def refuse_broken_env(fields: dict[str, np.ndarray], n_steps: int) -> None:
    """Raise if an env has given NaN or infinity. Each field has a row for each env."""
    if found := transitions.first_non_finite(fields):
        field, index = found
        raise ValueError(
            f"The {field} of env {index} is NaN or infinite at step {n_steps + index + 1}. "
            "The step was not stored, and the agent can still be saved. Fix the env, or end its episodes earlier."
        )


class EnvStep(NamedTuple):
    """One call of ``VecEnv.step``: a step of every env."""

    steps: Transitions
    #: In the env's own format and units: where each step led, and where each env is now, after any reset.
    next_obs: Any
    raw_obs: Any
    raw_rewards: np.ndarray
    #: What SB3's callbacks expect among their ``locals``.
    variables: dict[str, Any]


class Collector:
    """Steps a ``VecEnv``, and makes true, checked transitions of what it returns."""

    def __init__(self, env: VecEnv, codec: Codec) -> None:
        self.env, self.codec = env, codec
        self._wrapper = unwrap_vec_normalize(env)
        self._may_reuse_arrays = True

    def step(self, obs: Any, episode_starts: np.ndarray, buffer_actions: np.ndarray, n_steps: int) -> EnvStep:
        """
        :param obs: Where the envs are, in their own units
        :param buffer_actions: In policy form, as they are to be executed
        :param n_steps: The real steps so far, for messages
        """
        actions = self.codec.action.to_env(buffer_actions)
        new_obs, rewards, dones, infos = (
            self.env.step(actions) if self._wrapper is None else self._step_unclipped(actions)
        )
        raw_obs = new_obs if self._wrapper is None else self._wrapper.get_original_obs()
        raw_rewards = rewards if self._wrapper is None else self._wrapper.get_original_reward()
        next_obs = with_last_observations(self.codec, raw_obs, dones, infos, self._wrapper)
        if self._wrapper is not None:
            new_obs = self._clip(new_obs, infos)
        ends = terminations(dones, infos)
        steps = transitions.encode(self.codec, obs, buffer_actions, raw_rewards, next_obs, ends, episode_starts)
        refuse_broken_env({"observation": steps.next_obs, "reward": steps.reward}, n_steps)
        self._warn_of_reused_arrays(steps, raw_obs, dones)
        variables = {"new_obs": new_obs, "rewards": rewards, "dones": dones, "infos": infos, "env": self.env}
        variables |= {"actions": actions, "buffer_actions": buffer_actions}
        return EnvStep(steps, next_obs, raw_obs, raw_rewards, variables)

    def _step_unclipped(self, actions: np.ndarray) -> Any:
        """``VecNormalize`` keeps no raw copy of an episode's last observation, and its clipping cannot be undone."""
        wrapper: Any = self._wrapper
        limit, wrapper.clip_obs = wrapper.clip_obs, np.inf
        try:
            return self.env.step(actions)
        finally:
            wrapper.clip_obs = limit

    def _clip(self, new_obs: Any, infos: list[dict[str, Any]]) -> Any:
        """Clip as ``VecNormalize`` would have, for callbacks and ``predict``."""
        assert isinstance(self._wrapper, VecNormalize)
        for info in infos:
            if info.get("terminal_observation") is not None:
                raw = self._wrapper.unnormalize_obs(info["terminal_observation"])
                info["terminal_observation"] = self._wrapper.normalize_obs(raw)
        return self._wrapper.normalize_obs(self._wrapper.get_original_obs())

    def _warn_of_reused_arrays(self, steps: Transitions, raw_obs: Any, dones: np.ndarray) -> None:
        if not (self._may_reuse_arrays and dones.any()):
            return
        self._may_reuse_arrays = False
        ends_at_reset = (steps.next_obs == self.codec.obs.encode(raw_obs)).all(axis=1) & (
            steps.next_obs != steps.obs
        ).any(axis=1)
        if ends_at_reset[dones].all() and not all(self.env.env_is_wrapped(_CopyObservation)):
            warnings.warn(
                "An episode's last observation equals the next episode's first. If the env returns the same array "
                "from every step, its reset is overwriting it and the model learns false dynamics: return a copy.",
                stacklevel=2,
            )
