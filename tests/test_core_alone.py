"""PC-MLP needs none of the special cases."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import sys

# An editable install would find the folder in the checkout.
sys.meta_path = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
import sb3_pcmlp
from stable_baselines3.common.evaluation import evaluate_policy
from tests.envs import Slider, modelling

assert not sb3_pcmlp.pcmlp.EXTENSIONS
options = {"n_updates": 20, "n_envs": 32, "critic_arch": [32, 32]}
agent = modelling(Slider(), planner_kwargs=options, gamma=0.9, gradient_steps=100)
before = evaluate_policy(agent, Slider(), 50, warn=False)[0]
agent.learn(600).save("agent")
agent = sb3_pcmlp.PCMLP.load("agent")
assert before < -7 < evaluate_policy(agent, Slider(), 50, warn=False)[0] and agent.diagnose().errors
"""


@pytest.mark.slow
def test_it_learns_saves_and_reports_with_the_extensions_folder_deleted(tmp_path):
    root, ignored = Path(__file__).parents[1], shutil.ignore_patterns("extensions", "fixtures")
    for name in ("sb3_pcmlp", "tests"):
        shutil.copytree(root / name, tmp_path / name, ignore=ignored)
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, check=True)
