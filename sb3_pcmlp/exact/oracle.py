"""What the algorithm needs from a family of models, and the bonus that every family plans with."""

import math
from typing import NamedTuple, Protocol

import numpy as np
import torch as th

from sb3_pcmlp.core.linalg import elliptical_norm, whitener


class Transitions(NamedTuple):
    obs: np.ndarray
    actions: np.ndarray
    next_obs: np.ndarray

    @classmethod
    def join(cls, batches: list["Transitions"]) -> "Transitions":
        return cls(*map(np.concatenate, zip(*batches, strict=True)))


class Oracle(Protocol):
    """Fits models and plans in them. A *plan* is a float64 array of fixed shape that defines one policy."""

    horizon: int
    n_features: int

    def features(self, obs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """φ of a batch, shape (B, d)."""

    def initial_model(self) -> np.ndarray:
        """The model before any data."""

    def fit(self, data: Transitions, rng: np.random.Generator) -> np.ndarray:
        """The model of maximum likelihood."""

    def plan(self, model: np.ndarray, factor: np.ndarray) -> np.ndarray:
        """The policy that maximises reward plus ``empirical_bonus(φ, factor, H)`` in the model."""

    def act(self, plans: np.ndarray, obs: np.ndarray, steps: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        """One action per row, each from its own plan at its own step of the episode. No ``rng``, no randomness."""


def bonus_factor(covariance: th.Tensor, bonus_coef: float) -> np.ndarray:
    """The matrix that fixes a bonus: under it, the norm of φ is ``c sqrt(φᵀ Σ̂⁻¹ φ)``."""
    return bonus_coef * whitener(covariance).numpy()


def empirical_bonus(features: np.ndarray, factor: np.ndarray, horizon: int) -> np.ndarray:
    """Lemma 13's ``2 min{c sqrt(½ φᵀ Σ̂⁻¹ φ), H}`` for features of shape (B, d)."""
    norms = elliptical_norm(th.tensor(features), th.tensor(factor)).numpy()
    return 2 * np.minimum(norms / math.sqrt(2), horizon)
