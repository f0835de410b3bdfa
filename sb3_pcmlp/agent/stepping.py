"""Real steps, with SB3's bookkeeping of them."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_pcmlp.agent.base import ConfiguredAlgorithm, SettingsType
from sb3_pcmlp.core import checks
from sb3_pcmlp.core.threads import fitting_threads
from sb3_pcmlp.data import collector, replay
from sb3_pcmlp.data.collector import Collector, RealStep
from sb3_pcmlp.data.outside_use import EnvWatch
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.world_model import functions


class SteppingAlgorithm(ConfiguredAlgorithm[SettingsType]):
    """Unlike SB3's collection, it checks each step, and stores it before callbacks hear of it."""

    _wrap_env = staticmethod(collector.wrap_env)
    _collector: Collector | None = None
    #: The ``_last_obs`` that the agent itself last set.
    _own_obs: Any = None
    #: The user's functions that have passed their trial, by name.
    _tried: Mapping[str, Any] = {}

    @property
    def _watch(self) -> EnvWatch:
        assert self.env is not None
        return EnvWatch.of(self.env)

    def _checked_timesteps(self, total_timesteps: Any) -> int:
        if self.env is None:
            raise ValueError("The agent has no env to learn from. Pass one to `load`, or call `set_env`.")
        return checks.integer("total_timesteps", total_timesteps, low=0)

    @contextmanager
    def _collecting(self) -> Iterator[None]:
        """Wraps all of ``learn``."""
        assert self.env is not None
        if self._collector is None or self._collector.env is not self.env:
            self._collector = Collector(self.env, self._codec)
        with self._watch.watching():
            yield

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        watch = self._watch
        if not reset_num_timesteps and self._last_obs is not None and not watch.is_still_at(self._flat_obs()):
            # If no agent has used this env, the last observation is simply another env's.
            if watch.obs is not None:
                _warn_of_outside_use()
            self._last_obs = None
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        self._own_obs = self._last_obs
        watch.mark(self._flat_obs())
        return result

    def _try_functions(self, sample: Callable[[], Transitions], *, skips_lost: bool = False) -> None:
        """
        Call each of the user's functions once on a sample of steps, before a real step is spent or stored.

        :param skips_lost: Whether to pass over those that ``load`` could not restore
        """
        for name in self._function_names:
            given = getattr(self, name)
            # A controller may hold state, which an extra call would move. Its first action is checked instead.
            if name == "fallback_policy" or given is self._tried.get(name):
                continue
            function = functions.resolve(name, given)
            if function is not None and not (skips_lost and isinstance(function, functions.LostFunction)):
                with fitting_threads(self.world_model):
                    functions.try_out(name, function, self._codec, sample())
                self._tried = {**self._tried, name: given}

    def _steps_in_place(self, rows: np.ndarray) -> Transitions:
        """For a trial before any real step: from these flat observations to themselves, with a valid action."""
        action, flags = self._codec.action, np.zeros(len(rows), dtype=bool)
        vectors = action.to_vector(th.zeros(len(rows), *action.shape)).numpy()
        return Transitions(rows, vectors, np.zeros(len(rows)), rows, flags, flags, flags)

    def _choose_actions(self, obs: Any, learning_starts: int) -> th.Tensor:
        """From observations in the env's own units to the actions, in policy form, that collect steps."""
        raise NotImplementedError

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        actions = self._choose_actions(self._raw_obs(), learning_starts).cpu()
        executed = collector.executed(self._codec, actions, action_noise)
        return self._codec.action.to_env(executed), executed

    def _step_env(self, learning_starts: int, action_noise: ActionNoise | None) -> RealStep:
        """Take one step in every env, and store it in the replay buffer."""
        assert self._collector is not None
        # A callback that has reset the env and set `_last_obs` knows what it is doing.
        if self._last_obs is None or (self._watch.was_reset and self._last_obs is self._own_obs):
            _warn_of_outside_use()
            self._start_episodes()
        obs, flat_obs, episode_starts = self._raw_obs(), self._flat_obs(), np.asarray(self._last_episode_starts)
        # If the env fails, the next `learn` has to start new episodes.
        if not np.isfinite(flat_obs).all():
            self._last_obs = None
            collector.refuse_broken_env({"observation": flat_obs}, self.num_timesteps)
        self._try_functions(lambda: self._steps_in_place(self._codec.obs.encode(obs)))
        _, actions = self._sample_action(learning_starts, action_noise, self.n_envs)
        self._last_obs = None
        step = self._collector.step(obs, episode_starts, actions, self.num_timesteps)
        dones, infos = step.variables["dones"], step.variables["infos"]
        timeouts = dones & ~step.steps.terminated
        row = replay.RawSteps(copy.copy(obs), actions, step.raw_rewards, copy.copy(step.next_obs), dones, timeouts)
        replay.add(self.replay_buffer, row, infos)
        self._last_obs, self._last_original_obs = copy.deepcopy((step.variables["new_obs"], step.raw_obs))
        self._own_obs, self._last_episode_starts = self._last_obs, dones.copy()
        self._watch.mark(self._flat_obs())
        self._count_step(dones, infos)
        return step

    def _raw_obs(self) -> Any:
        return self._last_obs if self._vec_normalize_env is None else self._last_original_obs

    def _flat_obs(self) -> np.ndarray:
        return self._codec.obs.encode(self._raw_obs())[:, : self._codec.obs.n_read]

    def _start_episodes(self) -> None:
        assert self._collector is not None
        self._last_obs = self._collector.env.reset()  # type: ignore[assignment]
        self._last_episode_starts = np.ones(self.n_envs, dtype=bool)
        if self._vec_normalize_env is not None:
            self._last_original_obs = self._vec_normalize_env.get_original_obs()

    def _count_step(self, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        self.num_timesteps += len(dones)
        self._episode_num += int(dones.sum())
        self._update_info_buffer([info | {"is_success": collector.reported_success(info)} for info in infos], dones)
        self._update_current_progress_remaining(min(self.num_timesteps, self._total_timesteps), self._total_timesteps)
        if self.action_noise is not None and dones.any():
            self.action_noise.reset(**({"indices": np.flatnonzero(dones).tolist()} if len(dones) > 1 else {}))

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_collector", "_own_obs", "_tried"]


def _warn_of_outside_use() -> None:
    warnings.warn(
        "The training env was reset from outside, as by EvalCallback or evaluate_policy, so its episodes start anew. "
        "Evaluate on a separate env.",
        stacklevel=3,
    )
