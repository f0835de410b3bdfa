import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from sb3_pcmlp.compare import results
from sb3_pcmlp.compare.agent_settings import settings_in_force
from sb3_pcmlp.compare.suite import expand
from sb3_pcmlp.compare.sweep import unfinished
from sb3_pcmlp.presets.yaml_file import read_yaml
from sb3_pcmlp.zoo import register
from sb3_pcmlp.zoo.manager import build_agent
from tests.compare.samples import make_result

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "results-format-1"
FORMAT_2 = FORMAT_1.with_name("results-format-2")


@pytest.fixture
def old_folder(tmp_path):
    return shutil.copytree(FORMAT_1 / "results", tmp_path / "old")


def test_a_result_survives_its_file(tmp_path):
    result = make_result([1.5, -4e-7], env_label="pcmlp/Toy-v0", label="c=0.1")
    result = replace(result, settings={"gamma": 0.9}, updated=True, random_return=-1.0)
    results.save(tmp_path, result)
    assert results.load_all(tmp_path) == [results.load(results.result_path(tmp_path, result.run))] == [result]
    line = json.loads((tmp_path / "results.jsonl").read_text())
    assert (line["format_version"], line["curve"]["step"], line["curve"]["mean_return"]) == (
        3,
        [100, 200],
        [1.5, -4e-7],
    )


def test_writers_on_one_folder_lose_nothing(tmp_path):
    outcomes = [make_result([seed], seed=seed) for seed in range(100, 140)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda result: results.save(tmp_path, result), outcomes * 2))
    assert results.load_all(tmp_path) == outcomes
    assert len((tmp_path / "results.jsonl").read_text().splitlines()) == len(outcomes)


def test_a_save_that_is_cut_short_changes_nothing(tmp_path, monkeypatch):
    def die_halfway(descriptor):
        os.ftruncate(descriptor, 100)
        raise KeyboardInterrupt

    first, second = make_result([1]), make_result([2], seed=101)
    results.save(tmp_path, first)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", die_halfway)
        results.save(tmp_path, second)
    assert results.load_all(tmp_path) == [first]
    results.save(tmp_path, second)
    assert results.load_all(tmp_path) == [first, second]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda line: '{"format_version": 4}', "Upgrade"),
        (lambda line: line[:50], "Delete it"),
        (lambda line: line.replace('"step":[100,200]', '"step":[100]'), "Delete it"),
        (lambda line: line.replace('"seed"', '"sead"'), "Delete it"),
    ],
)
@pytest.mark.parametrize("flags", [[], ["--rerun"]])
def test_an_unreadable_line_stops_the_command_before_any_run(
    benchmark_command, tmp_path, capsys, damage, message, flags
):
    results.save(tmp_path, make_result([1, 2]))
    path = tmp_path / "results.jsonl"
    path.write_text(content := path.read_text() + damage(path.read_text()))
    assert benchmark_command("--algos", "ppo", "--envs", "CartPole-v1", "--steps", 9, "--out", ".", *flags) == 2
    printed = capsys.readouterr()
    assert "line 2 of results.jsonl" in printed.err and message in printed.err
    assert (printed.out, path.read_text()) == ("", content)


def test_a_folder_of_format_1_gives_its_tables_and_plots(benchmark_command, old_folder):
    before = (old_folder / "results.md").read_text(encoding="utf-8").splitlines()
    # This heading has been reworded since.
    before[before.index("**Failed runs**, which the figures leave out")] = (
        "**Failed runs.** The figures leave them out, or keep the earlier result of a run that was repeated."
    )
    (old_folder / "Toy-v0.png").unlink()
    assert benchmark_command(FORMAT_1 / "suite.yml", "--envs", "Toy-v0", "--out", old_folder) == 0
    after = (old_folder / "results.md").read_text(encoding="utf-8").splitlines()
    # The table has gained a column, for the note that PPO made no update.
    assert [new[: len(old)] for old, new in zip(before, after, strict=False)] == before
    assert (old_folder / "Toy-v0.png").read_bytes().startswith(b"\x89PNG")


def test_a_folder_of_format_2_gives_the_same_table_with_no_new_run(benchmark_command, tmp_path):
    folder = shutil.copytree(FORMAT_2 / "results", tmp_path / "old")
    (folder / "results.md").unlink()
    assert benchmark_command(FORMAT_2 / "suite.yml", "--out", folder) == 0
    assert (folder / "results.jsonl").read_bytes() == (FORMAT_2 / "results" / "results.jsonl").read_bytes()
    table, _, stale = (folder / "results.md").read_bytes().partition(b"\n**Not current.**")
    assert table == (FORMAT_2 / "results" / "results.md").read_bytes() and b"ppo on Toy-v0, of commit 46d74af" in stale


def test_a_folder_of_format_3_opens():
    (result,) = results.load_all(FORMAT_1.with_name("results-format-3") / "results")
    assert [point.mean_return for point in result.curve] == [5, 5] and len(result.fingerprint) == 16


def test_a_folder_of_format_1_resumes(old_folder):
    runs = expand(read_yaml(FORMAT_1 / "suite.yml"), {})
    (failed,) = unfinished(runs, old_folder)
    first, *others = results.load_all(old_folder)
    assert (str(failed), first.curve[0][:4]) == ("ppo on raises, seed 100", (50, 5, 0, 0.5))
    assert results.load(old_folder / "Toy-v0" / "c=0_1" / "seed100.json") == first

    rerun, retried = replace(first, commit="new"), make_result([1], **vars(failed))
    results.save(old_folder, rerun)
    results.save(old_folder, retried)
    assert results.load_all(old_folder) == [rerun, *others, retried]
    assert unfinished(runs, old_folder) == results.failure_reasons(old_folder) == []


@pytest.mark.parametrize(
    ("suffix", "content"), [(".json", '{"format_version": 1, "ru'), (".csv", ""), (".csv", "step,mean_return\n1,2\n")]
)
def test_unreadable_files_of_format_1_are_named(old_folder, suffix, content):
    (old_folder / "Toy-v0" / "ppo" / f"seed100{suffix}").write_text(content)
    with pytest.raises(ValueError, match=r"seed100\.json.*Delete it"):
        results.load_all(old_folder)


def stored_settings(algo, given):
    register()
    model, _ = build_agent(algo, "Pendulum-v1", {}, given, 7, 1)
    return json.loads(json.dumps(settings_in_force(model, given), allow_nan=False))


def test_a_baselines_settings_are_its_arguments_in_force():
    given = {"gamma": 0.9, "learning_rate": "lin_0.01", "policy_kwargs": "dict(activation_fn=nn.ELU)"}
    settings = stored_settings("sac", given)
    expected = {"gamma": 0.9, "tau": 0.005, "target_entropy": -1, "train_freq": [1, "step"], "stats_window_size": 100}
    assert settings.items() >= expected.items()
    assert settings["policy_kwargs"]["activation_fn"] == "torch.nn.modules.activation:ELU"
    assert "0.01" in settings["learning_rate"]


@pytest.mark.parametrize("algo", ["pcmlp", "pets", "mbpo"])
def test_our_settings_are_stored_with_the_defaults_of_their_parts(algo):
    settings = stored_settings(algo, {"gamma": 0.9, "dynamics_kwargs": {"net_arch": [8]}})
    assert (settings["gamma"], settings["seed"], settings["dynamics_kwargs"]["net_arch"]) == (0.9, 7, [8])
    assert settings["dynamics_kwargs"]["n_members"] > 1
