"""A policy as one plain module or one ONNX file, for deployment."""

import importlib.util
import os
from pathlib import Path
from typing import Any

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_pcmlp.core import checks, files
from sb3_pcmlp.core.randomness import seeded
from sb3_pcmlp.export.guards import Guarded
from sb3_pcmlp.export.lookahead import PlainLookahead
from sb3_pcmlp.export.modules import PlainPolicy, PlainPolicyWithHistory
from sb3_pcmlp.export.precision import choose_dtypes
from sb3_pcmlp.export.stand_in import fit_stand_in
from sb3_pcmlp.extensions.limits.shield import allowed
from sb3_pcmlp.extensions.lookahead.mppi import Lookahead
from sb3_pcmlp.legacy.exports import _PlainPolicy, _PlainPolicyWithHistory  # noqa: F401 (0.2.0's files look here)
from sb3_pcmlp.pcmlp import PCMLP
from sb3_pcmlp.planners.table import TablePlanner
from sb3_pcmlp.planners.trpo.learner import TrpoLearner
from sb3_pcmlp.policies import action_outputs, overridden_method

__all__ = ["export_onnx", "export_policy"]

_CHECKED_STEPS, _CHECKED_PLANS = 1000, 100


def export_policy(model: PCMLP, *, raw_observations: bool = True, float32: bool | None = None) -> nn.Module:
    """
    A module on the CPU that equals ``model.predict(obs, deterministic=True)``.

    It takes a batch of observations as a tensor, or a dict of them, and passes through ``torch.export`` and ONNX.
    With a history or a lookahead, it is ``action, state = module(obs, state)``, and an episode starts with
    ``torch.zeros(batch, module.state_size)``. With a history alone, ``module(obs)`` warns,
    and acts as at the start of an episode.

    ``raw_observations`` and ``float32`` are as in :func:`export_onnx`.
    """
    return _plain(model, False, raw_observations, float32)


def export_onnx(
    model: PCMLP,
    path: str | os.PathLike,
    *,
    explore: bool = False,
    raw_observations: bool = True,
    float32: bool | None = None,
    opset: int | None = None,
    guards: bool = False,
) -> None:
    """
    Write one ONNX file that equals ``model.predict(obs, deterministic=True)`` on a batch of any size.

    Its input is named ``obs``, or it has one for each key of a Dict. Its output is named ``action``, so a
    key of that name becomes ``obs.action``; likewise a key that is empty, or clashes with another name. With a history
    or a lookahead, there is also a float64 input ``state``. Pass zeros at an episode's start, and after that the last
    step's output ``next_state``.

    For an agent that has met action masks, there is also a float32 input ``action_masks``. Where it is left out or all
    zeros, the learned masks apply. An ``action_mask_fn`` cannot be exported, so then it is required.

    With ``lookahead``, a network is fitted to replace ``reward_fn``, ``termination_fn`` and ``constraint_fn``, which
    cannot be exported. A warning says by how much the actions then differ.

    :param explore: Write the current explorer instead, which draws its actions at random as collection does. Its
        noise is not checked against ``constraint_fn``.
    :param raw_observations: For an agent trained under ``VecNormalize``. With True the file takes the env's own
        readings, and with False normalised ones, as ``predict`` does.
    :param float32: True leaves no float64 in the file, its inputs and outputs included, and raises if rounding would
        move a network input by over 1e-3 standard deviations, or an action by 1e-3 of half its range. False scales the
        observations in float64. None keeps the dtypes of inputs and outputs, and scales in float32 if that moves no
        network input by over 1e-4 standard deviations and there is no lookahead.
    :param opset: The version of ONNX's operator set; by default torch's
    :param guards: Add an output ``ok``, which is false for readings that are not finite or far from all real steps.
        The last action is then held, so the file always has a ``state``.
    """
    if importlib.util.find_spec("onnxscript") is None:
        raise ModuleNotFoundError("export_onnx needs the 'onnx' extra: pip install 'PATH/TO/sb3_pcmlp[onnx]'")
    from sb3_pcmlp.export.onnx_file import serialized

    if checks.flag("guards", guards):
        model._require_data()
    module, steps = _plain(model, explore, raw_observations, float32), model.cover.reservoir.view()[0]
    content = serialized(Guarded(module, steps.obs) if guards else module, bool(float32), opset)
    files.save_atomically(Path(path), None, lambda file: file.write(content))


