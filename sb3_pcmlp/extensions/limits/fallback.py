"""The user's controller: calling it on real steps, and standing in for it on imagined ones."""

import numpy as np
import torch as th

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.scaler import Scaler
from sb3_pcmlp.core.snapshots import Stateful
from sb3_pcmlp.imagination.rollout import Actor
from sb3_pcmlp.world_model.functions import Controller

_MOST_PAIRS = 512
# With fewer pairs of calls than this for each input, the imitation just holds the controller's last action.
_PAIRS_FOR_AN_INPUT = 2
_RIDGE = 1e-6


def fallback_actions(fallback: Controller, codec: Codec, rows: np.ndarray) -> th.Tensor:
    """In policy form, for flat observations."""
    actions = np.asarray(fallback(codec.obs.decode(rows)))
    expected = len(rows), *codec.action.shape
    if actions.shape != expected or actions.dtype.kind not in "biuf" or not np.isfinite(actions).all():
        raise ValueError(
            f"`fallback_policy` must return a finite action for each row of its batch: expected shape {expected}, got "
            f"{actions.dtype} of shape {actions.shape}. Index columns as obs[:, i]."
        )
    return th.as_tensor(codec.action.from_env(actions))


def calling(fallback: Controller, codec: Codec, scaler: Scaler) -> Actor:
    """A controller with no state, for imagined steps."""
    return lambda _, state: (
        codec.action.to_vector(fallback_actions(fallback, codec, scaler.restore(state))).to(state),
    )


class Imitation(Stateful):
    """
    Predicts a controller's change of action from its last action and the last two readings, by least squares.

    That is exact for a PI controller, whose integrator the last action gives away.
    """

    saved = "last_call", "pairs"

    def __init__(self) -> None:
        #: For each env, the readings and the action vector of the latest call.
        self.last_call: np.ndarray | None = None
        #: Two successive calls in each row.
        self.pairs: np.ndarray | None = None

    def record(self, codec: Codec, rows: np.ndarray, vectors: np.ndarray, is_usual: np.ndarray) -> None:
        """Note a real call. It is learned from where its flat observation ``is_usual``."""
        call, last = np.hstack([rows[:, : codec.obs.n_read], vectors]), self.last_call
        self.last_call = call
        if last is None or last.shape != call.shape:
            return
        if codec.action.is_continuous:
            # An action on its bound does not show what the controller wanted.
            is_usual = is_usual & (np.abs(np.hstack([vectors, last[:, codec.obs.n_read :]])) < 1).all(axis=1)
        new = np.hstack([last, call])[is_usual]
        self.pairs = (new if self.pairs is None else np.vstack([self.pairs, new]))[-_MOST_PAIRS:]

    def actor(self, codec: Codec, scaler: Scaler, envs: np.ndarray) -> Actor:
        """For one rollout that goes on from the latest call. ``envs`` says whose future each of its rows is."""
        assert self.last_call is not None
        n_read, last = codec.obs.n_read, self.last_call[envs]
        centre, weights = self._fit(n_read, last.shape[1])

        def act(_time: int, state: th.Tensor) -> tuple[th.Tensor]:
            nonlocal last
            readings = scaler.restore(state)[:, :n_read]
            inputs = np.hstack([last, readings]) - centre
            wanted = th.as_tensor(last[:, n_read:] + inputs @ weights[:-1] + weights[-1])
            vectors = codec.action.to_vector(codec.action.from_vector(wanted))
            last = np.hstack([readings, vectors.numpy()])
            return (vectors.to(state),)

        return act

    def _fit(self, n_read: int, call_size: int) -> tuple[np.ndarray, np.ndarray]:
        """The mean of the inputs, and weights whose last row is the intercept."""
        n_inputs, pairs = call_size + n_read, self.pairs
        if pairs is None or len(pairs) < min(_PAIRS_FOR_AN_INPUT * n_inputs, _MOST_PAIRS):
            return np.zeros(n_inputs), np.zeros((n_inputs + 1, call_size - n_read))
        inputs, changes = pairs[:, :n_inputs], pairs[:, n_inputs:] - pairs[:, n_read:call_size]
        centre, scale = inputs.mean(axis=0), np.where(np.ptp(inputs, axis=0) > 0, inputs.std(axis=0), np.inf)
        table = (inputs - centre) / scale
        slopes = np.linalg.solve(table.T @ table + _RIDGE * len(table) * np.eye(n_inputs), table.T @ changes)
        return centre, np.vstack([slopes / scale[:, None], changes.mean(axis=0)])
