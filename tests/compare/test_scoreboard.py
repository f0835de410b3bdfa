"""Scores against their definition, and the command from end to end."""

import importlib
import subprocess
import sys

import pytest

from sb3_pcmlp.compare import results
from tests.compare.samples import make_result
from tests.compare.test_published import BENCHMARKS

TASKS = {"Toy-v0": {"steps": 400, "scale": [-10, 10], "same_steps": 7}}


@pytest.fixture
def scoreboard(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("scoreboard")


@pytest.mark.parametrize(
    ("returns", "value", "has_collapsed"),
    [
        ([-10, -10, -10, -10, 0, 10], 0.75, False),
        ([10, 10, 10, 10, 10, 0], 0.75, True),
        ([0, 0, 0, 0, 99, 7], 0.925, False),
        ([0, 0, 0, 0, -99, -99], 0, True),
    ],
)
def test_a_score_averages_the_last_third_between_0_and_1(scoreboard, returns, value, has_collapsed):
    score = scoreboard.score(make_result(returns, steps=600), TASKS["Toy-v0"] | {"steps": 600})
    assert (score.value, score.has_collapsed) == (pytest.approx(value), has_collapsed)


def test_the_strongest_peer_is_judged_at_the_tasks_budget_and_not_at_its_own(scoreboard):
    tables = importlib.import_module("scoreboard_tables")
    curves = {"pcmlp": [9] * 4, "ppo": [8, 8, 1, 1, 9, 9], "sac": [0, 0, 2, 4, 0, 0]}
    groups = {label: [make_result(returns, label=label, steps=600)] for label, returns in curves.items()}
    assert tables.strongest_peer(tables.Entry(TASKS["Toy-v0"], groups)) == "SAC 3"
    assert tables.strongest_peer(tables.Entry(TASKS["Toy-v0"], {"pcmlp": groups["pcmlp"]})) == "not run"


def test_variants_are_compared_seed_by_seed_and_a_failed_run_scores_0(scoreboard, tmp_path):
    for name, finals in {"old": [0, 10], "new": [4]}.items():
        for seed, final in enumerate(finals):
            results.save(tmp_path / name, make_result([final] * 4, seed=seed))
    text = scoreboard.report({name: scoreboard.scores(tmp_path / name, TASKS, range(2)) for name in ("old", "new")})
    assert "| new | 0.35 | 4, failed | +0.20, -1.00 |" in text
    assert "| old | 0.750 | 0.500 |" in text and "| new | 0.350 | 0.000 | -0.400 ± 0.600 | 1 of 2 |" in text


def test_the_last_evaluations_median_is_set_against_the_record_and_a_fall_is_counted(scoreboard):
    runs = [make_result([1, 2, 3, 30, 99]), make_result([1, 2, 40, 12])]
    text = scoreboard.against_records({"Toy-v0": runs}, TASKS, 3)
    assert "| Toy-v0 | 400 | 30; 12; 0 | 7 | 10 | 1.20 | 1 |" in text and "| Mean |  |  |  |  | 1.20 |  |" in text


@pytest.mark.slow
@pytest.mark.skipif(not (BENCHMARKS.parent / ".git").exists(), reason="It runs a commit.")
def test_the_command_runs_a_commit_with_settings_once(tmp_path):
    variant = "HEAD {gradient_steps: 1, history: 0, planner_kwargs: {n_updates: 0}}"
    options = "--tasks", "Pendulum", "--seeds", "1", "--out", tmp_path
    command = [sys.executable, BENCHMARKS / "scoreboard.py", variant, *options]
    first = subprocess.check_output(command, text=True)
    (path,) = tmp_path.glob("*/*/results.jsonl")
    (result,), written = results.load_all(path.parent), path.stat().st_mtime_ns
    assert result.settings["gradient_steps"] == 1 and "| Pendulum |" in first
    assert subprocess.check_output(command, text=True) == first and path.stat().st_mtime_ns == written
