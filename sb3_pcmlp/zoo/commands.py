"""RL Zoo's own scripts, which read their flags from ``sys.argv``."""

import argparse
import importlib
import runpy
import sys
from pathlib import Path

import rl_zoo3.train
from rl_zoo3.utils import ALGOS, StoreDict

from sb3_pcmlp.zoo import register
from sb3_pcmlp.zoo.algorithms import ALGORITHMS
from sb3_pcmlp.zoo.env_ids import split_env_id

__all__ = ["ALGOS", "StoreDict", "enjoy", "plot", "record_video", "train"]

# Where `train` writes. RL Zoo's other scripts would look in rl-trained-agents, and then try a download.
_LOG_FOLDER = "logs"


def train() -> None:
    """Train an agent, or tune its settings."""
    register()
    _import_env_module()
    rl_zoo3.train.train()


def enjoy() -> None:
    """Run a trained agent."""
    from rl_zoo3.enjoy import enjoy

    register()
    _import_env_module()
    _default_to_log_folder()
    enjoy()


def record_video() -> None:
    """Record a video of a trained agent."""
    register()
    _import_env_module()
    _default_to_log_folder()
    # Unlike its siblings, this script has no way to import a user's envs.
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--gym-packages", nargs="+", default=[])
    args, sys.argv[1:] = parser.parse_known_args()
    for module in args.gym_packages:
        importlib.import_module(module)
    runpy.run_module("rl_zoo3.record_video", run_name="__main__")


def plot() -> None:
    """Plot the returns of the training episodes."""
    from matplotlib import pyplot as plt
    from rl_zoo3.plots import plot_train

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-o", "--output", type=Path)
    parser.add_argument("-e", "--env", nargs="+", default=[])
    args, others = parser.parse_known_args()
    # RL Zoo's folders spell a namespace's "/" as "-", and its window of 100 episodes is longer than most of our runs.
    envs = ["--env", *(split_env_id(env)[1].replace("/", "-") for env in args.env)] if args.env else []
    sys.argv[1:] = ["--exp-folder", _LOG_FOLDER, "--episode-window", "1", *others, *envs]
    if args.output:
        plt.switch_backend("agg")
    plot_train()
    if not plt.gca().lines:
        raise ValueError(
            "There is nothing to plot: no run of that algorithm and env in the folder (-f) has as many finished "
            "episodes as the window (-w)."
        )
    if args.output:
        plt.savefig(args.output)


def _import_env_module() -> None:
    """Import the module of ``--env module:Id``, and leave the bare id to RL Zoo."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--env", default="")
    args, others = parser.parse_known_args()
    modules, env_id = split_env_id(args.env)
    for module in modules:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            sys.exit(f"Cannot find the env {args.env}: {error}. Install it, or run the command in its folder.")
        sys.argv[1:] = ["--env", env_id, *others]


def _default_to_log_folder() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--algo")
    if parser.parse_known_args()[0].algo in ALGORITHMS:
        # The last occurrence of a flag wins, so the user's own -f still does.
        sys.argv[1:1] = ["--folder", _LOG_FOLDER]
