"""What the agent is asked to do: reward, termination and goals, each given or learned."""

import functools
from collections.abc import Callable
from typing import Literal

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.world_model import functions
from sb3_pcmlp.world_model.functions import TaskFunction
from sb3_pcmlp.world_model.goal_reward import GoalRecord, GoalReward, pickle_compute_reward
from sb3_pcmlp.world_model.heads import Heads
from sb3_pcmlp.world_model.limits import Limits

#: How a learned termination is given: its likeliest value, a draw, or its probability along with the mean reward. The
#: last two are for planning, and so pay the costs of the limits.
Mode = Literal["likeliest", "drawn", "expected"]


class Task:
    """
    The reward is the user's function, else a goal env's own, else the heads'. Termination is given or the heads'.

    :param residual_heads: Learn what a goal env's own function leaves out
    """

    limits = Limits()

    def __init__(self, codec: Codec, heads: Heads, residual_heads: Heads | None = None) -> None:
        self.codec, self.heads, self.residual_heads = codec, heads, residual_heads
        self.reward_fn: TaskFunction | None = None
        self.termination_fn: TaskFunction | None = None
        self.goal_record = GoalRecord(is_true=None, pickled=b"")
        self._goal_reward: GoalReward | None = None

    def bind(
        self, reward_fn: TaskFunction | str | None, termination_fn: TaskFunction | str | None, env: VecEnv | None = None
    ) -> None:
        """Use these functions; None leaves one to the env or the heads."""
        if reward_fn is None and self.goal_record["is_true"]:
            live = env and GoalReward.of_env(env, self.codec)
            self._goal_reward = live or self._goal_reward or GoalReward.of_pickle(self.goal_record["pickled"])
            reward_fn = self._goal_reward
        self.reward_fn = functions.resolve("reward_fn", reward_fn)
        self.termination_fn = functions.resolve("termination_fn", termination_fn)

    def check_goal_reward(self, env: VecEnv, steps: Transitions) -> None:
        """Find out whether the env has a ``compute_reward`` that is still true of these new steps."""
        record = self.goal_record
        if record["is_true"] is not False and (steps := steps.with_outcomes()).size:
            goal_reward = GoalReward.of_env(env, self.codec)
            record["is_true"] = goal_reward is not None and goal_reward.explains(steps, self.codec)
            if record["is_true"] and not record["pickled"]:
                record["pickled"] = pickle_compute_reward(env)

    def fit(
        self, inputs: th.Tensor, steps: Transitions, gradient_steps: int, batch_size: int, learning_rate: float
    ) -> dict[str, float]:
        """Learn from real steps, with the heads' ``inputs`` for them."""
        metrics = self.heads.fit(inputs, steps, gradient_steps, batch_size, learning_rate)
        if self.residual_heads is not None and isinstance(self.reward_fn, GoalReward):
            residuals = self.reward_fn.residuals(steps, self.codec)
            if residuals.any() or self.residual_heads.predicts_rewards:
                # They tell the steps with a residual from the rest as they would terminal ones: the rest get exactly 0.
                marked = steps._replace(reward=residuals, terminated=residuals != 0)
                self.residual_heads.fit(inputs, marked, gradient_steps, batch_size, learning_rate)
        return metrics

    def outcome(
        self,
        action: th.Tensor,
        ends: Callable[[], tuple[np.ndarray, ...]],
        inputs: Callable[[], th.Tensor],
        mode: Mode,
    ) -> tuple[th.Tensor, th.Tensor]:
        """
        The reward and the termination of steps. Each view of them is made only if it is needed.

        :param ends: Gives the flat observations before and after, for functions
        :param inputs: Gives the heads' inputs
        """
        reward = terminated = None
        ends, inputs = functools.cache(ends), functools.cache(inputs)
        if self.reward_fn is not None or self.termination_fn is not None:
            obs, next_obs = ends()
            if self.reward_fn is not None:
                given = functions.evaluate("reward_fn", self.reward_fn, self.codec, obs, action, next_obs)
                reward = th.as_tensor(given).to(action)
            if self.termination_fn is not None:
                given = functions.evaluate("termination_fn", self.termination_fn, self.codec, obs, action, next_obs)
                terminated = th.as_tensor(given > 0, device=action.device)
        if reward is None or terminated is None:
            learned_reward, terminated = _predicted(self.heads, inputs(), terminated, mode)
            reward = learned_reward if reward is None else reward
        if self.residual_heads is not None and isinstance(self.reward_fn, GoalReward):
            reward = reward + _predicted(self.residual_heads, inputs(), None, mode)[0]
        if mode != "likeliest" and self.limits.are_set:
            obs, next_obs = ends()
            reward = reward - th.as_tensor(self.limits.costs(self.codec, obs, action, next_obs)).to(reward)
        return reward, terminated

    def rewards(self, steps: Transitions) -> np.ndarray:
        """What it pays for real steps. No function can judge one that lacks an outcome, so that keeps its reward."""
        if self.reward_fn is None or not self.has_own_reward:
            return steps.reward
        return self._judged(steps, functools.partial(functions.evaluate, "reward_fn", self.reward_fn), steps.reward)

    @property
    def has_own_reward(self) -> bool:
        """Whether the user has set a reward, which may differ from the one that real steps came with."""
        return self.reward_fn is not None and not isinstance(self.reward_fn, GoalReward)

    def net_rewards(self, steps: Transitions) -> np.ndarray:
        """:meth:`rewards`, less the costs of the limits."""
        return self.rewards(steps) - self._judged(steps, self.limits.costs, np.zeros(steps.size))

    def is_forbidden(self, steps: Transitions) -> np.ndarray:
        return self._judged(steps, self.limits.is_forbidden, np.zeros(steps.size, dtype=bool))

    def _judged(self, steps: Transitions, judge: Callable[..., np.ndarray], otherwise: np.ndarray) -> np.ndarray:
        """What ``judge`` gives for the steps that have an outcome."""
        values = otherwise.copy()
        if (known := steps.with_outcomes()).size:
            values[steps.has_outcome] = judge(self.codec, known.obs, th.as_tensor(known.action), known.next_obs)
        return values

    def net_rewards_of_any_goal(self, steps: Transitions) -> np.ndarray:
        """Likewise for steps whose goals have been replaced. It needs a ``reward_fn``."""
        assert self.reward_fn is not None
        ends = steps.obs, th.as_tensor(steps.action), steps.next_obs
        return functions.evaluate("reward_fn", self.reward_fn, self.codec, *ends) - self.limits.costs(self.codec, *ends)


def _predicted(
    heads: Heads, inputs: th.Tensor, terminated: th.Tensor | None, mode: Mode
) -> tuple[th.Tensor, th.Tensor]:
    return (
        heads.expected(inputs, terminated) if mode == "expected" else heads(inputs, terminated, draws=mode == "drawn")
    )
