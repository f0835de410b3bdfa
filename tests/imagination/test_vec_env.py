import numpy as np
import pytest
from sb3_contrib import TRPO
from stable_baselines3 import PPO

from tests.agent.test_numbers import slider_return
from tests.envs import Slider, modelling

UNITS = {"low": 2, "high": 10, "offset": 1.0}


@pytest.fixture(scope="module")
def agent():
    return modelling(Slider(**UNITS), bonus_coef=2).learn(300)


def first_step(env, seed=0):
    env.seed(seed)
    obs, action = env.reset(), np.full((env.num_envs, 1), 8.0)
    return obs, action, *env.step(action)


@pytest.mark.slow
def test_it_speaks_the_envs_units_and_pays_the_bonus(agent):
    obs, action, next_obs, reward, done, infos = first_step(agent.make_model_env(200, bonus=False))
    for index in np.flatnonzero(done):
        assert infos[index]["TimeLimit.truncated"]
        next_obs[index] = infos[index]["terminal_observation"]
    assert done.any()
    assert np.abs(next_obs - obs - 0.05).mean() < 0.01 and np.abs(reward + np.abs(next_obs[:, 0] - 1.5)).mean() < 0.05

    obs, action, _, reward, *_ = first_step(agent.make_model_env(200))
    bonus = reward - agent.imagine(obs, action)[1]
    slope, _ = np.polyfit(agent.uncertainty(obs, action), bonus, 1)
    assert slope == pytest.approx(2 * agent.cover.reservoir.read()[0].reward.std() * 0.1, rel=0.1)


def test_it_is_seeded_returns_fresh_arrays_and_outlasts_further_learning():
    agent = modelling(Slider(), gradient_steps=5).learn(20)
    env = agent.make_model_env(4)
    first = first_step(env)[:5]
    kept = [array.copy() for array in first]
    assert not np.array_equal(first_step(env, seed=1)[0], kept[0])
    agent.learn(100)
    np.testing.assert_equal(first_step(env)[:5], kept)
    np.testing.assert_equal(first, kept)


@pytest.mark.parametrize(("algorithm", "options"), [(TRPO, {"target_kl": 0.05}), (PPO, {"learning_rate": 3e-3})])
@pytest.mark.slow
def test_stock_algorithms_learn_the_real_task_in_it(algorithm, options):
    agent = modelling(Slider()).learn(300)
    learner = algorithm(
        "MlpPolicy", agent.make_model_env(64, bonus=False), n_steps=16, batch_size=512, gamma=0.9, seed=0, **options
    )
    assert slider_return(learner) < -8
    assert slider_return(learner.learn(12_000)) > -5
