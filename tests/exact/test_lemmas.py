"""The appendix's lemmas on small problems whose expectations are exact. Each test also shows a case that breaks it."""

import itertools
import math

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_pcmlp.exact import LinearMDP, information_gain, information_gain_bound
from sb3_pcmlp.exact.linear_mdp import LinearMDPOracle, optimal_q_values
from sb3_pcmlp.exact.oracle import bonus_factor, empirical_bonus

S, A, D, H = 5, 2, 3, 4


def random_linear_mdp(seed):
    """Dense features on the simplex. Model 0 is the truth."""
    rng = np.random.default_rng(seed)
    models = rng.dirichlet(np.full(S, 0.3), size=(6, D)).transpose(0, 2, 1)
    features = rng.dirichlet(np.full(D, 0.3), size=(S, A))
    mdp = LinearMDP(features=features, rewards=rng.random((S, A)), models=models, horizon=H)
    return mdp, LinearMDPOracle(mdp, spaces.Discrete(S), spaces.Discrete(A)), rng


def occupancies(transitions, policy):
    """dₕ(s, a) from state 0, by the forward recursion."""
    states, result = np.eye(len(transitions))[0], []
    for probabilities in policy:
        result.append(states[:, None] * probabilities)
        states = np.einsum("sa,sat->t", result[-1], transitions)
    return np.array(result)


def value(transitions, rewards, policy):
    return (occupancies(transitions, policy) * rewards).sum()


def second_moment(features, distribution):
    return np.einsum("sa,sai,saj->ij", distribution, features, features)


def ideal_bonus(features, covariance, c):
    """bₙ of A.2, by a plain inverse."""
    return np.minimum(c * np.sqrt(np.einsum("...i,ij,...j->...", features, np.linalg.inv(covariance), features)), H)


def product_bonus(features, covariance, c):
    flat = features.reshape(-1, features.shape[-1])
    return empirical_bonus(flat, bonus_factor(th.tensor(covariance), c), H).reshape(features.shape[:-1])


def test_dynamic_programming_equals_the_best_of_all_deterministic_policies():
    rng = np.random.default_rng(0)
    transitions, rewards = rng.dirichlet(np.ones(3), size=(3, 2)), rng.random((3, 2))
    policies = (np.eye(2)[np.reshape(actions, (3, 3))] for actions in itertools.product(range(2), repeat=9))
    best = max(value(transitions, rewards, policy) for policy in policies)
    assert optimal_q_values(transitions, rewards, 3)[0, 0].max() == pytest.approx(best)


def test_lemma_8_the_plan_is_optimistic_in_a_wrong_linear_model():
    n, margins, margins_without_bonus = 200, [], []
    for seed in range(20):
        mdp, oracle, _ = random_linear_mdp(seed)
        model = 0.9 * mdp.models[0] + 0.1 * mdp.models[1]
        truth, believed = mdp.features @ mdp.models[0].T, mdp.features @ model.T
        cover = occupancies(truth, np.full((H, S, A), 1 / A)).mean(axis=0)
        covariance = np.eye(D) + n * second_moment(mdp.features, cover)
        model_error = (cover * np.abs(believed - truth).sum(axis=-1) ** 2).sum()
        best = optimal_q_values(truth, mdp.rewards, H)[0, 0].max()
        for c, results in ((H * math.sqrt(D + n * model_error), margins), (0, margins_without_bonus)):
            plan = oracle.plan(model, bonus_factor(th.tensor(covariance), c))
            results.append(value(believed, mdp.rewards + product_bonus(mdp.features, covariance, c), plan) - best)
    assert min(margins) >= 0 > min(margins_without_bonus)


def test_lemma_9_planning_is_optimistic_in_a_wrong_knr():
    """Rounding the state to a grid makes exact planning possible, and cannot increase a total variation distance."""
    grid, sigma, n = np.linspace(0, 1, 21), 0.2, 2000
    features = np.stack(np.meshgrid(grid, [0.0, 1.0], indexing="ij"), axis=-1) / math.sqrt(2)
    rewards = np.repeat(grid[:, None], 2, axis=1)
    true_weights = np.array([0.8, 0.5])

    def transitions(weights):
        edges = np.concatenate([[-np.inf], (grid[1:] + grid[:-1]) / 2, [np.inf]])
        return np.diff(th.special.ndtr(th.tensor((edges - (features @ weights)[..., None]) / sigma)).numpy())

    cover = occupancies(transitions(true_weights), np.full((H, len(grid), 2), 0.5)).mean(axis=0)
    covariance = np.eye(2) + n * second_moment(features, cover)
    best = optimal_q_values(transitions(true_weights), rewards, H).max(axis=-1)
    for weights in ([0.7, 0.45], [0.8, 0.1], [0.0, 0.0]):
        model_error = (cover * (features @ (weights - true_weights)) ** 2).sum()
        c = H / sigma * math.sqrt(4 * 1.0**2 + n * model_error)
        believed = transitions(weights)
        assert (optimal_q_values(believed, rewards + product_bonus(features, covariance, c), H).max(-1) >= best).all()
        assert optimal_q_values(believed, rewards, H)[0, 0].max() < best[0, 0]


