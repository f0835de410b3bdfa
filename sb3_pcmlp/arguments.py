"""Checks on our algorithms' own arguments, and advice on those of others."""

import copy
import inspect
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from sb3_pcmlp import checks, task_functions
from sb3_pcmlp.codec import Codec

DEFAULT_STEPS_PER_ITERATION = 500
# Planning takes seconds, so with fewer real steps than this between plans a run takes hours.
_FEW_STEPS = 20
_OTHERS = ("stable_baselines3", "abc", "builtins")

_ADVICE = {
    ("tau", "target_update_interval", "policy_delay", "target_policy_noise", "target_noise_clip"): (
        "there are no Q-functions or target networks. Remove it."
    ),
    ("n_steps",): "the real steps between updates are `steps_per_iteration`, summed over all envs.",
    ("n_epochs",): "`gradient_steps` sets the model's training, and planner_kwargs=dict(n_updates=...) the policy's.",
    ("clip_range", "clip_range_vf", "max_grad_norm", "vf_coef", "normalize_advantage"): (
        "the policy is planned by TRPO. Remove it; planner_kwargs=dict(target_kl=...) bounds each update."
    ),
    ("ent_coef", "gae_lambda", "target_kl", "cg_max_steps", "n_critic_updates"): (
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
    parameters = [p for ancestor in own for p in inspect.signature(ancestor).parameters.values()]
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
        raise ValueError("`env` is None. Pass an env, or use `load` for a saved agent.")


def steps_to_learn(agent: Any, total_timesteps: Any) -> int:
    """Check a call of ``learn``, and return its ``total_timesteps`` as an int."""
    if agent.env is None:
        raise ValueError("The agent has no env to learn from. Pass one to `load`, or call `set_env`.")
    return checks.integer("total_timesteps", total_timesteps, low=0)


def build_part(agent: Any, name: str, table: Mapping[str, type], *args: Any) -> Any:
    """Construct the part that the agent's arguments ``name`` and ``name_kwargs`` describe."""
    part_class = checks.part_class(name, getattr(agent, name), table)
    # The defaults are saved with the agent, so that it still loads once they have changed.
    defaults = agent._part_defaults.setdefault(part_class.__name__, checks.defaults(part_class))
    return checks.build_part(name, part_class, getattr(agent, f"{name}_kwargs"), table, *args, defaults=defaults)


def settle_off_policy(agent: Any, codec: Codec) -> None:
    """Check the settings that all our algorithms have, and put each in its proper type."""
    agent.gamma = checks.number("gamma", agent.gamma, high=1)
    agent.buffer_size = checks.integer("buffer_size", agent.buffer_size)
    agent.learning_starts = checks.integer("learning_starts", agent.learning_starts, low=0)
    agent.batch_size = checks.integer("batch_size", agent.batch_size, high=2**20)
    agent.gradient_steps = checks.integer("gradient_steps", agent.gradient_steps, low=-1)
    if not callable(agent.learning_rate):
        agent.learning_rate = checks.number("learning_rate", agent.learning_rate)
    if agent.seed is not None:
        agent.seed = checks.integer("seed", agent.seed, 0, 2**32 - 1)
    for name in ("reward_fn", "termination_fn"):
        task_functions.resolve(name, getattr(agent, name))
    if not isinstance(agent.policy_kwargs, dict):
        raise ValueError(f"`policy_kwargs` must be a dict, got {agent.policy_kwargs!r}.")
    if agent.action_noise is not None:
        _settle_action_noise(agent, codec)


def settle(agent: Any, codec: Codec) -> None:
    """Check PCMLP's settings, and put each in its proper type."""
    settle_off_policy(agent, codec)
    agent.bonus_coef = checks.number("bonus_coef", agent.bonus_coef)
    agent.cover_reg = checks.number("cover_reg", agent.cover_reg, exclusive=True)
    agent.recent_share = checks.number("recent_share", agent.recent_share, high=1)
    if agent.bonus_cap is not None:
        agent.bonus_cap = checks.number("bonus_cap", agent.bonus_cap, exclusive=True)
    agent.normalize_bonus = checks.flag("normalize_bonus", agent.normalize_bonus)
    agent.reward_free = checks.flag("reward_free", agent.reward_free)
    if agent.reward_free and agent.bonus_coef == 0:
        raise ValueError("`reward_free=True` with `bonus_coef=0` leaves nothing to plan for. Raise `bonus_coef`.")
    _settle_iteration(agent)


def _settle_action_noise(agent: Any, codec: Codec) -> None:
    if not (isinstance(agent.action_noise, ActionNoise) and codec.action.is_continuous):
        raise ValueError("`action_noise` must be one of SB3's ActionNoise objects, and needs a Box action space.")
    if isinstance(agent.action_noise, VectorizedActionNoise) and agent.action_noise.n_envs != agent.n_envs:
        # It was saved with another number of envs. SB3 makes one copy for each env again.
        agent.action_noise = agent.action_noise.base_noise
    shape = np.shape(copy.deepcopy(getattr(agent.action_noise, "base_noise", agent.action_noise))())
    if np.prod(shape) not in (1, codec.action.size):
        raise ValueError(f"`action_noise` has shape {shape}. Give it the actions' shape, {codec.action.shape}.")


def _settle_iteration(agent: Any) -> None:
    if agent.train_freq is not None:
        if not isinstance(agent.train_freq, tuple | list):
            agent.train_freq = agent.train_freq, "step"
        frequency, unit = agent.train_freq
        agent.train_freq = checks.integer("train_freq", frequency), unit
        agent._convert_train_freq()
        if agent.train_freq.unit == TrainFrequencyUnit.STEP:
            agent.steps_per_iteration = agent.train_freq.frequency * agent.n_envs
        elif agent.n_envs > 1:
            raise ValueError("`train_freq` in episodes needs a single env. Give `steps_per_iteration` instead.")
    agent.steps_per_iteration = checks.integer("steps_per_iteration", agent.steps_per_iteration)
    if agent.steps_per_iteration < _FEW_STEPS:
        warnings.warn(
            f"The model will be refitted and the policies replanned every {agent.steps_per_iteration} real steps, "
            "which takes seconds each time. Remove `train_freq` and `gradient_steps` from a SAC script, or raise "
            f"`steps_per_iteration` (default {DEFAULT_STEPS_PER_ITERATION}).",
            stacklevel=4,
        )
