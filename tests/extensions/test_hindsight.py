"""Hindsight goals, and the pull towards a goal."""

import numpy as np
import pytest
import torch as th

from sb3_pcmlp.extensions.goals.hindsight import Pulled, with_hindsight
from sb3_pcmlp.imagination.rollout import open_loop, outcomes
from sb3_pcmlp.planners.trpo.learner import TrpoLearner
from tests.envs import VARIANTS, Reach, tiny


@pytest.fixture(scope="module")
def agent():
    return tiny(Reach(), **VARIANTS["trpo-q"]).learn(60)


def test_a_goal_comes_from_later_in_the_same_episode_and_is_paid_for(agent):
    steps = agent._experience.steps()
    both, probability = with_hindsight(agent.world_model, steps, np.full(60, 1 / 60))
    (achieved, goal, _, gap), reached = both.next_obs[60:].T, steps.next_obs[:, 0]
    assert all(goal[row] in reached[row : row // 20 * 20 + 20] for row in range(60))
    np.testing.assert_allclose(gap, goal - achieved)
    np.testing.assert_array_equal(both.reward, np.append(steps.reward, np.abs(gap) < 0.2))
    assert probability.sum() == pytest.approx(1)


@th.no_grad()
def test_the_pull_adds_up_to_a_difference_of_potentials(agent):
    world, gamma = agent.world_model, 0.9
    path = open_loop(world.advance, agent._problems.task(0.0).starts[:8], th.rand(6, 8, 1))
    extra = outcomes(Pulled(world, world, gamma, 1.0), path)[0] - outcomes(world, path)[0]
    rows = world.scaler.unscale(path.states)
    distances = (rows[..., 1] - rows[..., 0]).abs() / world.scaler.scale[3]
    expected = 10 * (distances[0] - gamma**6 * distances[-1])
    np.testing.assert_allclose(gamma ** th.arange(6) @ extra, expected, atol=1e-3)


@pytest.mark.parametrize("reward_free", [False, True])
def test_the_explorer_gets_neither_hindsight_goals_nor_the_pull(reward_free, monkeypatch):
    seen, improve = {}, TrpoLearner.improve

    def spy(learner, problem, *arguments):
        seen[problem.explores] = isinstance(problem.simulator, Pulled), len(problem.real().state)
        return improve(learner, problem, *arguments)

    monkeypatch.setattr(TrpoLearner, "improve", spy)
    tiny(Reach(), reward_free=reward_free, **VARIANTS["trpo-q"]).learn(20)
    assert seen == {True: (False, 20)} | ({} if reward_free else {False: (True, 40)})
