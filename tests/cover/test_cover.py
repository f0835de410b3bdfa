import math

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from sb3_pcmlp import PCMLP
from sb3_pcmlp.core import linalg
from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.features import FEATURE_MAPS, RandomFourierFeatures
from sb3_pcmlp.core.scaler import Scaler
from sb3_pcmlp.cover.bonus import Bonus, searches_gaps
from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.data import transitions
from sb3_pcmlp.data.reservoir import thin

CODEC = Codec(spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, (1,)))
K = 50


def new_cover(reg=0.01, features="rff"):
    th.manual_seed(0)
    return Cover(CODEC, Scaler(2), FEATURE_MAPS[features](3, n_features=32), reg, K)


def batch(n, seed=0, centre=0.0, spread=1.0):
    rng = np.random.default_rng(seed)
    obs, never = rng.normal(centre, spread, (n, 2)), np.zeros(n, dtype=bool)
    return transitions.encode(CODEC, obs, rng.uniform(-1, 1, (n, 1)), np.zeros(n), obs + 0.1 * spread, never, never)


def phi(cover, steps):
    return cover.embed(cover.scaler(steps.obs), th.as_tensor(steps.action)).double().numpy()


def closed_form(cover, data, queries):
    covariance = cover.reg * np.eye(32) + phi(cover, data).T @ phi(cover, data) / K
    return np.sqrt((phi(cover, queries) * np.linalg.solve(covariance, phi(cover, queries).T).T).sum(axis=1))


def uncertainty(cover, steps):
    return cover.uncertainty(steps.obs, steps.action)


def test_a_narrow_kernel_finds_the_gap_inside_a_ring_and_keeps_the_closed_form():
    th.manual_seed(0)
    cover, ring = Cover(CODEC, Scaler(2), RandomFourierFeatures(3, n_features=32, bandwidth=2), 0.01, K), batch(500)
    obs = ring.obs / np.linalg.norm(ring.obs, axis=1, keepdims=True)
    ring, centre = ring._replace(obs=obs, next_obs=1.01 * obs), batch(20, spread=0)
    cover.add(ring)
    wide = uncertainty(cover, centre)
    for _ in range(2):
        cover.narrow(True)
        np.testing.assert_allclose(uncertainty(cover, centre), closed_form(cover, ring, centre), rtol=1e-3)
        assert uncertainty(cover, centre).mean() > 1.3 * wide.mean()
    cover.narrow(False)
    np.testing.assert_allclose(uncertainty(cover, centre), wide, rtol=1e-3)


def test_gaps_are_searched_in_turns_and_only_until_an_outcome_differs():
    steps, is_first = batch(10), np.arange(10) == 0
    assert [n for n in range(0, 6000, 500) if searches_gaps(steps, n, 250)] == [2000, 2500, 4000, 4500]
    assert [n for n in range(2000, 10_000, 2000) if searches_gaps(steps, n, 2000)] == [4000, 8000]
    assert not searches_gaps(steps._replace(reward=1.0 * is_first), 2000, 250)
    assert not searches_gaps(steps._replace(terminated=is_first), 2000, 250)


def test_an_agent_that_has_seen_no_reward_searches_gaps_until_its_bonus_is_given():
    steps, never = batch(2000), np.zeros(2000, bool)
    options = {"planner_kwargs": {"n_updates": 0}, "gradient_steps": 1, "history": 0, "hide_noise": False}
    agent = PCMLP.from_spaces(CODEC.obs.space, CODEC.action.space, **options)
    agent.add_transitions(steps.obs, steps.action, steps.reward, steps.next_obs, never, ~never)
    narrow = agent.update().cover.input_weights.clone()
    agent.bonus_coef = 15.0
    th.testing.assert_close(agent.update().cover.input_weights, narrow / 2)


@given(
    st.lists(st.integers(1, 80), min_size=1, max_size=4),
    st.sampled_from([1e-4, 0.01, 1.0]),
    st.sampled_from(list(FEATURE_MAPS)),
)
def test_every_sample_weighs_one_over_k_and_uncertainty_never_rises(sizes, reg, features):
    cover, queries = new_cover(reg, features), batch(20, 99, spread=2)
    batches, previous = [batch(n, seed) for seed, n in enumerate(sizes)], reg**-0.5
    for steps in batches:
        cover.add(steps)
        assert (uncertainty(cover, queries) <= previous * (1 + 1e-6)).all()
        previous = uncertainty(cover, queries)
    np.testing.assert_allclose(previous, closed_form(cover, transitions.concatenate(batches), queries), rtol=1e-3)


