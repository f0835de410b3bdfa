"""The defaults that depend on other settings. They are chosen when an agent is made, and saved with it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gymnasium import spaces
from torch import nn

from sb3_pcmlp.core import checks
from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.features import FEATURE_MAPS
from sb3_pcmlp.planners import PLANNERS
from sb3_pcmlp.planners.trpo.slope_planner import SlopePlanner
from sb3_pcmlp.world_model.dynamics import DYNAMICS, HybridEnsemble

#: The settings that are chosen here.
CHOSEN = (
    *("steps_per_iteration", "gradient_steps", "learning_rate", "recent_share"),
    *("gamma", "dynamics", "planner", "effort_steps"),
    *("adds_history", "hide_noise", "follow_changes", "imitate_logs", "hindsight", "shows_gap"),
)

# Giving one of these options chooses the part that takes it.
_CHOSEN_BY = {
    "planner": dict.fromkeys(("single_policy", "fast", "n_critic_updates"), "trpo"),
    "dynamics": {"loss_steps": "ensemble", "has_shortcut": "noisy"},
}
_DEFAULT_PARTS = {"planner": "trpo-slope", "dynamics": "hybrid"}
# The default planner improves its policy a little at a time, so it follows the newest steps closely.
_FOR_THE_DEFAULT_PLANNER = {"steps_per_iteration": 250, "recent_share": 0.25, "gradient_steps": 150}
_FOR_OTHER_PLANNERS = {"steps_per_iteration": 500, "recent_share": 0.0, "gradient_steps": 300}
# A slope is only as good as the model that it is taken through.
_HYBRID_GRADIENT_STEPS = 220
# The default planner's value network only follows the critic, so it can be small.
_POLICY_OF_THE_DEFAULT_PLANNER = {"net_arch": {"pi": [128, 128], "vf": [32]}, "activation_fn": nn.LeakyReLU}
# Goals are mostly a few dozen steps away, and a short horizon lets the critic tell those steps apart.
_GAMMA_WITH_GOALS = 0.96
# As in TD-MPC2, the horizon is a fifth of an episode, within these bounds. A body that steps at over 100 Hz dives
# forwards under the shorter one, and under the longer a policy is in no hurry to reach a goal.
_SHORTEST_HORIZON, _LONGEST_HORIZON, _HORIZON_SHARE = 100, 200, 0.2
# With these, the agent keeps to the paper's way. A class of the user's own changes no such default.
_PAPERS_DYNAMICS, _PAPERS_PLANNERS = ("ensemble", "gaussian", "knr"), ("trpo", "mppi", "cem")
_HYBRID_LEARNING_RATE, _OTHER_LEARNING_RATE = 1.5e-2, 1e-2
_FOR_A_TABLE = {"dynamics": "table", "planner": "table", "steps_per_iteration": 50, "effort_steps": 0}
_FOR_A_TABLE |= {"gamma": 0.99, "recent_share": 0.0, "gradient_steps": 1, "learning_rate": 1.0}
# A user who gives one of these wants networks.
_OF_NETWORKS = (
    *("dynamics_kwargs", "planner_kwargs", "feature_map_kwargs", "policy_kwargs", "gradient_steps", "learning_rate"),
    *("history", "lookahead", "action_change_cost", "follow_changes", "hide_noise"),
)
_MOST_PAIRS = 2**24
TABLE_LIMITS = f"Discrete observations and actions, in at most {_MOST_PAIRS:,} pairs"


class Choices(NamedTuple):
    values: dict[str, Any]
    #: Where parts depart from the defaults in their signatures, by class; and the policy's, under ``"policy"``.
    parts: dict[str, dict[str, Any]]


def choose(arguments: Mapping[str, Any], codec: Codec, time_limit: int | None, has_stock_policy: bool) -> Choices:
    """:param arguments: None stands for "not given" """
    parts_given = [arguments["dynamics"], arguments["planner"]]
    asks_for_networks = any(arguments[name] for name in _OF_NETWORKS) or arguments["feature_map"] not in (None, "rff")
    asks_for_networks |= arguments["gradient_steps"] == 0
    if "table" in parts_given or (
        parts_given == [None, None] and has_stock_policy and fits_a_table(codec) and not asks_for_networks
    ):
        return Choices(dict.fromkeys(CHOSEN, False) | _FOR_A_TABLE, {})
    values: dict[str, Any] = {}
    classes: dict[str, type] = {}
    parts: dict[str, dict[str, Any]] = {}
    for name, table in (("planner", PLANNERS), ("dynamics", DYNAMICS)):
        named = (part for option, part in _CHOSEN_BY[name].items() if option in _keys(arguments[f"{name}_kwargs"]))
        values[name] = next(named, _DEFAULT_PARTS[name])
        classes[name] = checks.part_class(name, arguments[name] or values[name], table)
    is_slope, is_hybrid = issubclass(classes["planner"], SlopePlanner), issubclass(classes["dynamics"], HybridEnsemble)
    values |= _FOR_THE_DEFAULT_PLANNER if is_slope else _FOR_OTHER_PLANNERS
    if is_slope:
        parts["policy"] = _POLICY_OF_THE_DEFAULT_PLANNER
        if is_hybrid:
            values["gradient_steps"] = _HYBRID_GRADIENT_STEPS
        horizon = min(max(_HORIZON_SHARE * (time_limit or 0), _SHORTEST_HORIZON), _LONGEST_HORIZON)
        values["gamma"] = _GAMMA_WITH_GOALS if codec.obs.has_comparable_goals else round(1 - 1 / horizon, 3)
    values["learning_rate"] = _HYBRID_LEARNING_RATE if is_hybrid else _OTHER_LEARNING_RATE
    adapts = classes["dynamics"] not in [DYNAMICS[name] for name in _PAPERS_DYNAMICS]
    values |= dict.fromkeys(("adds_history", "hide_noise", "follow_changes", "imitate_logs"), adapts)
    values["hindsight"] = classes["planner"] not in [PLANNERS[name] for name in _PAPERS_PLANNERS]
    # A part of the user's own may be written for the env's columns as they are.
    ours = tuple({**PLANNERS, **DYNAMICS, **FEATURE_MAPS}.values())
    has_own = "features_extractor_class" in _keys(arguments["policy_kwargs"]) or any(
        isinstance(part, type) and not issubclass(part, ours) for part in (*classes.values(), arguments["feature_map"])
    )
    values["shows_gap"] = is_slope and codec.obs.has_comparable_goals and not has_own
    # A count that the user gives is for each iteration, however long that is.
    is_fixed = arguments["gradient_steps"] is not None or "n_updates" in _keys(arguments["planner_kwargs"])
    values["effort_steps"] = 0 if is_fixed else values["steps_per_iteration"]
    return Choices(values, parts)


def fits_a_table(codec: Codec) -> bool:
    observations, actions = codec.obs.space, codec.action.space
    if not (isinstance(observations, spaces.Discrete) and isinstance(actions, spaces.Discrete)):
        return False
    return observations.n > 1 and int(observations.n) * int(actions.n) <= _MOST_PAIRS


def _keys(options: Any) -> set[str]:
    return set(options) if isinstance(options, Mapping) else set()
