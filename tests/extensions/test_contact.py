"""An arm on a line, which moves its block only from within 0.1 of it."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_pcmlp import PCMLP
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.extensions.goals.manipulation import NearContact
from sb3_pcmlp.extensions.goals.moves import favouring_moves, moves, seldom_moves
from sb3_pcmlp.extensions.goals.workspace import Workspace
from tests.envs import TINY, VARIANTS, posed


def is_there(obs, action, next_obs):
    return np.abs(next_obs["achieved_goal"] - obs["desired_goal"])[:, 0] < 0.2


def pushes(reach, is_by_chance=False, spread=1.0, n_steps=1000):
    block, offset, goal, action, luck = np.random.default_rng(0).uniform(-1, 1, (5, n_steps, 1))
    offset = spread * offset
    push = 0.1 * action * (np.abs(luck if is_by_chance else offset) < reach)
    obs = {"achieved_goal": block, "desired_goal": goal, "observation": offset}
    next_obs = {"achieved_goal": block + push, "desired_goal": goal, "observation": offset + 0.1 * action - push}
    return obs, action, np.zeros(n_steps), next_obs, *np.zeros((2, n_steps))


def pushing_agent(reach=0.1, is_by_chance=False, **arguments):
    steps = pushes(reach, is_by_chance)
    space = spaces.Dict({key: spaces.Box(-9, 9, (1,), np.float64) for key in steps[0]})
    agent = PCMLP.from_spaces(
        space, spaces.Box(-1, 1, (1,)), **TINY | VARIANTS["trpo-slope"] | {"history": 0} | arguments
    )
    agent.add_transitions(*steps)
    return agent.plan(n_updates=0)


def explorers_world(agent):
    return posed(agent).exploration.simulator


@pytest.mark.slow
@th.no_grad()
def test_the_explorer_moves_the_block_only_from_nearby_and_pays_for_keeping_away():
    agent = pushing_agent()
    world = explorers_world(agent)
    state = agent.cover.scaler(np.array([[0, 0, offset, 0] for offset in (0.05, -0.5, 0.9)]))
    next_state, _ = world.advance(state, th.ones(3, 1))
    assert (next_state[:, 0] != state[:, 0]).tolist() == [True, False, False]
    assert (next_state[:, 2] != state[:, 2]).all()
    near, far, further = (
        agent._parts.exploring.outcome(state, th.ones(3, 1), state)[0] - world.outcome(state, th.ones(3, 1), state)[0]
    )
    assert 0 < near < far < further


@th.no_grad()
def cost_to_the_task_policy(agent, rows):
    state, action = agent.cover.scaler(np.array(rows, dtype=float)), th.zeros(len(rows), 1)
    paid, plain = (world.outcome(state, action, state)[0] for world in (posed(agent).task.simulator, agent.world_model))
    return (plain - paid).tolist()


@pytest.mark.slow
def test_the_task_policy_pays_for_keeping_away_and_a_bounded_amount_for_the_gap():
    agent = pushing_agent(reward_fn=is_there)
    # The columns are the block, the goal, the arm's offset and the gap.
    touching, beside, away = cost_to_the_task_policy(agent, [[0, 0, offset, 0] for offset in (0, 0.04, 0.9)])
    assert touching == beside == pytest.approx(0, abs=1e-5) and away > 0.5
    near, far, furthest = cost_to_the_task_policy(agent, [[0, gap, 0, gap] for gap in (0.1, 1, 1000)])
    assert 0 < near < far < furthest == pytest.approx(2)


@pytest.mark.slow
def test_a_reward_that_ignores_the_goal_is_planned_for_as_it_is():
    agent = pushing_agent(reward_fn=lambda obs, action, next_obs: next_obs["achieved_goal"][:, 0])
    assert cost_to_the_task_policy(agent, [[0, 1, 0.9, 1]]) == [0]
    assert lowest_start(after_a_fall(agent)) < -2


@pytest.mark.slow
def test_terminating_is_no_way_to_avoid_the_cost():
    agent = pushing_agent(reward_fn=is_there, gamma=0.9)
    world, state = posed(agent).task.simulator, agent.cover.scaler(np.array([[0, 1, 0.9, 1]] * 2))
    going_on, ending = world.shaped(state, th.zeros(2, 1), state, th.zeros(2), th.tensor([False, True]))
    assert going_on < 0 and ending == pytest.approx(going_on / (1 - 0.9))


def test_an_angle_that_wraps_round_is_no_object():
    walk = np.cumsum(np.random.default_rng(0).uniform(-0.2, 0.3, (1001, 1)), axis=0)
    changes = np.diff(walk % (2 * np.pi), axis=0)
    assert moves(changes).mean() < 0.05 and not seldom_moves(changes)
    assert seldom_moves(changes * moves(changes)[:, None])


@pytest.mark.slow
def test_an_object_stays_one_once_the_policy_moves_it_all_the_time(tmp_path):
    agent = pushing_agent()
    agent.add_transitions(*pushes(0.1, spread=0.1, n_steps=9000))
    agent.plan(n_updates=0).save(tmp_path / "agent")
    assert PCMLP.load(tmp_path / "agent")._extensions.snapshot()["goals"]["has_object"] is True


def test_the_workspace_holds_the_starts_and_the_goals_with_a_margin():
    block, goal, flags = np.array([0.0, 0.1, 0.2, -7.0]), np.full(4, 4.0), np.zeros(4, dtype=bool)
    obs = np.c_[block, goal]
    steps = Transitions(obs, obs[:, :1], flags, obs + np.array([0.1, 0]), flags, flags, flags)
    workspace = Workspace.of(steps, obs[:1], slice(0, 1), slice(1, 2))
    np.testing.assert_allclose([*workspace.low, *workspace.high, workspace.distance], [-0.6, 4.6, 4])
    assert workspace.holds(block[:, None]).tolist() == [True, True, True, False]


def after_a_fall(agent):
    """In one more episode, the block falls at once and stays there."""
    zeros, block = np.zeros((50, 1)), np.append(0.0, np.full(50, -3.0))[:, None]
    obs, next_obs = (
        {"achieved_goal": end, "desired_goal": zeros, "observation": zeros} for end in (block[:-1], block[1:])
    )
    agent.add_transitions(obs, zeros, np.zeros(50), next_obs, *np.zeros((2, 50)))
    return agent


def lowest_start(agent):
    return agent.cover.scaler.restore(posed(agent).task.starts)[:, 0].min()


@pytest.mark.slow
def test_no_imagined_episode_starts_after_the_block_has_left_the_workspace(tmp_path):
    agent = after_a_fall(pushing_agent(buffer_size=2000))
    agent.save(tmp_path / "agent")
    assert lowest_start(agent) > -2 < lowest_start(PCMLP.load(tmp_path / "agent"))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"reach": 0}, {"reach": 0.9}, {"is_by_chance": True}])
def test_nothing_changes_if_the_block_moves_never_mostly_or_wherever_the_arm_is(options):
    assert not isinstance(explorers_world(pushing_agent(**options)), NearContact)


def test_a_move_and_the_steps_of_its_episode_before_it_are_drawn_more_often():
    obs, flags = np.zeros((6, 1)), np.zeros(6, dtype=bool)
    steps = Transitions(obs, obs, flags, obs + (np.arange(6) == 4)[:, None], flags, flags, np.arange(6) % 4 != 1)
    claims = np.array([0, 0, np.exp(-2 / 5), np.exp(-1 / 5), 1, 0])
    uniform = np.full(6, 1 / 6)
    np.testing.assert_allclose(favouring_moves(uniform, steps, slice(1)), 0.4 / 6 + 0.6 * claims / claims.sum())
    np.testing.assert_array_equal(favouring_moves(uniform, steps._replace(next_obs=obs), slice(1)), uniform)
