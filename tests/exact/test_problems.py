"""The two tasks, their descriptions, and the oracles that work on them."""

import dataclasses
import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_checker import check_env

from sb3_pcmlp.exact import ExactPCMLP, LinearMDP
from sb3_pcmlp.exact.linear_mdp import LinearMDPOracle
from sb3_pcmlp.exact.oracle import Transitions
from sb3_pcmlp.tasks.lock import CombinationLock
from sb3_pcmlp.tasks.upstream import NOISE_STD, Upstream


def fit(mdp, obs, actions, next_obs):
    oracle = LinearMDPOracle(mdp, *map(spaces.Discrete, mdp.rewards.shape))
    return oracle.fit(Transitions(*map(np.array, (obs, actions, next_obs))), np.random.default_rng(0))


@pytest.mark.parametrize("env_id", ["pcmlp/CombinationLock-v0", "pcmlp/Upstream-v0"])
def test_registered_envs_pass_the_checker(env_id):
    env = gym.make(env_id)
    check_env(env)
    assert env.unwrapped.problem().horizon > 1


def test_exactly_one_sequence_opens_the_lock_and_a_model_in_the_class_explains_them_all():
    lock, paid, steps = CombinationLock(depth=3, n_actions=3, combination_seed=1), {}, []
    mdp = lock.problem()
    for presses in itertools.product(range(3), repeat=3):
        obs, _ = lock.reset()
        for step, action in enumerate((*presses, 0), start=1):
            next_obs, reward, terminated, truncated, _ = lock.step(action)
            assert (reward, terminated, truncated) == (mdp.rewards[obs, action], False, step == mdp.horizon)
            steps.append((obs, action, next_obs))
            obs = next_obs
        paid[presses] = reward
    assert [presses for presses, reward in paid.items() if reward] == [lock.combination]
    obs, actions, next_obs = zip(*steps, strict=True)
    assert ((mdp.features @ fit(mdp, obs, actions, next_obs).T)[obs, actions, next_obs] == 1).all()


def test_the_problem_says_nothing_of_the_combination():
    first, second = (CombinationLock(combination_seed=seed) for seed in (0, 1))
    assert first.combination != second.combination
    np.testing.assert_equal(dataclasses.asdict(first.problem()), dataclasses.asdict(second.problem()))


def test_upstream_is_a_knr_within_its_bound_and_full_strokes_earn_four():
    env = Upstream()
    knr, residuals = env.problem(), []
    assert np.linalg.norm(env.weights) <= knr.norm_bound
    obs, _ = env.reset(seed=0)
    for action in np.random.default_rng(0).uniform(-1, 1, size=(1000, 1)):
        mean = env.weights @ knr.feature_fn(obs[None], action[None])[0]
        obs = env.step(action)[0]
        residuals.append((obs - mean) / NOISE_STD)
    assert (np.mean(residuals), np.std(residuals)) == pytest.approx((0, 1), abs=0.1)
    env.reset(seed=0)
    assert sum(env.step(np.ones(1))[1] for _ in range(knr.horizon)) == 4


@pytest.mark.parametrize(("n_heads", "expected"), [(1, 0.1), (4, 0.5), (8, 0.9)])
def test_maximum_likelihood_picks_the_nearest_coin(n_heads, expected):
    models = [[[1 - p], [p]] for p in (0.1, 0.5, 0.9)]
    mdp = LinearMDP(features=np.ones((2, 1, 1)), rewards=np.zeros((2, 1)), models=models, horizon=1)
    assert fit(mdp, [0] * 10, [0] * 10, [1] * n_heads + [0] * (10 - n_heads))[1, 0] == expected


def test_mixing_columns_equals_listing_every_mixture():
    rng = np.random.default_rng(0)
    candidates = rng.dirichlet(np.ones(2), size=(3, 4)).transpose(0, 2, 1)
    listed = [candidates[choice, :, range(4)].T for choice in itertools.product(range(3), repeat=4)]
    known = {"features": np.eye(4).reshape(2, 2, 4), "rewards": np.zeros((2, 2)), "horizon": 1}
    for data in rng.integers(2, size=(10, 3, 12)):
        mixed = fit(LinearMDP(models=candidates, mix_columns=True, **known), *data)
        np.testing.assert_array_equal(mixed, fit(LinearMDP(models=listed, **known), *data))


LOCK = CombinationLock(depth=2).problem()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": 2 * LOCK.features}, "norm of at most 1"),
        ({"features": LOCK.features / 2}, "one-hot"),
        ({"rewards": LOCK.rewards - 1}, r"\[0, 1\]"),
        ({"rewards": LOCK.rewards * np.nan}, r"\[0, 1\]"),
        ({"models": LOCK.models / 2}, "distribution"),
        ({"models": LOCK.models[0]}, r"models \(n, S, d\)"),
        ({"horizon": 0}, "horizon"),
        ({"horizon": 10**7}, "exceeds"),
    ],
)
def test_a_bad_linear_mdp_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(LOCK, **change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fit": "adam"}, "'sgd' or 'ridge'"),
        ({"norm_bound": 0}, "norm_bound"),
        ({"feature_fn": lambda obs, action: np.zeros((len(obs), 1025))}, "1 to 1024 features"),
        ({"feature_fn": None}, "functions"),
        ({"feature_fn": lambda obs, action: 2 * action}, "norm of at most 1"),
        ({"feature_fn": lambda obs, action: action[:, 0]}, "feature_fn must return"),
        ({"reward_fn": lambda obs, action: action}, "reward_fn must return"),
        ({"reward_fn": lambda obs, action: action[:, 0]}, r"\[0, 1\]"),
    ],
)
def test_a_bad_knr_is_refused_by_the_first_step(change, message):
    with pytest.raises(ValueError, match=message):
        ExactPCMLP("ExactPolicy", Upstream(), problem=dataclasses.replace(Upstream().problem(), **change)).learn(1)
