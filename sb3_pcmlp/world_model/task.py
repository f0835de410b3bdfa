"""What the agent is asked to do: reward and termination, each given or learned."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, Protocol

import numpy as np
import torch as th

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.world_model import functions
from sb3_pcmlp.world_model.functions import EnvReward, TaskFunction
from sb3_pcmlp.world_model.heads import Heads
from sb3_pcmlp.world_model.stand_in import StandIn

#: How a learned termination is given: its likeliest value, a draw, or its probability along with the mean reward.
#: "expected" and "mean" both give that last one, and differ only in whether planning's costs apply.
Mode = Literal["likeliest", "drawn", "expected", "mean"]
#: These keep to the limits, and pay their costs.
PLANNING_MODES = "drawn", "expected"


class Costs(Protocol):
    """What planning pays for a step, on top of its reward."""

    @property
    def are_set(self) -> bool: ...

    def costs(self, codec: Codec, obs: np.ndarray, action: th.Tensor, next_obs: np.ndarray) -> dict[str, np.ndarray]:
        """By their names in :data:`~sb3_pcmlp.world_model.stand_in.GIVEN`."""


class Task:
    """
    The reward is the user's function, else the env's own, else the heads'. Termination is given or the heads'.

    :param residual_heads: Learn what the env's own function leaves out
    """

    limits: Costs | None = None
    #: Given the reward of an episode's last step, what ending there costs on top. Only the mode "expected" pays it.
    ending_cost: Callable[[th.Tensor], th.Tensor] | None = None
    #: Takes effect at the next :meth:`bind`.
    env_reward: EnvReward | None = None
    _stand_in: StandIn | None = None

    def __init__(self, codec: Codec, heads: Heads, residual_heads: Heads | None = None) -> None:
        self.codec, self.heads, self.residual_heads = codec, heads, residual_heads
        self.reward_fn: TaskFunction | None = None
        self.termination_fn: TaskFunction | None = None

    def bind(self, reward_fn: TaskFunction | str | None, termination_fn: TaskFunction | str | None) -> None:
        """Use these functions; None leaves one to the env or the heads."""
        self.reward_fn = functions.resolve("reward_fn", self.env_reward if reward_fn is None else reward_fn)
        self.termination_fn = functions.resolve("termination_fn", termination_fn)

    @contextmanager
    def sloped_by(self, stand_in: StandIn) -> Iterator[None]:
        """During the block, what functions say of a step has the slope of this network."""
        self._stand_in = stand_in
        try:
            yield
        finally:
            self._stand_in = None

    def fit(
        self, inputs: th.Tensor, steps: Transitions, gradient_steps: int, batch_size: int, learning_rate: float
    ) -> dict[str, float]:
        """Learn from real steps, with the heads' ``inputs`` for them."""
        metrics = self.heads.fit(inputs, steps, gradient_steps, batch_size, learning_rate)
        if self.residual_heads is not None and isinstance(self.reward_fn, EnvReward):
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
        inputs, given = functools.cache(inputs), self._given(action.detach(), functools.cache(ends), mode)
        if given and self._stand_in and action.requires_grad:
            given = self._stand_in(inputs(), given)
        reward, terminated = given.pop("reward", None), given.pop("terminated", None)
        if reward is None or terminated is None:
            learned_reward, terminated = _predicted(self.heads, inputs(), terminated, mode)
            reward = learned_reward if reward is None else reward
        if self.residual_heads is not None and isinstance(self.reward_fn, EnvReward):
            reward = reward + _predicted(self.residual_heads, inputs(), None, mode)[0]
        if self.ending_cost and mode == "expected":
            reward = reward - terminated * self.ending_cost(reward)
        return reward - sum(given.values()) if given else reward, terminated

    def _given(self, action: th.Tensor, ends: Callable[[], tuple[np.ndarray, ...]], mode: Mode) -> dict[str, th.Tensor]:
        """What functions say of the steps: any of the reward, the termination, and the costs of the limits."""
        given = {}
        for name, setting in (("reward", "reward_fn"), ("terminated", "termination_fn")):
            if (function := getattr(self, setting)) is not None:
                given[name] = functions.evaluate(setting, function, self.codec, ends()[0], action, ends()[1])
        if mode in PLANNING_MODES and self.limits and self.limits.are_set:
            given |= self.limits.costs(self.codec, ends()[0], action, ends()[1])
        return {
            name: th.as_tensor(values > 0, device=action.device)
            if name == "terminated"
            else th.as_tensor(values).to(action)
            for name, values in given.items()
        }

    def rewards(self, steps: Transitions) -> np.ndarray:
        """What it pays for real steps. No function can judge one that lacks an outcome, so that keeps its reward."""
        if self.reward_fn is None or not self.has_own_reward:
            return steps.reward
        return self._judged(steps, functools.partial(functions.evaluate, "reward_fn", self.reward_fn), steps.reward)

    @property
    def has_own_reward(self) -> bool:
        """Whether the user has set a reward, which may differ from the one that real steps came with."""
        return self.reward_fn is not None and not isinstance(self.reward_fn, EnvReward)

    def net_rewards(self, steps: Transitions) -> np.ndarray:
        """:meth:`rewards`, less the costs of the limits."""
        return self.rewards(steps) - self._judged(steps, self._costs, np.zeros(steps.size))

    def _costs(self, codec: Codec, obs: np.ndarray, action: th.Tensor, next_obs: np.ndarray) -> np.ndarray:
        costs = self.limits.costs(codec, obs, action, next_obs) if self.limits else {}
        return sum(costs.values(), np.zeros(len(obs)))

    def _judged(self, steps: Transitions, judge: Callable[..., np.ndarray], otherwise: np.ndarray) -> np.ndarray:
        """What ``judge`` gives for the steps that have an outcome."""
        values = otherwise.copy()
        if (known := steps.with_outcomes()).size:
            values[steps.has_outcome] = judge(self.codec, known.obs, th.as_tensor(known.action), known.next_obs)
        return values


def _predicted(
    heads: Heads, inputs: th.Tensor, terminated: th.Tensor | None, mode: Mode
) -> tuple[th.Tensor, th.Tensor]:
    if mode in ("expected", "mean"):
        return heads.expected(inputs, terminated)
    return heads(inputs, terminated, draws=mode == "drawn")
