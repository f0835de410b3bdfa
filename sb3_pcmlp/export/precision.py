"""Whether an exported policy can do without float64, which TensorRT and many small runtimes lack."""

from typing import Any

import numpy as np
import torch as th

from sb3_pcmlp.core.codec import ActionCodec
from sb3_pcmlp.export.modules import PlainPolicy

# Rounding errors, in standard deviations of a network's input or half ranges of an action: what counts as none, and
# what is accepted when the user asks for float32.
_NEGLIGIBLE, _ACCEPTABLE = 1e-4, 1e-3
_N_PROBES = 1024


def choose_dtypes(policy: Any, takes_raw: bool, float32: bool | None) -> dict[str, th.dtype]:
    """The dtype arguments of :class:`PlainPolicy`. Raises if float32 is asked for and would change the actions."""
    if float32 is not None and not float32:
        return {}
    codec, errors = policy.front.codec, _input_errors(policy, takes_raw)
    if not float32:
        return {
            "dtype": th.float32 if errors.max() <= _NEGLIGIBLE else th.float64,
            "action_dtype": th.float64 if codec.action.space.dtype == np.float64 else th.float32,
        }
    if errors.max() > _ACCEPTABLE:
        column = int(errors.argmax())
        name = codec.obs.names()[column] if column < codec.obs.n_read else "a difference between two readings"
        raise ValueError(
            f"`float32=True` would change the actions: rounding moves {name} by up to {errors.max():.2g} standard "
            "deviations. Leave `float32` out, or subtract the reading's offset in the env and train on that."
        )
    _refuse_coarse_actions(codec.action)
    return dict.fromkeys(("dtype", "action_dtype", "state_dtype"), th.float32)


def _input_errors(policy: Any, takes_raw: bool) -> np.ndarray:
    """For each input of the networks, the most that float32 moves it, over steps that are spread like the real ones."""
    front, codec = policy.front, policy.front.codec
    history, n_read = codec.obs.history, codec.obs.n_read
    mean, scale = front.scaler.mean.cpu().numpy(), front.scaler.scale.cpu().numpy()
    rows = mean + scale * np.random.default_rng(0).standard_normal((_N_PROBES, len(mean)))
    change = history.blocks(rows)[:, 0, :n_read] if history.length else 0.0
    readings = [rows[:, :n_read] - change, rows[:, :n_read]]
    if not takes_raw:
        readings = [(part - front.wrapper_mean.cpu().numpy()) / front.wrapper_std.cpu().numpy() for part in readings]
    arrays = [codec.obs.split(codec.obs.decode(part)) for part in readings]
    observations = [codec.obs.join({key: th.as_tensor(array) for key, array in part.items()}) for part in arrays]

    def inputs(dtype: th.dtype) -> th.Tensor:
        module = PlainPolicy(policy, is_noisy=False, takes_raw=takes_raw, dtype=dtype)
        before, after = map(module.rows, observations)
        return module.standardised(history.pushed(before, th.zeros(_N_PROBES, codec.action.size), after))

    # A reading beyond the range of float32 gives NaN.
    return (inputs(th.float32) - inputs(th.float64)).abs().nan_to_num(th.inf).amax(dim=0).numpy()


def _refuse_coarse_actions(action: ActionCodec) -> None:
    if action.is_continuous and action.space.dtype == np.float64:
        step = np.spacing(np.maximum(-action.low, action.high).astype(np.float32))
        if len(columns := np.flatnonzero((step > _ACCEPTABLE * action.half_range) & (action.half_range > 0))):
            raise ValueError(
                f"`float32=True` would change the actions: the bounds of dimensions {columns.tolist()} are too close "
                "together for float32. Leave `float32` out, or add the offset in the env and train on that."
            )
