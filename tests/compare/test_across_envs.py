"""Figures across envs, against worked examples, and the files that hold them."""

import csv
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from sb3_pcmlp.compare import aggregates, results
from sb3_pcmlp.compare.report import write_report
from tests.compare.samples import make_result

OURS, THEIRS = np.array([[1.0, 5], [2, 6], [3, 7], [4, 100]]), np.array([[2.0, 0], [3, 0]])


def test_the_iqm_pools_the_envs_and_the_profile_counts_runs():
    assert aggregates.iqm(OURS) == (3 + 4 + 5 + 6) / 4
    assert aggregates.profile(OURS, np.array([0, 4, 7, 100])).tolist() == [1, 0.5, 0.125, 0]


def test_the_probability_of_improvement_is_the_mean_of_mann_whitneys():
    by_env = stats.mannwhitneyu(OURS, THEIRS).statistic / 8
    assert by_env.tolist() == [0.5, 1]
    assert (aggregates.improvement(OURS, THEIRS), aggregates.improvement(THEIRS, OURS)) == (0.75, 0.25)


def test_the_bootstrap_draws_within_each_env():
    assert aggregates.stratified(np.mean, np.tile([0.0, 10], (5, 1))) == (5, 5, 5)
    # The mean of two fair coins in each of two envs is 0, and 1, one time in 16.
    assert aggregates.stratified(np.mean, np.array([[0.0, 0], [1, 1]])) == (0.5, 0, 1)
    scores = np.random.default_rng(0).normal([0, 50], 1, (200, 2))
    _, low, high = aggregates.stratified(np.mean, scores)
    assert high - low == pytest.approx(2 * 1.96 / 20, rel=0.12)


@pytest.mark.slow
def test_the_files_hold_the_scores_and_labels_stay_text(tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_pcmlp.compare.report.fingerprint", lambda run: "now")
    label = "=1+1 [a_b] 5% $x$ \\input{y}"
    finals = {("A", label): [6, 10], ("A", "file"): [2, 4, 6], ("B", label): [-9, -7], ("B", "file"): [-2, -2]}
    for (env, name), values in (finals | {("A", "only here"): [0]}).items():
        for seed, value in enumerate(values):
            result = make_result([value], env_label=env, label=name, seed=seed)
            results.save(tmp_path, replace(result, fingerprint="now", random_return={"A": 0, "B": -10}[env]))
    assert "| file | 2 | 0.75 [0.62, 0.75] | 0.50 [0.50, 0.50] |" in write_report(tmp_path)

    scores = {name: array.tolist() for name, array in np.load(tmp_path / "scores.npz").items()}
    assert scores == {label: [[0.75, 0.125], [1.25, 0.375]], "file": [[0.25, 1], [0.5, 1]]}
    rows = list(csv.DictReader((tmp_path / "curves.csv").read_text().splitlines()))
    assert len(rows) == 10 and (rows[0]["algorithm"], rows[0]["mean_return"]) == ("'" + label, "6")
    assert r"=1+1 {[}a\_b{]} 5\% \$x\$ \textbackslash{}input\{y\} &" in (tmp_path / "results.tex").read_text()
    assert all((tmp_path / name).read_bytes().startswith(b"%PDF") for name in ("A.pdf", "all.profiles.pdf"))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    write_report(tmp_path)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.undo()
    write_report(tmp_path)
    assert all("file (not current)" in (tmp_path / name).read_text() for name in ("results.tex", "curves.csv"))
