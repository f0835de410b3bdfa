"""Hindsight goals."""

import numpy as np
import pytest

from sb3_pcmlp import PCMLP
from sb3_pcmlp.extensions.goals.hindsight import with_hindsight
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


def test_a_copy_that_starts_at_its_goal_is_seldom_drawn(agent):
    both, probability = with_hindsight(agent.world_model, agent._experience.steps(), np.full(60, 1 / 60))
    weights = np.where(np.abs(both.obs[60:, 3]) < 0.2, 0.03, 1.0)
    assert len(set(weights)) == 2
    np.testing.assert_allclose(probability, np.append(np.full(60, 0.5 / 60), 0.5 * weights / weights.sum()))


@pytest.mark.parametrize("reward_free", [False, True])
def test_the_explorer_gets_no_hindsight_goals(reward_free, monkeypatch):
    seen, improve = {}, TrpoLearner.improve

    def spy(learner, problem, *arguments):
        seen[problem.explores] = len(problem.real().state)
        return improve(learner, problem, *arguments)

    monkeypatch.setattr(TrpoLearner, "improve", spy)
    tiny(Reach(), reward_free=reward_free, **VARIANTS["trpo-q"]).learn(20)
    assert seen == {True: 20} | ({} if reward_free else {False: 40})


@pytest.mark.parametrize(("arguments", "gamma"), [({}, 0.96), ({"gamma": 0.99}, 0.99), ({"planner": "trpo"}, 0.99)])
def test_hindsight_brings_a_shorter_horizon_unless_gamma_is_given(arguments, gamma, tmp_path):
    PCMLP("MultiInputPolicy", Reach(), **arguments).save(tmp_path / "agent")
    loaded = PCMLP.load(tmp_path / "agent")
    assert loaded.gamma == loaded._planner.task_learner.trpo.gamma == gamma
