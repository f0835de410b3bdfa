"""Stepping the real env, so that every stored transition is a true one."""

import copy
import warnings
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_pcmlp import transitions
from sb3_pcmlp.codec import Codec
from sb3_pcmlp.transitions import Transitions


class _CopyObservation(gym.ObservationWrapper):
    """Some envs return one array for ever, so that a reset would overwrite the episode's last observation."""

    def observation(self, observation: Any) -> Any:
        return copy.deepcopy(observation)


def wrap_env(env: GymEnv | str, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
    """SB3's wrapping, after our own refusals: SB3 would fail on some spaces first, less clearly."""
    env = maybe_make_env(env, verbose)
    if not isinstance(env, gym.Env | VecEnv):
        raise ValueError(f"`env` must be a Gymnasium env, its id, or an SB3 VecEnv (see make_vec_env), got {env!r}.")
    Codec(env.observation_space, env.action_space)
    if isinstance(env, gym.Env):
        env = _CopyObservation(env)
    elif (wrapper := unwrap_vec_normalize(env)) and wrapper.observation_space != env.observation_space:
        raise ValueError(
            "A wrapper outside VecNormalize changes the observations, so their raw values cannot be recovered. Make "
            "VecNormalize the outermost wrapper, as in VecNormalize(VecFrameStack(env, n)), or remove it: "
            "observations are standardised anyway."
        )
    return BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)


def executed(codec: Codec, actions: th.Tensor, noise: ActionNoise | None) -> np.ndarray:
    """Actions in policy form as the env will get them: with their noise, and within their bounds."""
    if noise is not None:
        actions = actions.clamp(-1, 1) + th.as_tensor(noise()).reshape(len(actions), -1)
    return codec.action.from_vector(codec.action.to_vector(actions)).numpy()


def terminations(dones: np.ndarray, infos: list[dict[str, Any]]) -> np.ndarray:
    """The ends of episodes, less those at a time limit."""
    return dones & ~np.array([info.get("TimeLimit.truncated", False) for info in infos], dtype=bool)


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


class _CountedReset:
    """Stands in for an env's ``reset`` and counts the calls. Nothing else shows that someone else has used the env."""

    def __init__(self, env: Any) -> None:
        self.reset, self.n_calls = env.reset, 0
        env.reset = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.n_calls += 1
        return self.reset(*args, **kwargs)


def _reset_counters(env: VecEnv) -> list[_CountedReset]:
    base = env.unwrapped
    targets: list[Any] = [member.unwrapped for member in base.envs] if isinstance(base, DummyVecEnv) else [base]
    return [t.reset if isinstance(t.reset, _CountedReset) else _CountedReset(t) for t in targets]


class Collector:
    """Takes an off-policy agent's real steps, and keeps its replay buffer and SB3's counters."""

    def __init__(self, agent: OffPolicyAlgorithm, codec: Codec) -> None:
        assert agent.env is not None
        self.agent: Any = agent
        self.env = agent.env
        self.codec = codec
        self._wrapper = unwrap_vec_normalize(self.env)
        self._counters = _reset_counters(self.env)
        if self._n_resets() == 0:
            # No agent has begun an episode in this env, so the last observation is another env's.
            agent._last_obs = None
        self._last_obs_seen = agent._last_obs
        self._n_resets_seen = self._n_resets()
        self._may_reuse_arrays = True

    @classmethod
    def of(cls, agent: OffPolicyAlgorithm, codec: Codec, previous: "Collector | None") -> "Collector":
        """The collector for the agent's env. The previous one is kept, since it knows where that env was left."""
        return previous if previous is not None and previous.env is agent.env else cls(agent, codec)

    def _n_resets(self) -> int:
        return sum(counter.n_calls for counter in self._counters)

    def observation(self) -> Any:
        """The raw observation to act on. If someone else has used the env since our last step, it is reset first."""
        agent = self.agent
        is_reset_by_sb3 = agent._last_obs is not self._last_obs_seen
        if agent._last_obs is None or (self._n_resets() != self._n_resets_seen and not is_reset_by_sb3):
            warnings.warn(
                "The training env was reset from outside, as by EvalCallback or evaluate_policy, so its episodes "
                "start anew. Evaluate on a separate env.",
                stacklevel=2,
            )
            agent._last_obs = self.env.reset()
            agent._last_episode_starts = np.ones(self.env.num_envs, dtype=bool)
            agent._last_original_obs = self._wrapper and self._wrapper.get_original_obs()
        self._last_obs_seen, self._n_resets_seen = agent._last_obs, self._n_resets()
        obs = agent._last_obs if self._wrapper is None else agent._last_original_obs
        self._check_finite({"observation": self.codec.obs.encode(obs)})
        return obs

    def step(self, obs: Any, buffer_actions: np.ndarray) -> tuple[Transitions, dict[str, Any]]:
        """
        Act from :meth:`observation` and store the result.

        :return: The transitions, and the variables that SB3's callbacks expect among their ``locals``
        """
        agent, actions = self.agent, self.codec.action.to_env(buffer_actions)
        # If anything below fails, the next `learn` has to start new episodes.
        agent._last_obs = None
        new_obs, rewards, dones, infos = (
            self.env.step(actions) if self._wrapper is None else self._step_unclipped(actions)
        )
        raw_obs = new_obs if self._wrapper is None else self._wrapper.get_original_obs()
        raw_rewards = rewards if self._wrapper is None else self._wrapper.get_original_reward()
        next_obs = with_last_observations(self.codec, raw_obs, dones, infos, self._wrapper)
        if self._wrapper is not None:
            new_obs = self._clip(new_obs, infos)
        steps = transitions.encode(
            self.codec,
            obs,
            buffer_actions,
            raw_rewards,
            next_obs,
            terminations(dones, infos),
            agent._last_episode_starts,
        )
        self._check_finite({"observation": steps.next_obs, "reward": steps.reward})
        self._warn_of_reused_arrays(steps, raw_obs, dones)

        agent.replay_buffer.add(copy.copy(obs), copy.copy(next_obs), buffer_actions, raw_rewards, dones, infos)
        agent._last_obs, agent._last_original_obs = copy.deepcopy((new_obs, raw_obs))
        agent._last_episode_starts = dones.copy()
        self._last_obs_seen, self._n_resets_seen = agent._last_obs, self._n_resets()
        self._count(dones, infos)
        variables = {"new_obs": new_obs, "rewards": rewards, "dones": dones, "infos": infos, "env": self.env}
        return steps, variables | {"actions": actions, "buffer_actions": buffer_actions}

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

    def _check_finite(self, fields: dict[str, np.ndarray]) -> None:
        if found := transitions.first_non_finite(fields):
            self.agent._last_obs = None
            field, index = found
            raise ValueError(
                f"The {field} of env {index} is NaN or infinite at step {self.agent.num_timesteps + index + 1}. "
                "The step was not stored, and the agent can still be saved. Fix the env, or end its episodes earlier."
            )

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

    def _count(self, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        agent = self.agent
        agent.num_timesteps += self.env.num_envs
        agent._episode_num += int(dones.sum())
        # Gymnasium-Robotics' mazes say `success` where SB3 looks for `is_success`.
        agent._update_info_buffer([{"is_success": info.get("success")} | info for info in infos], dones)
        agent._update_current_progress_remaining(
            min(agent.num_timesteps, agent._total_timesteps), agent._total_timesteps
        )
        if agent.action_noise is not None and dones.any():
            agent.action_noise.reset(**({"indices": np.flatnonzero(dones).tolist()} if len(dones) > 1 else {}))
