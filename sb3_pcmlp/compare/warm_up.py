"""The real steps that an algorithm takes before its first update, and how to fit them into a small budget."""

from typing import Any

from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_pcmlp import PCMLP
from sb3_pcmlp.compare.run import Run
from sb3_pcmlp.zoo import register
from sb3_pcmlp.zoo.commands import ALGOS
from sb3_pcmlp.zoo.settings import as_typed

#: ``fit_budget`` leaves room for this many rollouts or warm-ups.
_PARTS_OF_BUDGET = 10
_TIMING = ("n_steps", "batch_size", "learning_starts", "train_freq", "gradient_steps", "steps_per_iteration")


def first_update(run: Run) -> int:
    """Return the real steps before a run's first update. Where it waits for whole episodes, that is a lower bound."""
    if run.is_rule:
        return 0
    timing = _timing(run.algo, run.hyperparams)
    n_envs, warm_up = timing.get("n_envs", 1), timing.get("learning_starts", 0)
    if issubclass(ALGOS[run.algo], OnPolicyAlgorithm):
        return timing["n_steps"] * n_envs
    rollout = timing["train_freq"] * n_envs if "train_freq" in timing else timing.get("steps_per_iteration", 1)
    first = (warm_up // rollout + 1) * rollout
    if issubclass(ALGOS[run.algo], PCMLP):
        # It also updates at the end of `learn`.
        return min(first, max(run.steps, timing.get("n_timesteps", 0), warm_up + 1))
    return first


def shrunk_to_budget(algo: str, hyperparams: dict[str, Any], steps: int) -> dict[str, int]:
    """Return the changes after which neither the warm-up nor a rollout takes more than a tenth of ``steps``."""
    timing, share = _timing(algo, hyperparams), max(steps // _PARTS_OF_BUDGET, 1)
    n_envs = timing.get("n_envs", 1)
    per_env = max(share // n_envs, 1)
    limits = {"learning_starts": share}
    if issubclass(ALGOS[algo], OnPolicyAlgorithm):
        # Advantages cannot be normalised over one step.
        limits["n_steps"] = max(per_env, 2)
        if timing["n_steps"] > limits["n_steps"]:
            limits["batch_size"] = limits["n_steps"] * n_envs
    elif issubclass(ALGOS[algo], PCMLP):
        # An iteration costs seconds, so it shrinks only as far as to let one happen.
        limits |= {"steps_per_iteration": steps, "train_freq": max(steps // n_envs, 1)}
    elif timing.get("train_freq", 1) > per_env:
        # The updates for each real step stay as they were.
        updates = max(round(timing["gradient_steps"] * per_env / timing["train_freq"]), 1)
        limits |= {"train_freq": per_env, "gradient_steps": updates}
    return {name: limit for name, limit in limits.items() if timing.get(name, 0) > limit}


def _timing(algo: str, hyperparams: dict[str, Any]) -> dict[str, int]:
    """The counts that decide when an algorithm updates. A value that is no count is left for its run to refuse."""
    register()
    algorithm: Any = ALGOS[algo]
    # As SB3's `load` does, to get an agent that has its defaults and nothing else.
    blank = algorithm(policy=next(iter(algorithm.policy_aliases)), env=None, _init_setup_model=False)
    defaults = {name: getattr(blank, name, None) for name in _TIMING}
    if issubclass(algorithm, PCMLP):
        # It follows the task, and is never above this.
        defaults["steps_per_iteration"] = algorithm.settings_class.defaults()["steps_per_iteration"]
    given = {name: as_typed(hyperparams[name]) for name in (*_TIMING, "n_envs", "n_timesteps") if name in hyperparams}
    timing = {}
    for name, value in [*defaults.items(), *given.items()]:
        if name == "train_freq" and isinstance(value, list | tuple) and len(value) == 2:
            value = value[0] if value[1] == "step" else 1
        if type(value) is int and (value > 0 or name in ("learning_starts", "gradient_steps")):
            timing[name] = value
    if "train_freq" in timing:
        timing.pop("steps_per_iteration", None)
    return timing
