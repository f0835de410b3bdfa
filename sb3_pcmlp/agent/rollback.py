"""Undoing work that has failed or been interrupted."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import nn

from sb3_pcmlp.core.snapshots import Stateful


@contextmanager
def undone_on_failure(*roots: Any) -> Iterator[None]:
    """
    After an error or Ctrl-C in the block, put these objects back as they were, so that what is saved next is whole.

    A :class:`Stateful` part goes back to its snapshot, and the objects that it merely refers to are not followed.
    For the others, all that they hold is covered, however it was changed: attributes, dicts, lists, arrays, tensors,
    and in turn modules, optimisers and this package's own objects. Anything else, such as an env, is left alone.
    """
    restorers = _restorers(roots)
    try:
        yield
    except BaseException:
        # Tensors that were made in this mode can only be changed in it.
        with th.inference_mode():
            for restore in restorers:
                restore()
        raise


def _restorers(roots: tuple[Any, ...]) -> list[Callable[[], None]]:
    restorers: list[Callable[[], None]] = []
    waiting, seen = list(roots), set()
    while waiting:
        if id(item := waiting.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, th.Tensor):
            restorers.append(partial(_restore_tensor, item, item.detach().clone(), item.requires_grad))
        elif isinstance(item, np.ndarray) and item.flags.writeable:
            restorers.append(partial(np.copyto, item, item.copy()))
        elif isinstance(item, dict):
            restorers.append(partial(_restore_dict, item, dict(item)))
            waiting += item.values()
        elif isinstance(item, list):
            restorers.append(partial(item.__setitem__, slice(None), item.copy()))
            waiting += item
        elif isinstance(item, Stateful):
            restorers += partial(_restore_dict, vars(item), dict(vars(item))), partial(item.restore, item.snapshot())
        elif _is_part(item):
            waiting.append(vars(item))
    return restorers


def _is_part(item: Any) -> bool:
    is_ours = type(item).__module__.startswith("sb3_pcmlp.") and hasattr(item, "__dict__")
    return is_ours or isinstance(item, nn.Module | th.optim.Optimizer | BaseAlgorithm)


def _restore_tensor(tensor: th.Tensor, values: th.Tensor, requires_grad: bool) -> None:
    if not th.equal(tensor, values):
        tensor.copy_(values)
    if isinstance(tensor, nn.Parameter):
        # The next fit would add to the gradient of a step that was cut short.
        tensor.grad, tensor.requires_grad = None, requires_grad


def _restore_dict(target: dict, content: dict) -> None:
    # Read-only dicts refuse to be written, and have not changed.
    if list(target) != list(content) or any(target[key] is not value for key, value in content.items()):
        target.clear()
        target.update(content)
