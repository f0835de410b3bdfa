"""Refusing arguments that an algorithm does not take, with advice for those that come from SAC or PPO."""

import inspect
from collections.abc import Iterable
from typing import Any

import numpy as np

from sb3_pcmlp.sb3.settings import NEED_LAST_ACTION

#: The arguments that choose a part of the agent, by its name or its class.
PART_ARGUMENTS = ("dynamics", "feature_map", "planner")
_OTHERS = ("stable_baselines3", "abc", "builtins")

_ADVICE = {
    ("tau", "target_update_interval", "policy_delay", "target_policy_noise", "target_noise_clip"): (
        "there are no target networks or delayed policy updates. Remove it."
    ),
    ("n_steps",): "the real steps between updates are `steps_per_iteration`, summed over all envs.",
    ("n_epochs",): "`gradient_steps` sets the model's training, and planner_kwargs=dict(n_updates=...) the policy's.",
    ("clip_range", "clip_range_vf", "max_grad_norm", "vf_coef", "normalize_advantage"): (
        "the policy is planned by TRPO. Remove it; planner_kwargs=dict(target_kl=...) bounds each update."
    ),
    ("ent_coef",): "exploration comes from the bonus. Remove it; planner_kwargs=dict(min_std=...) sets the noise.",
    ("gae_lambda", "target_kl", "cg_max_steps", "n_critic_updates"): (
        "it belongs to the planner. Remove it, or pass a number as planner_kwargs=dict({name}=...)."
    ),
    (
        *("use_sde", "sde_sample_freq", "use_sde_at_warmup", "target_entropy"),
        *("exploration_fraction", "exploration_initial_eps", "exploration_final_eps"),
    ): "exploration comes from the bonus. Remove it; `bonus_coef` sets how much.",
    ("optimize_memory_usage",): "it loses each episode's last observation. Remove it, and lower `buffer_size`.",
    ("rollout_buffer_class", "rollout_buffer_kwargs"): "real steps go to a replay buffer. Remove it.",
}


def public_arguments(algorithm: type) -> list[str]:
    own = [ancestor for ancestor in algorithm.__mro__ if ancestor.__module__.split(".")[0] not in _OTHERS]
    constructors = [vars(ancestor)["__init__"] for ancestor in own if "__init__" in vars(ancestor)]
    parameters = [p for constructor in constructors for p in inspect.signature(constructor).parameters.values()]
    named = [p.name for p in parameters if p.default is not p.empty and not p.name.startswith("_")]
    return list(dict.fromkeys(named))


def refuse_unknown(algorithm: type, names: Iterable[str]) -> None:
    """Raise for arguments that ``algorithm`` does not take, saying what to do about each."""
    problems = []
    for name in names:
        advice = next((text for known, text in _ADVICE.items() if name in known), None)
        advice = advice.format(name=name) if advice else f"the valid ones are {public_arguments(algorithm)}."
        problems.append(f"{algorithm.__name__} takes no argument `{name}`: {advice}")
    if problems:
        raise ValueError("\n".join(problems))


def refuse_all_but(algorithm: type, names: Iterable[str], parent: type) -> None:
    """Raise for arguments that neither ``algorithm`` nor the SB3 class that it passes them on to takes."""
    inherited = [name for name in inspect.signature(parent).parameters if not name.startswith("_")]
    valid = list(dict.fromkeys(public_arguments(algorithm) + inherited))
    if unknown := [name for name in names if name not in valid]:
        raise ValueError(f"{algorithm.__name__} takes no argument {unknown}. The valid ones are {valid}.")


def require_env(env: Any, is_new_agent: bool) -> None:
    """Only ``load`` may construct an agent without an env."""
    if env is None and is_new_agent:
        raise ValueError("`env` is None. Pass an env, or use `load` for a saved agent, or `PCMLP.from_spaces`.")


def for_pcmlp_load(data: dict[str, Any], custom_objects: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Refuse the arguments of ``load`` that a saved PCMLP or PETS cannot take, and return the attributes to set."""
    if kwargs.get("history", "auto") not in ("auto", data.get("history", 0)):
        raise ValueError(
            "`history` sets the input size of every network, so `load` cannot change it. Make a new agent."
        )
    names = [name for name in NEED_LAST_ACTION if np.any((custom_objects | kwargs).get(name))]
    if names and not data.get("history"):
        raise ValueError(
            f"`{names[0]}` needs the previous action, but this agent was saved with no history. "
            "Pass it to a new agent, and reuse the old steps with `load_replay_buffer`."
        )
    kwargs = {name: value for name, value in kwargs.items() if (name, value) != ("history", "auto")}
    # A saved `train_freq` would overrule the new K.
    return ({"train_freq": None} if "steps_per_iteration" in kwargs else {}) | kwargs
