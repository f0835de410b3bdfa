"""What PCMLP, PETS and MBPO share as SB3 algorithms: their settings, their real steps and their replay buffer."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import save_to_pkl
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_pcmlp.core import checks, files
from sb3_pcmlp.core.codec import UNREAD, Codec, is_reset_result
from sb3_pcmlp.core.files import Location
from sb3_pcmlp.data import collector, logged, replay
from sb3_pcmlp.data.collector import Collector, EnvStep
from sb3_pcmlp.data.outside_use import EnvWatch
from sb3_pcmlp.sb3 import arguments
from sb3_pcmlp.sb3.saving import SavedAlgorithm
from sb3_pcmlp.sb3.settings import FrozenDict, PartDefaults, Settings, Setup
from sb3_pcmlp.world_model.functions import FunctionTrials, placeholder_steps
from sb3_pcmlp.world_model.model import WorldModel

SettingsType = TypeVar("SettingsType", bound=Settings)


class ModelBasedAlgorithm(SavedAlgorithm, OffPolicyAlgorithm, Generic[SettingsType]):
    """
    An off-policy algorithm with a world model.

    Each setting is also a plain attribute, because that is how SB3 saves, loads and overrides them. The attributes
    named ``*_kwargs`` hold just what the user gave.

    Unlike SB3's collection, :meth:`_step_env` checks each step, and stores it before callbacks hear of it.
    """

    settings_class: type[SettingsType]
    _function_names: ClassVar[tuple[str, ...]] = ("reward_fn", "termination_fn")
    replay_buffer: ReplayBuffer
    world_model: WorldModel
    _settings: SettingsType
    _wrap_env = staticmethod(collector.wrap_env)
    _layout = UNREAD
    _collector: Collector | None = None
    #: The ``_last_obs`` that the agent itself last set.
    _own_obs: Any = None

    @property
    def settings(self) -> SettingsType:
        """The current value of every setting, read-only. ``settings.given`` names those that you gave."""
        return self._settings

    def _store_arguments(self, given: Mapping[str, Any]) -> None:
        """Keep the constructor's arguments, where None stands for "not given". ``load`` may still replace them."""
        defaults = self.settings_class.defaults() | dict.fromkeys(self.settings_class.chosen)
        self._given = [name for name in defaults if given.get(name) is not None]
        vars(self).update(defaults | {name: given[name] for name in self._given})
        self._part_defaults: PartDefaults = {}
        self._trials = FunctionTrials(self._function_names)

    def _resolve_settings(self) -> SettingsType:
        """Check and complete the settings, and write them back to the attributes. ``_setup_model`` starts with it."""
        self._adopt_format()
        self._codec = Codec(self.observation_space, self.action_space, self._layout)
        self._adopt_settings(vars(self), self._given)
        self._warn_of_unpicklable()
        if self.verbose >= 1:
            print(self._settings)
        return self._settings

    def _adopt_settings(self, values: Mapping[str, Any], given: list[str]) -> None:
        setup = Setup(self._codec, self.n_envs, self.policy_class, collector.time_limit(self.env))
        settings = self.settings_class.resolve(values, given, setup, self._part_defaults)
        own = {name: FrozenDict(values[name] or {}) for name in settings if name.endswith("_kwargs")}
        vars(self).update({**settings, **own, "_settings": settings, "_given": given})

    def __setattr__(self, name: str, value: Any) -> None:
        """Once the agent is built, a setting is checked and takes effect, or is refused."""
        is_built, is_live = "world_model" in vars(self), self.settings_class.is_live().get(name)
        if not is_built or is_live is None:
            super().__setattr__(name, value)
            if is_built and name == "env":
                self._bind()
        elif is_live:
            self._assign(name, value)
        elif not (value is vars(self)[name] or (np.isscalar(value) and value == vars(self)[name])):
            raise AttributeError(f"`{name}` cannot be assigned. Give it to the constructor, or to `load`.")

    def _assign(self, name: str, value: Any) -> None:
        # A `train_freq` would overrule the new K.
        changes = {"train_freq": None} if name == "steps_per_iteration" else {}
        before, changes = dict(vars(self)), changes | {name: value}
        given = [each for each in self.settings if each not in changes and each in self._given]
        try:
            self._adopt_settings(before | changes, given + [name] * (value is not None))
            self._bind()
        except ValueError:
            vars(self).update(before)
            self._bind()
            raise
        if name == "learning_rate":
            self._setup_lr_schedule()
        if name == "seed":
            self.set_random_seed(self.seed)

    def _log(self, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            self.logger.record(name, value)

    def _bind(self) -> None:
        """Give the parts the settings and the env in force."""
        self.world_model.task.bind(self.settings.reward_fn, self.settings.termination_fn)

    def _require_model(self) -> None:
        if not self.world_model.is_fitted:
            raise ValueError(
                "The world model has not been fitted yet. Call `learn`, or PCMLP's `add_transitions` and `plan`."
            )

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3, but NaN or infinity in the observation raises a ``ValueError``."""
        # SB3 has its own error for this mistake.
        if not is_reset_result(observation):
            self._codec.obs.refuse_non_finite(self._codec.obs.as_batch(observation)[0])
        return super().predict(observation, state, episode_start, deterministic)

    # Real steps, with SB3's bookkeeping of them. Subclasses choose the actions in `_sample_action`.

    @property
    def _env_watch(self) -> EnvWatch:
        assert self.env is not None
        return EnvWatch.of(self.env)

    def _checked_timesteps(self, total_timesteps: Any) -> int:
        if self.env is None:
            raise ValueError("The agent has no env to learn from. Pass one to `load`, or call `set_env`.")
        self.replay_buffer = self.replay_buffer or self._new_buffer(self.buffer_size)
        return checks.integer("total_timesteps", total_timesteps, low=0)

    @contextmanager
    def _collecting(self) -> Iterator[None]:
        """Wraps all of ``learn``, to notice whether other code resets the env in the meantime."""
        assert self.env is not None
        if self._collector is None or self._collector.env is not self.env:
            self._collector = Collector(self.env, self._codec)
        with self._env_watch.watching():
            yield

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        watch = self._env_watch
        if not reset_num_timesteps and self._last_obs is not None and not watch.is_still_at(self._position()):
            # If no agent has used this env, the last observation is simply another env's.
            if watch.obs is not None:
                _warn_of_outside_use()
            self._last_obs = None
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        self._own_obs = self._last_obs
        watch.mark(self._position())
        return result

    def _step_env(self, learning_starts: int, action_noise: ActionNoise | None) -> EnvStep:
        """Take one step in every env, and store it in the replay buffer."""
        assert self._collector is not None
        # A callback that resets the env and also sets `_last_obs` has kept the two in step, so it gets no warning.
        if self._last_obs is None or (self._env_watch.was_reset and self._last_obs is self._own_obs):
            _warn_of_outside_use()
            self._start_episodes()
        obs, flat_obs, episode_starts = self._raw_obs(), self._flat_obs(), np.asarray(self._last_episode_starts)
        # `_last_obs` is None while the env may fail, so that the next `learn` then starts new episodes.
        if not np.isfinite(flat_obs).all():
            self._last_obs = None
            collector.refuse_broken_env({"observation": flat_obs}, self.num_timesteps)
        codec = self._codec
        self._trials.run(self.settings, codec, lambda: placeholder_steps(codec, codec.obs.encode(obs)))
        _, actions = self._sample_action(learning_starts, action_noise, self.n_envs)
        self._last_obs = None
        step = self._collector.step(obs, episode_starts, actions, self.num_timesteps)
        dones, infos = step.variables["dones"], step.variables["infos"]
        timeouts = dones & ~step.steps.terminated
        row = replay.ReplayRows(copy.copy(obs), actions, step.raw_rewards, copy.copy(step.next_obs), dones, timeouts)
        replay.add(self.replay_buffer, row._replace(lacks_outcome=~step.steps.has_outcome), infos)
        self._last_obs, self._last_original_obs = copy.deepcopy((step.variables["new_obs"], step.raw_obs))
        self._own_obs, self._last_episode_starts = self._last_obs, dones.copy()
        self._env_watch.mark(self._position())
        self._count_step(dones, infos)
        return step

    def _raw_obs(self) -> Any:
        return self._last_obs if self._vec_normalize_env is None else self._codec.obs.conformed(self._last_original_obs)

    def _flat_obs(self) -> np.ndarray:
        return self._codec.obs.encode(self._raw_obs())[:, : self._codec.obs.n_read]

    def _position(self) -> np.ndarray:
        """The values of the envs' observations. Unlike flat rows, they do not depend on what has been learned."""
        arrays = self._codec.obs.split(self._raw_obs())
        return np.concatenate([np.ravel(arrays[key]) for key in self._codec.obs.fields])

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

    # The replay buffer, saving and loading.

    def _new_buffer(self, size: int) -> ReplayBuffer:
        buffer_class = self.replay_buffer_class or replay.plain_class(self._codec)
        spaces = self.observation_space, self.action_space
        return buffer_class(size, *spaces, device=self.device, n_envs=self.n_envs, **self.replay_buffer_kwargs)

    def _merge_buffer(self, own: ReplayBuffer, loaded: ReplayBuffer, is_newest: np.ndarray) -> None:
        """Replace the replay buffer by one of the agent's own kind that has each step of both once. It may grow."""
        if not logged.lacked_by(own, loaded).any():
            return
        pieces = [(loaded, ~is_newest), (own, logged.lacked_by(loaded, own)), (loaded, is_newest)]
        n_steps = sum(int(is_moved.sum()) + self.n_envs - 1 for _, is_moved in pieces)
        merged = self._new_buffer(max(self.buffer_size, n_steps))
        for buffer, is_moved in pieces:
            replay.moved(buffer, merged, is_moved)
        self.replay_buffer, merged.device = merged, self.device

    def save_replay_buffer(self, path: Location) -> None:
        """Save as SB3 does, but atomically, and without the part of the buffer that is still empty."""
        files.save_atomically(path, "pkl", lambda file: save_to_pkl(file, replay.compact(self.replay_buffer)))

    def _stand_ins(self) -> dict[str, Any]:
        plain = {name: dict(value) for name, value in vars(self).items() if isinstance(value, FrozenDict)}
        # For `save(include=["replay_buffer"])`.
        return (
            super()._stand_ins() | plain | {"replay_buffer": self.replay_buffer and replay.compact(self.replay_buffer)}
        )

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        super().set_parameters(load_path_or_dict, exact_match, device)
        self._bind()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_settings", "_codec", "_collector", "_own_obs", "_trials"]

    @classmethod
    def _refuse_unknown(cls, names: Mapping[str, Any]) -> None:
        arguments.refuse_unknown(cls, [name for name in names if name not in arguments.public_arguments(cls)])

    @classmethod
    def _attributes_to_load(
        cls, data: dict[str, Any], custom_objects: dict[str, Any], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        cls._refuse_unknown(kwargs)
        given = {name for name, value in (custom_objects | kwargs).items() if value is not None}
        given |= set(data.get("_given", [])) - kwargs.keys()
        return kwargs | {"_given": [name for name in cls.settings_class.defaults() if name in given]}


def _warn_of_outside_use() -> None:
    warnings.warn(
        "The training env was reset from outside, as by EvalCallback or evaluate_policy, so its episodes start anew. "
        "Evaluate on a separate env.",
        stacklevel=3,
    )
