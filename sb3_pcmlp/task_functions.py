"""What the user or the env knows of the task: ``reward_fn``, ``termination_fn`` and a goal env's own reward."""

import pkgutil
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th

from sb3_pcmlp.codec import Codec

#: ``f(obs, action, next_obs) -> (B,)``, on NumPy batches in the env's own format and units.
TaskFunction = Callable[[Any, np.ndarray, Any], np.ndarray]


def resolve(name: str, function: Any) -> TaskFunction | None:
    """Turn a callable, a ``"module:name"`` or None into a callable or None."""
    if isinstance(function, str):
        try:
            function = pkgutil.resolve_name(function)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(
                f"`{name}={function!r}` cannot be imported ({error}). Write it as 'module:name', with the module on "
                "the Python path."
            ) from error
    if function is not None and not callable(function):
        raise ValueError(f"`{name}` must be a function f(obs, action, next_obs) or 'module:name', got {function!r}.")
    return function


def evaluate(
    name: str, function: TaskFunction, codec: Codec, obs: np.ndarray, action: th.Tensor, next_obs: np.ndarray
) -> np.ndarray:
    """Call ``function`` on flat observations and action vectors, and check the shape of its result."""
    env_action = codec.action.to_env(codec.action.from_vector(action).cpu().numpy())
    result = np.asarray(function(codec.obs.decode(obs), env_action, codec.obs.decode(next_obs)))
    if result.shape != (len(obs),) or result.dtype.kind not in "biuf":
        raise ValueError(
            f"`{name}` must return one number for each row of its batch: expected shape ({len(obs)},), got "
            f"{result.dtype} of shape {result.shape}. Index columns as obs[:, i], and sum over axis 1."
        )
    return result.astype(np.float64)


class LostFunction:
    """Stands in for a saved function that could not be restored, so that nothing silently takes its place."""

    def __init__(self, message: str) -> None:
        self.message = message

    def __call__(self, *_: Any) -> np.ndarray:
        raise ValueError(self.message)
