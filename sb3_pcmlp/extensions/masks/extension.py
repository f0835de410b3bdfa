"""Keeping real and imagined actions legal."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from sb3_contrib.common.maskable.utils import is_masking_supported
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_pcmlp.agent.extension import ActionRequest, Blueprint, Extension, Parts
from sb3_pcmlp.extensions.masks import checks
from sb3_pcmlp.extensions.masks.legality import Legality
from sb3_pcmlp.extensions.masks.policies import REAL_MASKS, LogitMask
from sb3_pcmlp.planners.base import Planner
from sb3_pcmlp.planners.trpo.learner import TrpoLearner
from sb3_pcmlp.policies import EnvFacing
from sb3_pcmlp.world_model import functions

# The newest real masks are kept to learn from, up to these bounds.
_MOST_EXAMPLES, _MOST_VALUES = 8192, 2**21
# Imagined floats are inexact, so `action_mask_fn` is also tried on observations that are off by this much.
_ROUNDING = 1e-4
_NEEDS_A_POLICY = "needs the planner 'trpo-slope' or 'trpo', and no `lookahead`: MPPI and CEM try illegal actions too"


class Masks(Extension):
    """The first mask may come with any call, so every agent with discrete actions has this. Until then it is idle."""

    saved = "examples", "weights", "has_met_masks"
    options = ("action_masks",)

    def __init__(self, blueprint: Blueprint) -> None:
        self._function = functions.resolve("action_mask_fn", blueprint.settings.action_mask_fn)
        self._can_plan = issubclass(blueprint.planner_class, TrpoLearner) and not blueprint.settings.lookahead
        if self._function and not self._can_plan:
            raise ValueError(f"`action_mask_fn` {_NEEDS_A_POLICY}.")
        self._codec = codec = blueprint.codec
        self._capacity = min(_MOST_EXAMPLES, _MOST_VALUES // (codec.obs.n_read + codec.action.size))
        #: The env's own columns of real observations, each with its mask.
        self.examples: list[tuple[np.ndarray, np.ndarray]] = []
        self.has_met_masks = False
        self._policies: list[Any] = []
        self._hooks: list[LogitMask] = []
        #: The env that was last asked whether it has masks, which is slow across processes, and its answer.
        self._asked: tuple[VecEnv | None, bool] = None, False

    @classmethod
    def for_agent(cls, blueprint: Blueprint) -> Extension | None:
        action = blueprint.codec.action
        if action.is_continuous and blueprint.settings.action_mask_fn is not None:
            raise ValueError(f"`action_mask_fn` needs discrete actions, not {action.space}. Use `constraint_fn`.")
        return None if action.is_continuous else cls(blueprint)

    def attach(self, parts: Parts) -> None:
        super().attach(parts)
        self._legality = Legality(parts.world_model.codec, parts.world_model.scaler, self._function)

    def attach_planner(self, planner: Planner) -> None:
        self._policies = [m for m in planner.modules() if isinstance(m, EnvFacing) and isinstance(m, ActorCriticPolicy)]
        self._switch(is_on=self._legality.is_known)

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """The classifier's. Most agents never have one, so it is in no state dict."""
        return self._legality.weights()

    @weights.setter
    def weights(self, weights: dict[str, np.ndarray]) -> None:
        self._legality.set_weights(weights)

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        super().restore(snapshot)
        self._switch(is_on=False)
        self._switch(is_on=self._legality.is_known)

    @property
    def _is_in_use(self) -> bool:
        return self.has_met_masks or self._legality.is_known

    def export_obstacle(self) -> str | None:
        if not self._is_in_use:
            return None
        return "The agent acts under action masks, which an exported policy would ignore. Deploy it with `predict`."

    @contextmanager
    def acting(self, request: ActionRequest) -> Iterator[None]:
        if (masks := self._real_masks(request)) is None:
            yield
            return
        token = REAL_MASKS.set(th.as_tensor(masks))
        self._switch(is_on=True)
        try:
            yield
        finally:
            REAL_MASKS.reset(token)
            self._switch(is_on=self._legality.is_known)

    def screen_actions(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Policies choose legal actions. Those of the warm-up, a fallback or a shooting planner are replaced here."""
        if (masks := REAL_MASKS.get()) is None:
            return actions
        self.has_met_masks, rows = True, rows[:, : self._codec.obs.n_read]
        if self._function is None:
            self.examples += zip(rows.copy(), masks.numpy(), strict=True)
            del self.examples[: -self._capacity]
        elif not self.parts.world_model.is_fitted:
            self._try_function(rows, masks.numpy())
        codec = self._codec.action
        # Being legal scores 3, which outweighs being the proposed choice (1) and chance (below 1) together.
        scores = 3 * masks + codec.to_vector(th.as_tensor(actions)) + th.rand(masks.shape)
        return codec.from_vector(scores).numpy()

    def forget_columns(self) -> None:
        self.restore({"examples": [], "weights": {}})

    def reads_any_column(self) -> bool:
        return self._is_in_use

    def fit(self, gradient_steps: int, batch_size: int, learning_rate: float) -> None:
        if self._function is None and self.examples and gradient_steps:
            rows, masks = map(np.stack, zip(*self.examples, strict=True))
            self._legality.fit(rows, masks, gradient_steps, batch_size, learning_rate)
            self._switch(is_on=True)

    def _real_masks(self, request: ActionRequest) -> np.ndarray | None:
        """From the caller, else from the agent's own envs, else from the user's function."""
        given, codec = request.options.get("action_masks"), self._codec
        if given is not None and not (self._can_plan or request.is_collecting):
            raise ValueError(f"`predict(action_masks=...)` {_NEEDS_A_POLICY}.")
        if given is not None:
            return checks.checked("`action_masks`", given, len(request.rows()), codec.action)
        if request.env is not None and self._has_masks(request.env):
            masks = request.env.env_method("action_masks")
            return checks.checked("The env's `action_masks()`", masks, request.env.num_envs, codec.action)
        return None if self._function is None else self._computed_masks(request.rows())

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
        if any(not th.equal(self._legality(exact + error), th.as_tensor(masks)) for error in (-_ROUNDING, _ROUNDING)):
            warnings.warn(
                "`action_mask_fn` gives another mask when an observation changes by a rounding error. Imagined floats "
                "are never exact, so round them in the function, or give the observation space an integer type.",
                stacklevel=2,
            )

    def _has_masks(self, env: VecEnv) -> bool:
        if self._asked[0] is not env:
            self._asked = env, is_masking_supported(env) and _is_a_method(env)
            if self._asked[1] and not self._can_plan:
                warnings.warn(
                    f"Planning under the env's `action_masks()` {_NEEDS_A_POLICY}. An illegal action is replaced by a "
                    "random legal one while learning, and `predict` may return it.",
                    stacklevel=2,
                )
        return self._asked[1]

    def _switch(self, *, is_on: bool) -> None:
        """An agent that has met no mask stays exactly as it is without this extension."""
        self.parts.exploring.is_eligible = self._legality.allows if self._legality.is_known else None
        if is_on and not self._hooks:
            self._hooks = [LogitMask(policy, self._legality) for policy in self._policies]
        while self._hooks and not is_on:
            self._hooks.pop().remove()


def _is_a_method(env: VecEnv) -> bool:
    """An env may keep data of its own under this name. A worker process cannot be asked, as it would pickle its env."""
    return not isinstance(env.unwrapped, DummyVecEnv) or callable(env.get_attr("action_masks", 0)[0])
