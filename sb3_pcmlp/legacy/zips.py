"""
From the attributes of an older zip to those of the next format. A step never changes once it is released.

PCMLP and, from format 2, PETS:

1. The state dicts are ``policy``, ``policy.optimizer``, ``_planner``, ``world_model``, ``cover`` and ``_bonus``.
2. The data gains ``recent_share``, and for PETS ``dynamics_fn``. Format 1 loads with ``recent_share=0`` and
   ``follow_routes=False``.
3. Each tensor is in one state dict, and the scaling in ``policy``. ``cover`` loses ``whitener``, ``policy`` gains
   ``front.wrapper_clip``, and a goal env's ``world_model`` gains ``residual_heads``. With ``keep_best``, ``policy`` is
   the kept one, and ``_planner`` holds the newest. ``_given`` names the settings that the user gave; for older files,
   those that differ from that release's defaults count as given. ``_part_defaults`` includes nested parts and the
   policy. ``_ledger`` holds the counts of steps, the returns and the bad readings, ``_goal_record`` a goal env's
   reward, ``_balance_record`` the bonus's weight, and ``_notes`` the diagnosis. Older formats load with ``history=0``,
   ``keep_best=False``, ``task_share=0.25`` and a fixed effort.
4. ``_ledger`` gains ``rigs``, a ``tail`` for each rig, and ``plants``: the steps and the model of a plant that has
   changed. The reservoir's last column also marks steps with no recorded outcome.
5. ``_snapshots`` holds each part's values under its name, in place of ``_ledger``, ``_notes``, ``_balance_record``,
   ``_goal_record`` and the counters beside them. In goal envs, ``cover`` and ``_bonus`` are half as wide as in format
   3, unless the agent was first saved in an older format (``cover.py``).
6. ``_planner`` holds one network, ``newest``, with the weights of its flag; ``policy`` is its running average. Of an
   older file, ``policy`` stays as it is and training goes on from it. Its explorer is dropped, and its ``Q`` critic
   serves a lookahead until the first update (``critic.py``). ``planner="trpo-q"`` becomes ``"trpo-slope"``,
   and ``keep_best`` becomes ``averaging``.
7. The state dict ``_learned`` takes from ``_snapshots`` what the extensions act by. The settings ``hide_noise``,
   ``follow_changes``, ``imitate_logs``, ``hindsight``, ``adds_history`` and ``shows_gap`` say what used to follow from
   the classes of the parts. A goal env's ``compute_reward`` is saved without the env. The zip is deflated.
   ``world_model`` gains ``heads.ramps``.
8. ``world_model`` gains ``is_whole``, or holds a table. Its ``dynamics`` gain ``chance`` and ``offset``. Both
   ``dynamics`` and ``heads`` gain ``sparse`` and ``is_sparse``. The attributes are as they were.

MBPO:

1. SAC's zip, with the state dict ``world_model``.
2. It gains ``_given`` and ``residual_heads``, as above.

ExactPCMLP:

1. The data holds the pickled ``problem``. The state dict ``policy`` holds the covariance, and each policy's plan and
   real returns. The episodes of an unfinished iteration are not saved.
"""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_pcmlp.core import checks
from sb3_pcmlp.core.codec import UNREAD, Codec, is_image
from sb3_pcmlp.core.pickling import dumps_detached
from sb3_pcmlp.data.returns import Source
from sb3_pcmlp.planners import SlopePlanner

Attributes = dict[str, Any]

_OPTIONS_OF_TWO_POLICIES = "keep_best", "task_share", "explorer_start"
_OPTIONS_OF_THE_Q_LEARNER = "n_critics", "critic_activation", "real_share", "max_drift", "ent_coef"

