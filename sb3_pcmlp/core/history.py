"""The columns of a flat observation that hold its recent past."""

from typing import TypeVar

import numpy as np
import torch as th

MAX_HISTORY = 64
_Rows = TypeVar("_Rows", np.ndarray, th.Tensor)


class History:
    """
    A block for each past step, newest first: the change of the observation, the action vector, and a 1. Before an
    episode's first step the blocks are 0. Changes say what stacked observations would, but in a form that is not lost
    in their sizes.

    :param n_read: The columns that the env itself gives, which come first in a row
    :param offset: Where the blocks begin. They are last in a row.
    """

    def __init__(self, length: int, n_read: int, action_size: int, offset: int) -> None:
        self.length, self.n_read, self.offset = length, n_read, offset
        self.block_size = n_read + action_size + 1
        self.size = length * self.block_size

    def pushed(self, rows: th.Tensor, action: th.Tensor, next_rows: th.Tensor) -> th.Tensor:
        """``next_rows``, with the past that follows from taking these actions in ``rows``."""
        if not self.length:
            return next_rows
        change = (next_rows - rows)[:, : self.n_read]
        block = [change, action.to(rows), th.ones_like(change[:, :1])]
        return th.cat([next_rows[:, : self.offset], *block, rows[:, self.offset : -self.block_size]], dim=1)

    def fill(
        self,
        obs: np.ndarray,
        action: np.ndarray,
        next_obs: np.ndarray,
        continues: np.ndarray,
        before: np.ndarray | None,
    ) -> None:
        """
        Write the past into the rows of consecutive steps.

        :param continues: Whether the next row is the next step of the same episode
        :param before: The whole row that the first step starts from, if its episode began earlier
        """
        if not (self.length and len(obs)):
            return
        earlier = np.zeros(self.size) if before is None else before[self.offset :]
        own = np.column_stack([(next_obs - obs)[:, : self.n_read], action, np.ones(len(obs))])
        blocks = np.concatenate([earlier.reshape(self.length, -1)[::-1], own])
        stretch = np.concatenate([np.zeros(self.length + 1), np.cumsum(~continues[:-1])])
        for rows, age in ((next_obs, 0), (obs, 1)):
            for lag in range(self.length):
                source = slice(self.length - lag - age, len(blocks) - lag - age)
                is_same_episode = stretch[source] == stretch[self.length :]
                rows[:, self._block(lag)] = blocks[source] * is_same_episode[:, None]

    def blocks(self, rows: np.ndarray) -> np.ndarray:
        """A view of shape ``(rows, length, block)``."""
        return rows[:, self.offset :].reshape(len(rows), self.length, self.block_size)

    def last_action(self, rows: _Rows) -> tuple[_Rows, _Rows]:
        """The action vector that led to each row, and whether there was one."""
        block = rows[:, self._block(0)]
        return block[:, self.n_read : -1], block[:, -1] > 0.5

    def _block(self, lag: int) -> slice:
        return slice(self.offset + lag * self.block_size, self.offset + (lag + 1) * self.block_size)
