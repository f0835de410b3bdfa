"""The settings of the paper's Tables 4, 5 and 6, and the reader of all settings files."""

from importlib.resources import files
from typing import Any, NamedTuple

from sb3_pcmlp.core import checks
from sb3_pcmlp.presets.yaml_file import read_yaml

__all__ = ["Preset", "load_preset"]

PRESET_NAMES = ("table4", "table5", "table6")


class Preset(NamedTuple):
    """For ``PCMLP(env=gym.make(env_id, **preset.env_kwargs), **preset.hyperparams).learn(preset.n_timesteps)``."""

    hyperparams: dict[str, Any]
    env_kwargs: dict[str, Any]
    n_timesteps: int


def preset_file(name: str) -> str:
    return str(files("sb3_pcmlp") / "hyperparams" / f"{checks.choice('preset', name, PRESET_NAMES)}.yml")


def load_preset(name: str, env_id: str) -> Preset:
    """
    Return the settings of one of the paper's tables for an env.

    :param name: ``"table4"``, ``"table5"`` or ``"table6"``
    :param env_id: If the preset has no entry for this env, it gives the table's settings, and the reward is learned
    """
    entries = read_yaml(preset_file(name))
    entry = entries.get(env_id, entries["default"])
    env_kwargs, n_timesteps = entry.pop("env_kwargs", {}), entry.pop("n_timesteps")
    return Preset(entry, env_kwargs, n_timesteps)
