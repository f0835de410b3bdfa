"""A small board game with illegal moves."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

_LINES = np.array([[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]])
_EMPTY, _OWN, _OPPONENT = range(3)


class TicTacToe(gym.Env):
    """Against an opponent who moves at random, and first in half of the games. A win pays 1, and a loss -1."""

    def __init__(self) -> None:
        self.observation_space = spaces.MultiDiscrete([3] * 9)
        self.action_space = spaces.Discrete(9)

    def action_masks(self) -> np.ndarray:
        return self._board == _EMPTY

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._board = np.full(9, _EMPTY)
        if self.np_random.random() < 0.5:
            self._reply()
        return self._board.copy(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._board[action] != _EMPTY:
            raise ValueError(f"Square {action} is taken. Choose among `action_masks()`.")
        self._board[action] = _OWN
        if not self._has_won(_OWN) and self.action_masks().any():
            self._reply()
        reward = float(self._has_won(_OWN)) - float(self._has_won(_OPPONENT))
        return self._board.copy(), reward, reward != 0 or not self.action_masks().any(), False, {}

    def _reply(self) -> None:
        self._board[self.np_random.choice(np.flatnonzero(self.action_masks()))] = _OPPONENT

    def _has_won(self, player: int) -> bool:
        return bool((self._board[_LINES] == player).all(axis=1).any())
