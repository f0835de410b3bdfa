"""Results that are not returns, which the benchmark command cannot measure: one JSON file for each row of a table."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch as th

from sb3_pcmlp.compare.provenance import provenance

RESULTS = Path(__file__).resolve().parent / "results"
FIRST_SEED = 100


def measure(folder: Path, arm: str, seed: int, function: Callable[[str, int], dict[str, Any]]) -> None:
    """Save the row that ``function(arm, seed)`` returns, unless it has been saved before."""
    path = folder / f"{arm}-seed{seed}.json"
    if not path.exists():
        th.set_num_threads(1)
        measured_with, start = provenance(), time.process_time()
        row = {"Agent": arm, "Seed": seed} | function(arm, seed) | {"CPU s": round(time.process_time() - start)}
        folder.mkdir(parents=True, exist_ok=True)
        scratch = path.with_suffix(".tmp")
        scratch.write_text(json.dumps({"row": row, **measured_with}, indent=1) + "\n")
        scratch.replace(path)
    print(json.loads(path.read_text())["row"], flush=True)


def arguments(description: str | None, name: str, arms: list[str], n_seeds: int) -> argparse.Namespace:
    """The command line that these scripts share."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--arms", nargs="+", choices=arms, default=arms)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(FIRST_SEED, FIRST_SEED + n_seeds))
    parser.add_argument("--out", type=Path, default=RESULTS / name)
    return parser.parse_args()
