"""Kernelized nonlinear regulators: regression on known features, and planning by random shooting."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_pcmlp.core.regression import averaged_projected_sgd, ridge_regression
from sb3_pcmlp.exact.checks import check_between, check_counts, check_features, check_rewards
from sb3_pcmlp.exact.oracle import Transitions, empirical_bonus

RIDGE_REG = 1e-3  # only there to settle the directions that no sample has reached


@dataclass(frozen=True, eq=False, kw_only=True)
class KNR:
    """
    What is known of a system ``s' = W φ(s, a) + Gaussian noise`` with an unknown W.

    Both functions take NumPy batches in the env's own units, and must accept any state that a model can predict.

    :param feature_fn: ``φ(obs, action) -> (B, d)``, with norms of at most 1 and d of at most 1,024.
    :param reward_fn: ``r(obs, action) -> (B,)``, in [0, 1].
    :param horizon: H, the length of every episode.
    :param norm_bound: F, a bound on the Frobenius norm of W.
    :param fit: ``"sgd"`` is Lemma 16's, which Theorem 15 analyses. ``"ridge"`` needs far fewer samples, and ignores F.
    :param n_candidates: How many action sequences the planner scores for each action that it takes.
    """

    feature_fn: Callable[[np.ndarray, np.ndarray], np.ndarray]
    reward_fn: Callable[[np.ndarray, np.ndarray], np.ndarray]
    horizon: int
    norm_bound: float
    fit: Literal["sgd", "ridge"] = "sgd"
    n_candidates: int = 128

    def __post_init__(self) -> None:
        check_counts(horizon=self.horizon, n_candidates=self.n_candidates)
        check_between(0, norm_bound=self.norm_bound)
        if not (callable(self.feature_fn) and callable(self.reward_fn)):
            raise ValueError("feature_fn and reward_fn must be functions of (obs, action).")
        if self.fit not in ("sgd", "ridge"):
            raise ValueError(f"fit must be 'sgd' or 'ridge', not {self.fit!r}.")


class KNROracle:
    """The ``Oracle`` of a KNR. A plan stacks W on the bonus factor, and the search runs when an action is needed."""

    def __init__(self, knr: KNR, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        if not (
            isinstance(observation_space, spaces.Box)
            and isinstance(action_space, spaces.Box)
            and len(observation_space.shape) == len(action_space.shape) == 1
        ):
            raise ValueError(
                f"A KNR needs flat Box observations and actions, not {observation_space} and {action_space}. "
                "Flatten them, or use a LinearMDP for Discrete spaces."
            )
        self.knr = knr
        self.horizon = knr.horizon
        self.action_space = action_space
        self.state_dim = observation_space.shape[0]
        obs = np.clip(np.zeros((2, self.state_dim)), observation_space.low, observation_space.high)
        self.n_features = self.features(obs, np.stack([action_space.low, action_space.high])).shape[1]

    def features(self, obs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        features = np.asarray(self.knr.feature_fn(obs, actions), dtype=np.float64)
        if features.ndim != 2 or len(features) != len(obs):
            raise ValueError(f"feature_fn must return shape ({len(obs)}, d), not {features.shape}.")
        check_features(features)
        return features

    def initial_model(self) -> np.ndarray:
        return np.zeros((self.state_dim, self.n_features))

    def fit(self, data: Transitions, rng: np.random.Generator) -> np.ndarray:
        order = rng.permutation(len(data.obs))  # SGD must not meet the steps of an episode in a row
        features = th.as_tensor(self.features(data.obs, data.actions)[order])
        targets = th.as_tensor(data.next_obs[order])
        if self.knr.fit == "ridge":
            return ridge_regression(features, targets, RIDGE_REG).numpy()
        return averaged_projected_sgd(features, targets, self.knr.norm_bound).numpy()

    def plan(self, model: np.ndarray, factor: np.ndarray) -> np.ndarray:
        return np.concatenate([model, factor])

    def act(self, plans: np.ndarray, obs: np.ndarray, steps: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        actions = [
            self._search(plan, state, self.horizon - step, rng or np.random.default_rng(0))
            for plan, state, step in zip(plans, obs, steps, strict=True)
        ]
        return np.array(actions, dtype=self.action_space.dtype)

    def _search(self, plan: np.ndarray, state: np.ndarray, n_steps: int, rng: np.random.Generator) -> np.ndarray:
        """The first action of the sampled sequence that earns most on the model's mean path."""
        weights, factor = plan[: self.state_dim], plan[self.state_dim :]
        actions = self._sample_sequences(n_steps, rng)
        states = np.empty((*actions.shape[:2], self.state_dim))
        features = np.empty((*actions.shape[:2], self.n_features))
        for step in range(n_steps):
            states[step] = state
            features[step] = self.features(states[step], actions[step])
            state = features[step] @ weights.T
        rewards = self._rewards(np.concatenate(states), np.concatenate(actions))
        scores = rewards + empirical_bonus(np.concatenate(features), factor, self.horizon)
        return actions[0, scores.reshape(n_steps, -1).sum(axis=0).argmax()]

    def _sample_sequences(self, n_steps: int, rng: np.random.Generator) -> np.ndarray:
        """Shape (n_steps, n_candidates, action size). Each repeats actions at its own rate: white noise stays put."""
        low, high = self.action_space.low, self.action_space.high
        # The best action is often a bound, so a third of the draws land on one.
        fractions = rng.uniform(-0.25, 1.25, size=(n_steps, self.knr.n_candidates, len(low)))
        actions = np.clip(low + fractions * (high - low), low, high)
        repeats = rng.random(actions.shape[:2]) < rng.random(self.knr.n_candidates)
        for step in range(1, n_steps):
            actions[step, repeats[step]] = actions[step - 1, repeats[step]]
        return actions

    def _rewards(self, obs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        rewards = np.asarray(self.knr.reward_fn(obs, actions), dtype=np.float64)
        if rewards.shape != (len(obs),):
            raise ValueError(f"reward_fn must return shape ({len(obs)},), not {rewards.shape}.")
        check_rewards(rewards)
        return rewards
