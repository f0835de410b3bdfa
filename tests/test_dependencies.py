"""An install declares all that it imports. Tests run with every extra, so these hide the undeclared packages."""

import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.slow

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
PLAIN = """
import sb3_pcmlp.__main__, sb3_pcmlp.exact, sb3_pcmlp.export, sb3_pcmlp.presets, sb3_pcmlp.tasks
for env in "FrozenLake-v1", "Pendulum-v1":
    sb3_pcmlp.PCMLP("MlpPolicy", env, effort=0.01).learn(50, progress_bar=True).save("agent")
    sb3_pcmlp.PCMLP.load("agent").diagnose()
"""
PROGRAMS = {
    "": PLAIN,
    "plot": "import sb3_pcmlp.plotting, matplotlib.pyplot",
    "zoo": "import sb3_pcmlp.zoo.commands, rl_zoo3.enjoy, rl_zoo3.record_video, rl_zoo3.plots.plot_train",
    "benchmark": "import sb3_pcmlp.compare.cli",
    "onnx": "import sb3_pcmlp.export.onnx_file, onnxscript",
    "pixels": "import sb3_pcmlp.tasks.pixels",
    "robotics": "import sb3_pcmlp.tasks.robotics",
    "dmc": "import sb3_pcmlp.tasks.dmc, gymnasium; gymnasium.make('dmc/cartpole-balance-v0').reset()",
}


def requirements(name, extra):
    if name == "sb3-pcmlp":
        return map(Requirement, PROJECT["optional-dependencies"][extra] if extra else PROJECT["dependencies"])
    listed = map(Requirement, metadata.requires(name) or [])
    return [each for each in listed if each.marker is None or each.marker.evaluate({"extra": extra})]


def absent_modules(extra):
    """The installed modules that pip would not install with this extra."""
    found, waiting = set(), {("sb3-pcmlp", ""), ("sb3-pcmlp", extra)}
    while waiting:
        found.add(pair := waiting.pop())
        for each in requirements(*pair):
            waiting |= {(canonicalize_name(each.name), its) for its in ["", *each.extras]} - found
    names = {name for name, _ in found}
    modules = metadata.packages_distributions().items()
    return [module for module, owners in modules if names.isdisjoint(map(canonicalize_name, owners))]


def run_without(modules, program, folder):
    program = f"import sys\nsys.modules.update(dict.fromkeys({modules}))\n{program}"
    return subprocess.run([sys.executable, "-c", program], cwd=folder, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("extra", PROGRAMS)
def test_an_install_needs_only_what_it_declares(extra, tmp_path):
    result = run_without(absent_modules(extra), PROGRAMS[extra], tmp_path)
    assert result.returncode == 0, result.stderr


def test_a_plain_install_lacks_the_extras(tmp_path):
    assert "ModuleNotFoundError" in run_without(absent_modules(""), "import pandas", tmp_path).stderr
