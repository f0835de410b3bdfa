"""Expanding a suite, which lists envs, algorithms and their options, into runs."""

import difflib
import importlib
import json
import math
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium as gym

from sb3_pcmlp.compare.results import file_name
from sb3_pcmlp.compare.run import Run
from sb3_pcmlp.compare.warm_up import shrunk_to_budget
from sb3_pcmlp.presets import PRESET_NAMES, load_preset
from sb3_pcmlp.zoo import register
from sb3_pcmlp.zoo.algorithms import ALGORITHMS
from sb3_pcmlp.zoo.commands import ALGOS
from sb3_pcmlp.zoo.env_ids import split_env_id
from sb3_pcmlp.zoo.settings import as_typed, tuned_entry

Options = dict[str, Any]


def _is_whole(value: Any, least: int = 1) -> bool:
    return type(value) in (int, float) and float(value).is_integer() and value >= least


_COUNT = ("a whole number, 1 or more", _is_whole)
_SWITCH = ("true or false", lambda value: isinstance(value, bool))
_MAPPING = ("a mapping of 'name: value'", lambda value: isinstance(value, dict))
OPTIONS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "steps": _COUNT,
    "seeds": _COUNT,
    "first_seed": ("a whole number, 0 or more", lambda value: _is_whole(value, least=0)),
    "eval_every": _COUNT,
    "eval_episodes": _COUNT,
    "threshold": ("a number", lambda value: value is None or (type(value) in (int, float) and math.isfinite(value))),
    "stop_when_solved": _SWITCH,
    "tuned": _SWITCH,
    "fit_budget": _SWITCH,
    "preset": (f"one of {', '.join(PRESET_NAMES)}", lambda value: value in PRESET_NAMES),
    "hyperparams": _MAPPING,
    "env_kwargs": _MAPPING,
    "gym_packages": ("a list of modules", lambda value: isinstance(value, list)),
}
_DEFAULTS = {
    "seeds": 5,
    # Clear of the small seeds on which settings get tuned.
    "first_seed": 100,
    "eval_every": 500,
    "stop_when_solved": False,
    "hyperparams": {},
    "env_kwargs": {},
    "gym_packages": [],
}


def expand(
    suite: Options, overrides: Options, only_envs: list[str] | None = None, only_algos: list[str] | None = None
) -> list[Run]:
    """Check a suite and return its runs, seed by seed, so that a sweep cut short has covered every pair.

    :param suite: The content of a suite file.
    :param overrides: Options from the command line, which win over the suite's.
    :param only_envs: Keep only the envs with these labels.
    :param only_algos: Keep only the algorithms with these labels.
    """
    register()
    suite = _checked(suite, "the suite", "envs", "algos")
    overrides = _checked(overrides, "the command line")
    envs = _entries(suite.get("envs"), "envs", "id")
    algos = _entries(suite.get("algos"), "algos", "algo", "envs")
    _require_known(only_envs or [], envs, "The suite has no env")
    _require_known(only_algos or [], algos, "The suite has no algorithm")

    runs = []
    for label, algo in algos.items():
        pairs = _entries(algo.get("envs", list(envs)), f"the envs of {label}")
        _require_known(pairs, envs, f"Under {label}: the suite has no env")
        for env_label, pair in pairs.items():
            if label in (only_algos or algos) and env_label in (only_envs or envs):
                runs += _runs(env_label, label, _merge(_DEFAULTS, suite, envs[env_label], algo, pair, overrides))
    if not runs:
        raise ValueError("The suite runs none of those algorithms on those envs.")
    return sorted(runs, key=lambda run: run.seed)


def _runs(env_label: str, label: str, options: Options) -> list[Run]:
    if "steps" not in options:
        raise ValueError(f"{label} on {env_label} has no budget. Give --steps, or 'steps' in the suite.")
    algo = str(options.get("algo", label))
    algo = algo if (is_rule := ":" in algo) else algo.lower()
    modules, env_id = split_env_id(str(options.get("id", env_label)))
    gym_packages = [*options["gym_packages"], *modules]
    if is_rule:
        load_rule(algo)
    else:
        _require_known([algo], ALGOS, "There is no algorithm")
    threshold = options.get("threshold", _env_spec(env_id, gym_packages).reward_threshold)
    if threshold is None and options["stop_when_solved"]:
        raise ValueError(f"{env_id} has no reward_threshold at which to stop. Give --threshold, or 'threshold'.")
    hyperparams, source = ({}, "a rule, not trained") if is_rule else _settings(algo, env_id, options)
    shoots = algo == "pets" or str(hyperparams.get("planner")).lower() in ("mppi", "cem")
    first_seed = int(options["first_seed"])
    return [
        Run(
            env_label=env_label,
            label=label,
            seed=seed,
            env_id=env_id,
            env_kwargs=_as_json(options["env_kwargs"], "env_kwargs"),
            gym_packages=gym_packages,
            algo=algo,
            hyperparams=_as_json(hyperparams, "hyperparams"),
            source=source,
            steps=int(options["steps"]),
            eval_every=int(options["eval_every"]),
            eval_episodes=int(options.get("eval_episodes", 5 if shoots else 10)),
            threshold=threshold,
            stop_when_solved=options["stop_when_solved"],
        )
        for seed in range(first_seed, first_seed + int(options["seeds"]))
    ]


