"""Result files: ``<env>/<label>/seed<N>.csv`` and ``.json`` for a finished run, ``.failed.txt`` for a failed one."""

import csv
import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sb3_pcmlp.compare.curve import Evaluation
from sb3_pcmlp.compare.run import Run

FORMAT_VERSION = 1
_FAILED = ".failed.txt"


@dataclass(frozen=True)
class Result:
    """A finished run.

    :param run: What was asked.
    :param curve: Its evaluations.
    :param peak_memory_mib: The largest resident size of its process.
    :param commit: The commit of this package, where it is known.
    :param versions: The versions of Python and the libraries.
    :param hardware: The machine.
    """

    run: Run
    curve: list[Evaluation]
    peak_memory_mib: int
    commit: str | None
    versions: dict[str, str]
    hardware: dict[str, Any]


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
    """Return the JSON file whose presence marks a run as finished."""
    return folder / file_name(run.env_label) / file_name(run.label) / f"seed{run.seed}.json"


def save(folder: Path, outcome: Result | Failure) -> None:
    """Write the files of a run. A failure leaves an earlier result in place."""
    path = result_path(folder, outcome.run)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(outcome, Failure):
        path.with_suffix(_FAILED).write_text(f"{outcome.run}: {outcome.reason}\n\n{outcome.output}", encoding="utf-8")
        return
    fields = {"format_version": FORMAT_VERSION, **asdict(outcome)}
    del fields["curve"]
    # Both files are written aside and the JSON arrives last, so a kill never leaves half a result.
    new_csv, new_json = path.with_suffix(".csv.tmp"), path.with_suffix(".json.tmp")
    with new_csv.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([Evaluation._fields, *outcome.curve])
    new_json.write_text(json.dumps(fields, indent=1) + "\n")
    path.unlink(missing_ok=True)
    new_csv.replace(path.with_suffix(".csv"))
    new_json.replace(path)
    path.with_suffix(_FAILED).unlink(missing_ok=True)


def load(path: Path) -> Result:
    """Read a finished run from its JSON file and the CSV file beside it."""
    try:
        fields = dict(json.loads(path.read_bytes()))
        version = fields.pop("format_version")
        if version <= FORMAT_VERSION:
            with path.with_suffix(".csv").open(newline="", encoding="utf-8-sig") as file:
                curve = [_read_row(row) for row in csv.DictReader(file)]
            if not curve:
                raise ValueError("its CSV file has no rows")
            return Result(run=Run(**fields.pop("run")), curve=curve, **fields)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"Cannot read the result {path} ({error!r}). Delete it to run it again.") from error
    raise ValueError(
        f"{path} has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade sb3_pcmlp."
    )


def load_all(folder: Path) -> list[Result]:
    """Read every finished run in a folder."""
    return [load(path) for path in sorted(folder.glob("*/*/seed*.json"))]


def failure_reasons(folder: Path) -> list[str]:
    """Return one line for each run in a folder whose last attempt failed."""
    return [path.read_text(encoding="utf-8").partition("\n")[0] for path in sorted(folder.glob(f"*/*/*{_FAILED}"))]


def _read_row(row: dict[str, str]) -> Evaluation:
    values: dict[str, Any] = {name: float(row[name]) for name in Evaluation._fields if name != "success_rate"}
    values["step"] = int(values["step"])
    return Evaluation(success_rate=float(row["success_rate"]) if row["success_rate"] else None, **values)
