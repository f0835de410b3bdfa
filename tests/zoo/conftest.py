import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

import tests.zoo.unpatched  # noqa: F401

ROOT = Path(__file__).parents[2]
# The dependencies, and the tools that build the wheel, are those of the environment that runs the tests.
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check", "-q"]


def copy_source(destination):
    shutil.copytree(ROOT / "sb3_pcmlp", destination / "sb3_pcmlp", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, destination)


def pip(command, *args):
    subprocess.run([sys.executable, "-m", "pip", command, *OFFLINE, *map(str, args)], check=True)


def run_installed(site, cwd, *args):
    """Run Python in ``cwd``, with the copy of the package in ``site``, and return what it printed."""
    environ = os.environ | {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1", "SDL_AUDIODRIVER": "dummy"}
    done = subprocess.run([sys.executable, *map(str, args)], cwd=cwd, env=environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """One folder for all of pytest-xdist's workers."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def wheel_site(shared_folder):
    """Where a wheel built from the checkout is installed."""
    folder = shared_folder / "wheel"
    with FileLock(shared_folder / "wheel.lock"):
        if not folder.exists():
            copy_source(folder / "source")
            pip("wheel", "--wheel-dir", folder, folder / "source")
            pip("install", "--target", folder / "site", *folder.glob("*.whl"))
    assert (folder / "site" / "sb3_pcmlp").is_dir()
    return folder / "site"