def load_rule(name: str) -> Any:
    """Return the controller that ``module:name`` stands for."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"Cannot find the rule {name}: {error}. Write it as my_module:my_rule.") from error


def _settings(algo: str, env_id: str, options: Options) -> tuple[Options, str]:
    """Baselines get their tuned settings, and PCMLP has to do without."""
    entry = tuned_entry(algo, env_id) if options.get("tuned", algo != "pcmlp") else None
    hyperparams, source = {}, "defaults"
    if entry:
        hyperparams, source = entry[1], f"{algo + '.yml' if algo in ALGORITHMS else 'RL Zoo'} ({entry[0]})"
    if "preset" in options:
        preset = load_preset(options["preset"], env_id)
        hyperparams, source = preset.hyperparams | {"env_kwargs": preset.env_kwargs}, options["preset"]
    changes = options["hyperparams"]
    if options.get("fit_budget"):
        changes = shrunk_to_budget(algo, hyperparams | changes, int(options["steps"])) | changes
    return hyperparams | changes, ", ".join([source, *(f"{key}={value}" for key, value in changes.items())])


def _env_spec(env_id: str, gym_packages: list[str]) -> gym.envs.registration.EnvSpec:
    try:
        for module in gym_packages:
            importlib.import_module(module)
        return gym.spec(env_id)
    except (gym.error.Error, ModuleNotFoundError) as error:
        raise ValueError(
            f"Cannot find the env {env_id}: {str(error).rstrip('.')}. "
            "For an env of your own, name the module that registers it: --gym-packages my_envs, or my_envs:MyEnv-v0."
        ) from error


def _entries(section: Any, where: str, *other_keys: str) -> dict[str, Options]:
    """A section is a list of labels, or maps each label to its options."""
    if isinstance(section, list) and all(isinstance(label, str) for label in section):
        section = dict.fromkeys(section)
    if not isinstance(section, dict) or not section:
        raise ValueError(f"In the suite, {where} should be a list of names, or a mapping from names to options.")
    entries: dict[str, Any] = {str(label): {} if options is None else options for label, options in section.items()}
    if len({file_name(label).lower() for label in entries}) < len(section):
        raise ValueError(f"Two of {list(entries)} would share a folder. Make them differ in a letter or a digit.")
    return {label: _checked(options, f"'{label}'", *other_keys) for label, options in entries.items()}


def _checked(options: Any, where: str, *other_keys: str) -> Options:
    if not isinstance(options, dict):
        raise ValueError(f"{where} should hold options as 'name: value', not {options!r}.")
    _require_known(options, [*OPTIONS, *other_keys], f"In {where}, there is no option")
    typed = options | {key: as_typed(options[key]) for key in OPTIONS if isinstance(options.get(key), str)}
    for key, (expected, is_valid) in OPTIONS.items():
        if key in typed and not is_valid(typed[key]):
            raise ValueError(f"In {where}, {key} should be {expected}, not {options[key]!r}.")
    return typed


def _require_known(names: Iterable[Any], known: Iterable[str], complaint: str) -> None:
    choices = list(known)
    for name in names:
        if name not in choices:
            guess = "".join(f" Did you mean '{match}'?" for match in difflib.get_close_matches(str(name), choices, 1))
            raise ValueError(f"{complaint} '{name}'.{guess} The choices are: {', '.join(choices)}.")


def _merge(*levels: Options) -> Options:
    merged: Options = {}
    for level in levels:
        nested = {key: merged.get(key, {}) | level.get(key, {}) for key in ("hyperparams", "env_kwargs")}
        merged |= level | nested
    return merged


def _as_json(value: Options, name: str) -> Options:
    try:
        return json.loads(json.dumps(value))
    except TypeError as error:
        raise ValueError(
            f"{name} can hold only numbers, text, lists and mappings ({error}). "
            'Give other objects as text, as in policy_kwargs: "dict(activation_fn=nn.ReLU)".'
        ) from error
