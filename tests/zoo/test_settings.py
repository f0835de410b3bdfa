import argparse
import itertools
import runpy
import sys

import gymnasium as gym
import optuna
import pytest
import yaml
from torch import nn

from sb3_pcmlp.presets import yaml_file
from sb3_pcmlp.presets.yaml_file import read_yaml
from sb3_pcmlp.zoo import commands, register
from sb3_pcmlp.zoo.algorithms import ALGORITHMS
from sb3_pcmlp.zoo.manager import Manager, build_agent
from sb3_pcmlp.zoo.settings import packaged_file
from tests.zoo.conftest import ROOT

CLEAN = """\
Pendulum-v1:
  n_timesteps: 20000
  policy: MlpPolicy
  learning_rate: 0.001
  buffer_size: 1000
  normalize_bonus: false
  bonus_cap: null
  planner: trpo
  planner_kwargs: {n_updates: 10, n_envs: 16}
"""


def dict_pendulum():
    env = gym.make("Pendulum-v1")
    space = gym.spaces.Dict(state=env.observation_space)
    return gym.wrappers.TransformObservation(env, lambda obs: {"state": obs}, space)


gym.register("DictPendulum-v0", dict_pendulum)


@pytest.fixture
def manager(tmp_path):
    def make(content, env="Pendulum-v1", name="settings.yml", **kwargs):
        register()
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Manager(argparse.Namespace(), "pcmlp", env, str(tmp_path), config=str(tmp_path / name), **kwargs)

    return make


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("0.001", "'1E-3'"),
        CLEAN.replace("20000", "2e4"),
        CLEAN.replace("20000", "2.0e4"),
        CLEAN.replace("20000", "20_000"),
        CLEAN.replace("20000", "020000"),
        CLEAN.replace("false", "off"),
        CLEAN.replace("\n", "\t# A comment.\n"),
        CLEAN.replace(": ", ":\t").replace(", ", ",\t").replace("\n", " \t \n"),
        CLEAN.replace("Pendulum-v1", "my_envs:Pendulum-v1"),
        CLEAN.replace("1000", "!!float 1e3"),
        CLEAN.replace("n_updates: 10", "n_updates: 1e1"),
        CLEAN.replace("{n_updates: 10, n_envs: 16}", '"dict(n_updates=1e1, n_envs=16)"'),
        CLEAN.replace("trpo", "TRPO").replace("MlpPolicy", "MLPPolicy"),
        CLEAN.replace("null", "None"),
        CLEAN.replace("false", "'False'"),
        CLEAN.replace("Pendulum-v1", "default"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "base: &base {learning_rate: 5, buffer_size: 1000}\n" + CLEAN.replace("buffer_size: 1000", "<<: *base"),
    ],
    ids=itertools.count(),
)
def test_a_file_as_people_type_it(manager, content):
    expected = {
        "n_timesteps": 20000,
        "policy": "MlpPolicy",
        "learning_rate": 0.001,
        "buffer_size": 1000,
        "planner": "trpo",
    }
    expected |= {"normalize_bonus": False, "bonus_cap": None, "planner_kwargs": {"n_updates": 10, "n_envs": 16}}
    # repr tells 10 from 10.0.
    assert repr(sorted(manager(content).read_hyperparameters()[0].items())) == repr(sorted(expected.items()))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "should hold 'key: value'"),
        ("learning_rate: 0.1", "'learning_rate' has no settings under it"),
        ("CartPole-v1: {gamma: 0.9}", "Add one for Pendulum-v1"),
        ("default: {gamma: 0.9}\npendulum-v1: {gamma: 0.5}", "write 'pendulum-v1' as 'Pendulum-v1'"),
        (CLEAN + "  planner: mppi\n", "'planner' is given twice\n.*line 10"),
        (CLEAN.replace("  policy", "\tpolicy"), "(?s)not valid YAML.*line 3.*not tabs"),
        (CLEAN.replace("0.001", "0,001"), "learning_rate should be a number"),
        (CLEAN.replace("MlpPolicy", ""), "policy should be"),
        (CLEAN.replace("20000", "20k"), "n_timesteps should be a whole number"),
        (CLEAN.replace("{n_updates: 10, n_envs: 16}", "dict(n_updates=10"), "Cannot read planner_kwargs"),
        (("# café\n" + CLEAN).encode("cp1252"), "Save it as UTF-8"),
    ],
    ids=itertools.count(),
)
def test_a_mistake_is_named(manager, content, message):
    with pytest.raises(ValueError, match=message):
        manager(content).read_hyperparameters()


