"""Writing the tables and plots of a folder of results, without destroying any file of the user's."""

import hashlib
import io
import itertools
from collections.abc import Iterable
from pathlib import Path

from sb3_pcmlp.compare.fingerprint import fingerprint
from sb3_pcmlp.compare.groups import by_env
from sb3_pcmlp.compare.markdown_text import list_item
from sb3_pcmlp.compare.plots import env_figure
from sb3_pcmlp.compare.results import file_name, load_all
from sb3_pcmlp.compare.table import markdown
from sb3_pcmlp.core.files import save_atomically

#: Holds a hash of each file as it was written here.
_WRITTEN = ".written"


def write_report(folder: Path) -> str:
    """Write ``results.md``, and ``<env>.png`` for each env. Return the former's text."""
    results, text = load_all(folder), markdown(folder)
    stale = {
        f"{result.run.label} on {result.run.env_label}, of commit {result.commit or 'unknown'}"
        for result in results
        if result.fingerprint is None or result.fingerprint != fingerprint(result.run)
    }
    if stale:
        heading = "**Not current.** The env, the code or a library may have changed since these runs:"
        text = "\n".join([text, heading, "", *map(list_item, sorted(stale)), ""])
    contents = {"results.md": text.encode()}
    for env_label, groups in by_env(results).items():
        env_figure(env_label, groups).savefig(picture := io.BytesIO(), dpi=80, format="png")
        contents[f"{file_name(env_label)}.png"] = picture.getvalue()
    ours = (folder / _WRITTEN).read_text().split() if (folder / _WRITTEN).exists() else []
    for name, content in contents.items():
        if (path := folder / name).exists() and _hash(path.read_bytes()) not in [*ours, _hash(content)]:
            others = (path.with_stem(f"{path.stem}.{number}") for number in itertools.count(1))
            print(f"{path} is not as this command left it, and is kept as {path.rename(_first_free(others))}")
        save_atomically(path, None, lambda file, content=content: file.write(content))  # type: ignore[misc]
    (folder / _WRITTEN).write_text("".join(f"{_hash(content)}\n" for content in contents.values()))
    return text


def _first_free(paths: Iterable[Path]) -> Path:
    return next(path for path in paths if not path.exists())


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
