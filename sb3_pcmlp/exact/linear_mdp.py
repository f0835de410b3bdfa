"""Linear MDPs: maximum likelihood over a finite class, and planning by dynamic programming."""

from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from sb3_pcmlp.exact.checks import TOLERANCE, check_counts, check_features, check_rewards
from sb3_pcmlp.exact.oracle import Transitions, empirical_bonus

MAX_TABLE_ENTRIES = 50_000_000


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearMDP:
    """
    What is known of an MDP with S states, A actions and transitions ``P(· | s, a) = μ φ(s, a)`` for an unknown μ.

    Tables are dense: ``max(n, horizon) * S * S * A`` may not exceed 50 million.

    :param features: φ, shape (S, A, d), with norms of at most 1 and d of at most 1,024.
    :param rewards: Shape (S, A), in [0, 1].
    :param models: The candidates for μ, shape (n, S, d). Of equally likely candidates the first is taken.
    :param horizon: H, the length of every episode.
    :param mix_columns: Let each column of μ come from a different candidate, so that n candidates describe a class
        of ``n ** d`` models. The features must then be one-hot.
    """

    features: np.ndarray
    rewards: np.ndarray
    models: np.ndarray
    horizon: int
    mix_columns: bool = False

    def __post_init__(self) -> None:
        check_counts(horizon=self.horizon)
        for name in ("features", "rewards", "models"):
            object.__setattr__(self, name, np.array(getattr(self, name), dtype=np.float64))
        features, rewards, models = self.features, self.rewards, self.models
        shapes_agree = features.ndim == 3 and (rewards.shape, models.shape[1:]) == (
            features.shape[:2],
            features.shape[::2],
        )
        if not shapes_agree or models.size == 0 or rewards.size == 0:
            raise ValueError(
                "Pass non-empty features (S, A, d), rewards (S, A) and models (n, S, d), "
                f"not {features.shape}, {rewards.shape} and {models.shape}."
            )
        if max(len(models), self.horizon) * len(features) * rewards.size > MAX_TABLE_ENTRIES:
            raise ValueError(
                f"max(n, horizon) * S * S * A exceeds {MAX_TABLE_ENTRIES:,}. List fewer models (see mix_columns), "
                "or use PCMLP, which needs no tables."
            )
        check_features(features)
        check_rewards(rewards)
        if self.mix_columns and not (np.isin(features, (0, 1)).all() and (features.sum(axis=-1) == 1).all()):
            raise ValueError("mix_columns=True needs one-hot features. With other features, list every model.")
        for index, model in enumerate(models):
            transitions = features @ model.T
            if not (transitions.min() >= -TOLERANCE and np.abs(transitions.sum(axis=-1) - 1).max() <= TOLERANCE):
                raise ValueError(f"models[{index}] @ features[s, a] must be a distribution over states for every s, a.")


def optimal_q_values(transitions: np.ndarray, rewards: np.ndarray, horizon: int) -> np.ndarray:
    """Backward induction on transitions (S, A, S) and rewards (S, A). The result has shape (H, S, A)."""
    q_values = np.empty((horizon, *rewards.shape))
    values = np.zeros(len(rewards))
    for step in reversed(range(horizon)):
        q_values[step] = rewards + transitions @ values
        values = q_values[step].max(axis=-1)
    return q_values


class LinearMDPOracle:
    """The ``Oracle`` of a linear MDP. A plan holds the probability of each action, shape (H, S, A)."""

    def __init__(self, mdp: LinearMDP, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        n_states, n_actions, self.n_features = mdp.features.shape
        for space, size in ((observation_space, n_states), (action_space, n_actions)):
            if not (isinstance(space, spaces.Discrete) and space.n == size and space.start == 0):
                raise ValueError(
                    f"This LinearMDP needs Discrete({n_states}) observations and Discrete({n_actions}) actions, "
                    f"both starting at 0, but the env has {observation_space} and {action_space}."
                )
        self.mdp = mdp
        self.horizon = mdp.horizon

    def features(self, obs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self.mdp.features[obs, actions]

    def initial_model(self) -> np.ndarray:
        return self.mdp.models[0]

    def fit(self, data: Transitions, rng: np.random.Generator) -> np.ndarray:
        models = self.mdp.models
        shape = (*self.mdp.rewards.shape, len(self.mdp.rewards))
        distinct, counts = np.unique(np.ravel_multi_index(data, shape), return_counts=True)
        obs, actions, next_obs = np.unravel_index(distinct, shape)
        features = self.features(obs, actions)
        probabilities = np.array([np.einsum("td,td->t", model[next_obs], features) for model in models])
        # The floor keeps the ranking meaningful when every candidate calls some transition impossible.
        log_likelihoods = counts * np.log(np.maximum(probabilities, np.finfo(np.float64).tiny))
        if not self.mdp.mix_columns:
            return models[log_likelihoods.sum(axis=1).argmax()]
        # With one-hot features a transition speaks of one column only, so the maximum splits by column.
        best = (log_likelihoods @ features).argmax(axis=0)
        return models[best, :, np.arange(self.n_features)].T

    def plan(self, model: np.ndarray, factor: np.ndarray) -> np.ndarray:
        features, rewards = self.mdp.features, self.mdp.rewards
        bonus = empirical_bonus(features.reshape(-1, self.n_features), factor, self.horizon).reshape(rewards.shape)
        q_values = optimal_q_values(features @ model.T, rewards + bonus, self.horizon)
        # Tied actions share the probability, so no action is favoured for its index.
        best = q_values >= q_values.max(axis=-1, keepdims=True) * (1 - 1e-12) - 1e-15
        return best / best.sum(axis=-1, keepdims=True)

    def act(self, plans: np.ndarray, obs: np.ndarray, steps: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        probabilities = plans[np.arange(len(obs)), steps, obs]
        if rng is not None:
            # The largest of independent uniform draws is a uniform choice among the tied actions.
            probabilities = probabilities * rng.random(probabilities.shape)
        return probabilities.argmax(axis=-1)