def test_the_command_line_wins_and_code_strings_see_torch(manager):
    content = CLEAN + "  policy_kwargs: dict(activation_fn=nn.ELU)\n  env_kwargs: {g: 2.0}\n"
    experiment = manager(content, hyperparams={"buffer_size": 2e3})
    used, saved = experiment.read_hyperparameters()
    assert (repr(used["buffer_size"]), used["policy_kwargs"]) == ("2000", {"activation_fn": nn.ELU})
    assert saved["policy_kwargs"] == "dict(activation_fn=nn.ELU)"
    assert repr(used["env_kwargs"]) == repr(experiment.eval_env_kwargs) == "{'g': 2.0}"


def test_the_reader_needs_no_libyaml(monkeypatch, tmp_path):
    monkeypatch.delattr(yaml, "CSafeLoader", raising=False)
    (tmp_path / "settings.yml").write_text("rate: 1e-3\t# A comment.")
    assert runpy.run_path(yaml_file.__file__)["read_yaml"](tmp_path / "settings.yml") == {"rate": 0.001}


def test_a_python_file_of_settings(manager):
    experiment = manager("hyperparams = {'default': dict(planner='TRPO')}", name="settings.py")
    assert experiment.read_hyperparameters()[0] == {"policy": "MlpPolicy", "n_timesteps": 10000, "planner": "trpo"}


def test_lists_serve_as_tuples(manager):
    model, _ = manager("default: {train_freq: [300, step], policy_kwargs: {net_arch: [8]}}").setup_experiment()
    assert model.train_freq.frequency == 300
    assert model.policy_kwargs["net_arch"] == [8]


def test_quoted_numbers_reach_a_baseline_as_numbers():
    register()
    model, _ = build_agent("sac", "Pendulum-v1", {}, {"buffer_size": "300", "learning_rate": "1e-3"}, 0, 1)
    assert (model.buffer_size, model.lr_schedule(1)) == (300, 1e-3)


def test_dict_observations_need_no_settings(manager):
    model, saved = manager("default: {gamma: 0.9}", env="DictPendulum-v0").setup_experiment()
    assert saved["policy"] == "MultiInputPolicy"
    assert model.predict(model.env.reset())[0].shape == (1, 1)
    baseline, eval_env = build_agent("ppo", "DictPendulum-v0", {}, {}, 0, 2)
    assert baseline.predict(eval_env.reset())[0].shape == (2, 1)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_packaged_entry_builds_an_agent(algo):
    import gymnasium_robotics  # noqa: F401

    register()
    entries = read_yaml(packaged_file(algo))
    assert entries["default"].keys() >= {"policy", "n_timesteps"}
    for env_id, entry in entries.items():
        model, _ = build_agent(algo, "Pendulum-v1" if env_id == "default" else env_id, {}, entry, 0, 1)
        assert type(model) is ALGORITHMS[algo].cls


def test_a_stored_trial_gives_the_settings_it_was_run_with(manager, tmp_path):
    storage = str(tmp_path / "study.log")
    journal = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(storage))
    study = optuna.create_study(storage=journal, study_name="s", sampler=optuna.samplers.RandomSampler(0))
    sampled = ALGORITHMS["pcmlp"].sample(study.ask(), 1, 1, {})
    model, _ = manager("default: {gamma: 0.5}", storage=storage, study_name="s", trial_id=0).setup_experiment()
    assert model.gamma == sampled["gamma"] > 0.9
    assert model.bonus_coef == sampled["bonus_coef"]


def test_enjoy_without_a_run_tries_no_download(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rl_zoo3.enjoy.download_from_hub", lambda **_: pytest.fail("tried a download"))
    monkeypatch.setattr(sys, "argv", ["enjoy", "--algo", "pcmlp"])
    with pytest.raises(AssertionError, match="logs/pcmlp folder was not found"):
        commands.enjoy()


def test_the_example_in_the_docs(manager):
    page = (ROOT / "docs" / "zoo.md").read_text(encoding="utf-8")
    experiment = manager(page.split("```yaml")[1].split("```")[0])
    model, _ = experiment.setup_experiment()
    assert (experiment.n_timesteps, model.lr_schedule(1), model.planner_kwargs) == (3000, 1e-3, {"n_updates": 20})