_SHARED_DEFAULTS: Attributes = {
    **dict.fromkeys(("action_noise", "reward_fn", "termination_fn", "seed")),
    **{f"{part}_kwargs": {} for part in ("replay_buffer", "dynamics")},
    "gamma": 0.99,
    "batch_size": 256,
    "buffer_size": 1_000_000,
}
_PCMLP_2_DEFAULTS: Attributes = _SHARED_DEFAULTS | {
    **{f"{part}_kwargs": {} for part in ("policy", "feature_map", "planner")},
    "learning_rate": 0.01,
    "gradient_steps": 300,
    "learning_starts": 0,
    "train_freq": None,
    "replay_buffer_class": None,
    "dynamics": "ensemble",
    "steps_per_iteration": 500,
    "bonus_coef": 15,
    "normalize_bonus": True,
    "bonus_cap": None,
    "cover_reg": 0.01,
    "recent_share": 0,
    "reward_free": False,
    "feature_map": "rff",
    "planner": "trpo",
}
_PETS_2_DEFAULTS = _PCMLP_2_DEFAULTS | {
    "dynamics": "gaussian",
    "steps_per_iteration": 200,
    "bonus_coef": 0,
    "planner": "cem",
    "dynamics_fn": None,
}
_MBPO_1_DEFAULTS = _SHARED_DEFAULTS | {
    "learning_rate": 3e-4,
    "gradient_steps": 20,
    "learning_starts": 500,
    "dynamics": "gaussian",
    "tau": 0.005,
    "ent_coef": "auto",
    "target_update_interval": 1,
    "real_ratio": 0.05,
    "rollout_length": 1,
    "rollouts_per_step": 400,
    "rollout_lifetime": 1000,
    "model_train_freq": 250,
    "model_gradient_steps": 300,
    "model_batch_size": 256,
    "model_learning_rate": 1e-3,
}


def _infer_given(attributes: Attributes, defaults: Attributes) -> None:
    """These formats do not say what the user gave, but it includes whatever differs from the defaults."""
    differing = {name for name, default in defaults.items() if attributes[name] != default}
    attributes["_given"] = sorted({*attributes["_given"], *differing})


def _from_pcmlp_1(attributes: Attributes) -> None:
    if "recent_share" not in attributes["_given"]:
        attributes["recent_share"] = 0.0
    for name in ("TrpoPlanner", "MppiPlanner", "CemPlanner"):
        attributes["_part_defaults"].setdefault(name, {}).setdefault("follow_routes", False)


def _from_pcmlp_2(attributes: Attributes) -> None:
    _infer_given(attributes, _PETS_2_DEFAULTS if attributes["format_name"] == "PETS" else _PCMLP_2_DEFAULTS)
    attributes["effort_steps"] = 0
    for name in ("TrpoPlanner", "MppiPlanner.TrpoPlanner", "CemPlanner.TrpoPlanner"):
        attributes["_part_defaults"][name] = {"keep_best": False, "task_share": 0.25} | attributes[
            "_part_defaults"
        ].get(name, {})
    attributes["history"] = 0
    attributes["_given"] = sorted({*attributes["_given"], "history"})
    # These formats do not say who took a step.
    origins = [
        (ends, np.full(len(ends), Source.OTHER), np.arange(len(ends))) for *_, ends, _, _ in attributes["_fresh"]
    ]
    attributes["_ledger"] |= {
        "changed_at": 0,
        "tail": None,
        "fresh_origins": origins,
        "lineage": attributes.pop("_lineage"),
        "n_seen": attributes.pop("_n_steps_seen"),
        "n_unfitted": attributes.pop("_n_steps_unfitted"),
        "fresh": attributes.pop("_fresh"),
        "buffers_counted": attributes.pop("_buffers_counted"),
    }
    attributes["_goal_record"] = {
        "is_true": attributes.pop("_uses_goal_reward"),
        "pickled": attributes.pop("_pickled_goal_reward"),
    }


def _from_pcmlp_3(attributes: Attributes) -> None:
    ledger = attributes["_ledger"]
    # This format knew one rig, and held just the row that it had come to.
    ledger["tail"] = {} if ledger["tail"] is None else {0: ledger["tail"]}
    ledger["rigs"] = {"names": [], "n_at_once": 1}
    ledger["fresh_origins"] = [(*origins, np.full(len(origins[0]), np.nan)) for origins in ledger["fresh_origins"]]
    changed_at = ledger.pop("changed_at")
    ledger["plants"] = {"timeline": [(0, 0), (changed_at, 1)] if changed_at else [(0, 0)], "former": {}}
    ledger["glitches"]["resting"] = []


