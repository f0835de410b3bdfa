"""Dynamics for numbered states and actions: the steps that have been seen, and how often."""

from typing import Any

import numpy as np
import torch as th

from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.interfaces import Dynamics


class Table(Dynamics):
    """
    A row for each different step, so memory grows with the steps and not with the space.

    A *pair* is ``state * n_actions + action``, with both counted from 0.
    """

    is_stochastic = True

    def __init__(self, state_size: int, action_size: int) -> None:
        super().__init__()
        self.n_actions = action_size
        self.clear()

    def clear(self) -> None:
        #: In ascending order: the pair in the upper 32 bits, and the next state in the lower.
        self.keys = np.zeros(0, np.int64)
        #: For each key: how often it was seen, how often it terminated, and the sum of its rewards.
        self.totals = np.zeros((0, 3))

    def add(self, pairs: np.ndarray, next_states: np.ndarray, steps: Transitions, counts: np.ndarray) -> None:
        new = counts[:, None] * np.column_stack([np.ones(steps.size), steps.terminated, steps.reward])
        self.keys, rows = np.unique(np.append(self.keys, pairs << 32 | next_states), return_inverse=True)
        self.totals = np.column_stack([np.bincount(rows, part) for part in np.vstack([self.totals, new]).T])

    def steps(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The pair, the next state and the count of each row."""
        return self.keys >> 32, self.keys & (2**32 - 1), self.totals[:, 0]

    def visits(self, pairs: np.ndarray) -> np.ndarray:
        before, after = self._cumulative_counts(pairs)
        return after - before

    def next_states(self, pairs: np.ndarray, *, draws: bool) -> np.ndarray:
        """Drawn, or the likeliest. A pair that was never tried leads nowhere."""
        own, following, counts = self.steps()
        before, after = self._cumulative_counts(pairs)
        if draws:
            rows = np.searchsorted(counts.cumsum(), before + th.rand(len(pairs)).numpy() * (after - before), "right")
        else:
            rows = np.append(np.lexsort((-counts, own)), 0)[np.searchsorted(own, pairs)]
        return np.where(after > before, np.append(following, 0)[rows], pairs // self.n_actions)

    def outcomes(self, pairs: np.ndarray, next_states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean reward and the probability of termination. A step that was never seen gets the median reward."""
        keys, means = pairs << 32 | next_states, self.totals / self.totals[:, :1]
        rows = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        is_seen = self.keys[rows] == keys
        return np.where(is_seen, means[rows, 2], np.median(means[:, 2])), is_seen * means[rows, 1]

    def _cumulative_counts(self, pairs: np.ndarray) -> np.ndarray:
        """Of all rows before each pair's, and with them."""
        return np.append(0, self.totals[:, 0].cumsum())[np.searchsorted(self.keys, np.stack([pairs, pairs + 1]) << 32)]

    def get_extra_state(self) -> dict[str, th.Tensor]:
        return {"keys": th.tensor(self.keys), "totals": th.tensor(self.totals)}

    def set_extra_state(self, state: Any) -> None:
        self.keys, self.totals = (state[name].cpu().numpy().copy() for name in ("keys", "totals"))
