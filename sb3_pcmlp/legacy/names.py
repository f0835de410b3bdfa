"""The modules and classes that the pickles of earlier releases name. Programs should not import them."""

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any

#: From a module's old path to the modules that now hold its names. Parents come before their children.
_MOVED = {
    "agent.frozen": ["sb3.settings"],
    "bonus": ["cover.bonus"],
    "codec": ["core.codec"],
    "collection": ["data.outside_use"],
    "core.encoder": ["core.scaler"],
    "core.fast_net": ["core.nets"],
    "cover": ["cover.covariance"],
    "data.front": ["data.adapter"],
    "dynamics": ["world_model.dynamics"],
    "dynamics.ensemble": ["world_model.dynamics.ensemble"],
    "dynamics.gaussian": ["world_model.dynamics.gaussian"],
    "dynamics.knr": ["world_model.dynamics.knr"],
    "features": ["core.features"],
    "goal_reward": ["extensions.goals.reward"],
    "heads": ["world_model.heads"],
    "imagination.routes": [],
    "imagination.routes.map": ["extensions.routes.map"],
    "imagination.routes.router": ["extensions.routes.router"],
    "nets": ["core.nets"],
    "pets": ["baselines.pets"],
    "planners.cem": ["planners.shooting.cem"],
    "planners.mppi": ["planners.shooting.mppi"],
    "planners.shooter": ["planners.shooting.shooter"],
    "planners.shooting": ["planners.shooting.planner", "planners.shooting.policy"],
    "planners.trpo": ["planners.trpo.planner"],
    "planners.trpo.q_planner": ["planners.trpo.slope_planner"],
    "policies": ["data.adapter"],
    "reservoir": ["data.reservoir"],
    "route_map": ["extensions.routes.map"],
    "routing": ["extensions.routes.router"],
    "sb3.frozen": ["sb3.settings"],
    "scaler": ["core.scaler"],
    "task_functions": ["world_model.functions"],
    "world_model": ["world_model.model"],
    "world_model.goal_reward": ["extensions.goals.reward"],
    "world_model.limits": ["extensions.limits.costs"],
}
_RENAMED = {
    "_CountedReset": "CountedReset",
    "Encoder": "Scaler",
    "FastMlp": "StackedMlp",
    "Front": "ObservationAdapter",
    "QTrpoPlanner": "SlopePlanner",
}
_PACKAGE = "sb3_pcmlp"


def install_names() -> None:
    """Make the old paths importable. A module that still exists gains the names that have left it."""
    for path, homes in _MOVED.items():
        module = sys.modules.setdefault(name := f"{_PACKAGE}.{path}", ModuleType(name))
        vars(module)["__getattr__"] = partial(_find, name, homes)


def _find(old_path: str, homes: list[str], name: str) -> Any:
    for home in homes if not name.startswith("__") else ():
        if hasattr(module := importlib.import_module(f"{_PACKAGE}.{home}"), _RENAMED.get(name, name)):
            return getattr(module, _RENAMED.get(name, name))
    raise AttributeError(f"module {old_path!r} has no attribute {name!r}")
