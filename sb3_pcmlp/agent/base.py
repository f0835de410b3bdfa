"""What PCMLP, PETS and MBPO share as SB3 algorithms: their settings, replay buffer and world model."""

from collections.abc import Mapping
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import save_to_pkl

from sb3_pcmlp.agent import arguments
from sb3_pcmlp.agent.saving import SavedAlgorithm
from sb3_pcmlp.agent.settings import PartDefaults, Settings, Setup
from sb3_pcmlp.core import files
from sb3_pcmlp.core.codec import Codec, is_reset_result
from sb3_pcmlp.core.files import Location
from sb3_pcmlp.data import replay
from sb3_pcmlp.world_model.model import WorldModel

SettingsType = TypeVar("SettingsType", bound=Settings)


class ConfiguredAlgorithm(SavedAlgorithm, OffPolicyAlgorithm, Generic[SettingsType]):
    """
    Each setting is also a plain attribute, because that is how SB3 saves, loads and overrides them.

    The attributes named ``*_kwargs`` hold just what the user gave.
    """

    settings_class: type[SettingsType]
    _function_names: ClassVar[tuple[str, ...]] = ("reward_fn", "termination_fn")
    replay_buffer: ReplayBuffer
    world_model: WorldModel
    _settings: SettingsType

    @property
    def settings(self) -> SettingsType:
        """Every value in force, read-only. ``settings.given`` names those that you gave."""
        self._settings = self._settings.following(vars(self))
        return self._settings

    def _store_arguments(self, given: Mapping[str, Any]) -> None:
        """Keep the constructor's arguments, where None stands for "not given". ``load`` may still replace them."""
        defaults = self.settings_class.defaults() | dict.fromkeys(self.settings_class.chosen)
        self._given = [name for name in defaults if given.get(name) is not None]
        vars(self).update(defaults | {name: given[name] for name in self._given})
        self._part_defaults: PartDefaults = {}

    def _resolve_settings(self, n_ignored: int = 0) -> SettingsType:
        """Begin ``_setup_model``."""
        self._adopt_format()
        self._codec = Codec(self.observation_space, self.action_space)
        setup = Setup(self._codec, self.n_envs, self.policy_class, n_ignored)
        self._settings = self.settings_class.resolve(vars(self), self._given, setup, self._part_defaults)
        for name, value in self._settings.items():
            setattr(self, name, (getattr(self, name) or {}) if name.endswith("_kwargs") else value)
        self._warn_of_unpicklable()
        if self.verbose >= 1:
            print(self._settings)
        return self._settings

    def _bind_task(self) -> None:
        self.world_model.task.bind(self.settings.reward_fn, self.settings.termination_fn, self.env)

    def _require_model(self) -> None:
        if not self.world_model.is_fitted:
            raise ValueError(
                "The world model has not been fitted yet. Call `learn`, or PCMLP's `add_transitions` and `plan`."
            )
        self._bind_task()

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

    def _new_buffer(self, size: int) -> ReplayBuffer:
        buffer_class = self.replay_buffer_class or replay.plain_class(self._codec)
        spaces = self.observation_space, self.action_space
        return buffer_class(size, *spaces, device=self.device, n_envs=self.n_envs, **self.replay_buffer_kwargs)

    def _adopt_buffer(self, buffer: ReplayBuffer) -> None:
        """Replace the replay buffer by one of the agent's own kind with these steps. It grows if it has to."""
        size = max(self.buffer_size, replay.count(buffer) + self.n_envs - 1)
        self.replay_buffer = replay.moved(buffer, self._new_buffer(size))
        self.replay_buffer.device = self.device

    def save_replay_buffer(self, path: Location) -> None:
        """Save as SB3 does, but atomically, and without the part of the buffer that is still empty."""
        files.save_atomically(path, "pkl", lambda file: save_to_pkl(file, replay.compact(self.replay_buffer)))

    def _stand_ins(self) -> dict[str, Any]:
        # For `save(include=["replay_buffer"])`.
        return super()._stand_ins() | {"replay_buffer": replay.compact(self.replay_buffer)}

    def _prepare_to_save(self) -> None:
        self._given = [name for name in self.settings if name in self.settings.given]

    def _finish_loading(self, changed: set[str]) -> None:
        self._bind_task()

    def _completed_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        # 0.1.0 had no residual heads. New ones predict nothing.
        saved, own = parameters.get("world_model"), self.world_model.state_dict()
        missing = {key: value for key, value in own.items() if key.startswith("residual_heads.")}
        if saved is not None and not missing.keys() & saved.keys():
            parameters = parameters | {"world_model": missing | saved}
        return super()._completed_parameters(parameters)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_settings", "_codec"]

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
