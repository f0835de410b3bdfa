"""The scripts that turn the committed results into the docs' tables."""

import importlib
import re
from dataclasses import replace
from pathlib import Path

import pytest

from sb3_pcmlp.compare import results
from sb3_pcmlp.compare.suite import expand
from sb3_pcmlp.compare.table import env_tables
from sb3_pcmlp.presets.yaml_file import read_yaml
from tests.compare.samples import make_result

ROOT = Path(__file__).parents[2]
BENCHMARKS = ROOT / "benchmarks"


@pytest.fixture
def with_tables(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("update_docs").with_tables


def block(name, content="stale\n"):
    return f"Before\n<!-- results: {name} -->\n{content}<!-- end of results -->\nAfter\n"


def test_only_the_marked_blocks_of_the_docs_are_rewritten(with_tables, tmp_path):
    results.save(tmp_path / "toy", make_result([1]))
    updated = with_tables(block("toy"), tmp_path)
    assert updated == block("toy", f"\n{env_tables(tmp_path / 'toy')}\n\n")
    assert with_tables(updated, tmp_path) == updated
    with pytest.raises(ValueError, match="does not end"):
        with_tables("<!-- results: toy -->\nProse\n" + block("toy"), tmp_path)
    with pytest.raises(ValueError, match="holds no result"):
        with_tables(block("typo"), tmp_path)


@pytest.mark.parametrize(
    ("ours", "sac", "cells"),
    [
        ([9, 9], [0, 9, 9], "100 (1/1) | SAC 200 (1/1) | 2.0"),
        # SAC might have been solved just after its shorter budget, so it stays ahead of PPO.
        ([9, 9], [0, 0], "100 (1/1) | SAC ≥200 (0/1) | ≥2.0"),
        ([9, 9], [0, 0, 0, 0], "100 (1/1) | PPO 300 (1/1) | 3.0"),
        ([0, 0, 0, 0], [9, 9], "≥400 (0/1) | SAC 100 (1/1) | ≤0.2"),
        ([0, 0], [0, 0], "≥200 (0/1) | SAC ≥200 (0/1) | unknown"),
    ],
)
def test_the_table_of_steps_takes_the_strongest_baseline(ours, sac, cells, with_tables, tmp_path):
    for label, returns in {"pcmlp": ours, "sac": sac, "ppo": [0, 0, 9, 9]}.items():
        results.save(tmp_path / "classic", make_result(returns, label=label))
    assert f"| Toy | {cells} |\n" in with_tables(block("steps"), tmp_path)


def test_a_scripts_rows_are_measured_once(with_tables, tmp_path):
    rows, folder = importlib.import_module("rows"), tmp_path / "toy"
    cells = iter([4, 3])
    for arm in ("new", "old", "new"):
        rows.measure(folder, arm, 1, lambda *_: {"Cells": next(cells), "settings": {"gamma": 0.9}})
    assert rows.load(folder)[0]["settings"] == {"gamma": 0.9}
    assert re.findall(r"\| (\w+) \| 1 \| (\d) ", with_tables(block("toy"), tmp_path)) == [("new", "4"), ("old", "3")]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["README.md", "docs/benchmarks.md"])
def test_a_page_shows_the_committed_results(with_tables, name):
    page = (ROOT / name).read_text(encoding="utf-8")
    assert "<!-- results: " in page
    assert with_tables(page, BENCHMARKS / "results") == page


@pytest.mark.slow
@pytest.mark.parametrize("suite", sorted((BENCHMARKS / "suites").glob("*.yml")), ids=lambda path: path.stem)
def test_a_suite_has_all_of_its_runs_committed(suite):
    """No seed is left out, and none stems from other settings. The code may have changed: each names its commit."""
    committed = [result.run for result in results.load_all(BENCHMARKS / "results" / suite.stem)]
    assert as_asked(committed) == as_asked(expand(read_yaml(suite), {})) != []


def as_asked(runs):
    return [replace(run, source="") for run in sorted(runs, key=str)]


def test_arms_with_other_columns_get_a_table_of_their_own(with_tables, tmp_path):
    rows = importlib.import_module("rows")
    for arm, column in [("a", "Error"), ("b", "Return"), ("c", "Error")]:
        rows.measure(tmp_path / "toy", arm, 1, lambda *_, column=column: {column: 3})
    cells = re.findall(r"^\| (\w+) \| \w+ \| (\w+) ", with_tables(block("toy"), tmp_path), re.MULTILINE)
    assert cells == [("Agent", "Error"), ("a", "3"), ("c", "3"), ("Agent", "Return"), ("b", "3")]


@pytest.mark.parametrize(
    ("ours", "cells"),
    [
        ([10, 20, -5], "10; 20; >5.0 | 80; >40 |  | >50 |  |  | 0.25"),
        ([10, -20, -30], "10; >20; >30 | 80; >40 |  | >50 |  |  | >0.25"),
    ],
)
def test_in_the_race_a_run_that_has_not_passed_ranks_last(ours, cells, with_tables, tmp_path):
    """A negative time stands for a run that ends there, below the target."""
    for seed, seconds in enumerate(ours):
        result = make_result([2500 * (seconds > 0)], seed=seed, env_label="Hopper", label="pcmlp")
        result.curve[0] = result.curve[0]._replace(cpu_seconds=abs(seconds))
        results.save(tmp_path / "headline", result)
    for peer, times in {"ppo": [80, -40], "sac": [-50]}.items():
        for seed, seconds in enumerate(times):
            row = {"curve": [(1, 2499), (abs(seconds), 2500 * (seconds > 0))]}
            importlib.import_module("rows").measure(tmp_path / "race", f"Hopper/{peer}", seed, lambda *_, row=row: row)
    assert f"| Hopper | {cells} |" in with_tables(block("race"), tmp_path)
