"""Episodes in a simulator, in tensors: when they end, and how they restart."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch as th

from sb3_pcmlp.interfaces import Simulator

# For a model env, whose user's algorithm may need long episodes. Planners give their own.
HORIZON = 100
MAX_DRIFT = 1.0


class TransitionBatch(NamedTuple):
    """Real steps as a planner sees them: in states, and with the rewards of its problem."""

    state: th.Tensor
    action: th.Tensor
    reward: th.Tensor
    next_state: th.Tensor
    terminated: th.Tensor
    #: The running sum of how often each should be drawn.
    cumulative: th.Tensor
    #: By how much the best of the task's rewards exceeds a poor one.
    reward_range: float

    @property
    def prize(self) -> float:
        """The name of ``reward_range`` in 0.2.0."""
        return self.reward_range

    def draw(self, n_steps: int) -> "TransitionBatch":
        points = th.rand(n_steps, dtype=th.float64, device=self.state.device) * self.cumulative[-1]
        rows = th.searchsorted(self.cumulative, points)
        return TransitionBatch._make([*(field[rows] for field in self[:-1]), self.reward_range])


class _Essentials(NamedTuple):
    simulator: Simulator
    #: States to start imagined episodes from, all equally likely.
    starts: th.Tensor
    #: The size of a typical difference between rewards.
    reward_scale: float


class Problem(_Essentials):
    """Something to plan for. Users' planners unpack it as three values, so the rest are attributes."""

    #: Gives the real steps of this problem, for a planner that learns from them too.
    real: Callable[[], TransitionBatch] | None = None
    #: Likewise, without the steps that were made up from them, such as those with hindsight goals.
    real_as_taken: Callable[[], TransitionBatch] | None = None
    #: How much planning it gets, as a multiple of that of a usual iteration.
    effort: float = 1.0
    #: Whether planning should start from the behaviour in the real steps, because it is all that has been tried.
    follows_log: bool = False
    #: Whether it holds the bonus.
    explores: bool = False

    def _replace(self, **changes: Any) -> "Problem":
        problem = Problem(*(changes.pop(name, getattr(self, name)) for name in self._fields))
        vars(problem).update(vars(self) | changes)
        return problem


class ImaginedStep(NamedTuple):
    #: The state that the action led to, before any reset.
    next_state: th.Tensor
    reward: th.Tensor
    #: A probability, if the episodes use expected terminations.
    terminated: th.Tensor
    truncated: th.Tensor


class Episodes:
    """
    Parallel imagined episodes that restart by themselves.

    :param horizon: The most steps in one
    :param max_drift: One is also truncated once the model's doubts along it add up to this, in standard deviations
    :param expects_endings: Whether a step gives the probability of termination, in place of a draw. An episode is then
        truncated where termination is likely.
    """

    problem: Problem
    state: th.Tensor
    expects_endings = False

    def __init__(
        self, n_envs: int, horizon: int = HORIZON, max_drift: float = MAX_DRIFT, *, expects_endings: bool = False
    ) -> None:
        self.n_envs, self.horizon, self.max_drift = n_envs, horizon, max_drift
        self.expects_endings = expects_endings
        # So that there is no signal, rather than no answer, before the first problem.
        self._totals = th.zeros(5, n_envs)

    def begin(self, problem: Problem) -> None:
        """Start every episode anew, in ``problem``."""
        self.problem = problem
        self.state = self._draw_starts()
        # Episodes that all ended together would show each update a single phase of them.
        self._length = th.randint(self.horizon, (self.n_envs,), device=self.state.device).float()
        self._drift = th.zeros_like(self._length)
        self._totals = th.zeros(5, self.n_envs, device=self.state.device)
        self._n_steps = 0
        self._first_reward: th.Tensor | None = None

    def step(self, action: th.Tensor) -> ImaginedStep:
        """Apply action vectors. A reward that is not finite becomes 0, ends its episode and is counted."""
        simulator = self.problem.simulator
        step = simulator.expected_step if self.expects_endings else simulator.step
        next_state, reward, terminated, drift = step(self.state, action)
        invalid = ~reward.isfinite()
        reward = reward.masked_fill(invalid, 0.0)
        self._first_reward = reward[0].clone() if self._first_reward is None else self._first_reward
        self._length += 1
        self._drift += drift
        trusted = (self._length < self.horizon) & (self._drift < self.max_drift) & ~invalid
        done = ~trusted | (terminated > 0.5)
        truncated = done if self.expects_endings else done & ~terminated
        self._totals += th.stack(
            [invalid, (terminated > 0) | (reward != self._first_reward), done, ~drift.isfinite(), reward]
        )
        self._n_steps += self.n_envs
        self.state = th.where(done[:, None], self._draw_starts(), next_state)
        self._length.masked_fill_(done, 0.0)
        self._drift.masked_fill_(done, 0.0)
        return ImaginedStep(next_state, reward, terminated, truncated)

    def advance(self, _state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, ...]:
        """:meth:`step` for a rollout: the states after any restart, and then the fields of the step."""
        step = self.step(action)
        return self.state, *step

    @property
    def n_invalid_rewards(self) -> int:
        return int(self._totals[0].sum())

    @property
    def has_signal(self) -> bool:
        """Whether any episode has terminated or any two rewards have differed. Until then all policies are as good."""
        return bool(self._totals[1].any())

    def metrics(self) -> dict[str, float]:
        """Averages since :meth:`begin`."""
        _, _, n_done, n_diverged, reward = self._totals.sum(dim=1).tolist()
        n_episodes = n_done + int((self._length > 0).sum())
        return {
            "rollout_length": self._n_steps / max(n_episodes, 1),
            "diverged_fraction": n_diverged / max(n_episodes, 1),
            "imagined_reward": reward / max(self._n_steps, 1),
        }

    def _draw_starts(self) -> th.Tensor:
        starts = self.problem.starts
        return starts[th.randint(len(starts), (self.n_envs,), device=starts.device)]
