"""A goal env that charges for the distance to the goal, and ends at a wall."""

import numpy as np
import pytest
import torch as th

from sb3_pcmlp import PCMLP
from sb3_pcmlp.export import export_onnx
from sb3_pcmlp.export.stand_in import LearnedOutcome
from sb3_pcmlp.extensions.goals.failure import cost_range, lasting_cost
from tests.envs import VARIANTS, Reach, posed, stored, tiny


class Charged(Reach):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal)[..., 0]


class Walled(Charged):
    def step(self, action):
        obs, reward, _, truncated, info = super().step(action)
        return obs, reward, bool(abs(self.position[0]) == 1), truncated, info


def always(obs, action, next_obs):
    return np.ones(len(action), dtype=bool)


def test_a_failure_costs_as_much_as_staying_there_and_its_own_price_is_paid_once():
    # A plain failure, a crash with a price of 5, an arrival, and a prize.
    reward = th.tensor([-1.0, -7.0, 0.0, 9.0])
    paid = reward - lasting_cost(-2.0, 0.0, 0.9, reward)
    assert paid.tolist() == pytest.approx([-1 / (1 - 0.9), -5 - 2 / (1 - 0.9), 0, 9])


def test_a_reward_that_is_not_a_number_does_not_reach_the_slope_of_a_termination():
    assert lasting_cost(-2.0, 0.0, 0.9, th.tensor([th.nan])) == 0


@pytest.mark.parametrize(
    ("rewards", "terminated", "expected"),
    [
        ([-3, -1, -8], [0, 0, 1], (-3, -1)),
        # Any arrival is free, and not only the nearest.
        ([-3, -1, -2, -0.9, -0.1], [0, 0, 1, 1, 1], (-3, -1)),
        ([-1, -1, -1, 10], [0, 0, 1, 1], (-1, 0)),
        # Every ending has been an arrival.
        ([-1, -1, 0], [0, 0, 1], None),
        ([-3, -1, -0.5], [0, 0, 1], None),
        ([0, 0, 1], [0, 0, 1], None),
        ([-1, -1, -1], [0, 0, 1], None),
        ([-3, -1, -8], [1, 1, 1], None),
    ],
)
def test_only_an_ending_that_saves_a_cost_is_charged(rewards, terminated, expected):
    assert cost_range(np.array(rewards, dtype=float), np.array(terminated, dtype=bool)) == expected


def far_from_the_goal(agent):
    state = agent.cover.scaler(np.array([[0.0, 0.5, 0.0, 0.5]]))
    return state, th.zeros(1, 1), state


@pytest.mark.parametrize(
    ("options", "is_charged"),
    [
        ({}, True),
        ({"hindsight": False}, False),
        ({"reward_fn": lambda obs, action, next_obs: np.full(len(action), -0.5)}, False),
    ],
)
def test_the_expected_outcome_pays_also_after_loading_and_a_drawn_one_does_not(options, is_charged, tmp_path):
    agent = tiny(Walled(), termination_fn=always, lookahead=2, **VARIANTS["trpo-slope"] | options).learn(200)
    agent.save(tmp_path / "agent")
    loaded, step = PCMLP.load(tmp_path / "agent"), far_from_the_goal(agent)
    expected = -0.5 - is_charged * 24 * (0.5 + stored(agent).reward[~stored(agent).terminated].max())
    for world in (posed(agent).task.simulator, loaded.world_model):
        assert world.expected_outcome(*step)[0].item() == pytest.approx(expected, abs=1e-3)
    assert agent.world_model.outcome(*step)[0].item() == pytest.approx(-0.5, abs=1e-3)


@pytest.mark.slow
def test_an_exported_lookahead_pays_too(tmp_path):
    agent = tiny(Walled(), termination_fn=always, lookahead=2, **VARIANTS["trpo-slope"]).learn(200)
    step = tuple(part.expand(8, -1) for part in far_from_the_goal(agent))
    learned = LearnedOutcome(agent._extensions.by_name["lookahead"].controller(), *step)
    assert learned(*step)[0].tolist() == pytest.approx(agent.world_model.expected_outcome(*step)[0].tolist(), abs=0.5)
    with pytest.warns(UserWarning, match="stands in"):
        export_onnx(agent, tmp_path / "agent.onnx")


@pytest.mark.parametrize(
    ("env", "options", "batch"), [(Walled, {}, (4, 15)), (Charged, {}, (8, 5)), (Walled, {"n_steps": 5}, (8, 5))]
)
def test_slopes_are_longer_once_an_episode_has_failed_unless_their_length_is_given(env, options, batch):
    options = {"n_envs": 8, "n_updates": 1} | options
    planner = tiny(env(), planner="trpo-slope", planner_kwargs=options).learn(200)._planner
    assert (len(planner.episodes.state), planner.trpo.n_steps) == batch
