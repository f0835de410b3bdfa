"""Whether logged values fit an agent's spaces, in whichever format they came."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_pcmlp.core.codec import UNREAD, Codec, OutsideSpaceError, channels_first

# With `clip_actions`, an action that is this many ranges beyond its bounds is still refused: it is a code, like -9999.
_MOST_CLIPPED = 10.0


def refuse_unstorable(rows: np.ndarray, space: spaces.Space) -> None:
    """Raise for readings that the type of their space, or the float32 of the networks, cannot hold."""
    dtype: Any = np.dtype(space.dtype)
    if dtype.kind == "b":
        return
    limits: Any = np.iinfo(dtype) if dtype.kind != "f" else np.finfo(dtype if dtype.itemsize < 4 else np.float32)
    if (is_outside := (rows < float(limits.min)) | (rows > float(limits.max))).any():
        row, column = np.argwhere(is_outside)[0].tolist()
        problem = f"the reading {rows[row, column]:g} does not fit in {limits.dtype}. Remove or repair that row."
        raise OutsideSpaceError(row, problem, column)


def bounded_actions(codec: Codec, actions: np.ndarray, clip_actions: bool) -> np.ndarray:
    """Logged actions, refused or clipped where they leave their bounds."""
    space = codec.action.space
    if not isinstance(space, spaces.Box):
        codec.action.refuse_out_of_bounds(actions)
        return actions
    clipped = actions.reshape(len(actions), *space.shape).clip(space.low, space.high)
    is_code = np.abs(actions.reshape(clipped.shape) - clipped) > _MOST_CLIPPED * (space.high - space.low).clip(min=1e-3)
    try:
        codec.action.refuse_out_of_bounds(
            np.where(is_code, actions.reshape(clipped.shape), clipped) if clip_actions else actions
        )
    except OutsideSpaceError as error:
        is_far = is_code[error.row].ravel()[error.column]
        remedy = (
            "It looks like an error code, so `clip_actions` does not clip it."
            if is_far
            else "If the actuator saturated, pass `clip_actions=True`."
        )
        raise OutsideSpaceError(error.row, f"{error.problem} {remedy}", error.column) from None
    return clipped


def refuse_other_spaces(codec: Codec, holder: Any, kind: str, *, is_env_form: bool = False) -> None:
    """
    :param holder: A replay buffer or a data set, which ``kind`` names
    :param is_env_form: Whether its steps are as the env gave them, before SB3 moved the channels of images
    """
    forms = [holder.observation_space, *[channels_first(holder.observation_space)] * is_env_form]
    try:
        is_same = any(_meaning(Codec(form, holder.action_space, UNREAD)) == _meaning(codec) for form in forms)
    except ValueError:
        is_same = False
    if not is_same:
        raise ValueError(
            f"The {kind} holds steps of {holder.observation_space} and {holder.action_space}, but the agent has "
            f"{codec.obs.space} and {codec.action.space}. Load a {kind} from the same env."
        )


def _meaning(codec: Codec) -> tuple[Any, ...]:
    # VecNormalize may widen the bounds of observations, but those of actions give the stored values their meaning.
    actions = codec.action.space
    if isinstance(actions, spaces.Box):
        actions = spaces.Box(actions.low.astype(np.float32), actions.high.astype(np.float32))
    fields = Codec(codec.obs.space, codec.action.space, UNREAD).obs.fields
    return {key: (field.shape, field.categories and field.encoded_shape) for key, field in fields.items()}, actions
