"""The combination lock, a linear MDP that random actions need exponentially many episodes to open."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_pcmlp.exact import LinearMDP
from sb3_pcmlp.exact.checks import check_counts


class CombinationLock(gym.Env):
    """
    At each level one action advances and the others jam the lock for good. An episode has ``depth + 1`` steps, and
    the last one pays 1 if the lock is open. States are the levels from 0, then open (``depth``) and jammed.

    :param depth: How many right actions in a row open the lock.
    :param n_actions: Actions to choose from. A random episode succeeds with probability ``n_actions ** -depth``.
    :param combination_seed: Picks the combination, which ``reset`` never changes.
    """

    def __init__(self, depth: int = 10, n_actions: int = 4, combination_seed: int = 0) -> None:
        check_counts(depth=depth, n_actions=n_actions)
        self.depth, self.n_actions = depth, n_actions
        self.open, self.jammed = depth, depth + 1
        self.observation_space = spaces.Discrete(depth + 2)
        self.action_space = spaces.Discrete(n_actions)
        # The extra entropy keeps the combination unrelated to the draws of an agent with the same seed.
        rng = np.random.default_rng([combination_seed, depth, n_actions])
        self.combination = tuple(rng.integers(n_actions, size=depth).tolist())
        self._state = self._steps = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = self._steps = 0
        return self._state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        is_open = self._state == self.open
        if self._state < self.depth:
            self._state = self._state + 1 if action == self.combination[self._state] else self.jammed
        self._steps += 1
        return self._state, float(is_open), False, self._steps > self.depth, {"is_success": is_open}

    def problem(self) -> LinearMDP:
        """
        What ``ExactPCMLP`` may know, which is the same for every combination: each action at each level either jams
        or advances, whatever the others do. That is a class of ``2 ** (depth * n_actions)`` models.
        Jamming is listed first, so an untried action is predicted to jam and only the bonus makes it attractive.
        """
        n_states, n_presses = self.depth + 2, self.depth * self.n_actions
        presses = np.arange(n_presses)
        # One feature for each action at each level, then one for open and one for jammed.
        columns = np.vstack(
            [presses.reshape(self.depth, -1), [n_presses] * self.n_actions, [n_presses + 1] * self.n_actions]
        )
        models = np.zeros((2, n_states, n_presses + 2))
        models[0, self.jammed, presses] = 1
        models[1, presses // self.n_actions + 1, presses] = 1
        models[:, [self.open, self.jammed], [-2, -1]] = 1
        rewards = np.zeros((n_states, self.n_actions))
        rewards[self.open] = 1
        features = np.eye(n_presses + 2)[columns]
        return LinearMDP(features=features, rewards=rewards, models=models, horizon=self.depth + 1, mix_columns=True)
