"""A goal env's own ``compute_reward``, as a reward function."""

import warnings
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import torch as th
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.pickling import dumps_detached
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.world_model import functions

# If it is wrong more often than this, the whole reward is learned, and not just what it leaves out.
_TOLERATED_MISMATCHES = 0.02
# A short batch is no evidence of how often that is.
_FEW_MISMATCHES = 5


class GoalReward(functions.EnvReward):
    """Calls ``compute_reward(achieved_goal, desired_goal, infos)`` on batches."""

    def __init__(self, compute_reward: Callable[..., np.ndarray]) -> None:
        self.compute_reward = compute_reward

    def __call__(self, obs: Any, action: np.ndarray, next_obs: Any) -> np.ndarray:
        infos = np.full(len(action), {}, dtype=object)
        return self.compute_reward(next_obs["achieved_goal"], obs["desired_goal"], infos)

    @classmethod
    def of_env(cls, env: VecEnv) -> "GoalReward | None":
        if not env.has_attr("compute_reward"):
            return None
        return cls(lambda *arguments: env.env_method("compute_reward", *arguments, indices=[0])[0])

    @classmethod
    def of_pickle(cls, pickled: bytes) -> "GoalReward | None":
        try:
            return cls(cloudpickle.loads(pickled))
        except Exception:
            warnings.warn(
                "The env's `compute_reward` could not be restored from the saved agent, so the learned reward is used. "
                "Pass the env to `load`.",
                stacklevel=2,
            )
            return None

    def residuals(self, steps: Transitions, codec: Codec) -> np.ndarray:
        rewards = functions.evaluate(
            "compute_reward", self, codec, steps.obs, th.as_tensor(steps.action), steps.next_obs
        )
        # The median, because a rare large reward must not widen what counts as rounding.
        is_close = np.isclose(rewards, steps.reward, rtol=1e-3, atol=1e-4 * np.median(np.abs(steps.reward)))
        return np.where(is_close, 0.0, steps.reward - rewards)

    def explains(self, steps: Transitions, codec: Codec) -> bool:
        """Whether it gives nearly all the rewards that were paid. A reward wrapper, for one, makes it wrong."""
        try:
            residuals = self.residuals(steps, codec)
            # A terminal step often has an extra cost, as for a crash, which is learned apart.
            n_mismatches = np.count_nonzero(residuals[~steps.terminated])
            n_tolerated = max(_TOLERATED_MISMATCHES * steps.size, _FEW_MISMATCHES)
            # However rare a prize is, planning for hindsight goals needs it.
            is_blind = np.ptp(steps.reward - residuals) == 0
            misses_prizes = ((residuals > 0) & (steps.terminated | is_blind)).any()
            if np.isfinite(residuals).all() and n_mismatches <= n_tolerated and not misses_prizes:
                return True
            problem = f"differs from the env's rewards in {np.count_nonzero(residuals)} of {steps.size} steps"
            remedy = "Make it return the whole reward, including what any reward wrapper adds"
        except Exception as error:
            problem = f"fails on a batch with empty infos ({error!r})"
            remedy = "Make it work on arrays of goals, without `info`"
        warnings.warn(
            f"The env's `compute_reward` {problem}, so the reward is learned instead, and there are no hindsight "
            f"goals. {remedy}, or give the agent a `reward_fn`.",
            stacklevel=2,
        )
        return False


def pickle_compute_reward(env: VecEnv) -> bytes:
    """For an agent that is loaded without its env; empty where that cannot be done."""
    # A worker process would send its whole env, or die of a failure to pickle it.
    return dumps_detached(env.get_attr("compute_reward")[0]) if isinstance(env.unwrapped, DummyVecEnv) else b""
