import gymnasium as gym
import numpy as np
import pytest
import torch as th

from sb3_pcmlp.imagination.episodes import Problem
from sb3_pcmlp.interfaces import Simulator
from sb3_pcmlp.planners.trpo.noise import affordable_noise
from tests.envs import TINY_SLOPE, Slider, modelling

# The mean square of Gaussian noise of 0.5 that is clipped at 1.
MEAN_SQUARE = 0.2301


class Effort(Simulator):
    def __init__(self, price, limit=2.0):
        self.price, self.limit = price, limit

    def advance(self, state, action):
        return state, th.zeros(len(state))

    def outcome(self, state, action, next_state):
        return 1 - self.price * action[:, 0] ** 2, action[:, 0].abs() > self.limit


@pytest.mark.parametrize(
    ("world", "tolerance", "expected"),
    [
        (Effort(2), 1, 0.5),
        (Effort(10), 1, 0.5 * (0.4 * 2 / (10 * MEAN_SQUARE)) ** 0.5),
        (Effort(10), 15, 0.5),
        (Effort(1000), 1, 0.2),
        (Effort(0, limit=0.1), 1, 0.5),
        (Effort(float("nan")), 1, 0.5),
    ],
)
def test_the_noise_is_as_large_as_costs_a_share_of_the_reward_scale(world, tolerance, expected):
    th.manual_seed(0)
    task = Problem(world, th.zeros(200, 1), reward_scale=2.0)
    assert affordable_noise(task, th.zeros_like, tolerance) == pytest.approx(expected, rel=0.04)


class CostlyEffort(gym.Wrapper):
    def step(self, action):
        obs, _, *rest = self.env.step(action)
        return obs, float(0.01 * obs[0] - action[0] ** 2), *rest


@pytest.mark.slow
@pytest.mark.parametrize(("given", "is_lowered"), [({}, True), ({"min_std": 0.5}, False)])
def test_an_agent_that_pays_for_its_effort_explores_with_less_noise_unless_that_is_given(given, is_lowered):
    agent = modelling(CostlyEffort(Slider()), planner_kwargs=TINY_SLOPE | given, bonus_coef=1).learn(300)
    assert (agent.explore(np.zeros((2000, 1)))[0].std() < 0.42) == is_lowered
