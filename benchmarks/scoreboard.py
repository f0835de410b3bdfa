"""
One score for PCMLP over many tasks, to compare commits or settings seed by seed.

Each variant is a commit, perhaps followed by settings. The first is what the others are compared with:

    python benchmarks/scoreboard.py HEAD~1 HEAD
    python benchmarks/scoreboard.py HEAD "HEAD {effort: 2}" --tier full

A commit runs from a copy, so uncommitted changes do not count, and you can go on editing. Finished runs are kept in
``logs/scoreboard/``, so the same command resumes after a kill.
"""

import argparse
import hashlib
import io
import json
import math
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sb3_pcmlp.compare.results import Result, load_all
from sb3_pcmlp.compare.table import table
from sb3_pcmlp.presets.yaml_file import read_yaml

ROOT = Path(__file__).resolve().parents[1]
#: The suites that define the tasks' envs, and hold their published runs.
SUITES = "headline", "hard"
_OF_THE_SCORE = {"scale", "measure", "same_steps"}
#: A run has collapsed if it ends below its best by more than this share of what it had gained.
COLLAPSE = 0.2


def env_label(task: str) -> str:
    """The task's name in the suites."""
    return task.removesuffix("-half")


def read_tiers() -> dict[str, dict[str, Any]]:
    """For each tier and task: the options of its env, and how it is scored."""
    envs = {}
    for suite in (read_yaml(ROOT / "benchmarks" / "suites" / f"{name}.yml") for name in SUITES):
        shared = {key: suite[key] for key in suite.keys() - {"envs", "algos"}}
        envs |= {label: shared | options for label, options in suite["envs"].items()}
    return {
        tier: {name: envs[env_label(name)] | task for name, task in tasks.items()}
        for tier, tasks in read_yaml(Path(__file__).with_suffix(".yml")).items()
    }


class Variant(NamedTuple):
    name: str
    commit: str
    settings: dict[str, Any]

    @classmethod
    def parse(cls, text: str) -> "Variant":
        revision, _, settings = text.strip().partition(" ")
        found = subprocess.run(
            ["git", "rev-parse", "--verify", f"{revision}^{{commit}}"], cwd=ROOT, capture_output=True
        )
        if found.returncode:
            raise ValueError(f"There is no commit {revision!r}. Write a variant as HEAD, or as 'HEAD {{gamma: 0.9}}'.")
        with tempfile.TemporaryDirectory() as scratch:
            (path := Path(scratch, "settings")).write_text(settings or "{}", encoding="utf-8")
            return cls(text, found.stdout.decode()[:10], read_yaml(path))

    def folder(self, out: Path) -> Path:
        digest = hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode()).hexdigest()[:8]
        return out / self.commit / (digest if self.settings else "defaults")


class Score(NamedTuple):
    #: From 0 to 1, and in the task's own measure: means over the last third of the curve.
    value: float
    raw: float
    has_collapsed: bool
    cpu_seconds: float


#: A run that raised or was killed must not raise the mean by being left out.
FAILED = Score(0.0, math.nan, True, 0.0)


def score(result: Result, task: dict[str, Any]) -> Score:
    """Score a run within the task's budget. A baseline's run may go on beyond that."""
    curve, (random, reference) = [point for point in result.curve if point.step <= task["steps"]], task["scale"]
    raw = np.array([getattr(point, task.get("measure", "mean_return")) or 0.0 for point in curve])
    values = ((raw - random) / (reference - random)).clip(0, 1)
    is_late = np.array([3 * point.step > 2 * task["steps"] for point in curve])
    has_collapsed = bool(values[-1] < (1 - COLLAPSE) * values.max())
    return Score(float(values[is_late].mean()), float(raw[is_late].mean()), has_collapsed, curve[-1].cpu_seconds)


#: For each task, the scores of the seeds.
Board = dict[str, list[Score]]


def scores(folder: Path, tasks: dict[str, Any], seeds: range) -> Board:
    results = {(result.run.env_label, result.run.seed): result for result in load_all(folder)}
    return {
        name: [score(results[name, seed], task) if (name, seed) in results else FAILED for seed in seeds]
        for name, task in tasks.items()
    }


def mean_cells(runs: list[Score]) -> tuple[str, str]:
    """The mean score and the mean CPU seconds, as a table shows them."""
    return f"{np.mean([run.value for run in runs]):.2f}", f"{np.mean([run.cpu_seconds for run in runs]):.0f}"


def report(boards: dict[str, Board]) -> str:
    """A table of the tasks, and one of the totals. Differences are from the first variant, on the same seeds."""
    first, task_rows = next(iter(boards.values())), []
    for task in first:
        for name, board in boards.items():
            runs = board[task]
            mean_score, seconds = mean_cells(runs)
            row = {"Task": task, "Variant": name, "Score": mean_score}
            row["By seed"] = ", ".join("failed" if run is FAILED else f"{run.raw:.4g}" for run in runs)
            if board is not first:
                differences = (run.value - other.value for run, other in zip(runs, first[task], strict=True))
                row["Difference by seed"] = ", ".join(f"{difference:+.2f}" for difference in differences)
            task_rows.append(row | {"CPU s": seconds})
    return f"{table(task_rows)}\n\n{totals(boards)}"


