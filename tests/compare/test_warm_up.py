import pytest

from sb3_pcmlp.compare.evaluation import train_on_grid
from sb3_pcmlp.compare.suite import expand
from sb3_pcmlp.compare.warm_up import first_update
from sb3_pcmlp.zoo import register
from sb3_pcmlp.zoo.commands import ALGOS
from tests.compare.samples import make_run
from tests.compare.test_evaluation import SETTINGS, build

LANDER = {"steps": 1500, "seeds": 1, "envs": {"lander": {"id": "LunarLanderContinuous-v3"}}}


@pytest.mark.parametrize(
    ("algo", "hyperparams", "first"),
    [
        ("ppo", {"n_envs": 2, "n_steps": 6, "batch_size": 12, "n_epochs": 1}, 12),
        ("sac", {"learning_starts": 8, "train_freq": [2, "step"], "n_envs": 2, "buffer_size": 99}, 12),
        ("td3", {"learning_starts": "9", "buffer_size": 99}, 10),
        ("pcmlp", SETTINGS["pcmlp"] | {"n_timesteps": 100}, 40),
        ("pcmlp", SETTINGS["pcmlp"] | {"learning_starts": 9}, 10),
    ],
)
def test_the_first_update_comes_when_it_is_said_to(algo, hyperparams, first):
    for steps in (first - hyperparams.get("n_envs", 1), first):
        run = make_run(algo=algo, hyperparams=hyperparams, steps=steps, threshold=None)
        assert first_update(run) == first
        assert train_on_grid(run, *build(run))[1] == (steps == first)


def test_every_algorithm_has_its_defaults_read():
    register()
    firsts = {algo: first_update(make_run(algo=algo, steps=10_000)) for algo in ALGOS}
    assert firsts.items() >= {"pcmlp": 500, "pets": 200, "mbpo": 501, "ppo": 2048, "a2c": 5, "dqn": 104}.items()


def test_fit_budget_shrinks_warm_ups_and_rollouts():
    suite = LANDER | {"algos": ["pcmlp", "ppo", "sac"]}
    assert [first_update(run) for run in expand(suite, {})] == [500, 16 * 1024, 10_001]
    fitted = expand(suite, {"fit_budget": True})
    assert [first_update(run) for run in fitted] == [500, 16 * 9, 151]
    assert [run.source.partition(", ")[2] for run in fitted] == ["", "n_steps=9", "learning_starts=150"]


def test_fit_budget_keeps_the_ratio_of_updates_and_what_the_user_gave():
    suite = {"steps": 640, "seeds": 1, "envs": ["CartPole-v1"], "algos": ["dqn"], "fit_budget": True}
    (run,) = expand(suite, {"hyperparams": {"learning_starts": 300}})
    # RL Zoo's entry has 128 updates after every 256 steps.
    assert run.hyperparams.items() >= {"train_freq": 64, "gradient_steps": 32, "learning_starts": 300}.items()
