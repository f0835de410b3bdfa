"""Two fits of ``targets ≈ features @ W.T``, the model of a KNR. Both compute in float64 and return ``W``."""

import math

import torch as th

from sb3_pcmlp.core import checks


def _as_samples(features: th.Tensor, targets: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    if features.ndim != 2 or targets.ndim != 2 or len(features) != len(targets) or len(features) == 0:
        raise ValueError(
            "Pass features of shape (n, d) and targets of shape (n, k) with n >= 1, "
            f"not {tuple(features.shape)} and {tuple(targets.shape)}."
        )
    if not (features.isfinite().all() and targets.isfinite().all()):
        raise ValueError("The features or the targets hold NaN or infinity. Drop those samples before fitting.")
    return features.detach().double(), targets.detach().double()


def ridge_regression(features: th.Tensor, targets: th.Tensor, reg: float) -> th.Tensor:
    """
    Minimise ``Σᵢ ‖W xᵢ - yᵢ‖² + reg ‖W‖²`` in closed form, in O(n d² + d³) time.

    :param features: The xᵢ, shape (n, d).
    :param targets: The yᵢ, shape (n, k).
    :param reg: Weight of the squared Frobenius norm, against the sum (not the mean) of the squared errors.
    :return: W, shape (k, d).
    """
    features, targets = _as_samples(features, targets)
    checks.number("reg", reg, exclusive=True)
    gram = features.T @ features
    gram.diagonal().add_(reg)
    factor, failed = th.linalg.cholesky_ex(gram)
    if failed:
        raise ValueError(f"The features are collinear and reg={reg} is lost in rounding. Raise reg or rescale them.")
    return th.cholesky_solve(features.T @ targets, factor).T


def averaged_projected_sgd(
    features: th.Tensor, targets: th.Tensor, norm_bound: float, step_size: float | None = None
) -> th.Tensor:
    """
    Lemma 16: one pass of SGD on the squared error from ``W = 0``, projected on a ball, with the iterates averaged.

    The lemma's error bound needs independent samples, so shuffle trajectories first, and ``‖xᵢ‖ ≤ 1``.
    The ball is the Frobenius one, as Lemma 9 requires; it lies inside the spectral ball that Lemma 16 prints.

    :param features: The xᵢ, shape (n, d), visited in order, one Python step each.
    :param targets: The yᵢ, shape (n, k).
    :param norm_bound: F, the radius of the ball.
    :param step_size: By default the lemma's ``F² / ((F + B) √n)``, where B is the largest norm of a target.
    :return: The mean of ``W₁ = 0, …, Wₙ``, shape (k, d). As in the lemma, the last sample's update is not in it.
    """
    features, targets = _as_samples(features, targets)
    checks.number("norm_bound", norm_bound, exclusive=True)
    if step_size is None:
        target_bound = float(targets.norm(dim=1).max())
        step_size = norm_bound**2 / ((norm_bound + target_bound) * math.sqrt(len(features)))
    checks.number("step_size", step_size, exclusive=True)

    weights = features.new_zeros(targets.shape[1], features.shape[1])
    total = th.zeros_like(weights)
    for feature, target in zip(features, targets, strict=True):
        total += weights
        weights.addr_(th.addmv(target, weights, feature, beta=-1), feature, alpha=-step_size)
        norm = float(th.linalg.vector_norm(weights))
        if norm > norm_bound:
            weights *= norm_bound / norm
    return total / len(features)
