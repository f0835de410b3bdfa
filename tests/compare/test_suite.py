from pathlib import Path

import pytest

from sb3_pcmlp.compare.suite import expand
from sb3_pcmlp.presets.yaml_file import read_yaml
from sb3_pcmlp.zoo import settings

SUITES = Path(__file__).parents[2] / "benchmarks" / "suites"
MINIMAL = {"steps": 1000, "seeds": 1, "envs": ["Pendulum-v1"], "algos": ["sac"]}


def test_defaults():
    runs = expand({"steps": 1000, "envs": ["CartPole-v1"], "algos": ["pcmlp"]}, {})
    assert [run.seed for run in runs] == [100, 101, 102, 103, 104]
    run = runs[0]
    assert (run.eval_every, run.eval_episodes, run.threshold, run.stop_when_solved) == (500, 10, 475, False)


def test_the_more_specific_option_wins():
    suite = {
        "steps": 1,
        "seeds": 1,
        "hyperparams": {"gamma": 0.9},
        "envs": {"Pendulum-v1": None, "short": {"id": "Pendulum-v1", "steps": 2, "env_kwargs": {"g": 1.0}}},
        "algos": {
            "pcmlp": None,
            "ppo": {"steps": 3},
            "blind": {"algo": "pcmlp", "steps": 3, "hyperparams": {"bonus_coef": 0}, "envs": {"short": {"steps": 4}}},
        },
    }
    assert {(run.label, run.env_label): run.steps for run in expand(suite, {})} == {
        ("pcmlp", "Pendulum-v1"): 1,
        ("pcmlp", "short"): 2,
        ("ppo", "Pendulum-v1"): 3,
        ("ppo", "short"): 3,
        ("blind", "short"): 4,
    }
    (run,) = expand(suite, {"steps": 5}, only_envs=["short"], only_algos=["blind"])
    assert (run.steps, run.algo, run.env_id, run.env_kwargs) == (5, "pcmlp", "Pendulum-v1", {"g": 1.0})
    assert (run.hyperparams, run.source) == ({"gamma": 0.9, "bonus_coef": 0}, "defaults, gamma=0.9, bonus_coef=0")


@pytest.mark.parametrize(
    ("env", "source", "setting"),
    [
        ("Pendulum-v1", "RL Zoo (Pendulum-v1)", {"learning_rate": 1e-3}),
        ("HalfCheetah-v5", "RL Zoo (HalfCheetah-v4)", {"learning_starts": 10000}),
        ("pcmlp/DecoyField-v0", "defaults", {}),
    ],
)
def test_baselines_get_tuned_settings(env, source, setting):
    (run,) = expand(MINIMAL | {"envs": [env]}, {})
    assert run.source == source
    assert run.hyperparams.items() >= setting.items()


def test_pcmlp_gets_its_packaged_settings_only_on_request(tmp_path, monkeypatch):
    (tmp_path / "pcmlp.yml").write_text("Pendulum-v1: {gamma: 0.5}")
    monkeypatch.setattr(settings, "packaged_file", lambda algo: tmp_path / f"{algo}.yml")
    plain, tuned = expand(MINIMAL | {"algos": {"pcmlp": None, "tuned": {"algo": "pcmlp", "tuned": True}}}, {})
    assert (plain.hyperparams, plain.source) == ({}, "defaults")
    assert (tuned.hyperparams, tuned.source) == ({"gamma": 0.5}, "pcmlp.yml (Pendulum-v1)")


def test_labels_and_numbers_are_read_as_typed(tmp_path):
    (tmp_path / "suite.yml").write_text(
        """
steps: "3000"\t# A tab before a comment.
eval_every: 0500
seeds: 1
threshold: -.5
stop_when_solved: yes
envs:
  2024-01-01: {id: Pendulum-v1, env_kwargs: {a: off, b: 2e2, c: 2.0, d: "2", e: 1:30, f: 1_000}}
  no: {id: Pendulum-v1}
algos:
  off: {algo: sac, envs: [2024-01-01]}
  0.10: &short {algo: sac, envs: [no]}
  0.1: *short
"""
    )
    runs = expand(read_yaml(tmp_path / "suite.yml"), {})
    assert [(run.label, run.env_label) for run in runs] == [("off", "2024-01-01"), ("0.10", "no"), ("0.1", "no")]
    run = runs[0]
    assert (run.steps, run.eval_every, run.threshold, run.stop_when_solved) == (3000, 500, -0.5, True)
    assert repr(run.env_kwargs) == repr({"a": False, "b": 200, "c": 2.0, "d": "2", "e": "1:30", "f": 1000})


def test_an_env_id_may_name_its_module():
    (toy,) = expand(MINIMAL | {"envs": ["tests.compare.toy_envs:Toy-v0"]}, {})
    assert (toy.env_id, toy.gym_packages, toy.threshold) == ("Toy-v0", ["tests.compare.toy_envs"], 5)
    (pendulum,) = expand(MINIMAL | {"envs": ["gymnasium.envs:Pendulum-v1"]}, {})
    assert pendulum.source == "RL Zoo (Pendulum-v1)"


def test_shooting_planners_get_fewer_episodes():
    (run,) = expand(MINIMAL | {"algos": ["pcmlp"]}, {"hyperparams": {"planner": "mppi"}})
    assert run.eval_episodes == 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": 5}, "no option 'step'. Did you mean 'steps'"),
        ({"steps": 0}, "steps should be a whole number"),
        ({"seeds": [1, 2]}, "seeds should be a whole number"),
        ({"threshold": "high"}, "threshold should be a number"),
        ({"algos": ["sack"]}, "no algorithm 'sack'. Did you mean 'sac'"),
        ({"algos": None}, "algos should be a list"),
        ({"algos": {"sac": {"gamma": 0.9}}}, "In 'sac', there is no option 'gamma'"),
        ({"algos": {"sac": {"envs": ["CartPole-v1"]}}}, "no env 'CartPole-v1'"),
        ({"algos": {"a/b": {"algo": "sac"}, "a-b": {"algo": "ppo"}}}, "would share a folder"),
        ({"envs": ["Mine-v0"]}, "--gym-packages"),
        ({"gym_packages": ["no_such_module"]}, "no_such_module"),
        ({"envs": ["no_such_module:Mine-v0"]}, "no_such_module"),
        ({"steps": "3k"}, "whole number, 1 or more, not '3k'"),
        ({"stop_when_solved": True}, "Give --threshold"),
        ({"hyperparams": {"policy_kwargs": {"activation_fn": int}}}, "as text"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        expand(MINIMAL | changes, {})


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(SUITES.glob("*.yml")), ids=lambda path: path.stem)
def test_committed_suites_cover_the_algorithms_they_list(path):
    suite = read_yaml(path)
    assert {run.label for run in expand(suite, {})} == set(suite["algos"])


def test_the_example_in_the_docs(tmp_path):
    page = (SUITES.parents[1] / "docs" / "comparing.md").read_text(encoding="utf-8")
    (tmp_path / "suite.yml").write_text(page.split("```yaml")[1].split("```")[0])
    runs = expand(read_yaml(tmp_path / "suite.yml"), {})
    assert len(runs) == 2 * 10 + 10 + 2 * 5
    assert {(run.label, run.env_label) for run in runs if run.steps == 30000} == {("sac", "short-car")}
