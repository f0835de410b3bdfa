"""Atomic saving."""

import errno
import io
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sb3_pcmlp.core import files
from tests.envs import Slider, tiny


def write(path, content=b"new"):
    files.save_atomically(path, "zip", lambda file: file.write(content))


def test_the_mode_is_kept_and_a_read_only_file_is_refused_by_name(tmp_path):
    target = tmp_path / "agent.zip"
    write(target, b"old")
    target.chmod(0o600)
    write(target)
    assert (target.stat().st_mode & 0o777, target.read_bytes()) == (0o600, b"new")
    target.chmod(0o444)
    with pytest.raises(PermissionError, match=r"read-only.*agent\.zip"):
        write(target, b"newer")
    assert target.read_bytes() == b"new"


def test_a_folder_that_takes_no_file_is_named_by_the_target(tmp_path, monkeypatch):
    def refuse(path, mode):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    # Modes do not bind root, so the refusal is staged.
    monkeypatch.setattr(Path, "open", refuse)
    with pytest.raises(PermissionError) as error:
        write(tmp_path / "agent")
    assert error.value.filename == str(tmp_path / "agent.zip")


def test_the_next_save_removes_what_a_kill_left_but_not_a_save_in_progress(tmp_path):
    program = (
        f"import os, runpy; save = runpy.run_path({files.__file__!r})['save_atomically']; "
        f"save({str(tmp_path / 'killed')!r}, 'zip', lambda file: os._exit(9))"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 9 and len(os.listdir(tmp_path)) == 1
    files.save_atomically(tmp_path / "outer", "zip", lambda file: write(tmp_path / "inner"))
    assert sorted(os.listdir(tmp_path)) == ["inner.zip", "outer.zip"]


@pytest.mark.parametrize("fault", [KeyboardInterrupt, lambda: OSError(errno.ENOSPC, "No space left")])
def test_ctrl_c_or_a_full_disk_at_any_write_is_reported_as_itself(fault):
    class Failing(io.BytesIO):
        n_writes, failing_write = 0, None

        def write(self, data):
            self.n_writes += 1
            if self.n_writes == self.failing_write:
                raise fault()
            return super().write(data)

    agent, whole = tiny(Slider()), Failing()
    agent.save(whole)
    for failing_write in range(1, whole.n_writes, whole.n_writes // 12):
        file = Failing()
        file.failing_write = failing_write
        with pytest.raises(type(fault())):
            agent.save(file)


def test_a_failure_while_saving_after_ctrl_c_is_reported_as_itself(tmp_path):
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with pytest.raises(ZeroDivisionError):
            files.save_atomically(tmp_path / "agent", "zip", lambda file: 1 / 0)
