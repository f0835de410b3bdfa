"""Write the tables of ``benchmarks/results/`` into the README and ``docs/benchmarks.md``, and draw their plot.

A table goes between the lines ``<!-- results: NAME -->`` and ``<!-- end of results -->``. The name is that of a folder
of results, or one of ``SUMMARIES``.
"""

import json
import re
from pathlib import Path

import summaries

from sb3_pcmlp.compare.table import env_tables, measured_with, table

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results"
PAGES = [ROOT / "README.md", ROOT / "docs" / "benchmarks.md"]
PLOT = ROOT / "docs" / "img" / "headline.png"
_START = re.compile(r"<!-- results: (\S+) -->")
_END = "<!-- end of results -->"


def _read(folder: Path, pattern: str) -> list[dict]:
    return [json.loads(path.read_text()) for path in sorted(folder.glob(pattern))]


def _script_table(folder: Path) -> str:
    """The table of the files that ``rows.measure`` wrote in a folder, if there are any."""
    rows = [{column: str(value) for column, value in file["row"].items()} for file in _read(folder, "*-seed*.json")]
    return table(rows) if rows else ""


SUMMARIES = {
    "headline": summaries.headline,
    "locomotion": summaries.locomotion,
    "machine": lambda results: measured_with(_read(results, "**/*seed*.json")),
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
    summaries.headline_figure(RESULTS).savefig(PLOT, dpi=100)
    listed = set(_START.findall("".join(texts)))
    for unlisted in sorted({path.parents[2].name for path in RESULTS.glob("*/*/*/seed*")} - listed):
        print(f"No page has a block for the results of {unlisted}.")
