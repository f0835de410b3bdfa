"""Results of format 1, from 0.1.0: ``<env>/<label>/seed100.json`` and ``.csv`` for each run. They are never changed."""

import csv
import json
from pathlib import Path
from typing import Any

_COLUMNS = "step", "mean_return", "std_return", "success_rate", "cpu_seconds", "wall_seconds"


def result_files(folder: Path) -> list[Path]:
    return list(folder.glob("*/*/seed*.json"))


def result_record(path: Path) -> dict[str, Any]:
    """As a line of ``results.jsonl`` would hold it."""
    with path.with_suffix(".csv").open(newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file)
        rows = list(reader)
    curve = {name: [_cell(name, row[name]) for row in rows] for name in reader.fieldnames or () if name in _COLUMNS}
    return dict(json.loads(path.read_bytes())) | {"curve": curve}


def _cell(column: str, text: str) -> float | None:
    if column == "success_rate" and not text:
        return None
    return int(float(text)) if column == "step" else float(text)
