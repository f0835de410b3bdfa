"""The Markdown tables of a folder of results."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from sb3_pcmlp.compare import aggregates
from sb3_pcmlp.compare.curve import passes
from sb3_pcmlp.compare.groups import by_env, spent_to_solve, within_budget
from sb3_pcmlp.compare.markdown_text import inline, list_item
from sb3_pcmlp.compare.results import Result, failure_reasons, load_all
from sb3_pcmlp.compare.statistics import estimate
from sb3_pcmlp.compare.warm_up import first_update

_LEGEND = (
    "Figures are interquartile means over seeds, with 95% bootstrap intervals. A run is solved at the first of two "
    "passes in a row. ≥ marks a figure that counts unsolved runs at what they spent."
)
_SCORES = (
    "A score is (return - random) / (best - random), where best is the best algorithm's mean. If random actions do as "
    "well, the worst run takes their place. Only algorithms that ran on every env are scored."
)
Table = list[dict[str, str]]


def markdown(folder: Path) -> str:
    """Return the tables of ``folder``, with their legend and what the results were measured with."""
    results = load_all(folder)
    notes = [_LEGEND, measured_with([vars(result) for result in results])] if results else []
    across = [part for title, rows in across_envs(results).items() for part in (f"**{title}**", table(rows), _SCORES)]
    return "\n\n".join([env_tables(folder), *across, *notes]) + "\n"


def across_envs(results: list[Result]) -> dict[str, Table]:
    """Return the table of normalised scores, under its title. There is none for a single env."""
    envs, scores = aggregates.normalised_scores(results)
    if len(envs) < 2 or not scores:
        return {}

    def text(statistic: Any, *arrays: np.ndarray) -> str:
        return _interval([f"{value:.2f}" for value in aggregates.stratified(statistic, *arrays)], len(arrays[0]))

    rows = []
    for label, own in scores.items():
        rows.append({"Algorithm": label, "Seeds": str(len(own)), "Normalised IQM": text(aggregates.iqm, own)})
        for other, others in scores.items():
            rows[-1][f"Chance to beat {other}"] = "" if other == label else text(aggregates.improvement, own, others)
    return {f"All {len(envs)} envs": rows}


def env_tables(folder: Path) -> str:
    """Return a table for each env in ``folder``, and then its failed runs."""
    blocks = []
    for env_label, groups in by_env(load_all(folder)).items():
        blocks += [f"**{inline(env_label)}**", table([group_row(group) for group in groups])]
    if reasons := failure_reasons(folder):
        blocks += [
            "**Failed runs.** The figures leave them out, or keep the earlier result of a run that was repeated.",
            "\n".join(map(list_item, reasons)),
        ]
    return "\n\n".join(blocks)


def group_row(group: list[Result]) -> dict[str, str]:
    """Return the cells of one group of seeds, by column."""
    run = group[0].run
    curves = [within_budget(result) for result in group]
    finals = [curve[-1] for curve in curves]
    row = {
        "Algorithm": run.label,
        "Settings": run.source + "".join(f"; env {key}={value}" for key, value in run.env_kwargs.items()),
        "Budget": f"{run.steps:,}" + (", or until solved" if run.stop_when_solved else ""),
        "Seeds": str(len(group)),
    }
    if run.threshold is not None:
        steps, unsolved = spent_to_solve(group, "step")
        ever = sum(any(passes(run, evaluation) for evaluation in curve) for curve in curves)
        row |= {
            "Threshold": f"{run.threshold:g}",
            "Solved": f"{np.sum(~unsolved)}/{len(group)}",
            "Passed once, at the end": f"{ever}, {sum(passes(run, final) for final in finals)}",
            "Steps to solve": _cost(steps, unsolved),
            "CPU s to solve": _cost(*spent_to_solve(group, "cpu_seconds")),
        }
    row["Final return"] = iqm_text([final.mean_return for final in finals])
    if any(evaluation.success_rate is not None for curve in curves for evaluation in curve):
        row["Final success"] = f"{np.mean([final.success_rate or 0 for final in finals]):.0%}"
    row["CPU s"] = number_text(estimate([final.cpu_seconds for final in finals]).iqm)
    row["Peak MiB"] = f"{max(result.peak_memory_mib for result in group):,}"
    if n_untrained := _count_untrained(group):
        row["Note"] = (
            f"No update within the budget in {n_untrained}/{len(group)}: these figures are an untrained agent's"
        )
    return row


def _count_untrained(group: list[Result]) -> int:
    if any(result.updated is None for result in group) and first_update(group[0].run) > group[0].run.steps:
        return len(group)
    return sum(result.updated is False for result in group)


def iqm_text(values: list[float]) -> str:
    """Return the IQM of one value for each seed, with its interval."""
    return _interval([number_text(figure) for figure in estimate(values)], len(values))


def _cost(spent: list[float], unsolved: np.ndarray) -> str:
    """What an unsolved run has spent is a lower bound, and so is any figure that would move with it."""
    bounds = estimate(spent)
    if unsolved.all():
        return f"≥{number_text(bounds.iqm)}"
    moved = estimate(np.where(unsolved, 2 * max(spent) + 1, spent))
    marked = [("≥" if b > a else "") + number_text(a) for a, b in zip(bounds, moved, strict=True)]
    return _interval(marked, len(spent))


def _interval(figures: list[str], n_seeds: int) -> str:
    iqm, low, high = figures
    return f"{iqm} [{low}, {high}]" if n_seeds > 1 else iqm


def number_text(value: float | np.ndarray) -> str:
    """Return a number as tables show it: whole from 100 up, and else to three digits."""
    return f"{value:,.0f}" if np.abs(value) >= 100 else f"{value:.3g}"


def columns_of(rows: Table) -> list[str]:
    """Return every column that any row has."""
    return list(dict.fromkeys(column for row in sorted(rows, key=len, reverse=True) for column in row))


def table(rows: Table) -> str:
    """Return a Markdown table. Cells are plain text."""
    columns = columns_of(rows)
    lines = [columns, ["---"] * len(columns), *([row.get(column, "") for column in columns] for row in rows)]
    return "\n".join("| " + " | ".join(map(inline, line)) + " |" for line in lines)


def measured_with(results: list[dict[str, Any]]) -> str:
    """Return a sentence on the ``hardware``, ``commit`` and ``versions`` of results."""

    def distinct(texts: Iterable[str]) -> str:
        return "; ".join(sorted(set(texts)))

    hardware = distinct("{cpu}, {cores} cores, {system}".format(**result["hardware"]) for result in results)
    versions = distinct(f"{name} {number}" for result in results for name, number in result["versions"].items())
    commits = distinct(result["commit"] or "unknown" for result in results)
    return f"One thread a run, on {hardware}. Commit: {commits}. Versions: {versions}."
