import math

import pytest

from sb3_pcmlp.exact import information_gain_bound, knr_sample_sizes, linear_mdp_sample_sizes

LINEAR = {"horizon": 2, "n_features": 3, "n_models": 10, "epsilon": 0.5, "delta": 0.1}
REGULATOR = {
    "horizon": 2,
    "n_features": 3,
    "state_dim": 4,
    "norm_bound": 1.5,
    "noise_std": 0.5,
    "epsilon": 0.5,
    "delta": 0.1,
}


def test_theorem_14_on_a_worked_example():
    sizes = linear_mdp_sample_sizes(**LINEAR)  # H⁶d²/ε² = 2304
    n = 184_320 * math.log(92_160)
    assert sizes.n_iterations == math.ceil(n)
    assert sizes.model_samples == pytest.approx(2 * n * math.log(100 * n), rel=1e-5)
    assert sizes.cover_samples == pytest.approx(32 * n**2 * math.log(240 * n), rel=1e-5)
    assert sizes.bonus_coef == 4
    assert sizes.total_samples == pytest.approx(n * (sizes.model_samples + sizes.cover_samples), rel=1e-5)


def test_theorem_14_takes_a_class_too_large_for_a_float():
    small, large = (linear_mdp_sample_sizes(**LINEAR | {"n_models": n}) for n in (1, 2**2000))
    assert large.model_samples - small.model_samples == pytest.approx(4000 * small.n_iterations * math.log(2))


def test_theorem_15_on_a_worked_example():
    sizes = knr_sample_sizes(**REGULATOR)  # H⁶F²dₛd/(σε)² = 27648, σ²F²dₛ = 2.25, F⁴ = 5.0625
    n = 12_800 * 27_648 * math.log(6400 * 27_648)
    assert sizes.n_iterations == math.ceil(n)
    assert sizes.model_samples == pytest.approx((40.5 + 20.25 * math.log(80 * n)) * (math.log(10 * n) * n) ** 2)
    assert sizes.cover_samples == pytest.approx(32 * n**2 * math.log(240 * n))
    assert sizes.bonus_coef == 96


def test_the_printed_n_meets_its_proofs_condition_in_theorem_15_but_not_in_theorem_14():
    def shortfall(sizes):
        gain = information_gain_bound(n_iterations=sizes.n_iterations, n_features=3, reg=1)
        return 10 * 2**2 * sizes.bonus_coef * math.sqrt(gain / sizes.n_iterations)

    assert shortfall(knr_sample_sizes(**REGULATOR)) <= 0.5 < shortfall(linear_mdp_sample_sizes(**LINEAR))


def test_the_printed_m_of_theorem_15_misses_its_proofs_condition():
    sizes = knr_sample_sizes(**REGULATOR | {"noise_std": 1e-4})
    n, bound = sizes.n_iterations, 1.5
    needed = 9 * n**2 * (2 * bound**2) ** 2 * math.log(n / 0.1) ** 2  # B = F without noise
    assert needed / sizes.model_samples == pytest.approx(4.5, rel=1e-3)


def test_information_gain_bound_has_its_closed_form():
    assert information_gain_bound(n_iterations=6, n_features=5, reg=2) == pytest.approx(5 * math.log(4))


@pytest.mark.parametrize(("name", "bad"), [("epsilon", 1), ("delta", 0.5), ("horizon", 0), ("n_features", 1.5)])
def test_arguments_outside_the_theorems_are_refused(name, bad):
    for function, arguments in ((linear_mdp_sample_sizes, LINEAR), (knr_sample_sizes, REGULATOR)):
        with pytest.raises(ValueError, match=name):
            function(**arguments | {name: bad})
