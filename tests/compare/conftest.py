import os
import sys
from pathlib import Path

import pytest

import tests.zoo.unpatched  # noqa: F401
from sb3_pcmlp.__main__ import main


@pytest.fixture
def benchmark_command(tmp_path, monkeypatch):
    """Calls the command in an empty folder, with this process as the caller, and returns its exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def call(*args):
        monkeypatch.setattr(sys, "argv", ["sb3-pcmlp", "benchmark", *map(str, args)])
        try:
            main()
        except SystemExit as stop:
            return stop.code
        return 0

    return call
