"""
A folder of results. Several commands may share one, and a kill loses no finished run.

``results.jsonl`` has a line for each finished run: ``format_version`` and the fields of :class:`Result`,
with the curve as a list for each field of ``Evaluation``. Delete a line to have its run done again. A failed run leaves
``<env>/<label>/seed100.failed.txt``.

Format 3 added ``fingerprint`` and ``resumed_at``.
"""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sb3_pcmlp import legacy
from sb3_pcmlp.compare import json_lines
from sb3_pcmlp.compare.curve import Evaluation
from sb3_pcmlp.compare.json_lines import Record
from sb3_pcmlp.compare.run import Run

FORMAT_VERSION = 3
RESULTS_FILE = "results.jsonl"
_FAILED = ".failed.txt"


@dataclass(frozen=True)
class Result:
    """A finished run. The fields that may be ``None`` are so where they were not recorded.

    :param run: What was asked.
    :param curve: Its evaluations.
    :param peak_memory_mib: The largest resident size of its process.
    :param commit: The commit of this package, with ``-dirty`` after uncommitted changes. ``None`` for a wheel.
    :param versions: The versions of Python and the libraries.
    :param hardware: The machine.
    :param settings: Every setting of the agent, defaults included. Classes and functions are text.
    :param updated: Whether the agent made an update within the budget.
    :param random_return: The mean return of uniformly random actions. ``None`` if the env fails under them.
    :param fingerprint: A hash of the code and the env that it was made with.
    :param resumed_at: The step from which it last went on after a kill. Such a run does not repeat exactly.
    """

    run: Run
    curve: list[Evaluation]
    peak_memory_mib: int
    commit: str | None
    versions: dict[str, str]
    hardware: dict[str, Any]
    settings: dict[str, Any] | None = None
    updated: bool | None = None
    random_return: float | None = None
    fingerprint: str | None = None
    resumed_at: int | None = None


@dataclass(frozen=True)
class Failure:
    """A run that raised or was killed.

    :param run: What was asked.
    :param reason: The cause, on one line.
    :param output: The end of what it printed.
    """

    run: Run
    reason: str
    output: str = ""


def file_name(label: str) -> str:
    """Return the name under which the files of an env or algorithm go."""
    return re.sub(r"[^\w=+-]", "-", label.replace(".", "_"))


def result_path(folder: Path, run: Run) -> Path:
    """Return the address of a run in a folder, which ``load`` takes. No file is written there."""
    return folder / file_name(run.env_label) / file_name(run.label) / f"seed{run.seed}.json"


def run_folder(folder: Path, run: Run) -> Path:
    """Return where a run's agent and log go."""
    return result_path(folder, run).with_suffix("")


def save(folder: Path, outcome: Result | Failure) -> None:
    """Store the outcome of a run. A failure leaves an earlier result in place."""
    failed = result_path(folder, outcome.run).with_suffix(_FAILED)
    if isinstance(outcome, Failure):
        failed.parent.mkdir(parents=True, exist_ok=True)
        failed.write_text(f"{outcome.run}: {outcome.reason}\n\n{outcome.output}", encoding="utf-8")
        return
    columns = {name: [getattr(point, name) for point in outcome.curve] for name in Evaluation._fields}
    record = {"format_version": FORMAT_VERSION, **asdict(outcome), "curve": columns}
    json_lines.put(folder / RESULTS_FILE, record, key=lambda line: result_path(folder, _parse(line).run))
    failed.unlink(missing_ok=True)


def load(path: Path) -> Result:
    """Read the finished run whose address ``result_path`` gave."""
    return _lines_by_address(path.parent.parent.parent).get(path) or _load_file(path)


def load_all(folder: Path) -> list[Result]:
    """Read every finished run in a folder."""
    lines = _lines_by_address(folder)
    return [lines.get(path) or _load_file(path) for path in sorted({*lines, *legacy.result_files(folder)})]


def check_can_save(folder: Path) -> None:
    """Raise now, rather than after a run, if a damaged or newer line would stop ``save``."""
    _lines_by_address(folder)


def failure_reasons(folder: Path) -> list[str]:
    """Return one line for each run in a folder whose last attempt failed."""
    return [path.read_text(encoding="utf-8").partition("\n")[0] for path in sorted(folder.glob(f"*/*/*{_FAILED}"))]


def _lines_by_address(folder: Path) -> dict[Path, Result]:
    return {result_path(folder, result.run): result for result in json_lines.read(folder / RESULTS_FILE, _parse)}


def _parse(record: Record) -> Result:
    fields = dict(record)
    if (version := fields.pop("format_version")) > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade sb3_pcmlp."
        )
    columns = [record["curve"][name] for name in Evaluation._fields]
    if not columns[0] or len(set(map(len, columns))) > 1:
        raise ValueError("its curve is incomplete. Delete it to run it again.")
    fields.update(run=Run(**fields["run"]), curve=list(map(Evaluation, *columns)))
    return Result(**fields)


def _load_file(path: Path) -> Result:
    try:
        return _parse(legacy.result_record(path))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"Cannot read the result {path} ({error!r}). Delete it to run it again.") from error
