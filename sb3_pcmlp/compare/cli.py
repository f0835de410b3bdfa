"""``python -m sb3_pcmlp benchmark``."""

import argparse
import importlib.util
import re
import sys
from pathlib import Path
from typing import Any

from joblib import cpu_count

from sb3_pcmlp.compare.report import write_report
from sb3_pcmlp.compare.results import check_can_save, run_folder
from sb3_pcmlp.compare.run import Run
from sb3_pcmlp.compare.run_folder import discard_checkpoints
from sb3_pcmlp.compare.suite import OPTIONS, expand
from sb3_pcmlp.compare.sweep import reread, sweep, unfinished
from sb3_pcmlp.compare.warm_up import first_update
from sb3_pcmlp.presets.yaml_file import read_yaml
from sb3_pcmlp.zoo.commands import StoreDict


def benchmark() -> None:
    """Carry out the runs that ``sys.argv`` asks for, and write their tables and plots."""
    parser = _parser()
    args = parser.parse_args()
    folder = args.out or _default_folder(args.suite)
    try:
        if args.jobs < 1:
            raise ValueError(f"--jobs should be 1 or more, not {args.jobs}.")
        runs, tracking = _runs(args), _tracking(args)
        pending = runs if args.rerun else unfinished(runs, folder)
        folder.mkdir(parents=True, exist_ok=True)
        check_can_save(folder)
        reread(runs, folder)
        for run in runs if args.rerun else ():
            discard_checkpoints(run_folder(folder, run))
        _warn_of_long_warm_ups(pending)
        print(f"{len(pending)} of {len(runs)} runs to do. Results go to {folder}", flush=True)
        failures = sweep(pending, folder, args.jobs, args.scheduler, tracking) if pending else []
        tables = write_report(folder)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, f"Interrupted. The finished runs are in {folder}, and the command can resume from them.\n")
    # A console that lacks a character should not fail the command at its very end.
    encoding = sys.stdout.encoding or "utf-8"
    print("\n" + tables.encode(encoding, "replace").decode(encoding))
    if failures:
        sys.exit(
            f"{len(failures)} of {len(runs)} runs failed. Their output is in the .failed.txt files under {folder}. "
            "The same command tries them again."
        )


def _runs(args: argparse.Namespace) -> list[Run]:
    overrides = {key: value for key, value in vars(args).items() if key in OPTIONS and value is not None}
    if args.suite:
        return expand(read_yaml(args.suite), overrides, args.envs, args.algos)
    if not (args.algos and args.envs):
        raise ValueError("Give a suite file, or --algos, --envs and --steps.")
    # A variant's own settings go before those for every algorithm.
    suite = {"envs": args.envs, "algos": {text: _variant(text) for text in args.algos}}
    return expand(suite | {"hyperparams": overrides.pop("hyperparams", {})}, overrides)


def _variant(text: str) -> dict[str, Any]:
    """As in ``"pcmlp bonus_coef:0"``."""
    name, *settings = re.split(r"\s+(?=\w+:)", text.strip())
    if settings and ":" in name:
        raise ValueError(f"The rule {name} takes no settings.")
    hyperparams = _parser().parse_args(["-params", *settings]).hyperparams if settings else {}
    return {"algo": name, "hyperparams": hyperparams}


def _tracking(args: argparse.Namespace) -> dict[str, Any] | None:
    if not args.track:
        return None
    if importlib.util.find_spec("wandb") is None:
        raise ValueError("--track needs Weights & Biases: pip install wandb")
    names = {"project": "project_name", "entity": "entity", "group": "group", "tags": "tags"}
    return {name: getattr(args, f"wandb_{flag}") for name, flag in names.items()}


def _warn_of_long_warm_ups(runs: list[Run]) -> None:
    for run in {(run.label, run.env_label): run for run in runs}.values():
        if (first := first_update(run)) > run.steps:
            print(
                f"Warning: {run.label} on {run.env_label} will make no update. Its first needs {first:,} real steps, "
                f"and the budget is {run.steps:,}. Raise --steps, or shrink its warm-up and rollout with --fit-budget.",
                file=sys.stderr,
            )


def _default_folder(suite: Path | None) -> Path:
    if suite is None:
        return Path("logs", "benchmark")
    if suite.resolve().parent.name == "suites":
        return suite.resolve().parents[1] / "results" / suite.stem
    return Path("logs", suite.stem)


class _KeyValues(StoreDict):
    def __call__(self, parser: argparse.ArgumentParser, *args: object) -> None:
        try:
            super().__call__(parser, *args)
        except (NameError, SyntaxError) as error:
            message = f"write KEY:VALUE with the value in Python, as in gamma:0.9 planner:\"'mppi'\" ({error})"
            raise argparse.ArgumentError(self, message) from error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Compare algorithms over envs and seeds.", allow_abbrev=False)
    add = parser.add_argument
    add("suite", nargs="?", type=Path, help="a YAML file of envs, algorithms and options; the flags below override it")
    add(
        "--algos",
        nargs="+",
        metavar="NAME",
        help="such as sac, 'sac gamma:0.9' or my_module:my_rule; or a suite's labels",
    )
    add("--envs", nargs="+", metavar="ID", help="envs; with a suite, the labels to run")
    add("--steps", type=float, metavar="N", help="the budget of real steps")
    add("--seeds", type=int, metavar="N", help="how many seeds (default: 5)")
    add("--first-seed", type=int, metavar="N", help="the first of them (default: 100)")
    add("--eval-every", type=float, metavar="N", help="real steps between evaluations (default: 500)")
    add("--eval-episodes", type=int, metavar="N", help="episodes in each (default: 10; 5 for shooting planners)")
    add("--threshold", type=float, help="the mean return that passes (default: the env's reward_threshold)")
    add("--stop-when-solved", action=argparse.BooleanOptionalAction, help="end a run after two passes in a row")
    add("--tuned", action=argparse.BooleanOptionalAction, help="use packaged settings (default: all but pcmlp do)")
    add("--fit-budget", action=argparse.BooleanOptionalAction, help="shrink warm-ups and rollouts to the budget")
    add("-params", "--hyperparams", nargs="+", action=_KeyValues, metavar="KEY:VALUE", help="for every algorithm")
    add("--env-kwargs", nargs="+", action=_KeyValues, metavar="KEY:VALUE", help="arguments of gymnasium.make")
    add("--gym-packages", nargs="+", metavar="MODULE", help="modules that register envs")
    add("--out", type=Path, metavar="FOLDER", help="where the results go (default: logs/benchmark, or by the suite)")
    add("--rerun", action="store_true", help="replace finished runs instead of skipping them")
    add("--jobs", type=int, default=cpu_count(), metavar="N", help="runs at once (default: one a core)")
    add("--scheduler", metavar="ADDRESS", help="send the runs to this Dask scheduler")
    add("--track", action="store_true", help="log each run to Weights & Biases, with the flags of RL Zoo below")
    add("--wandb-project-name", default="sb3")
    add("--wandb-entity")
    add("--wandb-group")
    add("-tags", "--wandb-tags", nargs="+", default=[])
    return parser
