"""A controller of the user's own, in one form."""

import copy
import inspect
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import check_for_correct_spaces


class Rule:
    """
    SB3's ``predict`` for a function of one observation, or for anything that has ``predict`` already.

    Such a function may be an object with a state, as a PI controller is. So each episode gets a fresh copy of it.
    Observations are the env's own readings, also for an agent that was trained under ``VecNormalize``.
    """

    def __init__(self, rule: Any, observation_space: gym.Space, action_space: gym.Space) -> None:
        if not (hasattr(rule, "predict") or callable(rule)):
            raise ValueError(f"A rule must be a function of one observation, or have SB3's `predict`. Got {rule!r}.")
        rule = rule.__self__ if inspect.ismethod(rule) and rule.__name__ == "predict" else rule
        self.rule, self._space = rule, action_space
        self.takes_masks, self._normalizer = False, None
        if hasattr(rule, "predict"):
            signature = inspect.signature(rule.predict)
            needed = ("observation", "state", "episode_start", "deterministic")
            try:
                signature.bind_partial(*needed)
            except TypeError as error:
                raise ValueError(f"The rule's `predict` must take ({', '.join(needed)}).") from error
            self.takes_masks = "action_masks" in signature.parameters
        if isinstance(rule, BaseAlgorithm):
            check_for_correct_spaces(rule, observation_space, action_space)  # type: ignore[arg-type]
            self._normalizer = rule.get_vec_normalize_env()

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True, **masks: Any
    ) -> tuple[np.ndarray, Any]:
        """For a batch of observations."""
        if hasattr(self.rule, "predict"):
            observation = self._normalizer.normalize_obs(observation) if self._normalizer else observation
            return self.rule.predict(observation, state, episode_start, deterministic, **masks)
        rows = observation
        if isinstance(observation, dict):
            rows = [dict(zip(observation, values, strict=True)) for values in zip(*observation.values(), strict=True)]
        if state is None:
            state, episode_start = [None] * len(rows), np.ones(len(rows), dtype=bool)
        state = [self._copy() if starts else own for own, starts in zip(state, episode_start, strict=True)]
        return np.stack([self._checked(rule(row)) for rule, row in zip(state, rows, strict=True)]), state

    def _copy(self) -> Any:
        owner = self.rule.__self__ if inspect.ismethod(self.rule) else None
        try:
            return self.rule if isinstance(owner, gym.Env) else copy.deepcopy(self.rule)
        except TypeError as error:
            raise ValueError(
                f"Each episode gets a copy of the rule, which failed ({error}). If it has no state, use a lambda."
            ) from error

    def _checked(self, action: Any) -> np.ndarray:
        space, values = self._space, np.asarray(action, dtype=np.float64)
        if values.size != np.prod(space.shape or ()) or not np.isfinite(values).all():
            raise ValueError(f"The rule must take one observation, and give one action of {space}. It gave {action!r}.")
        values = values.reshape(space.shape or ())
        if isinstance(space, gym.spaces.Box):
            return values.clip(space.low, space.high).astype(space.dtype)
        if (values != values.round()).any() or not space.contains(values.astype(space.dtype)):
            raise ValueError(f"The rule gave {action!r}, which is no action of {space}.")
        return values.astype(space.dtype)
