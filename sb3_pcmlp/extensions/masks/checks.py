"""Masks from the user or the env. A mask has an entry for each column of the action's vector form."""

from typing import Any

import numpy as np
import torch as th

from sb3_pcmlp.core.codec import ActionCodec


def blocks(codec: ActionCodec) -> list[slice]:
    """The columns of each variable of the action."""
    assert codec.categories is not None
    sizes = codec.categories[0].tolist()
    return [slice(stop - size, stop) for size, stop in zip(sizes, np.cumsum(sizes).tolist(), strict=True)]


def shaped(source: str, masks: Any, n_rows: int, codec: ActionCodec) -> np.ndarray:
    """
    As booleans of shape ``(n_rows, columns)``.

    :param source: Where they came from, for messages
    """
    try:
        array = np.asarray(masks.cpu() if isinstance(masks, th.Tensor) else masks)
    except ValueError:
        array = np.asarray(masks, dtype=object)
    if array.dtype == object and array.size and np.ndim(array.flat[0]) == 1:
        # One mask for each variable, of different sizes, as Gymnasium's `sample` takes them.
        array = np.concatenate(list(array.flat)).reshape(*array.shape[:-1], -1)
    # sb3-contrib also takes a row for each variable, where they all have the same size.
    sizes = [block.stop - block.start for block in blocks(codec)]
    shapes = [(codec.size,), *([(len(sizes), sizes[0])] if len(set(sizes)) == 1 else [])]
    if not any(array.shape == (n_rows, *shape) or (n_rows == 1 and array.shape == shape) for shape in shapes):
        raise ValueError(
            f"{source} has shape {array.shape}, and {(n_rows, codec.size)} is expected: for each observation, an entry "
            f"for each choice of {codec.space}. Join the masks of a MultiDiscrete's variables end to end."
        )
    if array.dtype != bool and not (array.dtype.kind in "iufO" and ((array == 0) | (array == 1)).all()):
        raise ValueError(f"{source} must hold only True and False: one flag for each action, and not its number.")
    return array.reshape(n_rows, codec.size).astype(bool)


def checked(source: str, masks: Any, n_rows: int, codec: ActionCodec) -> np.ndarray:
    """:func:`shaped`, for real observations, in which some action has to be taken."""
    masks = shaped(source, masks, n_rows, codec)
    for variable, block in enumerate(blocks(codec)):
        if len(rows := np.flatnonzero(~masks[:, block].any(axis=1))):
            what = f"every choice of the action's variable {variable}" if codec.shape else "every action"
            raise ValueError(
                f"{source} forbids {what} for observation {rows[0]} of the batch. True means legal. End the episode "
                "when nothing is legal, or add a 'do nothing' action."
            )
    return masks
