"""The tables and the plot that draw on several suites, or on one point of their curves."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from sb3_pcmlp.compare.groups import by_env, spent_to_solve, within_budget
from sb3_pcmlp.compare.results import Result, load_all
from sb3_pcmlp.compare.statistics import estimate
from sb3_pcmlp.compare.table import group_row, iqm_text, table

Group = list[Result]

HEADLINE_SUITES = ["classic", "sparse", "held-out"]
MODEL_FREE = {"ppo": "PPO", "trpo": "TRPO", "sac": "SAC", "dqn": "DQN"}
PLOTTED = {"pcmlp": "PCMLP", **MODEL_FREE, "ppo-bonus": "PPO with our bonus"}
#: A suite, an env and a label for each row of the table of model-based methods.
MODEL_BASED = [
    ("classic", "Pendulum-v1", "mbpo"),
    ("classic", "Pendulum-v1", "pets"),
    ("parts", "Pendulum-v1", "pcmlp-knr"),
    ("parts", "Pendulum-v1", "pcmlp-mppi"),
    ("parts", "MountainCarContinuous-v0", "pcmlp-mppi"),
    ("mujoco", "InvertedPendulum-v5", "pcmlp"),
    ("mujoco", "InvertedPendulum-v5", "mbpo"),
    ("mujoco", "Reacher-v5", "pcmlp"),
]
EQUAL_STEPS = [5_000, 15_000, 50_000]


def _contests(results: Path) -> dict[str, dict[str, Group]]:
    """Each task on which PCMLP has met a model-free baseline, with its groups by label."""
    contests = {}
    for suite in HEADLINE_SUITES:
        for env_label, groups in by_env(load_all(results / suite)).items():
            by_label = {group[0].run.label: group for group in groups}
            if "pcmlp" in by_label and by_label.keys() & MODEL_FREE:
                name = env_label.removeprefix("pcmlp/").rpartition("-v")[0]
                contests[name + (" (held out)" if suite == "held-out" else "")] = by_label
    return contests


def _iqm(group: Group, cost: str) -> float:
    return float(estimate(spent_to_solve(group, cost)[0]).iqm)


def _cell(group: Group, column: str) -> str:
    """A cell of the group's row in its suite's table, without the interval."""
    return group_row(group)[column].split()[0]


def _steps(group: Group) -> str:
    return f"{_cell(group, 'Steps to solve')} ({_cell(group, 'Solved')})"


def _steps_with_interval(group: Group) -> str:
    row = group_row(group)
    return f"{row['Steps to solve']} ({row['Solved']})"


def _best_model_free(groups: dict[str, Group]) -> str:
    return min((label for label in MODEL_FREE if label in groups), key=lambda label: _iqm(groups[label], "step"))


def headline(results: Path) -> str:
    """Return PCMLP beside the model-free baseline with the fewest steps, where a lower bound counts as a figure."""
    rows = []
    for task, groups in _contests(results).items():
        ours = groups["pcmlp"]
        best = _best_model_free(groups)
        theirs = groups[best]
        is_bound = ["≥" in _steps(group) for group in (ours, theirs)]
        mark = {(False, False): "", (False, True): "≥", (True, False): "≤"}.get(tuple(is_bound))
        rows.append(
            {
                "Task": task,
                "PCMLP's steps": _steps(ours),
                "Best model-free baseline's": f"{MODEL_FREE[best]} {_steps(theirs)}",
                "Ratio": "unknown" if mark is None else f"{mark}{_iqm(theirs, 'step') / _iqm(ours, 'step'):.1f}",
                "CPU s, PCMLP": _cell(ours, "CPU s to solve"),
                "CPU s, that baseline": _cell(theirs, "CPU s to solve"),
            }
        )
    return table(rows)


def headline_figure(results: Path) -> Figure:
    """Return a plot of what each algorithm spends to solve each task."""
    contests = _contests(results)
    figure = Figure(figsize=(10, 1.2 + 0.36 * len(contests)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, cost, title in zip(panels, ["step", "cpu_seconds"], ["Real steps", "CPU seconds"], strict=True):
        for row, groups in enumerate(contests.values()):
            axes.axhspan(row - 0.5, row + 0.5, color="0.95" if row % 2 else "white", linewidth=0)
            for index, label in enumerate(PLOTTED):
                if label in groups:
                    is_bound = "≥" in _steps(groups[label])
                    style = {"marker": ">", "markerfacecolor": "none"} if is_bound else {"marker": "o"}
                    height = row + (0.13 * (index - 3) if index else 0)
                    axes.plot(_iqm(groups[label], cost), height, color=f"C{index}", ms=5 if index else 9, **style)
        axes.set(xscale="log", xlabel=f"{title} to solve", ylim=(len(contests) - 0.5, -0.5))
        axes.xaxis.set_major_formatter("{x:,.0f}")
    panels[0].set_yticks(range(len(contests)), contests)
    keys = [Line2D([], [], color=f"C{i}", marker="o", ls="", label=name) for i, name in enumerate(PLOTTED.values())]
    keys.append(Line2D([], [], color="grey", marker=">", markerfacecolor="none", ls="", label="Unsolved by then"))
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False, handletextpad=0.1)
    return figure


def steps_to_solve(results: Path) -> str:
    """Return the headline's steps with their intervals, and PCMLP's without its bonus."""
    rows = []
    for task, groups in _contests(results).items():
        best = _best_model_free(groups)
        rows.append(
            {
                "Task": task,
                "PCMLP": _steps_with_interval(groups["pcmlp"]),
                "Without the bonus": _steps(groups["pcmlp-no-bonus"]),
                "Best model-free baseline": f"{MODEL_FREE[best]} {_steps_with_interval(groups[best])}",
            }
        )
    return table(rows)


def model_based(results: Path) -> str:
    """Return what the other model-based methods, and PCMLP's other parts, spend to solve a task."""
    rows = []
    for suite, env_label, label in MODEL_BASED:
        (group,) = (group for group in by_env(load_all(results / suite))[env_label] if group[0].run.label == label)
        cost = {"Steps": _steps_with_interval(group), "CPU s": _cell(group, "CPU s to solve")}
        rows.append({"Env": env_label, "Algorithm": label} | cost)
    return table(rows)


def bonus_size(results: Path) -> str:
    """Return the steps to solve for each ``bonus_coef``."""
    return table(
        [
            {"Env": env_label} | {f"{group[0].run.hyperparams['bonus_coef']:g}": _steps(group) for group in groups}
            for env_label, groups in by_env(load_all(results / "bonus-sweep")).items()
        ]
    )


def locomotion(results: Path) -> str:
    """Return each algorithm's return at the same real steps."""
    rows = []
    envs = by_env(load_all(results / "mujoco"))
    for env_label in ("HalfCheetah-v5", "Hopper-v5"):
        for group in envs[env_label]:
            row = {"Env": env_label, "Algorithm": group[0].run.label, "Seeds": str(len(group))}
            for step in EQUAL_STEPS:
                returns = [point.mean_return for run in group for point in within_budget(run) if point.step == step]
                row[f"Return at {step:,}"] = iqm_text(returns) if returns else ""
            rows.append(row)
    return table(rows)
