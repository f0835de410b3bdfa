"""The README's code, the manual's and the examples run, and the reference pages are complete."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.logger import KVWriter, Logger

from sb3_pcmlp import MBPO, PCMLP
from sb3_pcmlp.core import checks
from sb3_pcmlp.core.features import FEATURE_MAPS
from sb3_pcmlp.planners import PLANNERS
from sb3_pcmlp.planners.shooting.shooter import Shooter
from sb3_pcmlp.sb3 import arguments
from sb3_pcmlp.world_model.dynamics import DYNAMICS
from tests.envs import VARIANTS, Reach, tiny

ROOT = Path(__file__).parents[1]


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


@pytest.fixture
def quick(monkeypatch, tmp_path):
    """Runs code in an empty folder, with little training. Learning itself is tested elsewhere."""
    monkeypatch.chdir(tmp_path)
    learn = PCMLP.learn
    monkeypatch.setattr(PCMLP, "learn", lambda self, n=60, *args, **kwargs: learn(self, min(n, 60), *args, **kwargs))
    evaluate = EvalCallback.__init__
    monkeypatch.setattr(
        EvalCallback, "__init__", lambda self, env, **kwargs: evaluate(self, env, **kwargs | {"eval_freq": 60})
    )
    learn_mbpo = MBPO.learn
    monkeypatch.setattr(MBPO, "learn", lambda self, n: learn_mbpo(self, min(n, 60)))
    monkeypatch.setitem(PCMLP.__init__.__kwdefaults__, "gradient_steps", 5)
    for planner in (PLANNERS["trpo"], PLANNERS["trpo-slope"]):
        monkeypatch.setitem(planner.__init__.__kwdefaults__, "n_updates", 1)
        monkeypatch.setitem(planner.__init__.__kwdefaults__, "n_envs", 16)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        *(
            f"docs/{name}.md"
            for name in (
                "from-sac-or-ppo",
                "own-env",
                "images",
                "masks",
                "rig",
                "plant",
                "verdict",
                "troubleshooting",
                "saving",
                "using-the-model",
                "method",
                "baselines",
            )
        ),
    ],
)
@pytest.mark.slow
def test_the_code_on_a_page_runs(name, quick):
    blocks = re.findall(r"```python\n(.*?)```", page(name), re.DOTALL)
    namespace = {}
    exec("\n".join(blocks), namespace)
    assert namespace["model"].num_timesteps > 0 or namespace["model"]._n_updates > 0


@pytest.mark.parametrize(
    ("name", "printed", "written"),
    [
        ("demo", "Mean return after 60 real steps", "demo.png"),
        ("own_env", "Uncertainty", "lift.zip"),
        ("reward_free", "Target 0.3", None),
        ("mujoco_pendulum", "Mean return", "diagnostics.png"),
    ],
)
@pytest.mark.slow
def test_an_example_runs(name, printed, written, quick, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "60"])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out
    assert written is None or Path(written).stat().st_size > 1000


@pytest.mark.slow
def test_the_rig_example_goes_on_acting_while_another_process_trains(tmp_path):
    printed = subprocess.check_output([sys.executable, ROOT / "examples" / "rig.py", "20"], cwd=tmp_path, text=True)
    first, second = map(int, re.findall(r"takes over at step (\d+)", printed))
    assert 1 < first < second - 1 and "with the exported controller" in printed


def test_every_parameter_is_documented_with_its_default():
    text = page("docs/parameters.md")
    for algorithm, name in ((PCMLP, "parameters"), (MBPO, "baselines")):
        first_cells = " ".join(re.findall(r"^\| (`.*?) \|", page(f"docs/{name}.md"), re.MULTILINE))
        assert set(arguments.public_arguments(algorithm)) <= set(re.findall(r"`(\w+)`", first_cells))
    parts = DYNAMICS | FEATURE_MAPS | PLANNERS
    tables = re.findall(r'^\| \[`"([\w-]+)"`\].*\n.*\n((?:\|.*\n)+)', text, re.MULTILINE)
    assert len(tables) == 4
    for part, rows in tables:
        for name, default in re.findall(r"^\| `(\w+)` \| ([^|]*)\|", rows, re.MULTILINE):
            assert default.startswith(repr(checks.defaults(parts[part])[name]) + " ")
    described = "".join(cls.__doc__ or "" for part in parts.values() for cls in part.__mro__[:-2])
    described += Shooter.__doc__
    assert not [name for part in parts.values() for name in checks.defaults(part) if f":param {name}:" not in described]


def test_the_settings_documented_defaults_are_those_in_force():
    for algorithm, name in ((PCMLP, "parameters"), (MBPO, "baselines")):
        rows = re.findall(r"^\| `(\w+)` \| ([\d,.]+) \|", page(f"docs/{name}.md").split("## `dyn")[0], re.MULTILINE)
        documented = {key: float(value.replace(",", "")) for key, value in reversed(rows)}
        defaults = algorithm("MlpPolicy", "Pendulum-v1", device="cpu").settings
        documented = {key: value for key, value in documented.items() if key in defaults}
        assert len(documented) > 5 and documented == {key: defaults[key] for key in documented}


@pytest.mark.slow
def test_the_documented_metrics_are_logged():
    class Keys(KVWriter):
        def write(self, values, excluded, step=0):
            logged.update(values)

    logged = set()
    for variant in ("trpo", "trpo-slope"):
        functions = {
            "reward_fn": lambda o, a, n: n["achieved_goal"][:, 0],
            "constraint_fn": lambda o, a, n: a[:, 0] > 9,
            **({"fallback_policy": lambda o: 0 * o["observation"], "max_deviation": 2} if variant == "trpo" else {}),
        }
        agent = tiny(Reach(), bonus_coef=15, **functions | VARIANTS[variant])
        agent.set_logger(Logger(None, [Keys()]))
        agent.learn(100)
    first_cells = re.findall(r"^\| (`.*?) \|", page("docs/metrics.md"), re.MULTILINE)
    names = [name for cell in first_cells for name in re.findall(r"`(.*?)`", cell)]
    assert set(names) <= logged


@pytest.mark.parametrize("path", [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")], ids=lambda path: path.name)
def test_links_lead_to_files_and_their_headings(path):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text(encoding="utf-8")):
        file = path.parent / target if target else path
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
