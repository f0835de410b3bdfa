"""Covariance algebra, in float64."""

import math

import torch as th


def whitener(covariance: th.Tensor, min_eigenvalue: float = 1e-12) -> th.Tensor:
    """
    Return ``W`` with ``W Wᵀ = covariance⁻¹``, so that ``φᵀ Σ⁻¹ φ = ‖φᵀ W‖²`` is one matrix product.

    :param min_eigenvalue: Replaces smaller eigenvalues where rounding has left the matrix indefinite
    """
    covariance = covariance.double()
    factor, failed = th.linalg.cholesky_ex(covariance)
    if failed:
        eigenvalues, eigenvectors = th.linalg.eigh(covariance)
        return eigenvectors / eigenvalues.clamp(min=min_eigenvalue).sqrt()
    identity = th.eye(len(covariance), dtype=th.float64, device=covariance.device)
    return th.linalg.solve_triangular(factor, identity, upper=False).T.contiguous()


def elliptical_norm(features: th.Tensor, whitener: th.Tensor) -> th.Tensor:
    """``sqrt(φᵀ Σ⁻¹ φ)`` for each row ``φ`` (appendix A.2), in the whitener's precision."""
    return th.linalg.vector_norm(features.to(whitener.dtype) @ whitener, dim=-1)


def information_gain(covariance: th.Tensor, reg: float) -> float:
    """``ln det(Σ / λ)``, for a covariance ``Σ`` that includes ``λI`` (appendix A.3)."""
    return float(th.linalg.slogdet(covariance.double()).logabsdet) - len(covariance) * math.log(reg)
