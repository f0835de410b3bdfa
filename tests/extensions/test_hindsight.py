"""Hindsight goals."""

import numpy as np
import pytest

from sb3_pcmlp import PCMLP
from sb3_pcmlp.extensions.goals.hindsight import with_hindsight
from tests.envs import VARIANTS, Reach, posed, tiny


@pytest.fixture(scope="module")
def agent():
    return tiny(Reach(), **VARIANTS["trpo-slope"]).learn(60)


def test_a_goal_comes_from_later_in_the_same_episode(agent):
    steps = agent._experience.steps()
    both, probability = with_hindsight(agent.world_model, steps, np.full(60, 1 / 60))
    (achieved, goal, _, gap), reached = both[60:].T, steps.next_obs[:, 0]
    assert all(goal[row] in reached[row : row // 20 * 20 + 20] for row in range(60))
    np.testing.assert_allclose(gap, goal - achieved)
    np.testing.assert_array_equal(both[:60], steps.obs)
    assert probability.sum() == pytest.approx(1)


def test_a_copy_that_starts_at_its_goal_is_seldom_drawn(agent):
    both, probability = with_hindsight(agent.world_model, agent._experience.steps(), np.full(60, 1 / 60))
    weights = np.where(np.abs(both[60:, 3]) < 0.2, 0.03, 1.0)
    assert len(set(weights)) == 2
    np.testing.assert_allclose(probability, np.append(np.full(60, 0.5 / 60), 0.5 * weights / weights.sum()))


def test_the_planner_starts_towards_goals_that_were_reached_and_a_model_env_does_not(agent):
    assert len(posed(agent).task.starts[:, 1].unique()) > 20
    assert len(np.unique(agent.make_model_env(256).reset()["desired_goal"])) == 3


@pytest.mark.parametrize(("arguments", "gamma"), [({}, 0.96), ({"gamma": 0.99}, 0.99), ({"planner": "trpo"}, 0.99)])
def test_hindsight_brings_a_shorter_horizon_unless_gamma_is_given(arguments, gamma, tmp_path):
    PCMLP("MultiInputPolicy", Reach(), **arguments).save(tmp_path / "agent")
    loaded = PCMLP.load(tmp_path / "agent")
    assert loaded.gamma == loaded._planner.trpo.gamma == gamma


class Unpaid(Reach):
    """``step`` pays a prize and ends the episode, and ``compute_reward`` knows nothing of that."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.zeros(np.shape(achieved_goal)[:-1])

    def step(self, action):
        obs, _, _, truncated, info = super().step(action)
        is_there = bool(abs(self.position - self.goal)[0] < 0.1)
        return obs, float(is_there), is_there, truncated, info


def test_a_compute_reward_that_misses_a_terminal_prize_is_not_used():
    with pytest.warns(UserWarning, match="`compute_reward` differs"):
        assert tiny(Unpaid(), steps_per_iteration=100).learn(100).world_model.reward_fn is None
