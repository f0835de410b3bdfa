"""The command line: ``python -m sb3_pcmlp COMMAND``, also installed as ``sb3-pcmlp``."""

import argparse
import importlib
import os
import sys
from typing import NamedTuple


class _Command(NamedTuple):
    module: str
    function: str
    extra: str
    summary: str


# Each is imported only when it is run, since it needs an extra.
_COMMANDS = {
    "train": _Command("zoo.commands", "train", "zoo", "train or tune an agent with RL Zoo"),
    "enjoy": _Command("zoo.commands", "enjoy", "zoo", "run a trained agent"),
    "record-video": _Command("zoo.commands", "record_video", "zoo", "record a video of a trained agent"),
    "plot": _Command("zoo.commands", "plot", "zoo", "plot the returns of the training episodes"),
    "inspect": _Command("inspection", "inspect", "plot", "show the settings and diagnostic plots of a saved run"),
    "benchmark": _Command("compare.cli", "benchmark", "benchmark", "compare algorithms over envs and seeds"),
}


def main() -> None:
    """Run the command that ``sys.argv`` names, and leave the other arguments to it."""
    parser = argparse.ArgumentParser(prog="sb3-pcmlp", epilog="COMMAND --help lists the flags of a command.")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        subparsers.add_parser(name, help=command.summary)
    name = parser.parse_args(sys.argv[1:2]).command
    command = _COMMANDS[name]
    sys.argv = [f"{parser.prog} {name}", *sys.argv[2:]]
    # As under `python -m`, so that --gym-packages finds a module in the current folder.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())

    try:
        module = importlib.import_module(f"sb3_pcmlp.{command.module}")
    except ModuleNotFoundError as error:
        sys.exit(
            f"{sys.argv[0]} needs the '{command.extra}' extra ({error.name} is missing): "
            f"pip install 'PATH/TO/sb3_pcmlp[{command.extra}]'"
        )
    getattr(module, command.function)()


if __name__ == "__main__":
    main()
