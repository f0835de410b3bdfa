"""Write the tables of ``benchmarks/results/`` into ``docs/benchmarks.md``.

The tables of a suite go between the lines ``<!-- results: SUITE -->`` and ``<!-- end of results -->``.
"""

import json
import re
from pathlib import Path

from sb3_pcmlp.compare.table import markdown, measured_with, table

RESULTS = Path(__file__).resolve().parent / "results"
PAGE = RESULTS.parents[1] / "docs" / "benchmarks.md"
_START = re.compile(r"<!-- results: (\S+) -->")
_END = "<!-- end of results -->"


def rows_markdown(folder: Path) -> str:
    """Return the table of the files that ``rows.measure`` wrote in a folder, if there are any."""
    files = [json.loads(path.read_text()) for path in sorted(folder.glob("*-seed*.json"))]
    rows = [{column: str(value) for column, value in file["row"].items()} for file in files]
    return f"{table(rows)}\n\n{measured_with(files)}\n" if files else ""


def with_tables(page: str, results: Path) -> str:
    """Return a page with the current tables in its marked blocks.

    :param page: Markdown text.
    :param results: Holds a folder for each suite.
    """
    before, *blocks = _START.split(page)
    pieces = [before]
    for suite, block in zip(blocks[::2], blocks[1::2], strict=True):
        _, end, after = block.partition(_END)
        if not end:
            raise ValueError(f"The block of {suite} does not end. Add the line {_END}")
        tables = rows_markdown(results / suite) or markdown(results / suite)
        if not tables.strip():
            raise ValueError(f"{results / suite} holds no result. Run benchmarks/suites/{suite}.yml first.")
        pieces.append(f"<!-- results: {suite} -->\n\n{tables}\n{_END}{after}")
    return "".join(pieces)


if __name__ == "__main__":
    try:
        text = with_tables(PAGE.read_text(encoding="utf-8"), RESULTS)
    except (ValueError, OSError) as error:
        raise SystemExit(error) from error
    PAGE.write_text(text, encoding="utf-8")
    for unlisted in sorted({path.parents[2].name for path in RESULTS.glob("*/*/*/seed*")} - set(_START.findall(text))):
        print(f"{PAGE.name} has no block for the results of {unlisted}.")
