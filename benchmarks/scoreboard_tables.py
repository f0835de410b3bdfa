"""The manual's tables of the scoreboard runs that ``results/scoreboard/`` holds."""

from pathlib import Path
from typing import Any

from scoreboard import BOARD, FAILED, Board, Score, Variant, mean_cells, scores, totals

from sb3_pcmlp.compare.table import table
from sb3_pcmlp.presets.yaml_file import read_yaml

DEFAULTS = Variant("0.3.0", "af121083bc", {})
PREVIOUS = Variant("0.2.0", "46d74afa10", {})
LOW_EFFORT, HIGH_EFFORT = (Variant(f"effort={effort}", DEFAULTS.commit, {"effort": effort}) for effort in (0.5, 4))
#: The highest effort is costly, so it was run only on these tasks, with the first seed.
HIGH_EFFORT_TASKS = ["Pendulum", "FrozenLake", "House", "HalfCheetah"]
SEEDS = range(100, 103)


def _all_tasks() -> dict[str, Any]:
    suite = read_yaml(BOARD)
    return dict(suite["quick"] | suite["full"])


def _board(results: Path, variant: Variant, tasks: dict[str, Any], seeds: range) -> Board:
    return scores(variant.folder(results / "scoreboard"), tasks, seeds)


def _figure(value: float, task: dict[str, Any]) -> str:
    if task.get("measure") == "success_rate":
        return f"{value:.0%}"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _results(runs: list[Score], task: dict[str, Any]) -> str:
    return "; ".join("failed" if run is FAILED else _figure(run.raw, task) for run in runs)


def defaults(results: Path) -> str:
    """Return every seed of every task."""
    tasks, rows = _all_tasks(), []
    for name, runs in _board(results, DEFAULTS, tasks, SEEDS).items():
        task = tasks[name]
        mean_score, seconds = mean_cells(runs)
        rows.append(
            {
                "Task": name,
                "Real steps": f"{task['steps']:,}",
                "Each seed": _results(runs, task),
                "Reference": _figure(task["scale"][1], task),
                "Score": mean_score,
                "CPU s": seconds,
            }
        )
    return table(rows)


def variants(results: Path) -> str:
    """Return the quick tier's totals for the defaults, the previous release and less effort, on the same seeds."""
    tasks = read_yaml(BOARD)["quick"]
    return totals({one.name: _board(results, one, tasks, SEEDS) for one in (DEFAULTS, PREVIOUS, LOW_EFFORT)})


def efforts(results: Path) -> str:
    """Return one seed's result and CPU seconds at each effort."""
    tasks = {name: task for name, task in _all_tasks().items() if name in HIGH_EFFORT_TASKS}
    rows = {name: {"Task": name} for name in tasks}
    for variant in (LOW_EFFORT, DEFAULTS._replace(name="Default"), HIGH_EFFORT):
        for name, runs in _board(results, variant, tasks, SEEDS[:1]).items():
            rows[name][variant.name] = f"{_results(runs, tasks[name])} ({runs[0].cpu_seconds:.0f} s)"
    return table(list(rows.values()))