def summed_traces_and_gain(moments, reg):
    covariance, traces = reg * np.eye(len(moments[0])), 0.0
    for moment in moments:
        traces += np.trace(np.linalg.solve(covariance, moment))
        covariance = covariance + moment
    return traces, float(information_gain(th.tensor(covariance), reg))


@pytest.mark.parametrize("reg", [1.0, 3.0])
def test_lemmas_12_and_18_bound_the_bonuses_of_policies_that_chase_them(reg):
    n, c = 100, 0.5
    mdp, oracle, _ = random_linear_mdp(0)
    truth = mdp.features @ mdp.models[0].T

    def run(update_cover):
        covariance, moments, bonuses = reg * np.eye(D), [], []
        for _ in range(n):
            plan = oracle.plan(mdp.models[0], bonus_factor(th.tensor(covariance), c))
            distribution = occupancies(truth, plan).mean(axis=0)
            bonuses.append((distribution * ideal_bonus(mdp.features, covariance, c)).sum())
            moments.append(second_moment(mdp.features, distribution))
            covariance = covariance + update_cover * moments[-1]
        return sum(bonuses[1:]), *summed_traces_and_gain(moments, reg)

    bonuses, traces, gain = run(update_cover=True)
    assert gain <= traces <= 2 * gain
    assert bonuses <= c * math.sqrt(2 * n * gain)
    assert gain <= information_gain_bound(n_iterations=n, n_features=D, reg=reg)
    stale_bonuses, _, stale_gain = run(update_cover=False)
    assert stale_bonuses > c * math.sqrt(2 * n * stale_gain)


@pytest.mark.parametrize(("reg", "holds"), [(1.0, True), (0.01, False)])
def test_lemmas_12_and_18_fail_below_a_reg_of_one(reg, holds):
    """Two policies, each with a unit feature of its own. The second meets a cover that holds only the first."""
    n, c, features = 2, 0.1, np.eye(2)
    covariances = [reg * np.eye(2) + features[:count].T @ features[:count] for count in range(n + 1)]
    # Below its cap, Lemma 13's bonus is √2 times that of these lemmas.
    bonuses = np.array([product_bonus(features, covariances[i], c)[i] for i in range(n)]) / math.sqrt(2)
    gain = float(information_gain(th.tensor(covariances[n]), reg))
    assert [*bonuses, gain] == pytest.approx([c / math.sqrt(reg)] * n + [n * math.log1p(1 / reg)])
    assert (((bonuses / c) ** 2).sum() <= 2 * gain) == holds
    assert (bonuses[1] <= c * math.sqrt(2 * n * gain)) == holds


def test_lemma_13_bonus_has_its_closed_form_and_cap():
    bonus = product_bonus(np.array([[1.0, 0], [0, 1], [0.6, 0]]), np.diag([2.0, 1e-6]), c=3)
    np.testing.assert_allclose(bonus, [3, 2 * H, 1.8])


def test_lemmas_13_and_20_the_empirical_bonus_lies_between_its_bounds():
    n, delta, c = 30, 0.05, 2.0

    def bounds_hold(seed, k):
        mdp, _, rng = random_linear_mdp(seed)
        directions = rng.normal(size=(200, D))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        exact, estimate, lemma_20, lemma_13 = np.eye(D), np.eye(D), True, True
        for distribution in rng.dirichlet(np.ones(S * A), size=n):
            exact += second_moment(mdp.features, distribution.reshape(S, A))
            estimate += second_moment(mdp.features, rng.multinomial(k, distribution).reshape(S, A) / k)
            ratios = np.linalg.eigvals(np.linalg.solve(estimate, exact)).real
            lemma_20 &= ratios.min() >= 1 / 2 and ratios.max() <= 2
            bonus_ratios = product_bonus(directions, estimate, c) / ideal_bonus(directions, exact, c)
            lemma_13 &= bonus_ratios.min() >= 1 and bonus_ratios.max() <= 2  # the lemma allows 4
        return lemma_20, lemma_13

    k = math.ceil(32 * n**2 * math.log(8 * n * D / delta))
    assert np.all([bounds_hold(seed, k) for seed in range(20)])
    assert not np.all([bounds_hold(seed, 1) for seed in range(20)], axis=0).any()


@pytest.mark.parametrize("seed", range(3))
def test_lemma_19_simulation_lemma_holds_with_the_next_steps_value(seed):
    mdp, oracle, _ = random_linear_mdp(seed)
    truth, believed = mdp.features @ mdp.models[0].T, mdp.features @ mdp.models[1].T
    bonus = product_bonus(mdp.features, np.eye(D), c=1)
    policy = oracle.plan(mdp.models[1], bonus_factor(th.eye(D, dtype=th.float64), 1))
    values = np.vstack([optimal_q_values(believed, mdp.rewards + bonus, H).max(axis=-1), np.zeros(S)])

    def right_side(step_values):
        return (occupancies(truth, policy) * (bonus + np.einsum("sat,ht->hsa", believed - truth, step_values))).sum()

    gap = values[0, 0] - value(truth, mdp.rewards, policy)
    assert gap == pytest.approx(right_side(values[1:]))
    assert gap != pytest.approx(right_side(values[:-1]))  # the index h that the appendix prints
