"""The defaults that follow the task. They are chosen when an agent is made, and saved with it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sb3_pcmlp.core import checks
from sb3_pcmlp.core.codec import Codec, ObservationCodec
from sb3_pcmlp.planners.trpo.planner import TrpoPlanner
from sb3_pcmlp.planners.trpo.q_planner import QTrpoPlanner
from sb3_pcmlp.world_model.dynamics import DYNAMICS, HybridEnsemble, NoisyEnsemble

#: The settings that are chosen here.
CHOSEN = "steps_per_iteration", "gradient_steps", "learning_rate", "recent_share", "dynamics", "planner", "effort_steps"

# With up to this many variables, a small model is soon right for dozens of steps, and planning can trust it.
_MOST_VARIABLES_OF_A_SMALL_TASK = 6
_SMALL = {"steps_per_iteration": 500, "gradient_steps": 300, "learning_rate": 1e-2, "recent_share": 0.0}
# Here the model is right only near the policy's own steps, so it follows them more closely.
_LARGE = {"steps_per_iteration": 250, "gradient_steps": 250, "learning_rate": 4e-3, "recent_share": 0.25}
# A gradient step of the default model costs more than one of the others, and gains more.
_HYBRID_LEARNING_RATE, _HYBRID_STEPS_PER_REAL_STEP = 8e-3, 0.6
_LARGE_NOISY_MODEL = {"net_arch": (160, 160, 160), "weight_decay": None, "has_shortcut": True}
# The policy's own value network only follows the critic.
_LARGE_POLICY = {"net_arch": {"pi": [128, 128], "vf": [32]}}
# The default model is the first of these that takes the most of the `dynamics_kwargs` given.
_MODELS = "hybrid", "noisy", "ensemble"


class Choices(NamedTuple):
    values: dict[str, Any]
    #: Where parts depart from the defaults in their signatures, by class; and the policy's, under ``"policy"``.
    parts: dict[str, dict[str, Any]]


def counts_as_large(codec: ObservationCodec, n_ignored: int) -> bool:
    # A desired goal never moves, and an achieved one repeats the observation.
    n_goals = 2 * int(codec.is_goal.sum())
    return max(codec.n_variables - n_goals, n_goals // 2) - n_ignored > _MOST_VARIABLES_OF_A_SMALL_TASK


def choose(arguments: Mapping[str, Any], codec: Codec, n_ignored: int) -> Choices:
    """
    :param arguments: None stands for "not given"
    :param n_ignored: The columns that have proved to be of no use
    """
    is_large = counts_as_large(codec.obs, n_ignored)
    values: dict[str, Any] = dict(_LARGE if is_large else _SMALL)
    parts: dict[str, dict[str, Any]] = {}
    planner_options, model_options = (_keys(arguments[name]) for name in ("planner_kwargs", "dynamics_kwargs"))

    # Options name the part that they were written for.
    is_for_trpo = planner_options <= set(checks.defaults(TrpoPlanner))
    # Where steps lead to chance outcomes among a few states, on-policy updates settle on an action by luck.
    prefers_trpo = not (is_large or codec.is_discrete)
    values["planner"] = "trpo" if is_for_trpo and (planner_options - {"keep_best"} or prefers_trpo) else "trpo-q"
    values["dynamics"] = min(_MODELS, key=lambda name: len(model_options - set(checks.defaults(DYNAMICS[name]))))
    dynamics = arguments["dynamics"] or values["dynamics"]
    if checks.part_class("dynamics", dynamics, DYNAMICS) is HybridEnsemble:
        values["learning_rate"] = _HYBRID_LEARNING_RATE
        values["gradient_steps"] = round(_HYBRID_STEPS_PER_REAL_STEP * values["steps_per_iteration"])
    elif is_large and dynamics == "noisy":
        parts[NoisyEnsemble.__name__] = _LARGE_NOISY_MODEL
    else:
        values["learning_rate"] = _SMALL["learning_rate"]
    if is_large and (arguments["planner"] or values["planner"]) == "trpo-q":
        parts["policy"] = _LARGE_POLICY
        # With no task policy to borrow skills from, an explorer needs many iterations to learn to walk or to push.
        if codec.obs.has_goal or arguments["reward_free"]:
            parts[QTrpoPlanner.__name__] = {"explorer_start": "last"}
    # A count that the user gives is for each iteration, however long that is.
    is_fixed = arguments["gradient_steps"] is not None or "n_updates" in planner_options
    values["effort_steps"] = 0 if is_fixed else values["steps_per_iteration"]
    return Choices(values, parts)


def _keys(options: Any) -> set[str]:
    return set(options) if isinstance(options, Mapping) else set()
