"""The defaults that depend on other settings. They are chosen when an agent is made, and saved with it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from sb3_pcmlp.core import checks
from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.planners import PLANNERS
from sb3_pcmlp.planners.trpo.slope_planner import SlopePlanner
from sb3_pcmlp.sb3 import former_defaults
from sb3_pcmlp.world_model.dynamics import DYNAMICS, HybridEnsemble, NoisyEnsemble

#: The settings that are chosen here.
CHOSEN = (
    *("steps_per_iteration", "gradient_steps", "learning_rate", "recent_share"),
    *("gamma", "dynamics", "planner", "effort_steps"),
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
_HYBRID_GRADIENT_STEPS = 600
# The default planner's value network only follows the critic, so it can be small.
_POLICY_OF_THE_DEFAULT_PLANNER = {"net_arch": {"pi": [128, 128], "vf": [32]}, "activation_fn": nn.LeakyReLU}
# Goals are mostly a few dozen steps away, and a short horizon lets the critic tell those steps apart.
_GAMMA_WITH_GOALS = 0.96
_HYBRID_LEARNING_RATE, _OTHER_LEARNING_RATE = 6e-3, 1e-2


class Choices(NamedTuple):
    values: dict[str, Any]
    #: Where parts depart from the defaults in their signatures, by class; and the policy's, under ``"policy"``.
    parts: dict[str, dict[str, Any]]


def choose(arguments: Mapping[str, Any], codec: Codec) -> Choices:
    """:param arguments: None stands for "not given" """
    values: dict[str, Any] = {}
    classes: dict[str, type] = {}
    parts: dict[str, dict[str, Any]] = {}
    for name, table in (("planner", PLANNERS), ("dynamics", DYNAMICS)):
        named = (part for option, part in _CHOSEN_BY[name].items() if option in _keys(arguments[f"{name}_kwargs"]))
        values[name] = next(named, _DEFAULT_PARTS[name])
        classes[name] = checks.part_class(name, arguments[name] or values[name], table)
    values |= _FOR_THE_DEFAULT_PLANNER if classes["planner"] is SlopePlanner else _FOR_OTHER_PLANNERS
    if classes["planner"] is SlopePlanner:
        parts["policy"] = _POLICY_OF_THE_DEFAULT_PLANNER
        if classes["dynamics"] is HybridEnsemble:
            values["gradient_steps"] = _HYBRID_GRADIENT_STEPS
        if codec.obs.has_comparable_goals:
            values["gamma"] = _GAMMA_WITH_GOALS
    values["learning_rate"] = _HYBRID_LEARNING_RATE if classes["dynamics"] is HybridEnsemble else _OTHER_LEARNING_RATE
    if classes["dynamics"] is NoisyEnsemble and former_defaults.counted_as_large(codec.obs):
        values |= former_defaults.LARGE_NOISY_FIT | {"steps_per_iteration": 250}
        parts[NoisyEnsemble.__name__] = former_defaults.LARGE_NOISY_MODEL
    # A count that the user gives is for each iteration, however long that is.
    is_fixed = arguments["gradient_steps"] is not None or "n_updates" in _keys(arguments["planner_kwargs"])
    values["effort_steps"] = 0 if is_fixed else values["steps_per_iteration"]
    return Choices(values, parts)


def _keys(options: Any) -> set[str]:
    return set(options) if isinstance(options, Mapping) else set()
