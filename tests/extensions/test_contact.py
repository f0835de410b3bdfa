"""An arm on a line, which moves its block only from within 0.1 of it."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_pcmlp import PCMLP
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.extensions.goals.contact import NearContact
from sb3_pcmlp.extensions.goals.moves import favouring_moves
from tests.envs import TINY, VARIANTS


def pushing_agent(reach=0.1, is_by_chance=False):
    rng = np.random.default_rng(0)
    block, offset, goal, action, luck = rng.uniform(-1, 1, (5, 1000, 1))
    push = 0.1 * action * (np.abs(luck if is_by_chance else offset) < reach)
    obs = {"achieved_goal": block, "desired_goal": goal, "observation": offset}
    next_obs = {"achieved_goal": block + push, "desired_goal": goal, "observation": offset + 0.1 * action - push}
    space = spaces.Dict({key: spaces.Box(-9, 9, (1,), np.float64) for key in obs})
    agent = PCMLP.from_spaces(space, spaces.Box(-1, 1, (1,)), **TINY | VARIANTS["trpo-q"] | {"history": 0})
    agent.add_transitions(obs, action, np.zeros(1000), next_obs, *np.zeros((2, 1000)))
    return agent.plan(n_updates=0)


def explorers_world(agent):
    return agent._problems.with_bonus(agent._problems.task(0.0), 0.0)[0].simulator


@th.no_grad()
def test_the_explorer_moves_the_block_only_from_nearby_and_pays_for_keeping_away():
    agent = pushing_agent()
    world = explorers_world(agent)
    state = agent.cover.scaler(np.array([[0, 0, offset, 0] for offset in (0.05, -0.5, 0.9)]))
    next_state, _ = world.advance(state, th.ones(3, 1))
    assert (next_state[:, 0] != state[:, 0]).tolist() == [True, False, False]
    assert (next_state[:, 2] != state[:, 2]).all()
    near, far, further = (
        agent._exploring.outcome(state, th.ones(3, 1), state)[0] - world.outcome(state, th.ones(3, 1), state)[0]
    )
    assert 0 < near < far < further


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
