"""Goals that were reached stand in for those that were set, and a pull leads towards the goal."""

import numpy as np
import torch as th

from sb3_pcmlp.data import transitions
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.imagination.episodes import Problem
from sb3_pcmlp.interfaces import Simulator
from sb3_pcmlp.world_model.model import WorldModel
from sb3_pcmlp.world_model.shaping import ShapedSimulator

_HINDSIGHT_SHARE = 0.5
# The potential of being one standard deviation from the goal, in reward ranges: about the steps to get there.
_PULL = 10.0


@th.no_grad()
def with_hindsight(
    world_model: WorldModel, steps: Transitions, probability: np.ndarray
) -> tuple[Transitions, np.ndarray]:
    """Real steps that carry what the task pays, followed by each once more, with a goal from later in its episode."""
    codec, rows = world_model.codec.obs, np.arange(steps.size)
    (lasts,) = np.nonzero(~steps.continues)
    remaining = lasts[np.searchsorted(lasts, rows)] - rows
    later = rows + (th.rand(steps.size, dtype=th.float64).numpy() * (remaining + 1)).astype(int)
    goals = steps.next_obs[later][:, codec.fields["achieved_goal"].columns]
    obs, next_obs = (codec.with_goals(end, goals) for end in (steps.obs, steps.next_obs))
    state = world_model.scaler(obs)
    action = th.as_tensor(steps.action).to(state)
    _, ends = world_model.outcome(state, action, world_model.scaler(next_obs), (obs, next_obs))
    twins = steps._replace(obs=obs, next_obs=next_obs, terminated=ends.cpu().numpy())
    twins = twins._replace(reward=world_model.task.net_rewards_of_made_up(twins))
    shares = [(1 - _HINDSIGHT_SHARE) * probability, _HINDSIGHT_SHARE * probability]
    return transitions.concatenate([steps, twins]), np.concatenate(shares)


class Pulled(ShapedSimulator):
    """Adds the change of a potential (Ng et al., 1999), which leaves the order of all policies as it is."""

    def __init__(self, simulator: Simulator, world_model: WorldModel, gamma: float, reward_range: float) -> None:
        super().__init__(simulator)
        self.gamma, self._weight = gamma, _PULL * reward_range
        self._gap, scaler = world_model.codec.obs.gap, world_model.scaler
        self._closed = scaler(np.zeros(len(scaler.mean)))[self._gap]

    def shaped(
        self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor, reward: th.Tensor, terminated: th.Tensor
    ) -> th.Tensor:
        return reward + self.pull(state, next_state, terminated)

    def pull(self, state: th.Tensor, next_state: th.Tensor, terminated: th.Tensor) -> th.Tensor:
        before, after = ((end[:, self._gap] - self._closed).square().mean(dim=1).sqrt() for end in (state, next_state))
        return self._weight * (before - self.gamma * after * (1 - terminated.float()))


def pulled(problem: Problem, world_model: WorldModel, gamma: float) -> Problem:
    assert problem.real is not None
    real = problem.real()
    simulator = Pulled(problem.simulator, world_model, gamma, real.reward_range)
    real = real._replace(reward=real.reward + simulator.pull(real.state, real.next_state, real.terminated))
    return problem._replace(simulator=simulator, real=lambda: real)
