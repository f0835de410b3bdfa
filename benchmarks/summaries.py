"""The tables and the plot that draw on several suites, or on one point of their curves."""

from pathlib import Path

from matplotlib.figure import Figure

from sb3_pcmlp.compare.groups import by_env, spent_to_solve, within_budget
from sb3_pcmlp.compare.plots import draw_returns
from sb3_pcmlp.compare.results import Result, load_all
from sb3_pcmlp.compare.statistics import estimate
from sb3_pcmlp.compare.table import group_row, iqm_text, table

Group = list[Result]

SOLVED_SUITES = ["classic", "sparse", "held-out", "messy"]
MODEL_FREE = {"ppo": "PPO", "trpo": "TRPO", "sac": "SAC", "dqn": "DQN", "sac-her": "SAC with HER"}
#: A kind, a suite and an env for each row of the README's table.
HEADLINE = [
    ("Sparse", "classic", "MountainCar-v0"),
    ("Sparse", "sparse", "pcmlp/SparseSwingUp-v0"),
    ("Dense", "classic", "Pendulum-v1"),
    ("Noisy, delayed", "messy", "pcmlp/Kiln-v0"),
    ("Locomotion", "mujoco", "HalfCheetah-v5"),
    ("Locomotion", "mujoco", "Hopper-v5"),
    ("Goals", "goal-maze", "PointMaze_Medium-v3"),
    ("Manipulation", "manipulation", "FetchReach-v4"),
]
PLOTTED = ["pcmlp/SparseSwingUp-v0", "Pendulum-v1", "pcmlp/Kiln-v0", "HalfCheetah-v5"]
#: A suite, an env and a label for each row of the table of model-based methods.
MODEL_BASED = [
    ("classic", "Pendulum-v1", "mbpo"),
    ("classic", "Pendulum-v1", "pets"),
    ("parts", "Pendulum-v1", "pcmlp-knr"),
    ("parts", "Pendulum-v1", "pcmlp-mppi"),
    ("parts", "MountainCarContinuous-v0", "pcmlp-mppi"),
    ("mujoco", "InvertedPendulum-v5", "mbpo"),
]
EQUAL_STEPS = [5_000, 15_000, 25_000, 50_000]


def _groups(results: Path, *suites: str) -> dict[str, dict[str, Group]]:
    """By env and label."""
    envs = {env_label: groups for suite in suites for env_label, groups in by_env(load_all(results / suite)).items()}
    return {env_label: {group[0].run.label: group for group in groups} for env_label, groups in envs.items()}


def _name(env_label: str) -> str:
    return env_label.removeprefix("pcmlp/").rpartition("-v")[0]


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


def _at(group: Group, step: int, field: str = "mean_return") -> list[float]:
    return [getattr(point, field) for run in group for point in within_budget(run) if point.step == step]


def _headline_cells(groups: dict[str, Group]) -> tuple[str, str, str]:
    """The measure, PCMLP's figure, and that of the best model-free baseline."""
    ours, step = groups["pcmlp"], groups["pcmlp"][0].run.steps
    if ours[0].run.stop_when_solved:
        best = _best_model_free(groups)
        return "Steps to solve", _steps(ours), f"{MODEL_FREE[best]} {_steps(groups[best])}"
    is_goal = ours[0].curve[-1].success_rate is not None
    field, form = ("success_rate", "{:.0%}") if is_goal else ("mean_return", "{:,.0f}")
    figures = {
        label: float(estimate(_at(groups[label], step, field)).iqm) for label in groups.keys() & {"pcmlp", *MODEL_FREE}
    }
    best = max(figures.keys() - {"pcmlp"}, key=figures.__getitem__, default=None)
    theirs = f"{MODEL_FREE[best]} {form.format(figures[best])}" if best else "not run"
    return f"{'Success' if is_goal else 'Return'} at {step:,} steps", form.format(figures["pcmlp"]), theirs


def headline(results: Path) -> str:
    """Return a few tasks of each kind, with PCMLP beside the best model-free baseline."""
    columns = ["Kind", "Task", "Measure", "PCMLP", "Best model-free baseline"]
    rows = [(kind, _name(env), *_headline_cells(_groups(results, suite)[env])) for kind, suite, env in HEADLINE]
    return table([dict(zip(columns, row, strict=True)) for row in rows])


