"""The settings in force in an agent, as plain JSON."""

import inspect
import math
import re
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm


def settings_in_force(model: BaseAlgorithm, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the ``settings`` of one of our agents, or the value of each constructor argument of another.

    :param given: The arguments that it was built with, for those that it does not keep under their name.
    """
    settings = getattr(model, "settings", None)
    if settings is None:
        arguments = inspect.signature(type(model)).parameters
        settings = {
            name: getattr(model, name, given.get(name, argument.default))
            for name, argument in arguments.items()
            if argument.default is not argument.empty and not name.startswith("_")
        }
        settings["policy"] = model.policy_class
    return plain(settings)


def plain(value: Any) -> Any:
    """Return any value as JSON, with classes and functions as text."""
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if inspect.isclass(value) or inspect.isroutine(value):
        return f"{value.__module__}:{value.__qualname__}"
    # An address in memory would make equal settings look different.
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))