def test_the_covariance_follows_the_features_when_their_scaling_moves():
    cover, near, far = new_cover(), batch(100), batch(100, 1, centre=30, spread=5)
    cover.add(near)
    cover.add(far)
    stale = phi(cover, near)
    cover.rescale()
    assert np.abs(phi(cover, near) - stale).max() > 0.1
    np.testing.assert_allclose(
        uncertainty(cover, far), closed_form(cover, transitions.concatenate([near, far]), far), rtol=1e-3
    )


def test_the_reservoir_stands_for_all_data_and_keeps_the_rare():
    cover, rare = new_cover(), batch(5, 1, centre=6, spread=0.1)
    batches = [batch(3000), rare, *(batch(10_000, seed, spread=1 + seed / 8) for seed in range(2, 6))]
    for steps in batches:
        cover.add(steps)
    cover.rescale()
    held, weights = cover.reservoir.read()
    data, queries = transitions.concatenate(batches), batch(50, 9, spread=3)
    assert held.size <= 8192 and weights.sum() == pytest.approx(data.size)
    assert np.isin(rare.obs, held.obs).all()
    np.testing.assert_allclose(uncertainty(cover, queries), closed_form(cover, data, queries), rtol=0.1)


def test_thinning_is_unbiased():
    th.manual_seed(0)
    importance, totals = np.array([100.0, 1, 2, 3, 4, 5, 1, 8]), np.zeros(8)
    for _ in range(3000):
        rows, probability = thin(importance, 4)
        assert len(rows) == 4 and 0 in rows
        totals[rows] += 1 / probability
    np.testing.assert_allclose(totals / 3000, 1, atol=0.15)


def test_a_million_near_identical_features_with_a_tiny_regulariser():
    cover, steps = new_cover(reg=1e-8), batch(50_000, spread=1e-4)
    steps.action[:] = 0.3
    cover.add(batch(10))
    queries, previous = transitions.concatenate([batch(5, 1), steps.take(np.arange(5))]), np.inf
    for _ in range(20):
        cover.add(steps)
        assert (uncertainty(cover, queries) <= previous * (1 + 1e-3)).all()
        previous = uncertainty(cover, queries)
    features = phi(cover, queries)
    solved = np.sqrt((features * np.linalg.solve(cover.covariance.numpy(), features.T).T).sum(axis=1))
    np.testing.assert_allclose(previous, solved, rtol=1e-2)
    # Identical features would give sqrt(K / n); the tiny spread adds two more directions.
    assert 1 <= previous[-1] / math.sqrt(K / 1e6) < 4


def test_information_gain_and_an_indefinite_matrix():
    assert linalg.information_gain(th.diag(th.tensor([0.5, 2.0, 8.0])), 0.5) == pytest.approx(math.log(4 * 16))
    whitener = linalg.whitener(th.diag(th.tensor([4.0, -1e-9])), min_eigenvalue=0.01)
    assert linalg.elliptical_norm(th.eye(2), whitener).tolist() == pytest.approx([0.5, 10])


@pytest.mark.parametrize("name", FEATURE_MAPS)
def test_features_have_norm_one(name):
    th.testing.assert_close(FEATURE_MAPS[name](3)(100 * th.randn(50, 3)).norm(dim=1), th.ones(50))


def test_fourier_features_approximate_the_gaussian_kernel():
    th.manual_seed(0)
    features, (x, y) = RandomFourierFeatures(4, n_features=4096, bandwidth=0.7), 0.7 * th.randn(2, 30, 4)
    kernel = th.exp(-((x - y) ** 2).mean(dim=1) / (2 * 0.7**2))
    th.testing.assert_close((features(x) * features(y)).sum(dim=1), kernel, atol=0.05, rtol=0)


def bonus_on(bonus, cover, steps):
    return bonus(cover.scaler(steps.obs), th.as_tensor(steps.action)).numpy()


def test_the_papers_bonus_is_its_formula():
    cover, queries = new_cover(), batch(100, 1, spread=3)
    cover.add(batch(200))
    bonus = Bonus(cover, coef=2.0, cap=6.0, is_unit_free=False)
    bonus.calibrate(reward_scale=123.0)
    expected = np.minimum(2 * closed_form(cover, batch(200), queries), 6)
    assert 0 < (expected == 6).sum() < 100
    np.testing.assert_allclose(bonus_on(bonus, cover, queries), expected, rtol=1e-3)


def test_the_unit_free_bonus_is_centred_and_fades_as_the_cover_fills():
    cover, steps = new_cover(), batch(200)
    bonus, spreads = Bonus(cover, coef=2.0, cap=None, is_unit_free=True), []
    for _ in range(16):
        cover.add(steps)
        bonus.calibrate(reward_scale=5.0)
        values = bonus_on(bonus, cover, steps)
        assert values.mean() == pytest.approx(0, abs=1e-4)
        spreads.append(np.ptp(values))
    assert spreads[0] < 2 * 5 and spreads[-1] < spreads[0] / 2
