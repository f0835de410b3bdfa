"""What ``diagnose`` returns."""

import math
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sb3_pcmlp.diagnosis.forecast import SEVERAL_STEPS, Errors

_MOST_COLUMNS_SHOWN = 40


class LearningWarning(UserWarning):
    """Something stands in the way of learning. ``model.diagnose()`` has the details."""


class Finding(NamedTuple):
    #: One of those in ``docs/troubleshooting.md``.
    kind: str
    #: The evidence, and a remedy.
    message: str


class Remarks(NamedTuple):
    """What the extensions add to a report, and to the log."""

    findings: list[Finding]
    notes: list[str]
    #: Given as a warning, though nothing is wrong.
    news: list[Finding]
    metrics: dict[str, float]
    #: If ``predict`` does not act by the policy alone: makes a function from flat observations to action vectors, for
    #: one run through stretches that begin in mid-episode.
    controller: Callable[[], Callable[[Any], Any]] | None = None

    def add_finding(self, kind: str, message: str) -> None:
        self.findings.append(Finding(kind, message))


class Interval(NamedTuple):
    low: float
    mean: float
    high: float


UNKNOWN = Interval(math.nan, math.nan, math.nan)


class ColumnError(NamedTuple):
    """Mean absolute errors in the env's units, on real steps that the model had not been fitted on."""

    one_step: float
    several_steps: float
    #: Those of predicting no change.
    one_step_unchanged: float
    several_steps_unchanged: float


def by_column(names: list[str], errors: Errors | None) -> dict[str, ColumnError]:
    return (
        {name: ColumnError(*(float(part[i]) for part in errors[:4])) for i, name in enumerate(names)} if errors else {}
    )


@dataclass(frozen=True)
class Report:
    #: Empty when all is well.
    findings: list[Finding]
    #: The model's estimate of the mean return of ``predict(deterministic=True)``; NaN until there is a model.
    expected_return: Interval
    errors: dict[str, ColumnError]
    #: Mean returns of real episodes, by who took them: ``"untrained"``, ``"logged"`` or ``"task policy"``.
    real_returns: dict[str, float]
    #: How the agent has adapted to its env, such as by adding a history.
    notes: list[str]
    #: Of the trained policy's last ten real episodes or, until it has one, of any others. NaN if unknown.
    episode_length: float = math.nan
    terminated_share: float = math.nan
    success_rate: float = math.nan
    #: With 95% intervals, as far as known: of the real steps of the ``"log"``, the ``"fallback"`` and the ``"policy"``,
    #: and what is ``"expected"`` of ``predict`` under the noise and the disturbances that the real steps met.
    reward_per_step: dict[str, Interval] = field(default_factory=dict)
    #: With a 95% interval, how much more ``predict`` earns in a step than the baseline or, with none, than the log.
    gain: Interval = UNKNOWN
    #: What each of those, and the expected return, was measured over.
    _horizons: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def verdict(self) -> str:
        """``"better"`` or ``"worse"`` if all of :attr:`gain` says so, and else ``"unknown"``."""
        return "better" if self.gain.low > 0 else "worse" if self.gain.high < 0 else "unknown"

    def __str__(self) -> str:
        low, mean, high = self.expected_return
        lines = [f"Expected return: {mean:.4g} ({low:.4g} to {high:.4g}){self._over('expected_return')}"]
        lines += [f"Real return, {name}: {value:.4g}, over whole episodes" for name, value in self.real_returns.items()]
        for name, (low, mean, high) in self.reward_per_step.items():
            lines.append(f"Reward per step, {name}: {mean:.4g} ({low:.4g} to {high:.4g}){self._over(name)}")
        if "gain" in self._horizons:
            low, mean, high = self.gain
            lines.append(f"Gain over {self._horizons['gain']}: {mean:.3g} ({low:.3g} to {high:.3g}): {self.verdict}")
        lines += [self._episodes(), *self.notes]
        if self.errors:
            width = max(map(len, self.errors))
            lines += ["", "Mean absolute error of the model on held-out steps (in brackets, of predicting no change):"]
            lines.append(f"{'':{width}}  {'1 step':>22}  {f'{SEVERAL_STEPS} steps':>22}")
            for name, error in list(self.errors.items())[:_MOST_COLUMNS_SHOWN]:
                cells = (f"{own:.3g} ({unchanged:.3g})" for own, unchanged in (error[::2], error[1::2]))
                lines.append("  ".join([f"{name:{width}}", *(f"{cell:>22}" for cell in cells)]))
            if len(self.errors) > _MOST_COLUMNS_SHOWN:
                lines.append("The other columns are in `.errors`.")
        lines += ["", "Findings:" if self.findings else "No findings."]
        lines += [textwrap.fill(f"- {kind}: {message}", 116, subsequent_indent="  ") for kind, message in self.findings]
        return "\n".join(lines)

    def _over(self, name: str) -> str:
        return f", over {self._horizons[name]}" if name in self._horizons else ""

    def _episodes(self) -> str:
        if math.isnan(self.episode_length):
            return "No real episode has ended yet."
        shares = {"terminate": self.terminated_share, "succeed": self.success_rate}
        known = (f"{share:.0%} {verb}" for verb, share in shares.items() if not math.isnan(share))
        return ", ".join([f"Latest real episodes: {self.episode_length:.0f} steps on average", *known])