def _plain(model: PCMLP, explore: bool, raw_observations: bool, float32: bool | None) -> PlainPolicy:
    takes_raw, float32 = checks.flag("raw_observations", raw_observations), float32 and checks.flag("float32", float32)
    policy, planner = model.policy, model._planner
    if explore and isinstance(planner, TrpoLearner | TablePlanner):
        policy = planner.explorer if isinstance(planner, TablePlanner) else planner.learning.explorer()
    if not isinstance(policy, ActorCriticPolicy):
        raise ValueError("This planner has no policy network to export. Use the default `planner`, or planner='trpo'.")
    if method := overridden_method(type(policy)):
        raise ValueError(f"The policy class overrides `{method}`, which the export would ignore. Export it by hand.")
    extensions: dict[str, Any] = model._extensions.by_name
    lookahead = None if explore else extensions["lookahead"].controller()
    masks = extensions.get("masks")
    legality = masks.learned if masks and (masks.has_met_masks or masks.learned.is_known) else None
    if legality and lookahead:
        raise ValueError("A lookahead under masks cannot be exported. Export `PCMLP.load(path, lookahead=0)`.")
    if lookahead and lookahead.codec.obs.has_discrete:
        raise ValueError(
            "A lookahead on discrete observations cannot be exported. Export `PCMLP.load(path, lookahead=0)`."
        )
    model._copy_wrapper_statistics()
    plain_class = PlainPolicyWithHistory if model.settings.history else PlainPolicy
    if lookahead:
        with seeded(model.device, 0), model._threads():
            outcome = fit_stand_in(lookahead, model.cover.reservoir.view()[0])
        dtypes = choose_dtypes(policy, takes_raw, bool(float32))
        module: PlainPolicy = PlainLookahead(lookahead, outcome, takes_raw=takes_raw, **dtypes)
    else:
        dtypes = choose_dtypes(policy, takes_raw, float32)
        module = plain_class(policy, is_noisy=explore, takes_raw=takes_raw, legality=legality, **dtypes)
    if model.settings.constraint_fn is not None:
        _refuse_forbidden_actions(model, module.lookahead if isinstance(module, PlainLookahead) else policy)
    return module


@th.no_grad()
def _refuse_forbidden_actions(model: PCMLP, actor: Any) -> None:
    """A file cannot call ``constraint_fn``, so its networks must keep to it unaided, wherever real steps have been."""
    codec, rows = model.world_model.codec, model.cover.reservoir.view()[0].obs[-_CHECKED_STEPS:]
    if not isinstance(actor, Lookahead):
        outputs = action_outputs(actor, actor.front.scaler(rows))
    else:
        rows = rows[:: len(rows) // _CHECKED_PLANS + 1]
        outputs = actor.planned(actor.resumed(th.as_tensor(rows).to(actor.world_model.scaler.mean))).action
    actions = codec.action.to_vector(codec.action.from_vector(outputs)).cpu()
    actions = codec.limited(th.as_tensor(rows), codec.action.from_vector(actions))
    if len(rows) and (n_changed := int((allowed(model.world_model, rows, actions) != actions).any(dim=1).sum())):
        raise ValueError(
            f"At {n_changed} of {len(rows)} real observations, `predict` replaces the network's action to keep to "
            "`constraint_fn`, which a file cannot do. Train for longer. Or, if you have an interlock of your own, "
            "export `PCMLP.load(path, constraint_fn=None)`."
        )
