"""The networks of 0.2.0 and 0.3.0, which ``set_parameters`` builds for the parameters of those releases."""

import itertools
from typing import Any

from torch import nn

from sb3_pcmlp.legacy.parameters import is_of_two_policies

_LARGE_NOISY_MODEL = {"net_arch": (160, 160, 160), "weight_decay": None, "has_shortcut": True}
_SMALL_NOISY_MODEL = {"net_arch": (96, 96), "weight_decay": 0.01, "has_shortcut": False}
_HYBRID_MODEL = {"n_members": 2, "net_arch": (96, 96, 96), "n_waves": 48}
_SMALL_POLICY = {"net_arch": [64, 64]}
_LARGE_POLICY = {"net_arch": {"pi": [128, 128], "vf": [32]}}


def acts_otherwise(agent: Any, parameters: dict[str, Any]) -> bool:
    """Shapes do not show the activation, so today's networks might fit these parameters and act otherwise."""
    is_given = "policy_kwargs.activation_fn" in agent.settings.given
    is_newer = agent.settings.policy_kwargs.get("activation_fn", nn.Hardtanh) not in (nn.Hardtanh, nn.Tanh)
    return is_of_two_policies(parameters) and is_newer and not is_given


def former_choices(agent: Any) -> list[dict[str, Any]]:
    """For each combination of parts that a release may have chosen, the attributes that make this agent choose it."""
    found, free = [], [name for name in agent.settings.chosen if name not in agent.settings.given]
    # Options that only "ensemble" takes chose that model.
    for planner, is_large, dynamics in itertools.product(
        ("trpo", "trpo-slope"), (0, 1), ("hybrid", "noisy", "ensemble")
    ):
        options = {
            "HybridEnsemble": _HYBRID_MODEL,
            "NoisyEnsemble": _LARGE_NOISY_MODEL if is_large else _SMALL_NOISY_MODEL,
            "policy": _LARGE_POLICY if is_large and planner == "trpo-slope" else _SMALL_POLICY,
        }
        names = {"planner": planner, "dynamics": dynamics}
        found.append({name: names.get(name) for name in free} | {"_part_defaults": options})
    return found
