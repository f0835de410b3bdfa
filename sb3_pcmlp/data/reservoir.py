"""A bounded, weighted sample of all real steps, saved with the agent."""

import numpy as np
import torch as th
from torch import nn

from sb3_pcmlp.data.transitions import Transitions

# These bound the size of the zip, and the time that rebuilding Σ̂ₙ takes.
_MAX_ROWS = 8192
_MAX_VALUES = 2**23
_MAX_EPISODE_STARTS = 256
# Keeps temporaries small.
_MOVED_ROWS = 1024
# The table's last column is the sum of those of these that hold for a step.
_TERMINATED, _LACKS_OUTCOME = 1, 2


def thin(importance: np.ndarray, n_kept: int) -> tuple[np.ndarray, np.ndarray]:
    """
    Choose ``n_kept`` distinct rows with probabilities proportional to ``importance``, as far as they stay below 1.

    :return: The rows, and the probability that each had. Dividing weights by it keeps every weighted sum unbiased.
    """
    descending = np.sort(importance)[::-1]
    remainder = np.cumsum(descending[::-1])[::-1]
    thresholds = remainder[:n_kept] / np.arange(n_kept, 0, -1)
    threshold = thresholds[np.argmax(descending[:n_kept] <= thresholds)]
    probability = np.minimum(importance / threshold, 1.0)
    # Evenly spaced picks along the stream spread over every trajectory, with less variance than independent ones.
    picks = np.searchsorted(np.cumsum(probability), np.arange(n_kept) + th.rand(()).item())
    rows = np.unique(picks.clip(max=len(importance) - 1))
    return rows, probability[rows]


class Reservoir(nn.Module):
    """Holds steps with the number of real steps that each stands for, and the latest first observations of episodes."""

    table: th.Tensor
    weights: th.Tensor
    episode_starts: th.Tensor
    n_episode_starts: th.Tensor

    def __init__(self, obs_size: int, action_size: int) -> None:
        super().__init__()
        self._widths = [obs_size, action_size, 1, obs_size, 1]
        self.capacity = min(_MAX_ROWS, _MAX_VALUES // sum(self._widths))
        self.register_buffer("table", th.zeros(self.capacity, sum(self._widths), dtype=th.float64))
        self.register_buffer("weights", th.zeros(self.capacity, dtype=th.float64))
        self.register_buffer("episode_starts", th.zeros(_MAX_EPISODE_STARTS, obs_size, dtype=th.float64))
        self.register_buffer("n_episode_starts", th.zeros((), dtype=th.float64))

    @property
    def is_empty(self) -> bool:
        return not (self.weights > 0).any()

    def read(self) -> tuple[Transitions, np.ndarray]:
        """A copy of the steps held, oldest first, and their weights."""
        return self._read(self.weights > 0)

    def view(self) -> tuple[Transitions, np.ndarray]:
        """:meth:`read` without the copy. It must not be changed, and holds only until steps are added."""
        used = self.weights > 0
        n_used = int(used.sum())
        return self._read(slice(n_used) if used[:n_used].all() else used)

    def _read(self, rows: th.Tensor | slice) -> tuple[Transitions, np.ndarray]:
        obs, action, reward, next_obs, flags = (p.cpu().numpy() for p in self.table[rows].split(self._widths, 1))
        terminated, lacks = (flags[:, 0].round().astype(int) & flag > 0 for flag in (_TERMINATED, _LACKS_OUTCOME))
        unknown = np.zeros(len(obs), dtype=bool)
        steps = Transitions(obs, action.astype(np.float32), reward[:, 0], next_obs, terminated, unknown, unknown, lacks)
        return steps, self.weights[rows].cpu().numpy()

    def merge(self, steps: Transitions, rows: np.ndarray, weights: np.ndarray) -> None:
        """Of the steps held followed by the new ``steps``, keep the ascending ``rows``, with these weights."""
        held = (self.weights > 0).nonzero()[:, 0]
        old, new = held[rows[rows < len(held)]], steps.take(rows[rows >= len(held)] - len(held))
        # Rows only move up, so they can do that in place, a few at a time.
        for start in range(0, len(old), _MOVED_ROWS):
            moved = old[start : start + _MOVED_ROWS]
            self.table[start : start + len(moved)] = self.table[moved]
        self._write_from(len(old), new, weights)

    def write(self, steps: Transitions, weights: np.ndarray) -> None:
        """Replace the content with at most ``capacity`` steps."""
        self._write_from(0, steps, weights)

    def _write_from(self, row: int, steps: Transitions, weights: np.ndarray) -> None:
        flags = _TERMINATED * steps.terminated + _LACKS_OUTCOME * ~steps.has_outcome
        table = np.column_stack([steps.obs, steps.action, steps.reward, steps.next_obs, flags])
        self.table[row : len(weights)] = th.as_tensor(table)
        self.weights.zero_()
        self.weights[: len(weights)] = th.as_tensor(weights)

    def read_episode_starts(self) -> np.ndarray:
        return self.episode_starts[: max(0, int(self.n_episode_starts))].cpu().numpy()

    def keep_episode_starts(self, is_kept: np.ndarray) -> None:
        kept = self.read_episode_starts()[is_kept]
        self.n_episode_starts.zero_()
        self.add_episode_starts(kept)

    def add_episode_starts(self, obs: np.ndarray) -> None:
        latest = np.concatenate([self.read_episode_starts(), obs])[-_MAX_EPISODE_STARTS:]
        self.episode_starts[: len(latest)] = th.as_tensor(latest)
        self.n_episode_starts.fill_(len(latest))