def _from_pcmlp_4(attributes: Attributes) -> None:
    """Deal the shared records out to the parts that own their values. Formats 1 and 2 lack many of those."""
    ledger, notes = attributes.pop("_ledger"), attributes.pop("_notes", {})

    def taken(source: Attributes, *names: str, **renamed: str) -> Attributes:
        old_names = {name: name for name in names} | renamed
        return {new: source.pop(old) for new, old in old_names.items() if old in source}

    ledger["rigs"] |= taken(ledger, tails="tail")
    ledger["glitches"] |= taken(ledger["glitches"], suspects="found")
    ledger |= taken(ledger, pending="fresh", pending_origins="fresh_origins")
    snapshots = {
        "experience": ledger,
        "balance": attributes.pop("_balance_record", {}),
        "schedule": taken(attributes, n_updates="_n_updates", batch_progress="_batch_progress"),
        "streams": taken(attributes, seed="_stream_seed"),
        "inputs": taken(notes, "probed_at", "ignored", "inert", verdict_fields="verdict"),
        "task_setup": taken(attributes, is_planned="_has_planned_task"),
        "extensions": taken(attributes, goals="_goal_record")
        | {"limits": taken(notes, "violation_cost", "n_violations", n_replaced="n_hand_backs")},
        "behaviour": taken(attributes, memory="_explorer_memory"),
        "monitor": taken(notes, "error_ratios", "action_spread", "time_limit", error_fields="errors")
        | taken(notes, familiar_errors="surprises", plant_changes="changes", return_checks="checks"),
        "reporter": taken(notes, "warned", "judged_at"),
    }
    attributes["_snapshots"] = snapshots
    for name, value in {"lookahead": 0, "max_action_change": None, "max_deviation": None}.items():
        attributes.setdefault(name, value)
    attributes.setdefault("action_mask_fn", None)
    if "QTrpoPlanner" in attributes["_part_defaults"]:
        attributes["_part_defaults"]["QTrpoPlanner"] |= {"n_critics": 2, "critic_activation": "relu"}


def _from_pcmlp_5(attributes: Attributes) -> None:
    defaults, snapshots, planner = attributes["_part_defaults"], attributes["_snapshots"], attributes["planner"]

    def converted(options: Mapping[str, Any], *dropped: str) -> Attributes:
        kept = {key: value for key, value in options.items() if key not in (*_OPTIONS_OF_TWO_POLICIES, *dropped)}
        if "critic_kwargs" in options:
            kept["critic_kwargs"] = options["critic_kwargs"] and converted(options["critic_kwargs"])
        return kept if options.get("keep_best", True) else kept | {"averaging": 0.0}

    options, name = attributes["planner_kwargs"], planner.lower() if isinstance(planner, str) else planner.__name__
    # The class of the former default planner is unpickled as today's.
    kinds = {name, *(base.__name__ for base in getattr(planner, "__mro__", ()))}
    if kinds & {"trpo-q", "SlopePlanner"}:
        former = defaults.pop("QTrpoPlanner", {}) | defaults.pop(name, {}) | options
        snapshots.setdefault("lookahead", {})["former_activation"] = former.get("critic_activation")
        attributes["planner"] = "trpo-slope" if name == "trpo-q" else planner
        attributes["planner_kwargs"] = converted(options, *_OPTIONS_OF_THE_Q_LEARNER)
    elif kinds & {"trpo", "mppi", "cem", "TrpoPlanner", "ShootingPlanner"}:
        attributes["planner_kwargs"] = converted(options)
        defaults |= {key: {"min_std": 0.2} | converted(part) for key, part in defaults.items() if "task_share" in part}
    if "coef" in (balance := snapshots.pop("balance", {})):
        snapshots["problems"] = {"auto_coef": balance["coef"]}


