"""The manual's tables and plot of the published scoreboard runs, beside the baselines' runs in the suites."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scoreboard import BOARD, FAILED, Score, Variant, mean_cells, score, scores
from summaries import MODEL_FREE, Group, groups_of

from sb3_pcmlp.compare.plots import draw_returns
from sb3_pcmlp.compare.results import load_all
from sb3_pcmlp.compare.table import number_text, table
from sb3_pcmlp.presets.yaml_file import read_yaml
from sb3_pcmlp.zoo.env_ids import split_env_id

PUBLISHED = Variant("0.3.0", "913a7b2795", {})
SEEDS = {"quick": range(100, 105), "full": range(100, 103)}
BASELINE_SUITES = ["classic", "sparse", "held-out", "messy", "goal-maze", "mujoco"]
PLOTTED = ["SparseSwingUp", "Pendulum", "HalfCheetah", "Hopper"]
LOCOMOTION = ["HalfCheetah", "Hopper", "Walker2d"]
NAMES = {"pcmlp": "PCMLP", "mbpo": "MBPO"} | MODEL_FREE


class Entry(NamedTuple):
    """A task, with all that has been run on it."""

    task: dict[str, Any]
    #: PCMLP's, for each seed.
    scores: list[Score]
    #: The runs of each algorithm, by its label in the suites.
    groups: dict[str, Group]


def folder(results: Path) -> Path:
    return PUBLISHED.folder(results / "scoreboard")


def _entries(results: Path) -> dict[str, Entry]:
    board, ours, entries = read_yaml(BOARD), load_all(folder(results)), {}
    baselines = groups_of(results, *BASELINE_SUITES)
    for tier, seeds in SEEDS.items():
        for name, runs in scores(folder(results), board[tier], seeds).items():
            task = board[tier][name]
            groups = baselines.get(split_env_id(task["id"])[1], {})
            groups = groups | {"pcmlp": [result for result in ours if result.run.env_label == name]}
            entries[name] = Entry(task, runs, {label: groups[label] for label in NAMES if label in groups})
    return entries


def _figure(value: float, task: dict[str, Any]) -> str:
    return f"{value:.0%}" if task.get("measure") == "success_rate" else number_text(value)


def strongest_peer(entry: Entry) -> str:
    """The model-free baseline with the best mean over the last third of PCMLP's budget."""
    means = {
        label: float(np.mean([score(result, entry.task).raw for result in group]))
        for label, group in entry.groups.items()
        # A baseline whose first evaluation comes after the budget has nothing to score.
        if label in MODEL_FREE and group[0].run.eval_every <= entry.task["steps"]
    }
    if not means:
        return "not run"
    best = max(means, key=means.__getitem__)
    return f"{MODEL_FREE[best]} {_figure(means[best], entry.task)}"


def headline(results: Path) -> str:
    """Return the mean of PCMLP's seeds on every task, beside the strongest peer's."""
    return table(
        [
            {
                "Task": name,
                "Real steps": f"{entry.task['steps']:,}",
                "PCMLP": _figure(float(np.mean([run.raw for run in entry.scores])), entry.task),
                "Strongest SB3 peer": strongest_peer(entry),
                "Reference": _figure(entry.task["scale"][1], entry.task),
            }
            for name, entry in _entries(results).items()
        ]
    )


def by_seed(results: Path) -> str:
    """Return every seed of every task."""
    rows = []
    for name, (task, runs, _) in _entries(results).items():
        mean_score, seconds = mean_cells(runs)
        rows.append(
            {
                "Task": name,
                "Each seed": "; ".join("failed" if run is FAILED else _figure(run.raw, task) for run in runs),
                "Score": mean_score,
                "Seeds collapsed": str(sum(run.has_collapsed for run in runs)),
                "CPU s": seconds,
            }
        )
    return table(rows)


def locomotion(results: Path) -> str:
    """Return each algorithm's evaluation at the end of PCMLP's budget, and the CPU time that it had used by then."""
    entries, rows = _entries(results), []
    for name in LOCOMOTION:
        task, _, groups = entries[name]
        for label, group in groups.items():
            ends = [point for result in group for point in result.curve if point.step == task["steps"]]
            rows.append(
                {
                    "Task": f"{name} at {task['steps']:,}",
                    "Algorithm": NAMES[label],
                    "Return of each seed": "; ".join(_figure(end.mean_return, task) for end in ends),
                    "CPU s": f"{np.mean([end.cpu_seconds for end in ends]):,.0f}",
                }
            )
    return table(rows)


def curves(results: Path) -> Figure:
    """Return the learning curves of PCMLP and the model-free baselines on a few tasks."""
    figure, entries, lines = Figure(figsize=(12, 3.1), layout="constrained"), _entries(results), {}
    for axes, name in zip(figure.subplots(1, len(PLOTTED)), PLOTTED, strict=True):
        for index, label in enumerate(["pcmlp", *MODEL_FREE]):
            if label in entries[name].groups:
                draw_returns(axes, entries[name].groups[label], f"C{index}")
                lines[NAMES[label]] = axes.lines[-1]
        axes.set(title=name, xlabel="Real steps", xscale="log")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.xaxis.set_minor_formatter("")
    figure.axes[0].set_ylabel("Return")
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=len(lines), frameon=False)
    return figure
