"""``python -m sb3_pcmlp inspect``: the settings and the diagnostic plots of a saved run."""

import argparse
import sys
from pathlib import Path

from sb3_pcmlp import MBPO, PCMLP, PETS
from sb3_pcmlp.data import replay
from sb3_pcmlp.plotting import plot_diagnostics
from sb3_pcmlp.sb3.zips import read_attributes

_ALGORITHMS: dict[str, type[PCMLP | MBPO]] = {cls.format_name: cls for cls in (PCMLP, PETS, MBPO)}


def inspect() -> None:
    parser = argparse.ArgumentParser(
        description="Print a saved agent's settings and diagnosis, and plot what it has learned."
    )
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
        if isinstance(agent, PCMLP):
            print(f"\n{agent.diagnose()}\n")
        if not replay.count(agent.replay_buffer):
            print("The model's errors are not plotted. For them, train with --save-replay-buffer or give --buffer.")
            if isinstance(agent, MBPO):
                return
        output = args.output or path.with_name("diagnostics.png")
        plot_diagnostics(agent, args.dims or (0, min(1, agent.world_model.codec.obs.n_read - 1))).savefig(output)
    except (ValueError, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")
    print(f"Wrote {output}")


def _agent_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    zips = sorted(path.glob("*.zip"), key=lambda file: (file.name != "best_model.zip", file.stat().st_mtime))
    if not zips:
        raise ValueError(f"{path} holds no saved agent. Give the run's own folder, such as logs/pcmlp/Pendulum-v1_1.")
    return zips[-1]


def _load(path: Path) -> PCMLP | MBPO:
    saved_by = read_attributes(path).get("format_name")
    if saved_by not in _ALGORITHMS:
        raise ValueError(f"{path} was not saved by {' or '.join(_ALGORITHMS)}. Use `enjoy` or `plot` on it.")
    return _ALGORITHMS[saved_by].load(path, device="cpu")


def _describe(agent: PCMLP | MBPO) -> str:
    facts = "format_name", "format_version", "observation_space", "action_space", "num_timesteps"
    return "\n".join([*(f"{name}: {getattr(agent, name)}" for name in facts), str(agent.settings)])
