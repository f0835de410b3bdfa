"""JSON Lines files that several processes may add to, and that a kill leaves whole."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from sb3_pcmlp.core.files import save_atomically

Record = dict[str, Any]
T = TypeVar("T")


def read(path: Path, parse: Callable[[Record], T]) -> list[T]:
    """Return what ``parse`` makes of each line. A file that does not exist has none."""
    parsed = []
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
        try:
            if line.strip():
                parsed.append(parse(dict(json.loads(line))))
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
            raise ValueError(f"Cannot read line {number} of {path} ({error!r}). Delete it to run it again.") from error
        except ValueError as error:
            raise ValueError(f"Cannot read line {number} of {path}: {error}") from error
    return parsed


def put(path: Path, record: Record, key: Callable[[Record], Any]) -> None:
    """Add a record, in place of any with the same key. Lines are sorted by key, so that a diff shows what changed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        records = dict(read(path, lambda old: (key(old), old))) | {key(record): record}
        text = "".join(json.dumps(records[name], separators=(",", ":")) + "\n" for name in sorted(records))
        save_atomically(path, None, lambda file: file.write(text.encode()))
