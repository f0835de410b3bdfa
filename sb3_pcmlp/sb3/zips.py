"""Writing a saved agent compactly, and checking it before it is loaded."""

import base64
import contextlib
import io
import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stable_baselines3.common.save_util import open_path

from sb3_pcmlp.core.files import Location
from sb3_pcmlp.core.pickling import load_data

_SIGNS_OF_DAMAGE = zipfile.BadZipFile, zlib.error, KeyError, ValueError, TypeError, EOFError, OSError, RuntimeError


@contextmanager
def _opened(path: Location) -> Iterator[Any]:
    file = open_path(path, "r", suffix="zip")
    position = file.tell()
    try:
        yield file
    finally:
        if file is path:
            file.seek(position)
        else:
            file.close()


def read_attributes(path: Location) -> dict[str, Any]:
    """The zip's attributes as JSON, with nothing unpickled. Refuses a damaged file."""
    with _opened(path) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if damaged := archive.testzip():
                    raise zipfile.BadZipFile(f"bad checksum in {damaged}")
                return dict(json.loads(archive.read("data")))
        except _SIGNS_OF_DAMAGE as error:
            raise ValueError(f"{path} is damaged or not a saved agent ({error}). Load another copy of it.") from error


def read_plain(path: Location) -> dict[str, Any]:
    """The zip's attributes, without any whose unpickling would run code."""
    plain = {}
    for name, value in read_attributes(path).items():
        with contextlib.suppress(Exception):
            is_pickled = isinstance(value, dict) and ":serialized:" in value
            plain[name] = load_data(io.BytesIO(base64.b64decode(value[":serialized:"]))) if is_pickled else value
    return plain


def compress(source: Any, target: Any, replaced: dict[str, str] | None = None) -> None:
    """Copy a zip, deflated: categories and unused rows are mostly zeros."""
    with zipfile.ZipFile(source) as stored, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as out:
        for name in stored.namelist():
            out.writestr(name, (replaced or {}).get(name) or stored.read(name))


def read_checked(path: Location, algorithm: str, newest_version: int) -> dict[str, Any]:
    """
    :func:`read_attributes`, which also refuses a file that is not ours to read.

    :param algorithm: What the saved ``format_name`` must be
    :param newest_version: The highest ``format_version`` that this release can read
    """
    data = read_attributes(path)
    version = data.get("format_version")
    if not isinstance(version, int) or data.get("format_name") != algorithm:
        raise ValueError(f"{path} was not saved by {algorithm}. Load it with the class that saved it.")
    if version > newest_version:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to version {newest_version}. "
            "Upgrade sb3_pcmlp to load it."
        )
    return data
