"""The options that the TRPO planner builds its policies with."""

from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_pcmlp.core import checks
from sb3_pcmlp.planners.base import PlannerContext
from sb3_pcmlp.policies import is_stock


def policy_options(context: PlannerContext) -> dict[str, Any]:
    """The user's ``policy_kwargs``, checked, over our defaults."""
    if not (isinstance(context.policy_class, type) and issubclass(context.policy_class, ActorCriticPolicy)):
        raise ValueError(
            f"The TRPO planner needs an ActorCriticPolicy, got {context.policy_class!r}. Pass 'MlpPolicy', "
            "'MultiInputPolicy' or a subclass of SB3's ActorCriticPolicy."
        )
    options = dict(context.policy_kwargs)
    valid = [name for name in checks.option_names(context.policy_class, 3) or options if name != "use_sde"]
    if unknown := [key for key in options if key not in valid]:
        raise ValueError(f"Unknown `policy_kwargs` {unknown}: the policy is like PPO's, without gSDE. Valid: {valid}.")
    if isinstance(options.get("net_arch"), dict) and "qf" in options["net_arch"]:
        raise ValueError("`net_arch` has a 'qf' entry, but the policy is like PPO's, not SAC's. Rename 'qf' to 'vf'.")
    return policy_defaults(context.policy_class, options) | options


def policy_defaults(policy_class: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """What goes under the user's ``options``. A user's class keeps its own defaults."""
    if not is_stock(policy_class):
        return {}
    # SB3's tanh would take a third of the planner's time, and with ReLU a softmax saturates early.
    defaults: dict[str, Any] = {"net_arch": [64, 64], "activation_fn": nn.Hardtanh}
    return defaults if "optimizer_class" in options else defaults | {"optimizer_kwargs": {"eps": 1e-5, "fused": True}}
