"""The two fits against closed forms, and Lemmas 7 and 16."""

import math

import numpy as np
import pytest
import torch as th

from sb3_pcmlp.core.regression import averaged_projected_sgd, ridge_regression

TRUE_WEIGHTS = th.tensor([[0.6, -0.3, 0.0], [0.1, 0.4, -0.5]], dtype=th.float64)
NOISE = 0.1


def knr_samples(n, seed):
    rng = np.random.default_rng(seed)
    features = th.nn.functional.normalize(th.as_tensor(rng.normal(size=(n, 3))), dim=1)
    return features, features @ TRUE_WEIGHTS.T + th.as_tensor(rng.normal(scale=NOISE, size=(n, 2)))


def prediction_error(weights):
    """E‖Ŵx - W*x‖², exactly: on the unit sphere E[xxᵀ] = I / 3."""
    return float((weights - TRUE_WEIGHTS).square().sum() / 3)


def test_ridge_solves_the_augmented_least_squares_problem():
    features, targets = (tensor.float() for tensor in knr_samples(20, seed=0))
    expected = np.linalg.lstsq(
        np.vstack([features.double(), math.sqrt(0.7) * np.eye(3)]), np.vstack([targets, np.zeros((3, 2))]), rcond=None
    )[0]
    weights = ridge_regression(features, targets, reg=0.7)
    assert weights.dtype == th.float64
    np.testing.assert_allclose(weights, expected.T, atol=1e-12)


def test_sgd_follows_the_closed_form_on_a_constant_sample():
    n, bound, target = 25, 3.0, 2.0
    step = bound**2 / ((bound + target) * math.sqrt(n))
    expected = target * (1 - (1 - (1 - step) ** n) / (n * step))  # the mean of y (1 - (1 - η)ⁱ) over i < n
    assert averaged_projected_sgd(th.ones(n, 1), th.full((n, 1), target), bound).item() == pytest.approx(expected)


def test_sgd_projects_on_the_frobenius_ball():
    weights = averaged_projected_sgd(th.eye(2)[[0, 1, 0]], 2 * th.eye(2)[[0, 1, 0]], norm_bound=1.0, step_size=1.0)
    iterates = np.array([[0, 0], [1, 0], np.array([1, 2]) / math.sqrt(5)])
    np.testing.assert_allclose(weights, np.diag(iterates.mean(axis=0)))


def test_lemmas_7_and_16_sgd_error_falls_with_m_and_stays_under_the_bound():
    bound, delta, errors = 1.0, 0.1, []
    for m in (64, 512, 4096):
        features, targets = knr_samples(m, seed=m)
        target_bound = bound + NOISE * math.sqrt(2 * math.log(2 * 2 * m / delta))
        lemma_16 = 3 * (bound**2 + bound * target_bound) * math.sqrt(math.log(1 / delta) / m)
        errors.append(prediction_error(averaged_projected_sgd(features, targets, bound)))
        assert errors[-1] <= lemma_16  # Lemma 7 prints ln(1/δ) without the root, which is looser
    assert errors[0] > math.sqrt(8) * errors[1] > 8 * errors[2]
    # The bound has teeth at this M: targets that do not belong to their features break it.
    assert prediction_error(averaged_projected_sgd(features, targets.flip(0), bound)) > lemma_16


@pytest.mark.parametrize("fit", [ridge_regression, averaged_projected_sgd])
@pytest.mark.parametrize(
    ("features", "targets", "scale", "message"),
    [
        (th.ones(3, 2), th.ones(4, 1), 1.0, "shape"),
        (th.ones(0, 2), th.ones(0, 1), 1.0, "n >= 1"),
        (th.ones(3, 2), th.full((3, 1), th.nan), 1.0, "NaN"),
        (th.ones(3, 2), th.ones(3, 1), 0.0, "finite number in"),
    ],
)
def test_bad_input_is_refused(fit, features, targets, scale, message):
    with pytest.raises(ValueError, match=message):
        fit(features, targets, scale)


def test_ridge_names_a_penalty_lost_in_rounding():
    with pytest.raises(ValueError, match="Raise reg"):
        ridge_regression(th.ones(4, 2), th.ones(4, 1), reg=1e-30)
