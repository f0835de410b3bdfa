"""Writing a file so that a failure or a kill leaves the previous one whole."""

import contextlib
import errno
import io
import os
import pickle
import re
import shutil
import socket
import stat
import sys
import time
import uuid
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

Location = str | Path | io.BufferedIOBase
#: What pickling raises for an object that it cannot take. Process locks and handles raise the last two.
PICKLING_ERRORS = pickle.PicklingError, TypeError, ValueError, RuntimeError

_SCRATCH_NAME = re.compile(r"\.sb3_pcmlp-(?P<host>\w+)-(?P<pid>\d+)-\w+\.tmp")
# Whether a process on another machine still lives cannot be asked, but no save takes a day.
_STALE_SECONDS = 24 * 3600


def save_atomically(path: Location, suffix: str | None, write: Callable[[Any], object]) -> None:
    """
    Call ``write(file)`` on a temporary file, which then takes the place and the mode of the target.

    :param suffix: Is added to a path that has none, as in SB3
    """
    if not isinstance(path, str | os.PathLike):
        _write_unmasked(write, path)
        return
    target = Path(path)
    target = (target if target.suffix or not suffix else Path(f"{target}.{suffix}")).resolve()
    try:
        _replace(target, write)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(target)) from error


def _replace(target: Path, write: Callable[[Any], object]) -> None:
    # Replacing a file asks only for the folder's permission.
    if target.exists() and not (os.access(target, os.W_OK) and target.stat().st_mode & stat.S_IWUSR):
        raise PermissionError(errno.EACCES, "The file is read-only. Make it writable, or save under another name")
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_leftovers(target.parent)
    scratch = target.with_name(f".sb3_pcmlp-{_host()}-{os.getpid()}-{uuid.uuid4().hex}.tmp")
    try:
        with scratch.open("wb") as file:
            if target.exists():
                shutil.copymode(target, scratch)
            _write_unmasked(write, file)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file() and (old := _kind(target)) and old != _kind(scratch):
            raise FileExistsError(errno.EEXIST, f"The file holds {old}. Save under another name, or delete it first")
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def _kind(path: Path) -> str | None:
    """A name with a dot gets no suffix, as in SB3. So one such as "run.v1" may be given to two kinds of file."""
    if zipfile.is_zipfile(path):
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return "an agent" if "data" in archive.namelist() else "a policy"
    with path.open("rb") as file:
        return "a replay buffer" if file.read(1) == pickle.PROTO else None


def _write_unmasked(write: Callable[[Any], object], file: Any) -> None:
    """Torch and ``zipfile`` fail to close what Ctrl-C or a full disk has cut short, and their error hides that one."""
    earlier = sys.exception()
    try:
        write(file)
    except Exception as error:
        cause = error.__context__
        while cause is not None and cause is not earlier:
            if isinstance(cause, KeyboardInterrupt | OSError):
                raise cause from None
            cause = cause.__context__
        raise


def _remove_leftovers(folder: Path) -> None:
    """Delete the temporary files of saves that were killed."""
    for path in folder.glob(".sb3_pcmlp-*.tmp"):
        # Another save may get there first, or the file may be another user's.
        with contextlib.suppress(OSError):
            if name := _SCRATCH_NAME.fullmatch(path.name):
                is_dead = name["host"] == _host() and not psutil.pid_exists(int(name["pid"]))
                if is_dead or time.time() - path.stat().st_mtime > _STALE_SECONDS:
                    path.unlink()


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):x}"
