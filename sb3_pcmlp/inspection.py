"""``python -m sb3_pcmlp inspect``: the settings and the diagnostic plots of a saved run."""

import argparse
import io
import pickle
import sys
import warnings
from collections import UserDict
from pathlib import Path
from typing import Any, cast

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common.save_util import data_to_json, open_path

from sb3_pcmlp import MBPO, PCMLP, PETS
from sb3_pcmlp.core.pickling import load_data
from sb3_pcmlp.data import replay
from sb3_pcmlp.plotting import Figure, plot_diagnostics, plt
from sb3_pcmlp.sb3.arguments import PART_ARGUMENTS
from sb3_pcmlp.sb3.zips import compress, read_attributes, read_plain

_ALGORITHMS: dict[str, type[PCMLP | MBPO]] = {cls.format_name: cls for cls in (PCMLP, PETS, MBPO)}
_SHAPE_THE_POLICY = "policy_class", "policy_kwargs", "_part_defaults", "observation_space", "action_space"
_SHOWN_FRAMES, _SEARCHED_FRAMES, _ALIKE_FRAMES = 8, 1000, 5


def inspect() -> None:
    parser = argparse.ArgumentParser(
        description="Print a saved agent's settings and diagnosis, and plot what it learned. It runs no pickled code."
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
            agent.load_replay_buffer(_checked_buffer(buffer))
        if isinstance(agent, PCMLP):
            print(f"\n{agent.diagnose()}\n")
        if not replay.count(agent.replay_buffer):
            print("The model's errors are not plotted. For them, train with --save-replay-buffer or give --buffer.")
            if isinstance(agent, MBPO):
                return
        output = args.output or path.with_name("diagnostics.png")
        plot_diagnostics(agent, args.dims).savefig(output)
        if agent.world_model.codec.obs.encoders and replay.count(agent.replay_buffer):
            _plot_frames(agent).savefig(frames := output.with_stem(f"{output.stem}-frames"))
            print(f"Wrote {frames}")
    except (ValueError, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")
    print(f"Wrote {output}")


def _plot_frames(agent: PCMLP | MBPO) -> Figure:
    """Frames, each above the mean of the others with the nearest codes. What a code leaves out is blurred there."""
    codec = agent.world_model.codec.obs
    arrays = codec.split(replay.drawn(agent.replay_buffer, _SEARCHED_FRAMES, 0).obs)
    figure, grid = plt.subplots(2 * len(codec.encoders), _SHOWN_FRAMES, figsize=(12, 3.2 * len(codec.encoders)))
    for key, (above, below) in zip(codec.encoders, grid.reshape(-1, 2, _SHOWN_FRAMES), strict=True):
        frames, codes = arrays[key], codec.fields[key].encode(arrays[key])
        frames = frames.reshape(-1, *(1, *frames.shape[1:])[-3:]) / cast(Box, codec.fields[key].space).high.max()
        frames = np.moveaxis(frames, 1, -1) if frames.shape[1] == min(frames.shape[1:]) else frames
        # Channels in threes are taken for RGB, and any others for grey frames. Of a stack, the newest is shown.
        frames = frames[..., -3:] if frames.shape[-1] % 3 == 0 else frames[..., -1:].repeat(3, axis=-1)
        for frame, code, real, kept in zip(frames, codes, above, below, strict=False):
            nearest = np.linalg.norm(codes - code, axis=1).argsort()[: _ALIKE_FRAMES + 1]
            real.imshow(frame)
            kept.imshow(frames[nearest[1:] if len(nearest) > 1 else nearest].mean(axis=0))
        above[0].set_ylabel(key or "frame")
        below[0].set_ylabel("after encoding")
    plt.setp(grid, xticks=[], yticks=[])
    return figure


def _agent_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    zips = sorted(path.glob("*.zip"), key=lambda file: (file.name != "best_model.zip", file.stat().st_mtime))
    if not zips:
        raise ValueError(f"{path} holds no saved agent. Give the run's own folder, such as logs/pcmlp/Pendulum-v1_1.")
    return zips[-1]


def _load(path: Path) -> PCMLP | MBPO:
    """From a copy of the zip that holds only data."""
    saved, plain = read_attributes(path), read_plain(path)
    if (algorithm := _ALGORITHMS.get(saved.get("format_name", ""))) is None:
        raise ValueError(f"{path} was not saved by {' or '.join(_ALGORITHMS)}. Use `enjoy` or `plot` on it.")
    # Even a function's name would be imported.
    left_out = (saved.keys() - plain.keys()) | {name for name in algorithm._function_names if saved.get(name)}
    if needed := left_out & {*PART_ARGUMENTS, *(f"{name}_kwargs" for name in PART_ARGUMENTS), *_SHAPE_THE_POLICY}:
        raise ValueError(
            f"The agent's {sorted(needed)} hold pickled code, which `inspect` never runs. If you trust the file, load "
            "it in Python, and call `diagnose` and `plot_diagnostics`."
        )
    if functions := sorted(left_out & set(algorithm._function_names)):
        print(f"No pickled code is run, so the agent is diagnosed without its {functions}.")
    left_out |= {"max_deviation"} if "fallback_policy" in left_out else set()
    data = data_to_json({name: _without_bytes(value) for name, value in plain.items() if name not in left_out})
    with open_path(path, "r", suffix="zip") as file:
        compress(file, content := io.BytesIO(), {"data": data})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The env's `compute_reward` could not be restored")
        return algorithm.load(content, device="cpu")


def _without_bytes(value: Any) -> Any:
    """Bytes may be a pickle of their own."""
    if type(value) in (dict, UserDict):
        return type(value)({key: _without_bytes(item) for key, item in value.items()})
    return b"" if isinstance(value, bytes) else value


def _checked_buffer(path: Path) -> Path:
    try:
        with open_path(path, "r", suffix="pkl") as file:
            load_data(file)
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(
            f"{path} is not a plain replay buffer ({error}), and `inspect` runs no pickled code."
        ) from error
    return path


def _describe(agent: PCMLP | MBPO) -> str:
    facts = "format_name", "format_version", "observation_space", "action_space", "num_timesteps"
    return "\n".join([*(f"{name}: {getattr(agent, name)}" for name in facts), str(agent.settings)])
