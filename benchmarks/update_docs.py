"""Write the tables of ``benchmarks/results/`` into the README and ``docs/benchmarks.md``, and draw their plots.

A table goes between the lines ``<!-- results: NAME -->`` and ``<!-- end of results -->``. The name is that of a folder
of results, or one of ``SUMMARIES``.
"""

import re
from functools import partial
from pathlib import Path

import rows
import scoreboard_tables
import summaries
import visits

from sb3_pcmlp.compare.groups import by_env
from sb3_pcmlp.compare.plots import env_figure
from sb3_pcmlp.compare.results import load_all
from sb3_pcmlp.compare.table import env_tables, measured_with, table

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results"
PAGES = [ROOT / "README.md", ROOT / "docs" / "benchmarks.md"]
PICTURES = ROOT / "docs" / "img"
_START = re.compile(r"<!-- results: (\S+) -->")
_END = "<!-- end of results -->"


def _script_table(folder: Path) -> str:
    """What ``rows.measure`` saved in a folder, if anything: a table for each set of columns."""
    tables: dict[tuple[str, ...], list[dict[str, str]]] = {}
    for cells in rows.by_arm(folder):
        tables.setdefault(tuple(cells), []).append(cells)
    return "\n\n".join(map(table, tables.values()))


def _machine(results: Path) -> str:
    folders = [path for path in results.iterdir() if path.is_dir()]
    records = [record for folder in folders for record in [*map(vars, load_all(folder)), *rows.load(folder)]]
    return measured_with([record | {"commit": "in each run's record"} for record in records])


SUMMARIES = {
    "headline": scoreboard_tables.headline,
    "scoreboard": scoreboard_tables.by_seed,
    "records": partial(scoreboard_tables.records, "records"),
    "hard-records": partial(scoreboard_tables.records, "hard"),
    "locomotion": scoreboard_tables.locomotion,
    "steps": summaries.steps_to_solve,
    "bonus": summaries.bonuses,
    "model-based": summaries.model_based,
    "untouched": summaries.untouched,
    "rules": summaries.against_rules,
    "race": summaries.cpu_to_target,
    "calls": summaries.calls,
    "machine": _machine,
}


def with_tables(page: str, results: Path) -> str:
    """Return a page with the current tables in its marked blocks.

    :param page: Markdown text.
    :param results: Holds a folder for each suite.
    """
    before, *blocks = _START.split(page)
    pieces = [before]
    for name, block in zip(blocks[::2], blocks[1::2], strict=True):
        _, end, after = block.partition(_END)
        if not end:
            raise ValueError(f"The block of {name} does not end. Add the line {_END}")
        folder = results / name
        tables = SUMMARIES[name](results) if name in SUMMARIES else _script_table(folder) or env_tables(folder)
        if not tables:
            raise ValueError(f"{folder} holds no result. Run benchmarks/suites/{name}.yml first.")
        pieces.append(f"<!-- results: {name} -->\n\n{tables}\n\n{_END}{after}")
    return "".join(pieces)


if __name__ == "__main__":
    try:
        texts = [with_tables(page.read_text(encoding="utf-8"), RESULTS) for page in PAGES]
    except (ValueError, OSError) as error:
        raise SystemExit(error) from error
    for page, text in zip(PAGES, texts, strict=True):
        page.write_text(text, encoding="utf-8")
    scoreboard_tables.by_steps(RESULTS).savefig(PICTURES / "headline.png", dpi=100)
    scoreboard_tables.by_cpu(RESULTS).savefig(PICTURES / "race.png", dpi=100)
    scoreboard_tables.by_bonus(RESULTS).savefig(PICTURES / "bonus.png", dpi=100)
    visits.figure(RESULTS).savefig(PICTURES / "mazes.png", dpi=80)
    (planners,) = by_env(load_all(RESULTS / "planners")).items()
    env_figure(*planners).savefig(PICTURES / "planners.png", dpi=80)
