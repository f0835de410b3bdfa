"""The README's code, the manual's and the examples run, and the reference pages are complete."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from stable_baselines3.common.logger import KVWriter, Logger

from sb3_pcmlp import MBPO, PCMLP, arguments, checks
from sb3_pcmlp.dynamics import DYNAMICS
from sb3_pcmlp.features import FEATURE_MAPS
from sb3_pcmlp.planners import PLANNERS
from tests.envs import Slider, tiny

ROOT = Path(__file__).parents[1]


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


@pytest.fixture
def quick(monkeypatch, tmp_path):
    """Runs code in an empty folder, with little training. Learning itself is tested elsewhere."""
    monkeypatch.chdir(tmp_path)
    learn = PCMLP.learn
    monkeypatch.setattr(PCMLP, "learn", lambda self, n=60, *args, **kwargs: learn(self, min(n, 60), *args, **kwargs))
    learn_mbpo = MBPO.learn
    monkeypatch.setattr(MBPO, "learn", lambda self, n: learn_mbpo(self, min(n, 60)))
    monkeypatch.setitem(PCMLP.__init__.__kwdefaults__, "gradient_steps", 5)
    monkeypatch.setitem(PLANNERS["trpo"].__init__.__kwdefaults__, "n_updates", 1)
    monkeypatch.setitem(PLANNERS["trpo"].__init__.__kwdefaults__, "n_envs", 16)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    ["README.md", *(f"docs/{name}.md" for name in ("own-env", "saving", "using-the-model", "method", "baselines"))],
)
def test_the_code_on_a_page_runs(name, quick):
    blocks = re.findall(r"```python\n(.*?)```", page(name), re.DOTALL)
    namespace = {}
    exec("\n".join(blocks), namespace)
    assert namespace["model"].num_timesteps > 0


@pytest.mark.parametrize(
    ("name", "printed", "written"),
    [
        ("demo", "Mean return after 60 real steps", "demo.png"),
        ("own_env", "Uncertainty", "lift.zip"),
        ("reward_free", "Target 0.3", None),
        ("mujoco_pendulum", "Mean return", "diagnostics.png"),
    ],
)
def test_an_example_runs(name, printed, written, quick, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "60"])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out
    assert written is None or Path(written).stat().st_size > 1000


def test_every_parameter_is_documented_with_its_default():
    text = page("docs/parameters.md")
    for name in arguments.public_arguments(PCMLP):
        assert f"`{name}`" in text
    for name in arguments.public_arguments(MBPO):
        assert f"`{name}`" in page("docs/baselines.md")
    for part in (DYNAMICS | FEATURE_MAPS | PLANNERS).values():
        for name, default in checks.defaults(part).items():
            rows = re.findall(rf"^\| `{name}` \|([^|]*)\|", text, re.MULTILINE)
            assert any(repr(default).replace("'", '"') in row for row in rows), (part, name, default)


def test_every_logged_metric_is_documented():
    class Keys(KVWriter):
        def write(self, values, excluded, step=0):
            logged.update(values)

    logged, agent = set(), tiny(Slider())
    agent.set_logger(Logger(None, [Keys()]))
    agent.learn(40)
    assert len(logged) > 25
    assert [key for key in logged if f"{key.split('/')[1]}`" not in page("docs/metrics.md")] == []


@pytest.mark.parametrize("path", [ROOT / "README.md", *(ROOT / "docs").glob("*.md")], ids=lambda path: path.name)
def test_links_lead_to_files(path):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", path.read_text(encoding="utf-8"))
    assert [target for target in targets if not (path.parent / target).exists()] == []
