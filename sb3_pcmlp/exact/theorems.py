"""
The hyperparameters of Theorems 14 and 15 as the appendix prints them, with λ = 1. See docs/theory.md.

The appendix disagrees with itself in these places:

- Lemmas 12 and 18: They state no condition on λ, but need λ ≥ 1. At the tables' λ = 0.01, one unit feature gives a
  trace of 100 against Lemma 18's bound of 9.2. Two orthogonal unit features give a bonus of 10c against Lemma 12's
  6.1c. We test both lemmas at λ ≥ 1, and both counterexamples.
- Lemma 20: It requires λ ≤ 1, so only λ = 1 suits all the lemmas.
- Theorem 14, N: ``80x ln(40x)``, with ``x = H⁶d²/ε²``, does not meet the proof's condition ``400x ln(1 + N) ≤ N``. On
  the lock it gives 2.4ε. The pattern of Theorem 15, ``800x ln(400x)``, would meet it.
- Theorem 14, c: The statement has ``H√(d + 1)`` and the proof rounds it up to ``2H√d``. With the smaller one, N still
  gives 1.2ε on the lock. We use the statement's.
- Theorem 15, c: The statement has ``Θ(H√(d + 1) / σ)``, the proof ``8HF√dₛ / σ``, and Lemma 9 ``H√(4λF² + Nε_stat) /
  σ``, with no dₛ. We use the proof's.
- Theorem 15, M: The proof needs ``9N²(F² + FB)² ln²(N/δ)``, in which F⁴ has a coefficient of at least 36. Its
  solution has 8.
- Lemmas 7 and 16: Lemma 16 has ``√ln(1/δ)``. Lemma 7 quotes it as ``ln(1/δ)``, and its proof as ``ln(2/δ)``. We test
  Lemma 16's, the tightest.
- Lemmas 9 and 16: Lemma 16 projects on ``‖W‖₂ ≤ F``, but Lemma 9 needs the Frobenius norm bounded. We project on the
  Frobenius ball.
- Lemma 6: Its Gaussian tail ``exp(-t²/σ²)`` is too small: 0.018 at t = 2σ, where the truth is 0.046. We take B from
  the data.
- Lemma 13: It allows ``b̂ ≤ 4b``, but its formula and Lemma 20 give ``b ≤ b̂ ≤ 2b``. We test the factor 2.
- Lemma 19: It prints ``V̂ₕ(s')``. The identity holds with ``V̂ₕ₊₁(s')``, as Lemma 10 uses it. We test both.
"""

import math
from dataclasses import dataclass

from sb3_pcmlp.exact.checks import check_between, check_counts


@dataclass(frozen=True)
class SampleSizes:
    """
    What a theorem asks for.

    :param n_iterations: N.
    :param model_samples: M, drawn from the cover's mixture in each iteration.
    :param cover_samples: K, drawn from the newest policy in each iteration.
    :param bonus_coef: c.
    """

    n_iterations: int
    model_samples: int
    cover_samples: int
    bonus_coef: float

    @property
    def total_samples(self) -> int:
        """``N (M + K)``."""
        return self.n_iterations * (self.model_samples + self.cover_samples)


def _cover_samples(n_iterations: int, n_features: int, delta: float) -> int:
    return math.ceil(32 * n_iterations**2 * math.log(8 * n_iterations * n_features / delta))


def linear_mdp_sample_sizes(
    *, horizon: int, n_features: int, n_models: int, epsilon: float, delta: float
) -> SampleSizes:
    """
    Theorem 14.

    :param horizon: H.
    :param n_features: d.
    :param n_models: The size of the model class.
    :param epsilon: The largest shortfall from the best return, in (0, 1).
    :param delta: The guarantee fails with probability at most 2δ; in (0, 0.5).
    """
    check_counts(horizon=horizon, n_features=n_features, n_models=n_models)
    check_between(0, 1, epsilon=epsilon)
    check_between(0, 0.5, delta=delta)
    scale = float(horizon) ** 6 * n_features**2 / epsilon**2
    n = math.ceil(80 * scale * math.log(40 * scale))
    m = math.ceil(2 * n * (math.log(n_models) + math.log(n / delta)))
    return SampleSizes(n, m, _cover_samples(n, n_features, delta), horizon * math.sqrt(n_features + 1))


def knr_sample_sizes(
    *, horizon: int, n_features: int, state_dim: int, norm_bound: float, noise_std: float, epsilon: float, delta: float
) -> SampleSizes:
    """
    Theorem 15. Its statement gives only orders for N, M and c, so the constants are those of its proof.

    :param horizon: H.
    :param n_features: d.
    :param state_dim: dₛ.
    :param norm_bound: F.
    :param noise_std: σ.
    :param epsilon: The largest shortfall from the best return, in (0, 1).
    :param delta: The guarantee fails with probability at most 2δ; in (0, 0.5).
    """
    check_counts(horizon=horizon, n_features=n_features, state_dim=state_dim)
    check_between(0, norm_bound=norm_bound, noise_std=noise_std)
    check_between(0, 1, epsilon=epsilon)
    check_between(0, 0.5, delta=delta)
    scale = 6400 * float(horizon) ** 6 * norm_bound**2 * state_dim * n_features / (noise_std * epsilon) ** 2
    n = max(1, math.ceil(2 * scale * math.log(scale)))
    noise = noise_std**2 * norm_bound**2 * state_dim
    leading = (8 * norm_bound**4 + 9 * noise * math.log(2 * state_dim * n / delta)) * (math.log(n / delta) * n) ** 2
    m = max(1, math.ceil(leading + 18 * noise * math.log(leading + 18 * noise)))
    bonus_coef = 8 * horizon * norm_bound * math.sqrt(state_dim) / noise_std
    return SampleSizes(n, m, _cover_samples(n, n_features, delta), bonus_coef)


def information_gain_bound(*, n_iterations: int, n_features: int, reg: float) -> float:
    """
    Lemma 12's ``d ln(1 + N / λ)``, which the information gain of no N policies exceeds when ``‖φ‖ ≤ 1``.

    :param n_iterations: N.
    :param n_features: d.
    :param reg: λ.
    """
    check_counts(n_iterations=n_iterations, n_features=n_features)
    check_between(0, reg=reg)
    return n_features * math.log1p(n_iterations / reg)