def totals(boards: dict[str, Board]) -> str:
    """A row for each variant, over all its runs."""
    first, total_rows = next(iter(boards.values())), []
    for name, board in boards.items():
        values, _, collapses, seconds = np.array(list(board.values())).transpose(2, 0, 1)
        worst = np.sort(values, axis=None)[: math.ceil(values.size / 4)]
        row = {"Variant": name, "Mean": f"{values.mean():.3f}", "Worst quarter": f"{worst.mean():.3f}"}
        if board is not first:
            differences = values - np.array(list(first.values()))[..., 0]
            error = differences.std(ddof=1) / math.sqrt(differences.size) if differences.size > 1 else math.nan
            row["Difference ± standard error"] = f"{differences.mean():+.3f} ± {error:.3f}"
        row["Collapsed runs"] = f"{collapses.sum():.0f} of {collapses.size}"
        total_rows.append(row | {"CPU s a seed": f"{seconds.sum(axis=0).mean():.0f}"})
    return table(total_rows)


def against_records(groups: dict[str, list[Result]], tasks: dict[str, Any], n_seeds: int) -> str:
    """Each task's last evaluations within its steps, and their median over its record. A missing run counts as 0."""
    rows, ratios = [], []
    for name, task in tasks.items():
        runs = [[point.mean_return for point in run.curve if point.step <= task["steps"]] for run in groups[name]]
        runs += [[0.0]] * (n_seeds - len(runs))
        ratios.append(np.median([curve[-1] for curve in runs]) / task["scale"][1])
        rows.append(
            {
                "Task": env_label(name),
                "Real steps": f"{task['steps']:,}",
                "Each seed": "; ".join(f"{curve[-1]:,.0f}" for curve in runs),
                "Published, same steps": f"{task['same_steps']:,}",
                "Published, twice the steps": f"{task['scale'][1]:,}",
                "Our median over that": f"{ratios[-1]:.2f}",
                "Seeds below half their best": str(sum(curve[-1] < max(curve) / 2 for curve in runs)),
            }
        )
    return table([*rows, {"Task": "Mean", "Our median over that": f"{np.mean(ratios):.2f}"}])


def carry_out(variant: Variant, suite: dict[str, Any], folder: Path, jobs: int) -> None:
    """Run the benchmark command of the variant's commit. It skips the runs that are finished."""
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", "--format=zip", variant.commit, "sb3_pcmlp"], cwd=ROOT)
        zipfile.ZipFile(io.BytesIO(archive)).extractall(scratch)
        # Every commit meets the same tasks, also those that are newer than it is.
        shutil.copytree(ROOT / "sb3_pcmlp" / "tasks", Path(scratch, "sb3_pcmlp", "tasks"), dirs_exist_ok=True)
        suite = suite | {"algos": {"pcmlp": {"hyperparams": variant.settings}}}
        Path(scratch, "suite.yml").write_text(json.dumps(suite), encoding="utf-8")
        command = [sys.executable, "-m", "sb3_pcmlp", "benchmark", "suite.yml", "--out", folder, "--jobs", str(jobs)]
        # Status 1 means that some runs have failed, which the report shows.
        if (status := subprocess.run(command, cwd=scratch, stdout=subprocess.DEVNULL).returncode) not in (0, 1):
            sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("variants", nargs="*", default=["HEAD"], metavar="VARIANT")
    parser.add_argument("--tier", choices=["quick", "full", "records", "hard"], default="quick")
    parser.add_argument("--tasks", nargs="+", metavar="NAME", help="just these, of any tier")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0, help="tune on 0 to 9, and report from 100")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--out", type=Path, default=ROOT / "logs" / "scoreboard")
    args = parser.parse_args()
    tiers = read_tiers()
    tiers["full"], records = tiers["quick"] | tiers["full"], tiers["records"] | tiers["hard"]
    known = tiers["full"] | records
    if unknown := [name for name in args.tasks or () if name not in known]:
        parser.error(f"There is no task {unknown}. Choose from {list(known)}.")
    try:
        variants = [Variant.parse(text) for text in args.variants]
    except ValueError as error:
        parser.error(str(error))
    tasks = {name: known[name] for name in args.tasks or tiers[args.tier]}
    envs = {name: {key: task[key] for key in task.keys() - _OF_THE_SCORE - {"seeds"}} for name, task in tasks.items()}
    suite = {"envs": envs, "seeds": args.seeds, "first_seed": args.first_seed}
    boards, seeds = {}, range(args.first_seed, args.first_seed + args.seeds)
    for variant in variants:
        folder = variant.folder(args.out.resolve())
        carry_out(variant, suite, folder, args.jobs)
        boards[variant.name] = scores(folder, tasks, seeds)
        if held := {name: task for name, task in tasks.items() if name in records}:
            runs = [result for result in load_all(folder) if result.run.seed in seeds]
            groups = {name: [result for result in runs if result.run.env_label == name] for name in held}
            print(f"{variant.name}\n\n{against_records(groups, held, args.seeds)}\n")
    print(report(boards))


if __name__ == "__main__":
    main()