def _from_pcmlp_6(attributes: Attributes) -> None:
    mark_flattened(attributes["observation_space"])
    _name_switches(attributes)
    snapshots = attributes["_snapshots"]
    # `parameters.py` makes tensors of some of these.
    attributes["_former_snapshots"] = dict(snapshots)
    experience, inputs, monitor = (snapshots.setdefault(name, {}) for name in ("experience", "inputs", "monitor"))
    extensions, plants = snapshots.setdefault("extensions", {}), experience.get("plants", {"timeline": [(0, 0)]})
    snapshots["schedule"] = (
        snapshots.get("schedule", {}) | snapshots.get("streams", {}) | snapshots.get("task_setup", {})
    )
    timeline = plants["timeline"]
    periods = itertools.pairwise(timeline)
    experience["set_aside"] = [(start, stop) for (start, number), (stop, _) in periods if number != timeline[-1][1]]
    experience |= {name: inputs.get(name, []) for name in ("ignored", "inert")}
    extensions["inputs"], extensions["logs"] = inputs, monitor
    extensions["plants"] = plants | monitor | {"changes": monitor.get("plant_changes", [])}
    extensions["limits"] = extensions.get("limits", {}) | {"n_checked": experience.get("n_seen", 0)}
    if (lookahead := snapshots.get("lookahead", {})).get("former_critic"):
        critic = {"arrays": lookahead["former_critic"], "activation": lookahead["former_activation"]}
        extensions["lookahead"] = {"borrowed_critic": critic}
    if (goals := extensions.get("goals", {})).get("pickled"):
        with contextlib.suppress(Exception):
            goals["pickled"] = dumps_detached(cloudpickle.loads(goals["pickled"]))


def _name_switches(attributes: Attributes) -> None:
    dynamics, planner, policy_class = (attributes[name] for name in ("dynamics", "planner", "policy_class"))
    adapts = str(dynamics).lower() in ("hybrid", "noisy") or getattr(dynamics, "is_stochastic", False)
    is_stock = policy_class.__module__.startswith(("stable_baselines3", "sb3_pcmlp"))
    classes = [part for part in (dynamics, planner, attributes["feature_map"]) if isinstance(part, type)]
    is_ours = is_stock and all(map(checks.is_ours, classes))
    is_ours &= "features_extractor_class" not in (attributes["policy_kwargs"] or {})
    obs = Codec(attributes["observation_space"], attributes["action_space"], UNREAD).obs
    has_gap = obs.has_comparable_goals and is_ours and (planner is SlopePlanner or str(planner).lower() == "trpo-slope")
    switches = dict.fromkeys(("hide_noise", "follow_changes", "imitate_logs"), adapts)
    switches |= {"adds_history": adapts and is_ours, "hindsight": has_gap, "shows_gap": has_gap}
    attributes |= {name: value for name, value in switches.items() if name not in attributes["_given"]}
    if not (is_stock and attributes["_part_defaults"].get("policy", True)):
        # Such a policy had SB3's defaults.
        attributes["_part_defaults"]["policy"] = {"net_arch": None, "activation_fn": nn.Tanh}


def mark_flattened(space: spaces.Space) -> None:
    """Up to 0.3.0, every pixel of a picture that is no image to SB3 was a column."""
    for part in space.values() if isinstance(space, spaces.Dict) else [space]:
        if is_image(part) and not is_image_space(part):
            part.is_flattened = True  # type: ignore[attr-defined]


def _from_mbpo_1(attributes: Attributes) -> None:
    _infer_given(attributes, _MBPO_1_DEFAULTS)


_STEPS: dict[tuple[str, int], Callable[[Attributes], None]] = {
    ("PCMLP", 1): _from_pcmlp_1,
    ("PCMLP", 2): _from_pcmlp_2,
    ("PETS", 2): _from_pcmlp_2,
    ("PCMLP", 3): _from_pcmlp_3,
    ("PETS", 3): _from_pcmlp_3,
    ("PCMLP", 4): _from_pcmlp_4,
    ("PETS", 4): _from_pcmlp_4,
    ("PCMLP", 5): _from_pcmlp_5,
    ("PETS", 5): _from_pcmlp_5,
    ("PCMLP", 6): _from_pcmlp_6,
    ("PETS", 6): _from_pcmlp_6,
    ("MBPO", 1): _from_mbpo_1,
}


def upgrade_attributes(attributes: Attributes, format_name: str, version: int) -> None:
    if format_name in ("PCMLP", "PETS") and version <= 2:
        # These formats have no ledger, and the steps that follow write into one.
        attributes["_ledger"] = {"glitches": {}}
    while step := _STEPS.get((format_name, version)):
        step(attributes)
        version += 1
