"""A goal env that charges for the distance to the goal, and ends at a wall."""

import numpy as np
import pytest
import torch as th

from sb3_pcmlp.extensions.goals.failure import LastingFailure, cost_range
from tests.envs import VARIANTS, Reach, posed, tiny


class Walled(Reach):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal)[..., 0]

    def step(self, action):
        obs, reward, _, truncated, info = super().step(action)
        return obs, reward, bool(abs(self.position[0]) == 1), truncated, info


def test_a_failure_costs_as_much_as_staying_there_and_its_own_price_is_paid_once():
    world = LastingFailure(None, worst=-2.0, best=0.0, gamma=0.9)
    # A step that goes on, a plain failure, a crash with a price of 5, and an arrival.
    reward, terminated = th.tensor([-1.0, -1.0, -7.0, 0.0]), th.tensor([False, True, True, True])
    expected = [-1, -1 / (1 - 0.9), -5 - 2 / (1 - 0.9), 0]
    assert world.shaped(None, None, None, reward, terminated).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("rewards", "terminated", "expected"),
    [
        ([-3, -1, -8], [0, 0, 1], (-3, -1)),
        ([-1, -1, 10], [0, 0, 1], (-1, 0)),
        ([0, 0, 1], [0, 0, 1], None),
        ([-1, -1, -1], [0, 0, 1], None),
        ([-3, -1, -8], [0, 0, 0], None),
        ([-3, -1, -8], [1, 1, 1], None),
    ],
)
def test_only_an_ending_that_saves_a_cost_is_charged(rewards, terminated, expected):
    assert cost_range(np.array(rewards, dtype=float), np.array(terminated, dtype=bool)) == expected


@pytest.mark.parametrize(
    ("options", "is_charged"),
    [
        ({}, [True, True]),
        ({"hindsight": False}, [False, False]),
        ({"reward_fn": lambda obs, action, next_obs: -np.abs(action[:, 0])}, [False, False]),
        ({"reward_free": True}, [True, False]),
    ],
)
def test_the_envs_own_reward_is_planned_for_with_lasting_failures(options, is_charged):
    job = posed(tiny(Walled(), **VARIANTS["trpo-slope"] | options).learn(200))
    assert [isinstance(problem.simulator, LastingFailure) for problem in (job.task, job.exploration)] == is_charged
