"""Writing the tables and plots of a folder of results, without destroying any file of the user's."""

import hashlib
import io
import itertools
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from sb3_pcmlp.compare import formats
from sb3_pcmlp.compare.aggregates import normalised_scores
from sb3_pcmlp.compare.fingerprint import fingerprint
from sb3_pcmlp.compare.groups import by_env
from sb3_pcmlp.compare.markdown_text import list_item
from sb3_pcmlp.compare.plots import env_figure, profile_figure
from sb3_pcmlp.compare.results import Result, file_name, load_all
from sb3_pcmlp.compare.table import across_envs, group_row, markdown
from sb3_pcmlp.core.files import save_atomically

#: Holds a hash of each file as it was written here.
_WRITTEN = ".written"
# No env's file has a dot in its name.
_PROFILES = "all.profiles"


def write_report(folder: Path) -> str:
    """Write ``results.md`` and the files that go with it. Return its text."""
    results, text = load_all(folder), markdown(folder)
    old = [result for result in results if result.fingerprint is None or result.fingerprint != fingerprint(result.run)]
    if stale := {f"{r.run.label} on {r.run.env_label}, of commit {r.commit or 'unknown'}" for r in old}:
        heading = "**Not current.** The env, the code or a library may have changed since these runs:"
        text = "\n".join([text, heading, "", *map(list_item, sorted(stale)), ""])
    contents = {"results.md": text.encode()} | _other_files([_marked(r) if r in old else r for r in results])
    ours = (folder / _WRITTEN).read_text().split() if (folder / _WRITTEN).exists() else []
    if _PROFILES not in {name.rpartition(".")[0] for name in contents}:
        for path in (path for path in folder.glob(f"{_PROFILES}.*") if _hash(path.read_bytes()) in ours):
            path.unlink()
    for name, content in contents.items():
        if (path := folder / name).exists() and _hash(path.read_bytes()) not in [*ours, _hash(content)]:
            others = (path.with_stem(f"{path.stem}.{number}") for number in itertools.count(1))
            print(f"{path} is not as this command left it, and is kept as {path.rename(_first_free(others))}")
        save_atomically(path, None, lambda file, content=content: file.write(content))  # type: ignore[misc]
    (folder / _WRITTEN).write_text("".join(f"{_hash(content)}\n" for content in contents.values()))
    return text


def _marked(result: Result) -> Result:
    """Say "not current" in the label, since tables, plots and arrays have no place for a note."""
    return replace(result, run=replace(result.run, label=f"{result.run.label} (not current)"))


def _other_files(results: list[Result]) -> dict[str, bytes]:
    envs, scores = by_env(results), normalised_scores(results)[1]
    tables = {label: [group_row(group) for group in groups] for label, groups in envs.items()} | across_envs(results)
    contents = {"results.tex": formats.latex(tables).encode(), "curves.csv": formats.tidy_csv(results).encode()}
    contents["scores.npz"] = formats.npz(scores)
    figures = {file_name(label): env_figure(label, groups) for label, groups in envs.items()}
    figures |= {_PROFILES: profile_figure(scores)} if len(envs) > 1 and scores else {}
    for (name, figure), kind in itertools.product(figures.items(), ("png", "pdf")):
        figure.savefig(
            picture := io.BytesIO(), dpi=80, format=kind, metadata={"CreationDate": None} if kind == "pdf" else None
        )
        contents[f"{name}.{kind}"] = picture.getvalue()
    return contents


def _first_free(paths: Iterable[Path]) -> Path:
    return next(path for path in paths if not path.exists())


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
