"""Results as LaTeX, CSV and arrays. In each, users' labels stay text."""

import csv
import io
import re
import zipfile

import numpy as np

from sb3_pcmlp.compare.curve import Evaluation
from sb3_pcmlp.compare.results import Result
from sb3_pcmlp.compare.table import Table, columns_of

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "≥": r"$\geq$"},
    # At the start of a row, these would be taken for arguments of the line break.
    **{character: f"{{{character}}}" for character in "[]*"},
}
# A spreadsheet runs a cell that starts with one of these.
_FORMULA = re.compile(r"^(?=\s*[=+@-])")


def latex(tables: dict[str, Table]) -> str:
    """A table for each title. They need the package booktabs."""

    def text(cell: str) -> str:
        return " ".join(cell.split()).translate(str.maketrans(_LATEX))

    lines = []
    for title, rows in tables.items():
        columns = columns_of(rows)
        header, *body = (
            " & ".join(map(text, cells)) + r" \\"
            for cells in [columns, *([row.get(column, "") for column in columns] for row in rows)]
        )
        lines += [r"\begin{table}", rf"\caption{{{text(title)}}}", rf"\begin{{tabular}}{{{'l' * len(columns)}}}"]
        lines += [r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines)


def tidy_csv(results: list[Result]) -> str:
    """A row for each evaluation. A label that a spreadsheet would run gets an apostrophe in front."""
    writer = csv.writer(file := io.StringIO())
    writer.writerow(["env", "algorithm", "seed", *Evaluation._fields])
    for result in results:
        labels = [_FORMULA.sub("'", label) for label in (result.run.env_label, result.run.label)]
        writer.writerows([*labels, result.run.seed, *point] for point in result.curve)
    return file.getvalue()


def npz(arrays: dict[str, np.ndarray]) -> bytes:
    """As ``numpy.savez``, which would take some labels for its own arguments, and would store the time."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for label, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{label}.npy"), "w") as member:
                np.lib.format.write_array(member, array)
    return file.getvalue()
