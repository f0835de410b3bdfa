import numpy as np
import pytest
import torch as th
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import sync_envs_normalization

import tests.compare.toy_envs  # noqa: F401
from sb3_pcmlp.compare import evaluation
from sb3_pcmlp.compare.evaluation import random_return, train_on_grid
from sb3_pcmlp.zoo import register
from sb3_pcmlp.zoo.manager import build_agent
from tests.compare.samples import make_run

# Each updates after every 40 real steps.
SETTINGS = {
    "ppo": {"n_envs": 2, "n_steps": 20, "batch_size": 40, "n_epochs": 2, "learning_rate": 0.01, "normalize": True},
    "sac": {"train_freq": 40, "gradient_steps": 3, "learning_starts": 0, "batch_size": 16, "learning_rate": 0.01},
    "pcmlp": {"steps_per_iteration": 40, "gradient_steps": 5, "planner_kwargs": {"n_updates": 1, "n_envs": 16}},
}


def train_and_evaluate(*arguments):
    return train_on_grid(*arguments)[0]


def build(run):
    register()
    return build_agent(run.algo, run.env_id, run.env_kwargs, run.hyperparams, run.seed, run.eval_episodes)


def tiny_run(algo="ppo", **changes):
    return make_run(**{"algo": algo, "hyperparams": SETTINGS[algo], "steps": 80, "eval_every": 40} | changes)


def plainly_trained(run, steps):
    model, eval_env = build(run)
    model.set_logger(Logger(None, []))
    return model.learn(steps), eval_env


@pytest.mark.slow
@pytest.mark.parametrize("algo", SETTINGS)
def test_a_grid_point_scores_the_agent_that_learn_would_return(algo):
    run = tiny_run(algo, env_id="Pendulum-v1", env_kwargs={"max_episode_steps": 10})
    curve = train_and_evaluate(run, *build(run))
    assert [point.step for point in curve] == [40, 80]
    for point in curve:
        model, eval_env = plainly_trained(run, point.step)
        sync_envs_normalization(model.env, eval_env)
        eval_env.seed(int(np.random.default_rng([run.seed, point.step]).integers(2**31)))
        assert point.mean_return == pytest.approx(evaluate_policy(model, eval_env, 2)[0], rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("algo", SETTINGS)
def test_evaluation_does_not_change_training(algo):
    run = tiny_run(algo, env_id="GlobalNoise-v0", eval_every=10, threshold=None)
    evaluated, eval_env = build(run)
    assert len(train_and_evaluate(run, evaluated, eval_env)) == 8
    plain, _ = plainly_trained(run, 80)
    th.testing.assert_close(evaluated.policy.state_dict(), plain.policy.state_dict(), rtol=0, atol=0)


def test_each_grid_point_has_new_episodes():
    run = make_run(env_id="Pendulum-v1", env_kwargs={"max_episode_steps": 10}, steps=20, eval_every=10)
    model, eval_env = build(run)
    first, second = train_and_evaluate(run, model, eval_env)
    assert model._n_updates == 0
    assert first.mean_return != second.mean_return


def test_the_clocks_stand_still_during_evaluation(monkeypatch):
    run = tiny_run()
    model, eval_env = build(run)
    now = np.zeros(2)

    def ticking(step_wait, seconds):
        def step():
            now[:] += seconds
            return step_wait()

        return step

    monkeypatch.setattr(evaluation, "_clocks", now.copy)
    model.env.step_wait = ticking(model.env.step_wait, [1, 2])
    eval_env.step_wait = ticking(eval_env.step_wait, 1000)
    curve = train_and_evaluate(run, model, eval_env)
    assert [(point.cpu_seconds, point.wall_seconds) for point in curve] == [(20, 40), (40, 80)]


@pytest.mark.parametrize("algo", SETTINGS)
def test_a_first_pass_at_the_end_of_the_budget_is_confirmed(algo):
    run = tiny_run(algo, steps=40)
    model, eval_env = build(run)
    assert [(point.step, point.mean_return) for point in train_and_evaluate(run, model, eval_env)] == [(40, 5), (80, 5)]
    assert model.num_timesteps == 80


@pytest.mark.parametrize(("changes", "steps"), [({"stop_when_solved": True}, 80), ({}, 130)])
def test_no_real_step_is_taken_once_the_run_is_over(changes, steps):
    run = tiny_run(steps=130, **changes)
    model, eval_env = build(run)
    assert train_and_evaluate(run, model, eval_env)[-1].step == model.num_timesteps == steps


def test_a_tuned_schedule_keeps_its_length():
    run = tiny_run(hyperparams=SETTINGS["ppo"] | {"learning_rate": "lin_0.01", "n_timesteps": 800.0})
    model, eval_env = build(run)
    train_and_evaluate(run, model, eval_env)
    assert model.policy.optimizer.param_groups[0]["lr"] == pytest.approx(0.009)


@pytest.mark.parametrize(("key", "rate"), [("is_success", 0.5), ("success", 0.5), (None, None)])
def test_success_rate(key, rate):
    run = tiny_run(env_kwargs={"success_key": key})
    assert [point.success_rate for point in train_and_evaluate(run, *build(run))] == [rate, rate]


def test_an_env_that_never_ends_is_an_error(monkeypatch):
    monkeypatch.setattr(evaluation, "_MAX_EPISODE_STEPS", 20)
    run = tiny_run(env_id="Endless-v0")
    with pytest.raises(ValueError, match="max_episode_steps"):
        train_and_evaluate(run, *build(run))


def test_random_actions_have_a_return_that_repeats():
    run = tiny_run(env_id="MountainCarContinuous-v0", env_kwargs={"max_episode_steps": 300})
    # A step costs a tenth of the squared action, whose mean is a third.
    assert random_return(run, build(run)[1]) == random_return(run, build(run)[1]) == pytest.approx(-10, rel=0.1)


def test_an_env_that_fails_under_random_actions_has_no_such_return():
    run = tiny_run(env_kwargs={"fault": "raise"})
    assert random_return(run, build(run)[1]) is None
