"""What a result was measured with: code, libraries and hardware."""

import contextlib
import functools
import json
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch as th

_LIBRARIES = [
    "sb3_pcmlp",
    "stable_baselines3",
    "sb3_contrib",
    "rl_zoo3",
    "torch",
    "numpy",
    "gymnasium",
    "gymnasium_robotics",
    "mujoco",
]


@functools.cache
def library_versions() -> dict[str, str]:
    """Return those of the libraries that are installed."""
    versions = {}
    for library in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions


def provenance() -> dict[str, Any]:
    """Return the commit, the versions and the hardware of this process."""
    versions = {"python": platform.python_version()} | library_versions()
    name = _proc_field("cpuinfo", "model name") or platform.processor() or platform.machine()
    hardware = {
        # Virtual machines give one name to several generations, whose speeds differ by half.
        "cpu": f"{name} ({th.backends.cpu.get_cpu_capability()})",
        "cores": psutil.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "system": f"{platform.system()} {platform.machine()}",
    }
    return {"commit": _commit(), "versions": versions, "hardware": hardware}


def peak_memory_mib() -> int:
    """Return the largest resident size that this process has had."""
    # On Linux, ru_maxrss starts from the size of the parent process.
    if peak := _proc_field("self/status", "VmHWM"):
        return round(int(peak.split()[0]) / 2**10)
    if sys.platform == "win32":
        return round(psutil.Process().memory_info().peak_wset / 2**20)
    import resource

    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))


def _proc_field(file: str, name: str) -> str | None:
    path = Path("/proc", file)
    match = re.search(rf"^{name}\s*:\s*(.+)$", path.read_text(), re.MULTILINE) if path.exists() else None
    return match[1] if match else None


def _commit() -> str | None:
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        # Fails for a copy installed in a virtual environment inside someone else's repository.
        _git("ls-files", "--error-unmatch", "__init__.py")
        return _git("rev-parse", "--short=10", "HEAD") + ("-dirty" if _git("status", "--porcelain", ".") else "")
    with contextlib.suppress(metadata.PackageNotFoundError, KeyError):
        origin = json.loads(metadata.distribution("sb3_pcmlp").read_text("direct_url.json") or "{}")
        return origin["vcs_info"]["commit_id"][:10]
    return None


def _git(*args: str) -> str:
    command = ["git", "--no-optional-locks", *args]
    return subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True, stderr=subprocess.DEVNULL).strip()
