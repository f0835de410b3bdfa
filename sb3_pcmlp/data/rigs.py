"""Several machines whose steps arrive mixed: which one took each step, and where each has come to."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.snapshots import Stateful
from sb3_pcmlp.data import replay, transitions
from sb3_pcmlp.data.transitions import Transitions

# If more than this share of the steps start where the row before ended, they come rig after rig, and not in turns.
_IN_SEQUENCE = 0.9


def checked_names(rig: Any, n_steps: int) -> tuple[list[str], np.ndarray]:
    """The distinct names in the argument ``rig``, and for each step which of them is its own."""
    given = np.asarray(rig)
    if given.shape not in ((), (n_steps,)):
        raise ValueError(
            f"`rig` must be one name or number, or one for each of the {n_steps} steps, got {given.shape}."
        )
    names, indices = np.unique(given.astype(str) if given.dtype == object else given, return_inverse=True)
    # A column of whole numbers may come as floats in one call, and not in the next.
    texts = [str(name).removesuffix(".0") for name in names.tolist()]
    if {"nan", "None", "<NA>"} & set(texts):
        raise ValueError("`rig` is blank for some steps. Give every step the name or number of its rig.")
    return texts, np.broadcast_to(indices, n_steps)


class Rigs(Stateful):
    saved = "names", "n_at_once", "tails"

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        #: What the user has called the rigs. The number of each is its place here.
        self.names: list[str] = []
        #: The most observations that ``explore`` has been given at once.
        self.n_at_once = 1
        #: By rig, the whole row that its last added step led to, if its episode goes on. The latest comes last.
        self.tails: dict[int, np.ndarray] = {}

    def expect(self, n_rigs: int) -> None:
        self.n_at_once = max(self.n_at_once, n_rigs)

    def numbers(self, checked: tuple[list[str], np.ndarray]) -> np.ndarray:
        """For each step, from :func:`checked_names`. A new name gets the next number."""
        names, indices = checked
        known = {name: number for number, name in enumerate(self.names)}
        numbers = [known.setdefault(name, len(known)) for name in names]
        self.names = list(known)
        return np.array(numbers, dtype=np.int32)[indices]

    def guess(self, steps: Transitions, done: np.ndarray) -> np.ndarray:
        """For steps with no names: each goes to a rig that stands where it starts, or else to one that is idle."""
        n_rigs, n_read = self.n_at_once, self.codec.obs.n_read
        numbers = np.zeros(steps.size, dtype=np.int32)
        if n_rigs == 1:
            return numbers
        standing = {rig: transitions.marks(tail[None, :n_read])[0] for rig, tail in self.tails.items()}
        # If several rigs stand there and they take turns, it is the one that has waited longest.
        is_in_sequence = steps.size > n_rigs and (steps.continues | done)[:-1].mean() > _IN_SEQUENCE
        starts, ends = (transitions.marks(rows[:, :n_read]) for rows in (steps.obs, steps.next_obs))
        for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
            rig = next((r for r in (reversed(standing) if is_in_sequence else standing) if standing[r] == start), None)
            if rig is None:
                rig = next((r for r in range(n_rigs) if r not in standing), next(iter(standing), 0))
            numbers[row] = rig
            standing.pop(rig, None)
            if not done[row]:
                standing[rig] = end
        return numbers

    def join(self, steps: Transitions, done: np.ndarray, numbers: np.ndarray) -> None:
        """Set ``first``, ``continues`` and the history of steps that follow on from those added before."""
        tails, n_read, history = self.tails, self.codec.obs.n_read, self.codec.obs.history
        for rows in sorted(transitions.groups(numbers), key=lambda rows: rows[-1]):
            rig, obs, next_obs = int(numbers[rows[0]]), steps.obs[rows], steps.next_obs[rows]
            tail = tails.pop(rig, None)
            goes_on = tail is not None and np.array_equal(tail[:n_read], obs[0, :n_read])
            continues = np.append((next_obs[:-1, :n_read] == obs[1:, :n_read]).all(axis=1), False) & ~done[rows]
            history.fill(obs, steps.action[rows], next_obs, continues, tail if goes_on else None)
            steps.obs[rows], steps.next_obs[rows] = obs, next_obs
            steps.first[rows] = np.append(not goes_on, done[rows[:-1]])
            if not done[rows[-1]]:
                tails[rig] = next_obs[-1].copy()
        steps.continues[:-1] &= np.diff(numbers) == 0

    def renew_tails(self, buffer: ReplayBuffer) -> None:
        """Give them the history that the codec now has, from replay. With an empty one, they are dropped."""
        if not replay.count(buffer):
            self.tails.clear()
        tails, obs = self.tails, self.codec.obs
        for rig, tail in tails.items():
            newest = replay.newest_of_rig(buffer, self.codec, rig).next_obs
            same = newest[(newest[:, : obs.n_read] == tail[: obs.n_read]).all(axis=1)]
            tails[rig] = same[-1] if len(same) else obs.widened(th.as_tensor(tail[None])).numpy()[0]
