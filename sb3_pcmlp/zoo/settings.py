"""Finding the settings for an algorithm on an env, and giving them the types that it expects."""

import contextlib
from importlib.resources import files
from typing import Any

import rl_zoo3.exp_manager
from gymnasium.envs.registration import get_env_id, parse_env_id

from sb3_pcmlp.presets.yaml_file import read_yaml
from sb3_pcmlp.sb3.arguments import PART_ARGUMENTS
from sb3_pcmlp.zoo.algorithms import ALGORITHMS
from sb3_pcmlp.zoo.env_ids import split_env_id

_POLICIES = {"mlppolicy": "MlpPolicy", "multiinputpolicy": "MultiInputPolicy"}
# These go to the user's own code, where 2.0 and "2" may not mean 2.
_PASSED_THROUGH = ("env_kwargs", "env_wrapper", "vec_env_wrapper", "callback", "monitor_kwargs")
_WORDS = {"none": None, "true": True, "false": False}


def packaged_file(algo: str) -> str:
    """Return the path of the YAML file that this package or RL Zoo ships for ``algo``."""
    return str(files("sb3_pcmlp" if algo in ALGORITHMS else "rl_zoo3") / "hyperparams" / f"{algo}.yml")


def tuned_entry(algo: str, env_id: str) -> tuple[str, dict[str, Any]] | None:
    """Return the name and content of the packaged entry for an env, or else for its latest earlier version."""
    entries = read_yaml(packaged_file(algo))
    namespace, name, version = parse_env_id(env_id)
    earlier = [get_env_id(namespace, name, number) for number in reversed(range(version or 0))]
    return next(((key, entries[key]) for key in [env_id, *earlier] if key in entries), None)


def read_entry(path: str, env_id: str) -> dict[str, Any]:
    """Return the entry of a YAML file for an env, or else its ``default`` entry."""
    entries = {split_env_id(str(key))[1]: entry for key, entry in read_yaml(path).items()}
    for key, entry in entries.items():
        if not isinstance(entry, dict):
            raise ValueError(
                f"In {path}, '{key}' has no settings under it. Each unindented line names an env, or 'default', "
                "and its settings follow as indented 'name: value' lines."
            )
        if key != env_id and key.lower() == env_id.lower() and env_id not in entries:
            raise ValueError(f"In {path}, write '{key}' as '{env_id}': letter case counts in an env's id.")
    if env_id not in entries and "default" not in entries:
        raise ValueError(f"{path} has entries for {', '.join(entries)}. Add one for {env_id}, or 'default'.")
    return entries[env_id if env_id in entries else "default"]


def with_proper_types(hyperparams: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of one of our algorithms as Python would spell them."""
    typed = {}
    for key, value in hyperparams.items():
        if key in _PASSED_THROUGH:
            typed[key] = value
        elif key in PART_ARGUMENTS and isinstance(value, str) and value.isidentifier():
            typed[key] = value.lower()
        elif key == "policy":
            typed[key] = _POLICIES.get(str(value).lower(), value)
        elif key.endswith("_kwargs") and isinstance(value, str):
            typed[key] = as_typed(evaluate_kwargs(key, value))
        else:
            typed[key] = as_typed(value)
    _check_what_the_zoo_parses(typed)
    return typed


def vec_env_wrappers(hyperparams: dict[str, Any]) -> list[Any]:
    """Return the ``vec_env_wrapper`` of an entry as a list, from the innermost out."""
    wrappers = hyperparams.get("vec_env_wrapper") or []
    return wrappers if isinstance(wrappers, list) else [wrappers]


def with_frames_stacked_first(hyperparams: dict[str, Any]) -> dict[str, Any]:
    """RL Zoo stacks frames outside ``VecNormalize``, from where our algorithms cannot recover raw observations."""
    n_stack = as_typed(hyperparams.get("frame_stack"))
    if not (isinstance(n_stack, int) and n_stack and as_typed(hyperparams.get("normalize"))):
        return hyperparams
    stack = {"stable_baselines3.common.vec_env.VecFrameStack": {"n_stack": n_stack}}
    others = {key: value for key, value in hyperparams.items() if key != "frame_stack"}
    return others | {"vec_env_wrapper": [*vec_env_wrappers(hyperparams), stack]}


def _check_what_the_zoo_parses(typed: dict[str, Any]) -> None:
    """RL Zoo's own errors for these do not name the setting."""
    for key in ("n_timesteps", "n_envs", "frame_stack"):
        if not isinstance(typed.get(key, 1), int):
            raise ValueError(f"{key} should be a whole number such as 20000 or 2e4, not {typed[key]!r}.")
    if not isinstance(typed.get("policy", ""), str):
        raise ValueError(f"policy should be MlpPolicy, MultiInputPolicy or module.Class, not {typed['policy']!r}.")
    rate = typed.get("learning_rate")
    if isinstance(rate, str) and not (rate.startswith("lin_") and isinstance(as_typed(rate[4:]), int | float)):
        raise ValueError(
            f"learning_rate should be a number such as 1e-3, or a schedule such as lin_1e-3, not {rate!r}."
        )


def evaluate_kwargs(key: str, text: str) -> dict[str, Any] | None:
    """Return the mapping that a setting spells as ``"dict(...)"``."""
    try:
        # As RL Zoo does for policy_kwargs, and with the same names in scope (nn, th, np).
        kwargs = eval(text, dict(vars(rl_zoo3.exp_manager)))
    except Exception as error:
        raise ValueError(f'Cannot read {key}: {text!r} ({error}). Write it as "dict(name=value, ...)".') from error
    if kwargs is not None and not isinstance(kwargs, dict):
        raise ValueError(f'Cannot read {key}: {text!r}. Write it as "dict(name=value, ...)".')
    return kwargs


def as_typed(value: Any) -> Any:
    """Return a value with its quoted numbers and words read, and its whole numbers as integers."""
    if isinstance(value, dict):
        return {key: as_typed(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(as_typed(item) for item in value)
    if isinstance(value, str):
        if value.lower() in _WORDS:
            return _WORDS[value.lower()]
        with contextlib.suppress(ValueError):
            value = float(value)
    # RL Zoo's files write counts as `!!float 1e5`, and an int serves wherever a float does.
    return int(value) if isinstance(value, float) and value.is_integer() else value
