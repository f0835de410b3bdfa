"""
The networks of 0.2.0 and 0.3.0, which ``set_parameters`` builds for the parameters of those releases.

Those of 0.2.0 followed the size of the task, as ``dynamics="noisy"`` still does.
"""

from typing import Any, NamedTuple

from sb3_pcmlp.core.codec import ObservationCodec

_MOST_VARIABLES_OF_A_SMALL_TASK = 6
LARGE_NOISY_MODEL = {"net_arch": (160, 160, 160), "weight_decay": None, "has_shortcut": True}
LARGE_NOISY_FIT = {"gradient_steps": 250, "learning_rate": 4e-3}
_SMALL_NOISY_MODEL = {"net_arch": (96, 96), "weight_decay": 0.01, "has_shortcut": False}
_SMALL_HYBRID_MODEL = {"net_arch": (96, 96, 96)}
_SMALL_POLICY = {"net_arch": [64, 64]}
_LARGE_POLICY = {"net_arch": {"pi": [128, 128], "vf": [32]}}


class FormerParts(NamedTuple):
    """In place of today's defaults: the names of parts, by setting; and their options, by class."""

    names: dict[str, str]
    options: dict[str, dict[str, Any]]


def counted_as_large(codec: ObservationCodec) -> bool:
    # A desired goal never moves, and an achieved one repeats the observation.
    n_goals = 2 * int(codec.is_goal.sum())
    return max(codec.n_variables - n_goals, n_goals // 2) > _MOST_VARIABLES_OF_A_SMALL_TASK


def former_parts() -> list[FormerParts]:
    """Each combination that a release may have chosen."""
    found = []
    for planner in ("trpo", "trpo-slope"):
        for is_large in (False, True):
            options: dict[str, dict[str, Any]] = {"HybridEnsemble": _SMALL_HYBRID_MODEL}
            options["NoisyEnsemble"] = LARGE_NOISY_MODEL if is_large else _SMALL_NOISY_MODEL
            options["policy"] = _LARGE_POLICY if is_large and planner == "trpo-slope" else _SMALL_POLICY
            # Options that only "ensemble" takes chose that model.
            names = "hybrid", "noisy", "ensemble"
            found += [FormerParts({"planner": planner, "dynamics": name}, options) for name in names]
    return found
