"""
DM Control's suite as it is usually benchmarked: flat observations, and each action held for two steps.

Importing this module registers ``dmc/<domain>-<task>-v0``. It needs the ``dmc`` extra.
"""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from sb3_pcmlp.core import checks

try:
    from dm_control import suite
    from shimmy.dm_control_compatibility import DmControlCompatibilityV0
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}. DM Control comes with the 'dmc' extra: pip install 'PATH/TO/sb3_pcmlp[dmc]'", name=error.name
    ) from error


class ActionRepeat(gym.Wrapper):
    """Holds each action for ``n_steps`` steps, or until the episode ends, and adds up their rewards."""

    def __init__(self, env: gym.Env, n_steps: int) -> None:
        super().__init__(env)
        self.n_steps = checks.integer("action_repeat", n_steps)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self.n_steps):
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, info


def make(
    domain: str,
    task: str,
    action_repeat: int = 2,
    render_mode: str | None = None,
    render_kwargs: dict[str, Any] | None = None,
    physics_seed: int = 0,
) -> gym.Env:
    """
    :param render_kwargs: For DM Control's ``physics.render``, such as ``width``, ``height`` and ``camera_id``
    :param physics_seed: Some tasks draw their physics once, as ``lqr`` does its springs. With the same seed, the
        training and the evaluation env are the same plant.
    """
    base = DmControlCompatibilityV0(suite.load(domain, task, {"random": physics_seed}), render_mode, render_kwargs)
    # The task draws its episodes from the same generator, and without a seed in `reset` they must differ between envs.
    base.np_random = np.random.RandomState()
    env = ActionRepeat(gym.wrappers.FlattenObservation(base), action_repeat)
    # Shimmy reports the milliseconds of a step as the frame rate, in a dict that all its envs share.
    base.metadata = base.metadata | {"render_fps": 1 / (base.dt * env.n_steps)}
    return env


for _domain, _task in suite.ALL_TASKS:
    gym.register(f"dmc/{_domain}-{_task}-v0", f"{__name__}:make", kwargs={"domain": _domain, "task": _task})
