"""What the user or the env knows of the task: ``reward_fn``, ``termination_fn`` and the like."""

import itertools
import math
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch as th

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.data.transitions import Transitions

# Enough rows that a function written for one step gets as far as returning the wrong shape.
_FEWEST_TRIED = 13
#: ``f(obs, action, next_obs) -> (B,)``, on NumPy batches in the env's own format and units.
TaskFunction = Callable[[Any, np.ndarray, Any], np.ndarray]
#: ``f(obs, action) -> next_obs``, likewise.
DynamicsFunction = Callable[[Any, np.ndarray], Any]
#: ``f(obs) -> action``, likewise.
Controller = Callable[[Any], np.ndarray]
#: The settings whose functions take the observations alone.
OF_OBSERVATIONS = "fallback_policy", "action_mask_fn"
_SIGNATURES = {"dynamics_fn": "f(obs, action)"}


def resolve(name: str, function: Any) -> Callable[..., Any] | None:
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
        signature = "f(obs)" if name in OF_OBSERVATIONS else _SIGNATURES.get(name, "f(obs, action, next_obs)")
        raise ValueError(f"`{name}` must be a function {signature} or 'module:name', got {function!r}.")
    return function


def evaluate(
    name: str, function: TaskFunction, codec: Codec, obs: np.ndarray, action: th.Tensor, next_obs: np.ndarray
) -> np.ndarray:
    """Call ``function`` on flat observations and action vectors, and check the shape of its result."""
    result = np.asarray(function(codec.obs.decode(obs), _env_action(codec, action), codec.obs.decode(next_obs)))
    if result.shape != (len(obs),) or result.dtype.kind not in "biuf":
        raise ValueError(
            f"`{name}` must return one number for each row of its batch: expected shape ({len(obs)},), got "
            f"{result.dtype} of shape {result.shape}. Index columns as obs[:, i], and sum over axis 1."
        )
    return result.astype(np.float64)


def advance(function: DynamicsFunction, codec: Codec, obs: np.ndarray, action: th.Tensor) -> np.ndarray:
    """Call ``dynamics_fn`` likewise, and return flat observations."""
    result = function(codec.obs.decode(obs), _env_action(codec, action))
    try:
        return codec.obs.encode(result).reshape(obs.shape)
    except ValueError as error:
        raise ValueError(
            f"`dynamics_fn` must return the next observation for each row of its batch. {error}"
        ) from error


def try_out(name: str, function: Callable[..., Any], codec: Codec, steps: Transitions) -> None:
    """Call a task function or ``dynamics_fn`` on a few of these steps, so that a faulty one raises at once."""
    # In a batch as long as a row is wide, `obs[0]` would pass for `obs[:, 0]`.
    shapes = [field.shape for field in codec.obs.fields.values()] + [codec.action.shape]
    widths = {width for shape in shapes for width in (*shape, math.prod(shape))}
    size = next(size for size in itertools.count(_FEWEST_TRIED) if size not in widths)
    steps = steps.take(np.arange(size) * steps.size // size)
    # Only the form of the result matters, and a made-up step may well divide by zero.
    with np.errstate(all="ignore"):
        if name == "dynamics_fn":
            advance(function, codec, steps.obs, th.as_tensor(steps.action))
        else:
            evaluate(name, function, codec, steps.obs, th.as_tensor(steps.action), steps.next_obs)


def _env_action(codec: Codec, action: th.Tensor) -> np.ndarray:
    return codec.action.to_env(codec.action.from_vector(action).cpu().numpy())


class EnvReward:
    """A reward function that the env itself offers. It may leave out a little of what the env pays."""

    def __call__(self, obs: Any, action: np.ndarray, next_obs: Any) -> np.ndarray:
        raise NotImplementedError

    def residuals(self, steps: Transitions, codec: Codec) -> np.ndarray:
        """What real steps were paid on top of it; exactly 0 where the difference is rounding."""
        raise NotImplementedError


class LostFunction:
    """Stands in for a saved function that could not be restored, so that nothing silently takes its place."""

    def __init__(self, message: str) -> None:
        self.message = message

    def __call__(self, *_: Any) -> np.ndarray:
        raise ValueError(self.message)


class FunctionTrials:
    """
    Calls the user's functions once in advance, so that a faulty one raises before a real step is spent or stored.

    :param names: The settings that hold them
    """

    def __init__(self, names: Iterable[str]) -> None:
        # A controller may hold state, which an extra call would change. Functions of the observation alone are called
        # before the first real step anyway, and checked then.
        self._names = tuple(name for name in names if name not in OF_OBSERVATIONS)
        self._passed: dict[str, Any] = {}

    def run(
        self,
        settings: Mapping[str, Any],
        codec: Codec,
        sample: Callable[[], Transitions],
        *,
        skips_lost: bool = False,
    ) -> None:
        """
        Call each function that has not yet passed on a sample of steps.

        :param skips_lost: Whether to pass over those that ``load`` could not restore
        """
        for name in self._names:
            if (given := settings[name]) is self._passed.get(name):
                continue
            function = resolve(name, given)
            if function is not None and not (skips_lost and isinstance(function, LostFunction)):
                try_out(name, function, codec, sample())
                self._passed[name] = given


def placeholder_steps(codec: Codec, rows: np.ndarray) -> Transitions:
    """For a trial before any real step: steps from these flat observations to themselves, with a valid action."""
    flags = np.zeros(len(rows), dtype=bool)
    vectors = codec.action.to_vector(th.zeros(len(rows), *codec.action.shape)).numpy()
    return Transitions(rows, vectors, np.zeros(len(rows)), rows, flags, flags, flags)
