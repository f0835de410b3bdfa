"""One figure for each env: the learning curves, and, if any seed is solved, their share by steps and CPU time."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_pcmlp.compare import aggregates
from sb3_pcmlp.compare.curve import solved_at
from sb3_pcmlp.compare.groups import within_budget
from sb3_pcmlp.compare.results import Result
from sb3_pcmlp.compare.statistics import estimate

_SINGLE_RUN = "single run"


def env_figure(title: str, groups: list[list[Result]]) -> Figure:
    """Return the figure of one env, with a line for each group of seeds."""
    thresholds = {group[0].run.threshold for group in groups if group[0].run.threshold is not None}
    outcomes = [result for group in groups for result in group]
    n_panels = 3 if any(solved_at(result.run, result.curve) for result in outcomes) else 1
    figure = Figure(figsize=(1 + 4 * n_panels, 3.8), layout="constrained")
    figure.suptitle(title, parse_math=False)
    returns, *shares = figure.subplots(1, n_panels, squeeze=False)[0]
    for index, group in enumerate(groups):
        draw_returns(returns, group, f"C{index}")
        for axes, cost in zip(shares, ["step", "cpu_seconds"], strict=False):
            _draw_share_solved(axes, group, cost, f"C{index}")
    if random_returns := [result.random_return for result in outcomes if result.random_return is not None]:
        returns.axhline(
            float(np.mean(random_returns)), color="black", linestyle="--", linewidth=1, label="random actions"
        )
    for threshold in thresholds:
        returns.axhline(threshold, color="grey", linestyle=":", label="threshold")
    returns.set(xlabel="Real steps", ylabel="Return (IQM, 95% interval)")
    _draw_legend(returns)
    for axes, label in zip(shares, ["Real steps", "CPU seconds"], strict=False):
        axes.set(xlabel=label, ylabel="Share of seeds solved", ylim=(-0.03, 1.03))
    return figure


def _draw_legend(axes: Axes) -> None:
    """Matplotlib would leave out a label that starts with an underscore, and read one with dollars as a formula."""
    legend = axes.legend(lines := [line for line in axes.lines if line.get_gid() != _SINGLE_RUN], [""] * len(lines))
    for text, line in zip(legend.get_texts(), lines, strict=True):
        text.set(text=line.get_label(), parse_math=False)


def draw_returns(axes: Axes, group: list[Result], color: str) -> None:
    """Draw one group's learning curve with its interval, as far as all its runs go, and from there each by itself."""
    curves = [np.array([point[:2] for point in within_budget(result)]) for result in group]
    n_shared = min(map(len, curves))
    steps, (iqm, low, high) = curves[0][:n_shared, 0], estimate([curve[:n_shared, 1] for curve in curves])
    axes.plot(steps, iqm, color=color, marker=".", markersize=4, label=group[0].run.label)
    axes.fill_between(steps, low, high, color=color, alpha=0.2, linewidth=0)
    # The runs that go on are the worst seeds, so their mean would mislead.
    for curve in (curve for curve in curves if len(curve) > n_shared):
        axes.plot(*curve[n_shared - 1 :].T, color=color, linewidth=0.6, gid=_SINGLE_RUN)


def profile_figure(scores: dict[str, np.ndarray]) -> Figure:
    """Return the performance profiles of normalised scores."""
    figure, everything = Figure(figsize=(5, 3.8), layout="constrained"), np.concatenate(list(scores.values()))
    axes, levels = figure.subplots(), np.linspace(min(everything.min(), 0), everything.max(), 101)
    for index, (label, own) in enumerate(scores.items()):
        share, low, high = aggregates.stratified(lambda values: aggregates.profile(values, levels), own)
        axes.plot(levels, share, color=f"C{index}", label=label)
        axes.fill_between(levels, low, high, color=f"C{index}", alpha=0.2, linewidth=0)
    axes.set(xlabel="Normalised score", ylabel="Share of runs above it (95% interval)")
    _draw_legend(axes)
    return figure


def _draw_share_solved(axes: Axes, group: list[Result], cost: str, color: str) -> None:
    firsts = [solved_at(result.run, result.curve) for result in group]
    costs = sorted(getattr(first, cost) for first in firsts if first)
    end = max(getattr(within_budget(result)[-1], cost) for result in group)
    counts = np.array([*range(len(costs) + 1), len(costs)])
    axes.step([0, *costs, end], counts / len(group), where="post", color=color)
