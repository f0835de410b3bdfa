import json

import numpy as np
import pytest

from sb3_pcmlp.compare import results
from sb3_pcmlp.compare.plots import env_figure
from sb3_pcmlp.compare.statistics import estimate
from sb3_pcmlp.compare.table import markdown
from tests.compare.samples import make_result


def rows(folder, *outcomes):
    for outcome in outcomes:
        results.save(folder, outcome)
    header, _, *lines = (line[2:-2].split(" | ") for line in markdown(folder).splitlines() if line.startswith("|"))
    return [dict(zip(header, line, strict=True)) for line in lines]


def seeds(*curves, **changes):
    return [make_result(returns, seed=seed, **changes) for seed, returns in enumerate(curves)]


def test_iqm_ignores_the_outer_quarters():
    assert estimate([-1000, 0, 1, 2, 3, 6, 7, 1000]).iqm == 3


def test_the_interval_is_the_percentile_bootstrap():
    rng = np.random.default_rng(0)
    values = rng.normal(size=20)
    resampled = np.sort(rng.choice(values, (50_000, 20)))[:, 5:15].mean(axis=1)
    assert estimate(values)[1:] == pytest.approx(np.percentile(resampled, [2.5, 97.5]), abs=0.04)
    assert estimate(values) == estimate(values)


def test_a_result_survives_its_files(tmp_path):
    result = make_result([1.5, -4e-7], env_label="pcmlp/Toy-v0", label="c=0.1")
    results.save(tmp_path, result)
    assert results.load_all(tmp_path) == [result]
    assert (tmp_path / "pcmlp-Toy-v0" / "c=0_1" / "seed100.csv").read_text().splitlines()[:2] == [
        "step,mean_return,std_return,success_rate,cpu_seconds,wall_seconds",
        "100,1.5,0.5,,2.0,3.0",
    ]


def test_a_failure_is_listed_and_destroys_nothing(tmp_path):
    result = make_result([1])
    results.save(tmp_path, result)
    results.save(tmp_path, results.Failure(result.run, "out of luck", "Traceback"))
    assert results.load_all(tmp_path) == [result]
    assert "- ppo on Toy-v0, seed 100: out of luck\n" in markdown(tmp_path)
    results.save(tmp_path, result)
    assert "Failed" not in markdown(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        (".json", json.dumps({"format_version": 2}), "Upgrade"),
        (".json", '{"format_version": 1, "ru', "Delete it"),
        (".csv", "", "Delete it"),
        (".csv", "step,mean_return\n1,2\n", "Delete it"),
    ],
)
def test_unreadable_results_are_named(tmp_path, suffix, content, message):
    result = make_result([1])
    results.save(tmp_path, result)
    results.result_path(tmp_path, result.run).with_suffix(suffix).write_text(content)
    with pytest.raises(ValueError, match=f"seed100.json.*{message}"):
        results.load_all(tmp_path)


def test_the_figures_of_a_row(tmp_path):
    (row,) = rows(tmp_path, *seeds([9, 9, 9, 9], [0, 9, 9, 1], [0, 0, 0, 7, 99], [9, 0, 0, 0]))
    assert (row["Solved"], row["Passed once, at the end"]) == ("3/4", "4, 2")
    # Solved at 100, 200 and 400 steps, and the fourth seed not by 400: only the upper end depends on it.
    assert row["Steps to solve"] == "300 [100, ≥400]"
    assert row["CPU s to solve"] == "6 [2, ≥8]"
    # The confirming 99 lies beyond the budget.
    assert row["Final return"] == "4 [0, 9]"
    assert (row["CPU s"], row["Peak MiB"]) == ("8", "300")


def test_unsolved_runs_are_never_counted_as_solved_at_the_budget(tmp_path):
    (some,) = rows(tmp_path / "some", *seeds([9, 9, 9, 9], [0, 0, 0, 0]))
    (none,) = rows(tmp_path / "none", *seeds([0, 0, 0, 0], [0, 0, 0, 0]))
    assert (some["Steps to solve"], none["Steps to solve"]) == ("≥250 [100, ≥400]", "≥400")


def test_runs_with_other_settings_are_not_pooled(tmp_path):
    table = rows(tmp_path, *seeds([1], [1]), make_result([2], seed=7, hyperparams={"gamma": 0.5}))
    assert [(row["Seeds"], row["Final return"]) for row in table] == [("2", "1 [1, 1]"), ("1", "2")]


def test_the_plot_keeps_runs_that_stopped_early():
    figure = env_figure("Toy-v0", [seeds([8, 8], [0, 0, 0, 2], stop_when_solved=True)])
    returns, by_steps, by_seconds = (axes.lines[0].get_xydata().tolist() for axes in figure.axes)
    assert returns == [[100, 4], [200, 4], [300, 4], [400, 5]]
    assert by_steps == [[0, 0], [100, 0.5], [400, 0.5]]
    assert by_seconds == [[0, 0], [2, 0.5], [8, 0.5]]
