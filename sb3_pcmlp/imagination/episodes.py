"""Episodes in a simulator, in tensors: when they end, and how they restart."""

from collections.abc import Callable
from typing import NamedTuple

import torch as th

from sb3_pcmlp.cover.bonus import BonusSimulator
from sb3_pcmlp.interfaces import Simulator, Step

# For a model env, whose user's algorithm may need long episodes. Planners give their own.
HORIZON = 100
MAX_DRIFT = 1.0


class Problem(NamedTuple):
    """Something to plan for."""

    simulator: Simulator
    #: States to start imagined episodes from, all equally likely.
    starts: th.Tensor
    #: The size of a typical difference between rewards.
    reward_scale: float
    #: How much planning it gets, as a multiple of that of a usual iteration.
    effort: float = 1.0
    #: Whether it holds the bonus.
    explores: bool = False
    #: Multiplies the size of the policy's steps. With 0, only the critic learns.
    pace: float = 1.0
    #: The noise of continuous actions to plan with, in place of the planner's own.
    noise: float | None = None
    #: Whether the best actions can look bad for many steps, so that slopes should be longer.
    has_detours: bool = False


class ImaginedStep(NamedTuple):
    #: The state that the action led to, before any reset.
    next_state: th.Tensor
    reward: th.Tensor
    #: A probability, if the episodes use expected terminations.
    terminated: th.Tensor
    truncated: th.Tensor


class Episodes:
    """
    Parallel imagined episodes that restart by themselves. They are of one problem, or half each of two.

    :param horizon: The most steps in one
    :param max_drift: One is also truncated once the model's doubts along it add up to this, in standard deviations
    :param expects_endings: Whether a step gives the probability of termination in place of a draw, and has a slope. An
        episode is then truncated where termination is likely.
    """

    problems: tuple[Problem, ...]
    state: th.Tensor
    #: For each episode, the number of its problem.
    flags: th.Tensor

    def __init__(
        self, n_envs: int, horizon: int = HORIZON, max_drift: float = MAX_DRIFT, *, expects_endings: bool = False
    ) -> None:
        self.n_envs, self.horizon, self.max_drift = n_envs, horizon, max_drift
        self.expects_endings = expects_endings

    def begin(self, *problems: Problem) -> None:
        """Start every episode anew."""
        self.problems, n_first = problems, self.n_envs // len(problems)
        self._sizes = [n_first, self.n_envs - n_first][: len(problems)]
        self.state = self._draw_starts()
        zeros = self.state.new_zeros(self.n_envs)
        self.flags = (th.arange(self.n_envs, device=zeros.device) >= n_first).float()
        # Episodes that all ended together would show each update a single phase of them.
        self._length, self._drift = th.randint_like(zeros, self.horizon), zeros.clone()
        self._n_steps, self.n_invalid_rewards = 0, 0
        self._n_ended, self._n_diverged, self._total_reward = zeros.clone(), zeros.clone(), zeros.clone()
        self._first_reward: th.Tensor | None = None
        self._has_varied = zeros.bool()

    def simulate(self, state: th.Tensor, action: th.Tensor) -> Step:
        """A step from any states. Their rows are shared among the problems as the episodes are."""
        first, *others = (problem.simulator for problem in self.problems)
        if not others:
            return self._step_in(first, state, action)
        (second,), cut = others, len(state) * self._sizes[0] // self.n_envs
        if isinstance(second, BonusSimulator) and second.simulator is first:
            # One batch takes less time than two halves.
            step = self._step_in(first, state, action)
            paid = second.shaped(*(part[cut:] for part in (state, action, *step[:3])))
            return step._replace(reward=th.cat([step.reward[:cut], paid]))
        halves = self._step_in(first, state[:cut], action[:cut]), self._step_in(second, state[cut:], action[cut:])
        return Step(*map(th.cat, zip(*halves, strict=True)))

    def _step_in(self, simulator: Simulator, state: th.Tensor, action: th.Tensor) -> Step:
        return simulator.expected_step(state, action) if self.expects_endings else simulator.step(state, action)

    def step(self, action: th.Tensor) -> ImaginedStep:
        """Apply action vectors. A reward that is not finite becomes 0, ends its episode and is counted."""
        next_state, reward, terminated, drift = self.simulate(self.state, action)
        is_invalid = ~reward.isfinite() | drift.isnan()
        reward = reward.masked_fill(is_invalid, 0.0)
        self._length += 1
        self._drift += drift.detach()
        is_trusted = (self._length < self.horizon) & (self._drift < self.max_drift) & ~is_invalid
        done = ~is_trusted | (terminated > 0.5)
        self._record(reward.detach(), terminated, is_invalid, drift)
        self.state = next_state
        self.restart(done)
        return ImaginedStep(next_state, reward, terminated, done if self.expects_endings else done & ~terminated)

    def advance(self, _state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, ...]:
        """:meth:`step` for a rollout: the states after any restart, and then the fields of the step."""
        step = self.step(action)
        return self.state, *step

    def restart(self, is_over: th.Tensor) -> None:
        self.state = th.where(is_over[:, None], self._draw_starts(), self.state)
        self._n_ended += is_over
        self._length.masked_fill_(is_over, 0.0)
        self._drift.masked_fill_(is_over, 0.0)

    def detach(self) -> None:
        """Cut the states off from the steps that led to them, whose slope has been taken."""
        self.state = self.state.detach()

    @property
    def has_signal(self) -> th.Tensor:
        """For each problem, whether an episode could end or two rewards differed. Until then no policy is better."""
        return th.stack([part.any() for part in self._has_varied.split(self._sizes)])

    def by_problem(self, function: Callable[[th.Tensor], th.Tensor], values: th.Tensor) -> th.Tensor:
        """Apply a function to each problem's part of ``(time, envs, ...)`` values. One with no signal gets zeros."""
        parts = zip(values.split(self._sizes, dim=1), self.has_signal, strict=True)
        return th.cat([function(part) * has_signal for part, has_signal in parts], dim=1)

    def metrics(self) -> dict[str, float]:
        """Averages since :meth:`begin`, for each problem."""
        totals = th.stack([self._n_ended + (self._length > 0), self._n_diverged, self._total_reward])
        metrics = {}
        for problem, part in zip(self.problems, totals.split(self._sizes, dim=1), strict=True):
            name, n_steps = "explore" if problem.explores else "task", self._n_steps * part.shape[1]
            n_episodes, n_diverged, reward = part.sum(dim=1).tolist()
            metrics[f"{name}/rollout_length"] = n_steps / max(n_episodes, 1)
            metrics[f"{name}/diverged_fraction"] = n_diverged / max(n_episodes, 1)
            metrics[f"{name}/imagined_reward"] = reward / max(n_steps, 1)
        return metrics

    def _record(self, reward: th.Tensor, terminated: th.Tensor, is_invalid: th.Tensor, drift: th.Tensor) -> None:
        if self._first_reward is None:
            self._first_reward = th.cat([part[:1].expand_as(part) for part in reward.split(self._sizes)])
        self._has_varied |= (terminated > 0) | (reward != self._first_reward)
        self._n_diverged += ~drift.isfinite()
        self._total_reward += reward
        self.n_invalid_rewards += int(is_invalid.sum())
        self._n_steps += 1

    def _draw_starts(self) -> th.Tensor:
        pools = zip((problem.starts for problem in self.problems), self._sizes, strict=True)
        return th.cat([starts[th.randint(len(starts), (size,), device=starts.device)] for starts, size in pools])
