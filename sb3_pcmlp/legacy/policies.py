"""The files of ``policy.save`` up to 0.3.0. A shooting policy was pickled whole, with the model that it plans in."""

import functools
from typing import Any

import cloudpickle
import torch as th

from sb3_pcmlp.core import files
from sb3_pcmlp.core.codec import PLAIN
from sb3_pcmlp.core.nets import StackedMlp
from sb3_pcmlp.legacy.zips import mark_flattened
from sb3_pcmlp.world_model.chance_heads import ChanceHeads
from sb3_pcmlp.world_model.dynamics.chance import Chance
from sb3_pcmlp.world_model.dynamics.hybrid import HybridEnsemble
from sb3_pcmlp.world_model.task import Task


def upgraded_policy(saved: Any) -> Any:
    """What such a file holds, as a file of today would; or else the pickled policy, ready to use."""
    if not isinstance(saved, dict):
        return _repaired(saved)
    if "format_version" not in saved.get("data", saved):
        mark_flattened(saved["data"]["env_spaces"][0])
        saved["data"].setdefault("layout", ())
        saved["state_dict"].setdefault("front.wrapper_clip", _no_clipping(saved["state_dict"]["front.wrapper_mean"]))
    return saved


def _no_clipping(mean: th.Tensor) -> th.Tensor:
    return mean.new_zeros(3, len(mean))


def _repaired(policy: Any) -> Any:
    front, world = policy.front, policy.simulators[0]
    if "layout" not in vars(front.codec.obs):
        front.codec.obs._derive(PLAIN, 0)
    if "wrapper_clip" not in front._buffers:
        front.register_buffer("wrapper_clip", _no_clipping(front.wrapper_mean))
    if "task" not in vars(world):
        world.task, world.categories, world.residual_heads = Task(world.codec, world.heads), None, None
        world.task.reward_fn, world.task.termination_fn = vars(world)["reward_fn"], vars(world)["termination_fn"]
        world.register_buffer("is_regressed", world.is_physical, persistent=False)
    for net in (module for module in world.modules() if isinstance(module, StackedMlp)):
        vars(net).update({"is_normalized": False, "has_shortcut": False} | vars(net))
    for heads in (module for module in world.modules() if isinstance(module, ChanceHeads)):
        heads._buffers.setdefault("ramps", heads.reward_stats.new_zeros(2, 2 * heads._state_size))
        vars(heads).setdefault("_is_sparse", False)
    world._buffers.setdefault("is_whole", 0 * world.change_scale)
    if isinstance(world.dynamics, HybridEnsemble) and not hasattr(world.dynamics, "chance"):
        world.dynamics.chance = Chance(len(world.change_scale)).to(world.change_scale.device)
        world.dynamics._sparse_columns = []
        world.dynamics.register_buffer("offset", 0 * world.change_scale)
    # The oldest have no router, and a map may have been saved with tensors on the wrong device.
    vars(policy).update({"_router": None} | vars(policy) | {"_routed": {}, "save": functools.partial(_save, policy)})
    return policy


def _save(policy: Any, path: str) -> None:
    policy.forget_routes()
    files.save_atomically(path, None, lambda file: th.save(policy, file, pickle_module=cloudpickle))
