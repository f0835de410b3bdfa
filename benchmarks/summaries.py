"""The tables that draw on several suites, or on one point of their curves."""

from pathlib import Path
from statistics import fmean

import race
import rows as script_rows

from sb3_pcmlp.compare.groups import by_env, spent_to_solve, within_budget
from sb3_pcmlp.compare.results import Result, load_all
from sb3_pcmlp.compare.statistics import estimate
from sb3_pcmlp.compare.table import group_row, table

Group = list[Result]

SOLVED_SUITES = ["classic", "sparse", "messy"]
MODEL_FREE = {"ppo": "PPO", "trpo": "TRPO", "sac": "SAC", "dqn": "DQN", "crossq": "CrossQ"}
MODEL_FREE |= {"sac-her": "SAC with HER", "tqc-her": "TQC with HER"}
BONUSES = {"pcmlp": "RFF", "pcmlp-random-net": "Random network", "pcmlp-no-bonus": "No bonus"}
ENTRANTS = {
    "pcmlp": "PCMLP",
    "ppo": "PPO",
    "trpo": "TRPO",
    "sac": "SAC",
    "crossq": "CrossQ",
    "sbx-crossq": "SBX CrossQ",
}
#: A suite, an env and a label for each row of the table of model-based methods.
MODEL_BASED = [
    ("classic", "Pendulum-v1", "mbpo"),
    ("classic", "Pendulum-v1", "pets"),
    ("classic", "Pendulum-v1", "pcmlp"),
    ("parts", "Pendulum-v1", "pcmlp-knr"),
    ("parts", "Pendulum-v1", "pcmlp-mppi"),
    ("parts", "MountainCarContinuous-v0", "pcmlp-mppi"),
    ("mujoco", "InvertedPendulum-v5", "mbpo"),
    ("mujoco", "InvertedPendulum-v5", "pcmlp"),
]


def groups_of(results: Path, *suites: str) -> dict[str, dict[str, Group]]:
    """Return the runs of these suites, by env and label."""
    envs: dict[str, dict[str, Group]] = {}
    for suite in suites:
        for env_label, groups in by_env(load_all(results / suite)).items():
            envs.setdefault(env_label, {}).update({group[0].run.label: group for group in groups})
    return envs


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


def steps_to_solve(results: Path) -> str:
    """Return PCMLP beside the model-free baseline with the fewest steps, where a lower bound counts as a figure."""
    rows = []
    for env_label, groups in groups_of(results, *SOLVED_SUITES).items():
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
            }
        )
    return table(rows)


def _last_returns(group: Group) -> str:
    return "; ".join(f"{within_budget(run)[-1].mean_return:,.0f}" for run in group)


def bonuses(results: Path) -> str:
    """Return each kind of bonus on the same seeds: its steps to solve the sparse tasks, and its last returns."""
    tables = []
    for suites, heading, cell in [(SOLVED_SUITES, "Steps to solve", _steps), (["hard"], "Last return", _last_returns)]:
        rows = [
            {heading: _name(env_label) or env_label}
            | {name: cell(groups[label]) if label in groups else "" for label, name in BONUSES.items()}
            for env_label, groups in groups_of(results, *suites).items()
            if "pcmlp-no-bonus" in groups
        ]
        tables.append(table(rows))
    return "\n\n".join(tables)


def model_based(results: Path) -> str:
    """Return what the other model-based methods, and PCMLP's other parts, spend to solve a task."""
    rows = []
    for suite, env_label, label in MODEL_BASED:
        group = groups_of(results, suite)[env_label][label]
        cost = {"Steps": _steps_with_interval(group), "CPU s": _cell(group, "CPU s to solve")}
        rows.append({"Env": env_label, "Algorithm": label} | cost)
    return table(rows)


def untouched(results: Path) -> str:
    """Return each seed's final return in the envs that had no part in tuning."""
    rows = []
    for env_label, groups in groups_of(results, "untouched").items():
        rows.append(
            {
                "Env": env_label,
                "Real steps": f"{within_budget(groups['pcmlp'][0])[-1].step:,}",
                "Return of each seed": _last_returns(groups["pcmlp"]),
                "Random actions": f"{float(estimate([run.random_return for run in groups['pcmlp']]).iqm):,.0f}",
            }
        )
    return table(rows)


def against_rules(results: Path) -> str:
    """Return the cost of each seed's agent over that of the textbook rule, which has met the same episodes."""
    rows = []
    for env_label, groups in groups_of(results, "operations").items():
        costs = {label: [-run.curve[-1].mean_return for run in group] for label, group in groups.items()}
        ours, ((name, theirs),) = costs.pop("pcmlp"), costs.items()
        ratios = "; ".join(f"{own / other:.3f}" for own, other in zip(ours, theirs, strict=True))
        rows.append({"Env": env_label, "Rule": name, "Its cost": f"{fmean(theirs):,.0f}", "Ours over it": ratios})
    return table(rows)


def cpu_to_target(results: Path) -> str:
    """Return each seed's CPU seconds in ``race.py``, and PCMLP's median over that of the fastest peer."""
    rows = []
    for task, target in race.TARGETS.items():
        runs = {key: [race.finish(curve, target) for curve in own] for key, own in race.curves(results, task).items()}
        if len(runs) < 2:
            continue
        cells = {
            name: "; ".join(f"{'>' * failed}{seconds:.{int(seconds < 10)}f}" for failed, seconds in runs.get(key, []))
            for key, name in ENTRANTS.items()
        }
        ours, *others = race.medians(results, task).values()
        theirs = min(others)
        ratio = f"{'>' * ours.has_failed}{'<' * theirs.has_failed}{ours.seconds / theirs.seconds:.2f}"
        rows.append({"Task": task} | cells | {"Ratio": "unknown" if ours.has_failed and theirs.has_failed else ratio})
    return table(rows)


def calls(results: Path) -> str:
    """Return the CPU milliseconds of each call in ``calls.py``, on the small env and on the large one."""
    arms = {record["row"]["Agent"]: record["row"] for record in script_rows.load(results / "calls")}
    names = [name for name in arms["small"] if name not in ("Agent", "Seed", "CPU s")]
    by_size = [{"Call": name} | {arm.title(): str(arms[arm][name]) for arm in ("small", "large")} for name in names]
    others = [
        {name: str(value) for name, value in arms[arm].items() if name not in ("Agent", "Seed", "CPU s")}
        for arm in ("steps", "commands")
    ]
    return "\n\n".join([table(by_size), *(table([row]) for row in others)])
