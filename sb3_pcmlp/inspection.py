"""``python -m sb3_pcmlp inspect``: the settings and the diagnostic plots of a saved run."""

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path

from sb3_pcmlp import PCMLP, PETS, arguments, checks, persistence
from sb3_pcmlp.dynamics import DYNAMICS
from sb3_pcmlp.features import FEATURE_MAPS
from sb3_pcmlp.planners import PLANNERS
from sb3_pcmlp.plotting import plot_diagnostics

_PARTS: dict[str, Mapping[str, type]] = {"dynamics": DYNAMICS, "feature_map": FEATURE_MAPS, "planner": PLANNERS}


def inspect() -> None:
    parser = argparse.ArgumentParser(description="Print a saved agent's settings, and plot what it has learned.")
    parser.add_argument("path", type=Path, help="an agent's zip, or the folder of an RL Zoo run")
    parser.add_argument("--buffer", type=Path, help="its replay buffer (default: replay_buffer.pkl beside it)")
    parser.add_argument("--dims", type=int, nargs=2, metavar="DIM", help="the dimensions to plot (default: 0 1)")
    parser.add_argument("-o", "--output", type=Path, help="the picture to write (default: diagnostics.png beside it)")
    args = parser.parse_args()
    try:
        path = _agent_file(args.path)
        agent = _load(path)
        print(_describe(agent))
        buffer = args.buffer or path.with_name("replay_buffer.pkl")
        if args.buffer or buffer.exists():
            agent.load_replay_buffer(buffer)
        else:
            print("Only the coverage is plotted. For the rest, train with --save-replay-buffer or give --buffer.")
        output = args.output or path.with_name("diagnostics.png")
        plot_diagnostics(agent, args.dims or (0, min(1, agent.world_model.codec.obs.size - 1))).savefig(output)
    except (ValueError, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")
    print(f"Wrote {output}")


def _agent_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    files = sorted(path.glob("*.zip"), key=lambda file: (file.name != "best_model.zip", file.stat().st_mtime))
    if not files:
        raise ValueError(f"{path} holds no saved agent. Give the run's own folder, such as logs/pcmlp/Pendulum-v1_1.")
    return files[-1]


def _load(path: Path) -> PCMLP:
    saved_by = persistence.read_attributes(path).get("format_name")
    for algorithm in (PCMLP, PETS):
        if saved_by == algorithm.format_name:
            return algorithm.load(path, device="cpu")
    raise ValueError(f"{path} was not saved by PCMLP or PETS, so it has no cover to plot. Use `enjoy` or `plot` on it.")


def _describe(agent: PCMLP) -> str:
    settings = {name: getattr(agent, name) for name in arguments.public_arguments(type(agent)) if hasattr(agent, name)}
    for name, table in _PARTS.items():
        defaults = agent._part_defaults[checks.part_class(name, settings[name], table).__name__]
        settings[f"{name}_kwargs"] = defaults | settings[f"{name}_kwargs"]
    facts = {
        name: getattr(agent, name) for name in ("format_version", "observation_space", "action_space", "num_timesteps")
    }
    return "\n".join(f"{name}: {value}" for name, value in (facts | settings).items())