def headline_figure(results: Path) -> Figure:
    """Return learning curves on a task of each kind that has baselines."""
    figure = Figure(figsize=(12, 3.1), layout="constrained")
    names, lines = {"pcmlp": "PCMLP"} | MODEL_FREE, {}
    plotted = [row for row in HEADLINE if row[2] in PLOTTED]
    for axes, (kind, suite, env) in zip(figure.subplots(1, len(plotted)), plotted, strict=True):
        groups = _groups(results, suite)[env]
        for index, label in enumerate(names):
            if label in groups:
                draw_returns(axes, groups[label], f"C{index}")
                lines[names[label]] = axes.lines[-1]
        axes.set(title=f"{kind}: {_name(env)}", xlabel="Real steps", xscale="linear" if suite == "mujoco" else "log")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        if suite == "mujoco":
            axes.set_xticks([5_000, 25_000, 45_000])
    figure.axes[0].set_ylabel("Return")
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=len(lines), frameon=False)
    return figure


def steps_to_solve(results: Path) -> str:
    """Return PCMLP beside the model-free baseline with the fewest steps, where a lower bound counts as a figure."""
    rows = []
    for env_label, groups in _groups(results, *SOLVED_SUITES).items():
        best = _best_model_free(groups)
        ours, theirs = groups["pcmlp"], groups[best]
        is_bound = ["≥" in _steps(group) for group in (ours, theirs)]
        mark = {(False, False): "", (False, True): "≥", (True, False): "≤"}.get(tuple(is_bound))
        rows.append(
            {
                "Task": _name(env_label),
                "PCMLP": _steps_with_interval(ours),
                "Best model-free baseline": f"{MODEL_FREE[best]} {_steps_with_interval(theirs)}",
                "Ratio": "unknown" if mark is None else f"{mark}{_iqm(theirs, 'step') / _iqm(ours, 'step'):.1f}",
                "PCMLP without its bonus": _steps(groups["pcmlp-no-bonus"]) if "pcmlp-no-bonus" in groups else "",
            }
        )
    return table(rows)


def model_based(results: Path) -> str:
    """Return what the other model-based methods, and PCMLP's other parts, spend to solve a task."""
    rows = []
    for suite, env_label, label in MODEL_BASED:
        group = _groups(results, suite)[env_label][label]
        cost = {"Steps": _steps_with_interval(group), "CPU s": _cell(group, "CPU s to solve")}
        rows.append({"Env": env_label, "Algorithm": label} | cost)
    return table(rows)


def locomotion(results: Path) -> str:
    """Return each algorithm's return at the same real steps."""
    rows = []
    envs = by_env(load_all(results / "mujoco"))
    for env_label in ("HalfCheetah-v5", "Hopper-v5"):
        for group in envs[env_label]:
            row = {"Env": env_label, "Algorithm": group[0].run.label, "Seeds": str(len(group))}
            for step in EQUAL_STEPS:
                returns = _at(group, step)
                row[f"Return at {step:,}"] = iqm_text(returns) if returns else ""
            rows.append(row)
    return table(rows)


def _ends(results: Path, suites: list[str]) -> str:
    rows = []
    for env_label, groups in _groups(results, *suites).items():
        for label, group in groups.items():
            ends = [within_budget(run)[-1] for run in group]
            is_goal = ends[0].success_rate is not None
            row = {"Env": env_label, "Algorithm": label, "Real steps": f"{ends[0].step:,}"}
            if is_goal:
                row["Success of each seed"] = ", ".join(f"{end.success_rate:.0%}" for end in ends)
            else:
                row["Return of each seed"] = ", ".join(f"{end.mean_return:,.0f}" for end in ends)
                row["Random actions"] = f"{float(estimate([run.random_return for run in group]).iqm):,.0f}"
            rows.append(row)
    return table(rows)


def goals(results: Path) -> str:
    """Return each seed's final success in the goal envs."""
    return _ends(results, ["manipulation", "goal-maze"])


def untouched(results: Path) -> str:
    """Return each seed's final return in the envs that had no part in tuning."""
    return _ends(results, ["untouched"])
