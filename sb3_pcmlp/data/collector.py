"""Stepping the real env, so that every stored transition is a true one."""

import contextlib
import copy
import itertools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_pcmlp.core.codec import UNREAD, Codec, channels_first, is_image
from sb3_pcmlp.data import transitions
from sb3_pcmlp.data.transitions import Transitions

# Each env is asked once, since it may be closed later.
_TIME_LIMITS: weakref.WeakKeyDictionary[VecEnv, int | None] = weakref.WeakKeyDictionary()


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
    wrapper = unwrap_vec_normalize(env) if isinstance(env, VecEnv) else None
    if wrapper and _as_stored(wrapper) != _as_stored(env):
        raise ValueError(
            "A wrapper outside VecNormalize changes the observations, so their raw values cannot be recovered. Make "
            "VecNormalize the outermost wrapper, as in VecNormalize(VecFrameStack(env, n)), or remove it: "
            "observations are standardised anyway."
        )
    if wrapper and wrapper.norm_obs and _normalizes_images(wrapper):
        raise ValueError(
            "VecNormalize would normalise each pixel of the images. Give it `norm_obs=False`, or `norm_obs_keys` "
            "without the images, or remove it: observations are standardised anyway."
        )
    wrapped = BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)
    # A VecEnv of the user's own may be unable to say what its envs are wrapped in.
    with contextlib.suppress(NotImplementedError):
        _refuse_running_statistics(wrapped)
    return wrapped


def _as_stored(env: gym.Env | VecEnv) -> gym.Space:
    return channels_first(env.observation_space)


def _refuse_running_statistics(env: VecEnv) -> None:
    """Under them, the same state gives other numbers as time goes on, and the stored steps contradict each other."""
    for wrapper in (gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward):
        if all(env.env_is_wrapped(wrapper)) and any(env.get_attr("update_running_mean")):
            raise ValueError(
                f"The env has a {wrapper.__name__} wrapper, whose running statistics would make the stored steps "
                "false. Remove it, since the agent standardises by itself; or set its `update_running_mean = False`."
            )


def _normalizes_images(wrapper: VecNormalize) -> bool:
    space: Any = wrapper.venv.observation_space
    parts = [space[key] for key in wrapper.norm_obs_keys] if wrapper.norm_obs_keys else [space]
    # Within a Dict, it has already replaced the images' own spaces.
    return any(is_image(part) or (len(part.shape) == 3 and (part.high == wrapper.clip_obs).all()) for part in parts)


def time_limit(env: VecEnv | None) -> int | None:
    """That of the env's ``TimeLimit`` wrapper, if it has one."""
    name = "_max_episode_steps"
    if env is not None and env not in _TIME_LIMITS:
        _TIME_LIMITS[env] = env.get_attr(name, 0)[0] if env.has_attr(name) else None
    return None if env is None else _TIME_LIMITS[env]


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
        #: An env in another process cannot be made to copy its observations.
        self._may_reuse_arrays = not isinstance(env.unwrapped, DummyVecEnv)

    def step(self, obs: Any, episode_starts: np.ndarray, buffer_actions: np.ndarray, n_steps: int) -> EnvStep:
        """
        :param obs: Where the envs are, in their own units
        :param buffer_actions: In policy form, as they are to be executed
        :param n_steps: The real steps so far, for messages
        """
        actions = self.codec.action.to_env(buffer_actions)
        with self._copying_observations():
            result = self.env.step(actions) if self._wrapper is None else self._step_unclipped(actions)
        new_obs, rewards, dones, infos = result
        raw_obs = new_obs if self._wrapper is None else self.codec.obs.conformed(self._wrapper.get_original_obs())
        raw_rewards = rewards if self._wrapper is None else self._wrapper.get_original_reward()
        next_obs = with_last_observations(self.codec, raw_obs, dones, infos, self._wrapper)
        if self._wrapper is not None:
            new_obs = self._clip(new_obs, infos)
        ends, is_lost = terminations(dones, infos), self._take_back_resets(obs, next_obs, raw_obs, dones)
        steps = transitions.encode(self.codec, obs, buffer_actions, raw_rewards, next_obs, ends, episode_starts)
        steps = steps._replace(lacks_outcome=is_lost)
        refuse_broken_env({"observation": steps.next_obs, "reward": steps.reward}, n_steps)
        variables = {"new_obs": new_obs, "rewards": rewards, "dones": dones, "infos": infos, "env": self.env}
        variables |= {"actions": actions, "buffer_actions": buffer_actions}
        return EnvStep(steps, next_obs, raw_obs, raw_rewards, variables)

    @contextlib.contextmanager
    def _copying_observations(self) -> Iterator[None]:
        """Only for the block, since a wrapper would stand between the user's ``set_attr`` and the envs."""
        envs = self.env.unwrapped.envs if isinstance(self.env.unwrapped, DummyVecEnv) else []
        own, envs[:] = envs.copy(), map(_CopyObservation, envs)
        try:
            yield
        finally:
            envs[:] = own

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
        return self.codec.obs.conformed(self._wrapper.normalize_obs(self._wrapper.get_original_obs()))

    def _take_back_resets(self, obs: Any, next_obs: Any, raw_obs: Any, dones: np.ndarray) -> np.ndarray:
        """Find the last observations that a reset may have overwritten, and put ``obs`` in their place."""
        is_lost = np.zeros(len(dones), dtype=bool)
        if self._may_reuse_arrays and dones.any():
            before, last, first = map(self.codec.obs.split, (obs, next_obs, raw_obs))
            for index, key in itertools.product(np.flatnonzero(dones), last):
                is_reset = np.array_equal(last[key][index], first[key][index]) and last[key].ndim > 1
                is_lost[index] |= is_reset and not np.array_equal(last[key][index], before[key][index])
            for key in last:
                last[key][is_lost] = before[key][is_lost]
        return is_lost
