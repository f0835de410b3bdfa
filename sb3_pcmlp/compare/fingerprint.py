"""A hash of the code that decides a run's result, by which a stale result is known."""

import ast
import contextlib
import hashlib
import importlib
import importlib.util
import json
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym

from sb3_pcmlp.compare.agent_settings import plain
from sb3_pcmlp.compare.provenance import library_versions
from sb3_pcmlp.compare.run import Run

_PACKAGE = Path(__file__).parents[1]
_OURS = "pcmlp", "pets", "mbpo"
# As in "my_envs:reward", or "my_envs.MyWrapper".
_NAMED_MODULE = re.compile(r'"([A-Za-z_][\w.]*)[:.]\w+"')


def fingerprint(run: Run) -> str | None:
    """
    Of the env's spec, the libraries' versions, this package if the run uses it, and the modules that the run names
    with all the uninstalled ones that they import. None if the env cannot be found.
    """
    try:
        for module in run.gym_packages:
            importlib.import_module(module)
        spec, hyperparams = gym.spec(run.env_id), json.dumps(run.hyperparams)
    except (gym.error.Error, ImportError):
        return None
    entry = spec.entry_point
    modules = [entry.partition(":")[0] if isinstance(entry, str) else entry.__module__, *run.gym_packages]
    modules += [run.algo.partition(":")[0]] * run.is_rule
    files = _sources([*modules, *_NAMED_MODULE.findall(hyperparams)])
    if run.algo in _OURS or "sb3_pcmlp" in hyperparams:
        files |= {path for path in _PACKAGE.rglob("*.py") if path.parent != Path(__file__).parent}
    versions = {name: number for name, number in library_versions().items() if name != "sb3_pcmlp"}
    facts = json.dumps(plain([spec.kwargs, spec.max_episode_steps, versions])).encode()
    return hashlib.sha256(b"".join(sorted([facts, *(path.read_bytes() for path in files)]))).hexdigest()[:16]


def _sources(modules: list[str]) -> set[Path]:
    installed = [*(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")), _PACKAGE]
    found = {path: name for name in modules if (path := _file(name))}
    for path in (waiting := list(found)):
        if not any(map(path.is_relative_to, installed)):
            new = {file: name for name in _imports(path, found[path]) if (file := _file(name)) and file not in found}
            new = {file: name for file, name in new.items() if not any(map(file.is_relative_to, installed))}
            found |= new
            waiting += new
    return set(found)


def _imports(path: Path, module: str) -> Iterator[str]:
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= package.count(".") + bool(package):
            yield (parent := importlib.util.resolve_name("." * node.level + (node.module or ""), package))
            yield from (f"{parent}.{alias.name}" for alias in node.names)


def _file(module: str) -> Path | None:
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        if (spec := importlib.util.find_spec(module)) and spec.origin and spec.origin.endswith(".py"):
            return Path(spec.origin)
    return None
