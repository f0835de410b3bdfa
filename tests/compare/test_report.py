import io
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt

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


def test_a_failure_is_listed_and_destroys_nothing(tmp_path):
    result = make_result([1])
    results.save(tmp_path, result)
    results.save(tmp_path, results.Failure(result.run, "out of luck", "Traceback"))
    assert results.load_all(tmp_path) == [result]
    assert "- ppo on Toy-v0, seed 100: out of luck\n" in markdown(tmp_path)
    results.save(tmp_path, result)
    assert "Failed" not in markdown(tmp_path)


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


def test_the_plot_makes_up_no_return_for_a_run_that_stopped_early():
    figure = env_figure("Toy-v0", [seeds([8, 8], [0, 0, 0, 2], stop_when_solved=True)])
    returns, by_steps, by_seconds = (axes.lines[0].get_xydata().tolist() for axes in figure.axes)
    assert returns == [[100, 4], [200, 4]]
    assert figure.axes[0].lines[1].get_xydata().tolist() == [[200, 0], [300, 0], [400, 2]]
    assert by_steps == [[0, 0], [100, 0.5], [400, 0.5]]
    assert by_seconds == [[0, 0], [2, 0.5], [8, 0.5]]


def test_a_plot_shows_random_actions_and_no_empty_panel():
    group = [replace(result, random_return=value) for result, value in zip(seeds([0], [0]), [-3, -1], strict=True)]
    (axes,) = env_figure("Toy-v0", [group]).axes
    assert {line.get_label(): line.get_ydata()[0] for line in axes.lines} == {
        "ppo": 0,
        "random actions": -2,
        "threshold": 5,
    }


LABELS = ["fee_$1_cap_$5", "_base <old>", "lr*2, n*4", "__a__ `b` ~~c~~", "[a](b) &amp; x|y\\", "# 1", "1. one", "a_b"]


@pytest.mark.parametrize("label", LABELS)
def test_a_label_stays_text_in_markdown(tmp_path, label):
    result = make_result([1], label=label, env_label=label, source=label)
    results.save(tmp_path, result)
    results.save(tmp_path, results.Failure(result.run, label))
    page = ElementTree.fromstring(f"<body>{MarkdownIt('js-default', {'html': True}).render(markdown(tmp_path))}</body>")
    assert [page.findtext(".//strong"), *(cell.text for cell in page.findall(".//td")[:2])] == [label] * 3
    assert page.findtext(".//li") == f"{label} on {label}, seed 100: {label}"


def test_labels_stay_text_in_a_plot():
    figure = env_figure(LABELS[0], [seeds([1], label=label) for label in LABELS])
    figure.savefig(io.BytesIO())
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == [*LABELS, "threshold"]


def test_an_agent_that_made_no_update_is_marked(tmp_path):
    """A result of format 1 does not say, so its settings must."""
    outcomes = [
        replace(make_result([1], label="a"), updated=False),
        replace(make_result([1], label="b"), updated=True),
        make_result([1], label="c", hyperparams={"n_steps": 401}),
        make_result([1], label="d", hyperparams={"n_steps": 400}),
    ]
    assert ["No update" in row["Note"] for row in rows(tmp_path, *outcomes)] == [True, False, True, False]
