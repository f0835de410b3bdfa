"""The manual's tables and plots of the scoreboard's tasks: PCMLP's published runs, beside the peers'."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import race
from matplotlib.figure import Figure
from scoreboard import SUITES, against_records, env_label, mean_cells, read_tiers, score
from summaries import BONUSES, ENTRANTS, MODEL_FREE, Group, groups_of

from sb3_pcmlp.compare.plots import draw_returns
from sb3_pcmlp.compare.table import number_text, table
from sb3_pcmlp.zoo.env_ids import split_env_id

PEER_SUITES = ["classic", "sparse", "messy", "goal-maze", "mujoco", "peers"]
PLOTTED = ["SparseSwingUp", "Pendulum", "HalfCheetah", "Hopper"]
PLOTTED_BY_BONUS = ["cartpole-swingup_sparse", "hopper-stand", "finger-spin", "Ant"]
LOCOMOTION = ["HalfCheetah", "Hopper", "Walker2d"]
NAMES = {"pcmlp": "PCMLP", "mbpo": "MBPO"} | MODEL_FREE | ENTRANTS


class Entry(NamedTuple):
    """A task, with all that has been run on it."""

    task: dict[str, Any]
    #: The runs of each algorithm, by its label in the suites.
    groups: dict[str, Group]


def _entries(results: Path, *tiers: str) -> dict[str, Entry]:
    board, own, peers, entries = read_tiers(), groups_of(results, *SUITES), groups_of(results, *PEER_SUITES), {}
    for name, task in (item for tier in tiers for item in board[tier].items()):
        groups = peers.get(split_env_id(task["id"])[1], {}) | own[env_label(name)]
        entries[name] = Entry(task, {label: groups[label] for label in NAMES if label in groups})
    return entries


def _figure(value: float, task: dict[str, Any]) -> str:
    return f"{value:.0%}" if task.get("measure") == "success_rate" else number_text(value)


def _late_mean(group: Group, task: dict[str, Any]) -> float:
    return float(np.mean([score(result, task).raw for result in group]))


def strongest_peer(entry: Entry) -> str:
    """The model-free baseline with the best mean over the last third of PCMLP's budget."""
    means = {
        label: _late_mean(group, entry.task)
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
                "PCMLP": _figure(_late_mean(entry.groups["pcmlp"], entry.task), entry.task),
                "Strongest SB3 peer": strongest_peer(entry),
                "Reference": _figure(entry.task["scale"][1], entry.task),
            }
            for name, entry in _entries(results, "quick", "full").items()
        ]
    )


def by_seed(results: Path) -> str:
    """Return every seed of every task."""
    rows = []
    for name, (task, groups) in _entries(results, "quick", "full").items():
        runs = [score(result, task) for result in groups["pcmlp"]]
        mean_score, seconds = mean_cells(runs)
        rows.append(
            {
                "Task": name,
                "Each seed": "; ".join(_figure(run.raw, task) for run in runs),
                "Score": mean_score,
                "Seeds collapsed": str(sum(run.has_collapsed for run in runs)),
                "CPU s": seconds,
            }
        )
    return table(rows)


def records(tier: str, results: Path) -> str:
    """Return PCMLP's last evaluations beside the published records."""
    entries = _entries(results, tier)
    groups = {name: entry.groups["pcmlp"] for name, entry in entries.items()}
    return against_records(groups, {name: entry.task for name, entry in entries.items()}, 3)


def locomotion(results: Path) -> str:
    """Return each algorithm's evaluation at the end of PCMLP's budget."""
    entries, rows = _entries(results, "full"), []
    for name in LOCOMOTION:
        task, groups = entries[name]
        rows.append({"Task": name, "Real steps": f"{task['steps']:,}"})
        for label, group in groups.items():
            ends = [point for result in group for point in result.curve if point.step == task["steps"]]
            rows[-1][NAMES[label]] = "; ".join(_figure(end.mean_return, task) for end in ends)
    return table(rows)


def _panels(titles: list[str], x_label: str) -> Figure:
    figure = Figure(figsize=(12, 3.1), layout="constrained")
    for axes, title in zip(figure.subplots(1, len(titles)), titles, strict=True):
        axes.set(title=title, xlabel=x_label)
    figure.axes[0].set_ylabel("Return")
    return figure


def _colour(label: str) -> str:
    return f"C{list(NAMES).index(label)}"


def _with_legend(figure: Figure, lines: dict[str, Any], names: dict[str, str] = NAMES) -> Figure:
    figure.legend(lines.values(), map(names.get, lines), loc="outside upper center", ncols=len(lines), frameon=False)
    return figure


def by_steps(results: Path) -> Figure:
    """Return the learning curves of PCMLP and the model-free peers on a few tasks."""
    figure, entries, lines = _panels(PLOTTED, "Real steps"), _entries(results, "quick", "full"), {}
    for axes, name in zip(figure.axes, PLOTTED, strict=True):
        for label, group in entries[name].groups.items():
            if label in ("pcmlp", *MODEL_FREE):
                n_before = len(axes.lines)
                draw_returns(axes, group, _colour(label))
                lines[label] = axes.lines[n_before]
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.xaxis.set_minor_formatter("")
    return _with_legend(figure, lines)


def by_bonus(results: Path) -> Figure:
    """Return the learning curves with each kind of bonus."""
    figure, envs = _panels(PLOTTED_BY_BONUS, "Real steps"), groups_of(results, "hard")
    for axes, name in zip(figure.axes, PLOTTED_BY_BONUS, strict=True):
        for index, label in enumerate(BONUSES):
            draw_returns(axes, envs[name][label], f"C{index}")
        axes.locator_params("x", nbins=3)
    return _with_legend(figure, dict(zip(BONUSES, figure.axes[0].lines, strict=True)), BONUSES)


def by_cpu(results: Path) -> Figure:
    """Return each run of the race on the large tasks."""
    tasks = [*LOCOMOTION, "walker-walk"]
    figure, lines = _panels(tasks, "CPU seconds"), {}
    for axes, task in zip(figure.axes, tasks, strict=True):
        for label, curves in race.curves(results, task).items():
            for curve in curves:
                (lines[label],) = axes.plot(*np.transpose(curve), color=_colour(label), linewidth=1)
        axes.axhline(race.TARGETS[task], color="grey", linestyle=":")
    return _with_legend(figure, lines)
