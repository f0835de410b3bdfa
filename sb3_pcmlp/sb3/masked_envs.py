"""Finding an env's action masks, and passing them to ``predict`` for callers that do not."""

import functools
from collections.abc import Callable
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

_NAME = "action_masks"


def masks_getter(env: VecEnv) -> Callable[[], Any] | None:
    """What gives the present masks of all its envs: a method of any layer, or else of each env. None if it has none."""
    if isinstance(env.action_space, spaces.Box):
        return None
    layer = env
    while not callable(getattr(type(layer), _NAME, None)):
        if not isinstance(layer, VecEnvWrapper):
            # An env may keep data under this name. A worker process cannot be asked, as it would pickle its env.
            is_local = isinstance(layer, DummyVecEnv)
            has_masks = env.has_attr(_NAME) and (not is_local or callable(env.get_attr(_NAME, 0)[0]))
            return functools.partial(env.env_method, _NAME) if has_masks else None
        layer = layer.venv
    return getattr(layer, _NAME)


class _Masked:
    """Stands in for an agent."""

    def __init__(self, agent: Any, masks: Callable[[], Any]) -> None:
        self._agent, self._masks = agent, masks

    def predict(self, *args: Any, action_masks: Any = None, **kwargs: Any) -> Any:
        return self._agent.predict(
            *args, action_masks=self._masks() if action_masks is None else action_masks, **kwargs
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._agent, name)


def playing_on(env: VecEnv, agent: Any) -> Any:
    """The agent or, if it can use them, a stand-in whose ``predict`` keeps to the masks of this env."""
    masks = masks_getter(env) if getattr(agent, "takes_masks", False) else None
    return _Masked(agent, masks) if masks else agent
