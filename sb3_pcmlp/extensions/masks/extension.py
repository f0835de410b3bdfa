"""Keeping real and imagined actions legal."""

import functools
import warnings
from collections.abc import Callable

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_pcmlp.agent.extension import Choice, Columns, Extension, Fit, Metrics, Parts, Request
from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.extensions.masks import checks
from sb3_pcmlp.extensions.masks.legality import Legality
from sb3_pcmlp.extensions.masks.policies import REAL_MASKS, LogitMask
from sb3_pcmlp.policies import EnvFacing
from sb3_pcmlp.sb3.masked_envs import masks_getter
from sb3_pcmlp.sb3.settings import PcmlpSettings
from sb3_pcmlp.world_model import functions

# The newest real masks are kept to learn from, up to these bounds.
_MOST_EXAMPLES, _MOST_VALUES = 8192, 2**21
# Imagined floats are inexact, so `action_mask_fn` is also tried on observations that are off by this much.
_ROUNDING = 1e-4


class Masks(Extension):
    """The first mask may come with any call, so every agent with discrete actions has this."""

    saved = "examples", "has_met_masks"
    of_columns = ("examples",)
    learned: Legality

    def __init__(self, settings: PcmlpSettings, codec: Codec) -> None:
        self._function, self._codec = functions.resolve("action_mask_fn", settings.action_mask_fn), codec
        self._capacity = min(_MOST_EXAMPLES, _MOST_VALUES // (codec.obs.n_read + codec.action.size))
        self.learned = Legality(codec, self._function)
        #: The env's own columns of real observations, each with its mask.
        self.examples: list[tuple[np.ndarray, np.ndarray]] = []
        self.has_met_masks = False
        self._hooks: list[LogitMask] = []

    @classmethod
    def for_agent(cls, settings: PcmlpSettings, codec: Codec, policy_class: type) -> Extension | None:
        if codec.action.is_continuous and settings.action_mask_fn is not None:
            raise ValueError(f"`action_mask_fn` needs discrete actions, not {codec.action.space}. Use `constraint_fn`.")
        return None if codec.action.is_continuous else cls(settings, codec)

    def attach(self, parts: Parts) -> None:
        super().attach(parts)
        self.learned.use(parts.world_model.codec, parts.world_model.scaler)
        # Asked when it first acts, since the env may be closed by now.
        self._env_masks = functools.cache(masks_getter)
        # An update that was undone has also undone the hooks.
        for policy in self._policies():
            LogitMask.remove_from(policy)
        self._hooks = []
        self._switch(is_on=False)

    def columns(self, columns: Columns, proceed: Callable[[Columns], Columns]) -> Columns:
        # A column may decide nothing but what is legal.
        columns = proceed(columns)
        return columns._replace(ignored=[]) if self.has_met_masks or self.learned.is_known else columns

    def act(self, request: Request, proceed: Callable[[Request], Choice]) -> Choice:
        if (masks := self._real_masks(request)) is not None and request.is_collecting:
            self._note(request.rows[:, : self._codec.obs.n_read].cpu().numpy(), masks)
        if masks is None and not self.learned.is_known:
            return proceed(request)
        legal = self.learned(request.rows).cpu() if masks is None else th.as_tensor(masks)
        token = REAL_MASKS.set(legal)
        self._switch(is_on=True)
        try:
            choice = proceed(request._replace(action_masks=legal))
        finally:
            REAL_MASKS.reset(token)
            self._switch(is_on=False)
        # Policies choose legal actions. Those of the warm-up, a fallback or a shooting planner are replaced here. Being
        # legal scores 3, which outweighs being the proposed choice (1) and chance (below 1) together.
        scores = 3 * legal + self._codec.action.to_vector(choice.actions)
        scores = scores + th.rand(legal.shape) if request.is_collecting else scores
        return choice._replace(actions=self._codec.action.from_vector(scores))

    def learn(self, fit: Fit, proceed: Callable[[Fit], Metrics]) -> Metrics:
        metrics = proceed(fit)
        if self._function is None and self.examples and fit.gradient_steps:
            rows, masks = map(np.stack, zip(*self.examples, strict=True))
            self.learned.fit(rows, masks, *fit[:3])
            self._switch(is_on=False)
        return metrics

    def _real_masks(self, request: Request) -> np.ndarray | None:
        """From the caller, else from the agent's own envs, else from the user's function."""
        action, n_rows = self._codec.action, len(request.rows)
        if request.action_masks is not None:
            return checks.checked("`action_masks`", request.action_masks, n_rows, action)
        if request.env is not None and (get_masks := self._env_masks(request.env)):
            return checks.checked("The env's `action_masks()`", get_masks(), n_rows, action)
        return None if self._function is None else self._computed_masks(request.rows.cpu().numpy())

    def _note(self, rows: np.ndarray, masks: np.ndarray) -> None:
        if not (self.has_met_masks or self.parts.planner.actor()):
            warnings.warn(
                "This planner tries illegal actions too, and any that it chooses is replaced by a legal one. The "
                "default `planner` plans under masks, and does better.",
                stacklevel=2,
            )
        self.has_met_masks = True
        if self._function is None and not self.parts.settings.is_tabular:
            self.examples += zip(rows.copy(), masks, strict=True)
            del self.examples[: -self._capacity]
        elif self._function and not self.parts.world_model.is_fitted:
            self._try_function(rows, masks)

    def _computed_masks(self, rows: np.ndarray) -> np.ndarray:
        assert self._function is not None
        try:
            masks = self._function(self._codec.obs.decode(rows))
        except (AttributeError, TypeError) as error:
            raise ValueError(
                f"`action_mask_fn` failed with {error!r}. It must take a batch of observations, and not the env as "
                "ActionMasker's does."
            ) from error
        return checks.checked("The result of `action_mask_fn`", masks, len(rows), self._codec.action)

    def _try_function(self, rows: np.ndarray, real_masks: np.ndarray) -> None:
        """Check ``action_mask_fn`` on real steps. In planning, a wrong mask would raise no error."""
        masks = self._computed_masks(rows)
        if not (masks & real_masks).any(axis=1).all():
            raise ValueError(
                "`action_mask_fn` allows none of the actions that the env's mask allows. True means legal."
            )
        exact = th.as_tensor(rows)
        if any(not th.equal(self.learned(exact + error), th.as_tensor(masks)) for error in (-_ROUNDING, _ROUNDING)):
            warnings.warn(
                "`action_mask_fn` gives another mask when an observation changes by a rounding error. Imagined floats "
                "are never exact, so round them in the function, or give the observation space an integer type.",
                stacklevel=2,
            )

    def _switch(self, *, is_on: bool) -> None:
        """The policies are masked for good once imagined masks are known. Until then they stay exactly as they are."""
        self.acts_in_predict = is_known = self.learned.is_known
        self.parts.exploring.is_eligible = self.learned.allows if is_known else None
        if (is_on or is_known) and not self._hooks:
            self._hooks = [LogitMask(policy, self.learned) for policy in self._policies()]
        while self._hooks and not (is_on or is_known):
            self._hooks.pop().remove()

    def _policies(self) -> list[ActorCriticPolicy]:
        modules = self.parts.planner.modules()
        return [each for each in modules if isinstance(each, EnvFacing) and isinstance(each, ActorCriticPolicy)]
