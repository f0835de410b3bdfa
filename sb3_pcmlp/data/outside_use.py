"""Noticing that someone else, such as an evaluation, has used the training env. A step across that would be false."""

import operator
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

# Larger arrays and lists are taken for scenery or logs, and not compared.
_MAX_COMPARED_VALUES = 4096

#: The plain attributes of an env's layers, by the layer's number and the attribute's name.
_Snapshot = dict[tuple[int, str], Any]


class CountedReset:
    """Stands in for an env's ``reset`` and counts the calls."""

    def __init__(self, reset: Any) -> None:
        self.reset, self.n_calls = reset, 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.n_calls += 1
        return self.reset(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the env that is made meanwhile, as for a checkpoint, gets the plain method.
        return operator.itemgetter(0), ([self.reset],)


class EnvWatch:
    """
    While the agent learns, it counts the env's resets. Between two calls of ``learn`` the env is left untouched, so it
    compares the attributes that stepping was seen to change.
    """

    def __init__(self, env: VecEnv) -> None:
        self._env = weakref.ref(env)
        #: Where the last agent's last reset or step led; None if no agent has used the env.
        self.obs: np.ndarray | None = None
        self._counters: list[CountedReset] = []
        self._n_resets_seen = 0
        self._moving: set[tuple[int, str]] = set()
        self._first: _Snapshot | None = None
        self._has_stepped = False
        self._left: _Snapshot | None = None
        self._reset_infos: list[Any] = []

    @classmethod
    def of(cls, env: VecEnv) -> "EnvWatch":
        """The env's own watch, which goes with it from one agent to the next."""
        return _WATCHES.setdefault(env.unwrapped, cls(env.unwrapped))

    @property
    def was_reset(self) -> bool:
        """Whether the env was reset since the last :meth:`mark`, while it is being watched."""
        return sum(counter.n_calls for counter in self._counters) != self._n_resets_seen

    def is_still_at(self, obs: np.ndarray) -> bool:
        """Whether an agent left the envs at these observations, and nobody has used them since."""
        if self._left is None or self.obs is None or not np.array_equal(obs, self.obs):
            return False
        now = self._snapshot()
        # A VecEnv keeps the infos of its last reset, so new objects there mean a new reset.
        is_reset = any(map(operator.is_not, self._reset_infos, self._base.reset_infos))
        return not is_reset and all(now.get(key) == self._left.get(key) for key in self._moving)

    def mark(self, obs: np.ndarray) -> None:
        """Accept all that has happened as the agent's own doing. Call it after each reset and each step."""
        self.obs = obs
        self._n_resets_seen = sum(counter.n_calls for counter in self._counters)
        if self._first is None:
            self._first = self._snapshot()
        elif not self._has_stepped:
            self._has_stepped = True
            self._note_changes(self._snapshot())

    @contextmanager
    def watching(self) -> Iterator[None]:
        base = self._base
        targets: list[Any] = [member.unwrapped for member in base.envs] if isinstance(base, DummyVecEnv) else [base]
        own_resets = [vars(target).get("reset") for target in targets]
        self._counters = [CountedReset(target.reset) for target in targets]
        self._n_resets_seen, self._first, self._has_stepped = 0, None, False
        for target, counter in zip(targets, self._counters, strict=True):
            target.reset = counter
        try:
            yield
        finally:
            for target, reset in zip(targets, own_resets, strict=True):
                vars(target).pop("reset", None)
                if reset is not None:
                    target.reset = reset
            self._left = self._snapshot()
            self._note_changes(self._left)
            # A reset by the last callback has not been dealt with, so it has to show the next time.
            self._reset_infos = [None] if self.was_reset else list(base.reset_infos)
            self._counters, self._n_resets_seen = [], 0

    @property
    def _base(self) -> VecEnv:
        base = self._env()
        assert base is not None
        return base

    def _note_changes(self, now: _Snapshot) -> None:
        first = self._first or now
        self._moving |= {key for key in now if key[1] == "_np_random" or now[key] != first.get(key)}

    def _snapshot(self) -> _Snapshot:
        layers: list[Any] = list(self._base.envs) if isinstance(self._base, DummyVecEnv) else [self._base]
        for layer in layers:
            if isinstance(layer, gym.Wrapper):
                layers.append(layer.env)
        return {(i, name): _comparable(value) for i, layer in enumerate(layers) for name, value in vars(layer).items()}


_WATCHES: weakref.WeakKeyDictionary[VecEnv, EnvWatch] = weakref.WeakKeyDictionary()


def _comparable(value: Any) -> str | bytes | None:
    """A copy of a plain value that ``==`` can compare, NaN included; None for any other value."""
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.size <= _MAX_COMPARED_VALUES else None
    values = value if isinstance(value, tuple | list) else [value]
    return repr(value) if len(values) <= _MAX_COMPARED_VALUES and all(map(np.isscalar, values)) else None
