"""The policy cover: the feature covariance ``Σ̂ₙ`` of all past policies."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_pcmlp.core import linalg
from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.scaler import Scaler
from sb3_pcmlp.data.reservoir import Reservoir, thin
from sb3_pcmlp.data.transitions import Transitions, concatenate, rare_outcome_weights
from sb3_pcmlp.interfaces import FeatureMap

# Bounds the temporaries, which would otherwise cost page faults.
_CHUNK_ROWS = 2048
# In standard deviations a step.
_SLOWEST_SPEED = 0.01
# Any action can be tried at once, while a state has to be reached.
_ACTION_WEIGHT = 0.5
# Claims on the reservoir, against 1 for a fair sample. Leverage keeps Σ̂ₙ accurate, and few outcomes are rare.
_LEVERAGE_CLAIM = 2
_RARE_OUTCOME_CLAIM = 0.2


class Cover(nn.Module):
    """
    ``Σ̂ₙ = λI + (1/K) Σ φ(s, a) φ(s, a)ᵀ`` over every step added (Lemma 20).

    The sum is exact while ``φ`` stays as it is. When the scaling under ``φ`` moves, it is rebuilt from the reservoir.
    That is a weighted sample of all steps, and is saved with the agent, so the cover outlives the replay buffer.

    :param reg: λ
    :param steps_per_policy: K
    :param reservoir: Is kept up to date with the steps added, and saved with the cover; a new one if None
    """

    gram: th.Tensor
    whitener: th.Tensor
    input_weights: th.Tensor
    #: Columns that no action moves. They earn no bonus.
    inert: Sequence[int] = ()

    def __init__(
        self,
        codec: Codec,
        scaler: Scaler,
        features: FeatureMap,
        reg: float,
        steps_per_policy: int,
        reservoir: Reservoir | None = None,
    ) -> None:
        super().__init__()
        self.scaler = scaler
        self.features = features
        self.reg = reg
        self.steps_per_policy = steps_per_policy
        self._codec = codec
        self.reservoir = reservoir or Reservoir(codec.obs.size, codec.action.size)
        self.register_buffer("gram", th.zeros(features.n_features, features.n_features, dtype=th.float64))
        self.register_buffer("whitener", linalg.whitener(self.covariance), persistent=False)
        self.register_buffer("input_weights", th.ones(codec.obs.size + codec.action.size))

    @property
    def covariance(self) -> th.Tensor:
        return self.gram / self.steps_per_policy + self.reg * th.eye(len(self.gram)).to(self.gram)

    def information_gain(self) -> float:
        return linalg.information_gain(self.covariance, self.reg)

    def embed(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        """``φ(s, a)``."""
        return self.features(th.cat([state, action], dim=-1) * self.input_weights)

    def hide(self, ignored: list[int], inert: list[int]) -> None:
        """Hide some of the env's columns in the scaling, which all networks share, and pay no bonus for others."""
        self.scaler.ignored, self.inert = self._codec.obs.copies(ignored), inert

    def uncertainty(self, obs: np.ndarray, action: np.ndarray, dtype: th.dtype = th.float64) -> np.ndarray:
        """``sqrt(φᵀ Σ̂ₙ⁻¹ φ)`` for flat observations and action vectors."""
        whitener = self.whitener.to(dtype)
        norms = [linalg.elliptical_norm(features, whitener) for features in self._embed_chunks(obs, action)]
        return th.cat(norms).double().cpu().numpy()

    def begin_with(self, sample: Transitions) -> None:
        """Choose the first scaling, unless there is one, from a sample of the steps that are about to be added."""
        if self.reservoir.is_empty and not self.scaler.scale.any():
            self._follow(sample, np.ones(sample.size))

    def add(self, steps: Transitions, counts: np.ndarray | None = None) -> None:
        """
        Count new steps. The scaling is left alone, unless they are the first.

        :param counts: How many real steps each stands for; 1 by default
        """
        self.begin_with(steps)
        counts = np.ones(steps.size) if counts is None else counts
        held, weights = self.reservoir.view()
        self._set_gram(self.gram + self._gram_of(steps, counts))
        weights = np.concatenate([weights, counts])
        rows = np.arange(len(weights))
        if len(rows) > self.reservoir.capacity:
            # Steps in thinly covered directions and rare rewards survive; crowds merge into heavier steps.
            uncertainty = np.concatenate(
                [self.uncertainty(part.obs, part.action, th.float32) for part in (held, steps)]
            )
            leverage = weights * uncertainty**2 + 1e-30
            importance = _LEVERAGE_CLAIM * leverage / leverage.sum() + weights / weights.sum()
            outcomes = [part._replace(obs=part.obs[:, :0], next_obs=part.obs[:, :0]) for part in (held, steps)]
            rows, probability = thin(
                importance + _RARE_OUTCOME_CLAIM * rare_outcome_weights(concatenate(outcomes)), self.reservoir.capacity
            )
            kept_weights = weights[rows] / probability
            weights = kept_weights * (weights.sum() / kept_weights.sum())
        self.reservoir.merge(steps, rows, weights)
        self.reservoir.add_episode_starts(steps.obs[steps.first])

    def keep(self, steps: Transitions, weights: np.ndarray) -> None:
        """Count just these steps, which must be copies of some that the reservoir has held."""
        self.reservoir.write(steps, weights)
        self._set_gram(self._gram_of(steps, weights))

    def rescale(self, *, anew: bool = False) -> None:
        """Let the scaler follow the data, and ``Σ̂ₙ`` follow the scaler."""
        held, weights = self.reservoir.view()
        if self._follow(held, weights, anew):
            self._set_gram(self._gram_of(held, weights))

    def narrow(self, is_narrow: bool) -> None:
        """Double the inputs of ``φ``, which halves the kernel's length, or undo that. A new scaling undoes it too."""
        # The mean square of the weights is 1 when wide, and 4 when narrow.
        if is_narrow != bool(self.input_weights.square().mean() > 2):
            self.input_weights.mul_(2.0 if is_narrow else 0.5)
            self._set_gram(self._gram_of(*self.reservoir.view()))

    def _follow(self, steps: Transitions, weights: np.ndarray, anew: bool = False) -> bool:
        if not (self.scaler.follow(np.concatenate([steps.obs, steps.next_obs]), np.tile(weights, 2)) or anew):
            return False
        # Visiting a new goal or context is not the policy's doing, so only what moves within an episode counts.
        moves = (steps.obs != steps.next_obs).any(axis=0) & self._codec.obs.is_dynamic
        moves[list(self.inert)] = False
        # A slow column, such as a position, takes many steps to change and so deserves a finer look than a fast one.
        speed = self.scaler.difference(steps.next_obs - steps.obs).square().mean(dim=0).sqrt().cpu().numpy()
        slowness = moves / np.sqrt(speed.clip(min=_SLOWEST_SPEED))
        typical = np.sqrt(np.mean(slowness[moves] ** 2)) if moves.any() else 1.0
        weights = np.concatenate([slowness / typical, np.full(self._codec.action.size, _ACTION_WEIGHT)])
        # Idle columns must not widen the kernel, whose length grows with the number of inputs.
        self.input_weights.copy_(th.as_tensor(weights * math.sqrt(weights.size / (weights**2).sum())))
        return True

    def _embed_chunks(self, obs: np.ndarray, action: np.ndarray) -> Iterator[th.Tensor]:
        for chunks in zip(*(th.as_tensor(array).split(_CHUNK_ROWS) for array in (obs, action)), strict=True):
            yield self.embed(self.scaler(chunks[0]), chunks[1].to(self.gram.device))

    def _gram_of(self, steps: Transitions, weights: np.ndarray) -> th.Tensor:
        gram = th.zeros_like(self.gram)
        roots = th.as_tensor(weights).to(gram).sqrt().split(_CHUNK_ROWS)
        for features, root in zip(self._embed_chunks(steps.obs, steps.action), roots, strict=True):
            weighted = features.double() * root[:, None]
            gram.addmm_(weighted.T, weighted)
        return gram

    def _set_gram(self, gram: th.Tensor) -> None:
        self.gram.copy_(gram)
        self.whitener.copy_(linalg.whitener(self.covariance, self.reg))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._set_gram(self.gram)
