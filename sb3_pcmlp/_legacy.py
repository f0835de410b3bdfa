"""The import paths of earlier releases, which programs and pickles still use."""

import importlib
import importlib.util
import sys
from functools import partial
from types import ModuleType
from typing import Any

#: From a module's old path to the modules that now hold its names. Parents come before their children.
_MOVED = {
    "agent.arguments": ["sb3.arguments"],
    "agent.base": ["sb3.base"],
    "agent.callbacks": ["sb3.callbacks"],
    "agent.choices": ["sb3.choices"],
    "agent.frozen": ["sb3.frozen"],
    "agent.gathering": ["agent.behaviour", "agent.recorder"],
    "agent.intake": ["agent.recorder"],
    "agent.loop": ["core.timing"],
    "agent.migrations": ["sb3.migrations"],
    "agent.parameters": ["sb3.parameters"],
    "agent.reporting": ["diagnosis.reporter"],
    "agent.saving": ["sb3.saving"],
    "agent.settings": ["sb3.settings"],
    "agent.shield": ["extensions.limits.shield", "extensions.limits.fallback", "world_model.functions"],
    "agent.stepping": ["sb3.base"],
    "agent.zips": ["sb3.zips"],
    "arguments": ["sb3.arguments", "sb3.settings"],
    "bonus": ["cover.bonus"],
    "branches": ["baselines.branches"],
    "callbacks": ["sb3.callbacks"],
    "checks": ["core.checks"],
    "codec": ["core.codec"],
    "collection": ["data.collector", "data.outside_use"],
    "core.fast_net": ["core.nets"],
    "cover": ["cover.covariance"],
    "data.front": ["data.adapter"],
    "diagnosis.notes": ["diagnosis.monitor"],
    "diagnosis.watch": ["diagnosis.monitor"],
    "dynamics": ["world_model.dynamics"],
    "dynamics.ensemble": ["world_model.dynamics.ensemble"],
    "dynamics.gaussian": ["world_model.dynamics.gaussian"],
    "dynamics.knr": ["world_model.dynamics.knr"],
    "features": ["core.features"],
    "goal_reward": ["extensions.goals.reward"],
    "heads": ["world_model.heads"],
    "imagination": ["imagination.episodes"],
    "imagination.branches": ["baselines.branches"],
    "imagination.contact": ["extensions.goals.contact"],
    "imagination.hindsight": ["extensions.goals.hindsight"],
    "imagination.routes": ["extensions.routes"],
    "imagination.routes.map": ["extensions.routes.map"],
    "imagination.routes.router": ["extensions.routes.router"],
    "linalg": ["core.linalg"],
    "logged_data": ["data.logged"],
    "loop": ["core.timing"],
    "mbpo": ["baselines.mbpo"],
    "model_env": ["imagination.vec_env"],
    "nets": ["core.nets"],
    "persistence": ["core.files", "sb3.zips", "sb3.saving", "agent.rollback"],
    "pets": ["baselines.pets"],
    "planners.cem": ["planners.shooting.cem"],
    "planners.fast_trpo": ["planners.trpo.fast"],
    "planners.fisher": ["planners.trpo.fisher"],
    "planners.from_logs": ["planners.imitation", "extensions.logs.pessimism"],
    "planners.mppi": ["planners.shooting.mppi"],
    "planners.policy_options": ["planners.trpo.policy_options"],
    "planners.sharpening": ["extensions.routes.sharpening"],
    "planners.shooter": ["planners.shooting.shooter"],
    "planners.shooting": ["planners.shooting.planner", "planners.shooting.policy"],
    "planners.steering": ["extensions.routes.steering"],
    "planners.trpo": ["planners.trpo.planner"],
    "planners.trpo.q_planner": ["planners.trpo.slope_planner"],
    "planners.trpo.sharpening": ["extensions.routes.sharpening"],
    "problems": ["imagination.starts", "cover.sampling", "diagnosis.forecast"],
    "randomness": ["core.randomness"],
    "regression": ["core.regression"],
    "replay": ["data.replay"],
    "reservoir": ["data.reservoir"],
    "route_map": ["extensions.routes.map"],
    "routing": ["extensions.routes.router"],
    "scaler": ["core.encoder"],
    "task_functions": ["world_model.functions"],
    "transitions": ["data.transitions"],
    "world_model": ["world_model.model"],
    "world_model.goal_reward": ["extensions.goals.reward"],
    "world_model.limits": ["extensions.limits.costs"],
}
_RENAMED = {
    "_CountedReset": "CountedReset",
    "FastMlp": "StackedMlp",
    "RawSteps": "ReplayRows",
    "RealStep": "EnvStep",
    "Front": "ObservationAdapter",
    "Moment": "PolicyInput",
    "surprise": "rare_outcome_weights",
    "QTrpoPlanner": "SlopePlanner",
    "Intake": "StepRecorder",
    "Watch": "LearningMonitor",
}
#: Modules that have stayed where they were, and also offer the old names of what they hold.
_WITH_OLD_NAMES = "data.transitions", "planners.base", "policies"


def install() -> None:
    """Make every old path importable. Where a package has taken a module's name, it gains that module's names."""
    for path, homes in _MOVED.items():
        name = f"{__package__}.{path}"
        modules = [importlib.import_module(f"{__package__}.{home}") for home in homes if _is_present(home)]
        module = sys.modules.setdefault(name, ModuleType(name))
        vars(module)["__getattr__"] = partial(_find, name, modules)
        vars(module)["__all__"] = [key for home in modules for key in vars(home) if not key.startswith("_")]
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, module)
    for path in _WITH_OLD_NAMES:
        names = vars(importlib.import_module(f"{__package__}.{path}"))
        names.update({old: names[new] for old, new in _RENAMED.items() if new in names})


def _is_present(home: str) -> bool:
    """The folder of any extension may be deleted."""
    return importlib.util.find_spec(".".join([str(__package__), *home.split(".")[:2]])) is not None


def _find(old_path: str, homes: list[ModuleType], name: str) -> Any:
    for home in homes:
        if not name.startswith("__") and hasattr(home, _RENAMED.get(name, name)):
            return getattr(home, _RENAMED.get(name, name))
    raise AttributeError(f"module {old_path!r} has no attribute {name!r}")
