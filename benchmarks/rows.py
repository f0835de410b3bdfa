"""Results that are not returns, which the benchmark command cannot measure: one JSON line for each row of a table."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch as th

from sb3_pcmlp.compare import json_lines
from sb3_pcmlp.compare.json_lines import Record
from sb3_pcmlp.compare.provenance import provenance

RESULTS = Path(__file__).resolve().parent / "results"
ROWS_FILE = "rows.jsonl"
FIRST_SEED = 100


def load(folder: Path) -> list[Record]:
    """Return the records of a folder, by arm and seed."""
    return sorted(json_lines.read(folder / ROWS_FILE, dict), key=_key)


def by_arm(folder: Path) -> list[dict[str, str]]:
    """Return a table row for each arm. A cell lists the seeds' values in order, or gives one if they are all equal."""
    arms: dict[str, dict[str, list[str]]] = {}
    for record in load(folder):
        for column, value in record["row"].items():
            arms.setdefault(record["row"]["Agent"], {}).setdefault(column, []).append(str(value))
    return [
        {column: "; ".join(values) if len(set(values)) > 1 else values[0] for column, values in arm.items()}
        for arm in arms.values()
    ]


def measure(folder: Path, arm: str, seed: int, function: Callable[[str, int], dict[str, Any]]) -> None:
    """Save the row that ``function(arm, seed)`` returns, unless it has been saved before.

    The row's entries ``"settings"``, ``"tiles"`` and ``"curve"`` are saved beside it, and are no columns.
    """
    row = next((record["row"] for record in load(folder) if _key(record) == (arm, seed)), None)
    if row is None:
        th.set_num_threads(1)
        measured_with, start = provenance(), time.process_time()
        row = {"Agent": arm, "Seed": seed} | function(arm, seed) | {"CPU s": round(time.process_time() - start)}
        beside = {name: row.pop(name) for name in ("settings", "tiles", "curve") if name in row}
        json_lines.put(folder / ROWS_FILE, {"row": row, **measured_with, **beside}, _key)
    print(row, flush=True)


def _key(record: Record) -> tuple[str, int]:
    return record["row"]["Agent"], record["row"]["Seed"]


def main(description: str | None, name: str, arms: list[str], function: Callable[[str, int], dict[str, Any]]) -> None:
    """Measure the arms and seeds that the command line asks for."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--arms", nargs="+", choices=arms, default=arms)
    parser.add_argument("--seeds", nargs="+", type=int, default=[FIRST_SEED])
    parser.add_argument("--out", type=Path, default=RESULTS / name)
    options = parser.parse_args()
    for seed in options.seeds:
        for arm in options.arms:
            measure(options.out, arm, seed, function)
