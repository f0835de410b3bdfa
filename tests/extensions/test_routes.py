"""The route map, and planning on it, in a hairpin: two long corridors that are joined at their right ends."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_pcmlp import PCMLP
from sb3_pcmlp.extensions.routes import steering
from sb3_pcmlp.extensions.routes.map import RouteMap
from sb3_pcmlp.extensions.routes.router import Router
from tests.envs import modelling, posed

SPEED = 0.03
START, GOAL = np.array([0.3, 0.3]), np.array([0.3, 2.7])


def moved(position, action):
    """The wall fills x < 2.4 and 0.6 < y < 2.4 of a square of side 3, and the point slides along it."""
    for axis in np.eye(2):
        tried = (position + SPEED * action * axis).clip(0, 3)
        in_wall = (tried[..., 0] < 2.4) & (np.abs(tried[..., 1] - 1.5) < 0.9)
        position = np.where(in_wall[..., None], position, tried)
    return position


def walk(n_steps=4000):
    """Single steps from all over the corridors."""
    rng = np.random.default_rng(0)
    obs = rng.uniform(0, 3, (3 * n_steps, 2))
    obs = obs[(obs[:, 0] > 2.4) | (np.abs(obs[:, 1] - 1.5) > 0.9)][:n_steps]
    action = rng.uniform(-1, 1, obs.shape)
    return obs, action, moved(obs, action)


class Spaces(gym.Env):
    def __init__(self, observation_space):
        self.observation_space, self.action_space = observation_space, spaces.Box(-1, 1, (2,))


def box(size):
    return spaces.Box(-9, 9, (size,), np.float64)


def logged_agent(obs, action, next_obs, reward_fn, planner="trpo", seed=0, **planner_kwargs):
    space = spaces.Dict({key: box(2) for key in obs}) if isinstance(obs, dict) else box(obs.shape[1])
    options = {"steps_per_iteration": 4000, "buffer_size": 4000, "gradient_steps": 100, "reward_fn": reward_fn}
    agent = modelling(Spaces(space), planner=planner, planner_kwargs=planner_kwargs, seed=seed, **options)
    agent.add_transitions(obs, action, np.zeros(len(action)), next_obs, *np.zeros((2, len(action))))
    return agent.plan(n_updates=0)


def at_goal(obs, action, next_obs):
    return np.linalg.norm(next_obs[:, :2] - GOAL, axis=1) < 0.3


def router(agent):
    return Router(agent.world_model, agent._parts.exploring, agent.cover)


def routed_task(agent):
    return router(agent).problem(posed(agent).task)


def as_states(*arrays):
    return [th.as_tensor(array, dtype=th.float32) for array in arrays]


def test_roads_go_round_the_wall_and_steps_into_it_are_blocked():
    routes = RouteMap.of(*as_states(*walk()[::2]))
    start, goal = routes.locate(*as_states(np.array([START, GOAL])))
    # Round both corners of the wall, in steps; the straight line is 80.
    assert routes.distances[start, goal] == pytest.approx((2 * np.hypot(2.1, 0.3) + 1.8) / SPEED, rel=0.15)
    # Along the corridor, aslant into the wall, back out of it, and across its middle.
    state, next_state = as_states(
        [[1, 0.3], [1, 0.7], [1, 0.9], [0.3, 0.5]], [[1.03, 0.3], [1.01, 0.73], [1, 0.87], [0.3, 2.5]]
    )
    is_open = th.zeros(len(routes.states), dtype=th.bool)
    expected = [[1.03, 0.3], [1.01, 0.7], [1, 0.87], [0.3, 0.5]]
    np.testing.assert_allclose(routes.confine(state, next_state, is_open), expected, rtol=1e-6)
    np.testing.assert_array_equal(routes.confine(state, next_state, ~is_open), th.cat([next_state[:3], state[3:]]))


def test_only_slow_two_way_columns_that_join_up_make_a_map():
    obs, action, next_obs = walk()
    clock, repeat = np.linspace(-1, 1, len(obs))[:, None], obs[:, :1]
    state = np.hstack([obs, clock, action, repeat, 0 * clock])
    routes = RouteMap.of(*as_states(state, np.hstack([next_obs, clock + 1e-3, -action, next_obs[:, :1], 0 * clock])))
    assert routes.is_place.tolist() == [True, True, False, False, False, True, False]
    assert routes.projection.shape == (7, 2)
    assert RouteMap.of(*as_states(obs, obs + 0.2 * action)) is None
    apart = obs[:, 0] < 2
    assert RouteMap.of(*as_states(obs[apart], next_obs[apart])) is None


PLANNERS = {"trpo": {"n_envs": 64}, "mppi": {"horizon": 8, "n_samples": 16, "terminal_value": False}}


@pytest.mark.parametrize("planner", PLANNERS)
@pytest.mark.parametrize("follow_routes", [True, False])
@pytest.mark.slow
def test_a_goal_behind_the_wall_is_reached_only_on_the_map(planner, follow_routes, tmp_path):
    agent = logged_agent(*walk(), lambda o, a, n: -n[:, 0], planner, follow_routes=follow_routes, **PLANNERS[planner])
    agent.predict(START)
    agent.plan(at_goal, n_updates=40).save(tmp_path / "agent")
    position, was_there, plan = START, False, None
    for _ in range(400):
        action, plan = agent.predict(position, plan, deterministic=True)
        position = moved(position, action)
        was_there |= at_goal(None, None, position[None])[0]
    assert was_there == follow_routes
    actions = [model.predict(START, deterministic=True)[0] for model in (agent, PCMLP.load(tmp_path / "agent"))]
    np.testing.assert_allclose(*actions, atol=1e-4)


@pytest.mark.slow
def test_progress_adds_up_to_the_road_and_never_shows_in_the_users_model():
    agent = logged_agent(*walk(), lambda *step: 10.0 * at_goal(*step) - 1)
    path = np.concatenate([np.linspace(*ends, 80) for ends in [(START, [2.7, 0.3]), ([2.7, 0.3], [2.7, 2.7])]])
    state = agent.cover.scaler(path)
    there, back = (
        routed_task(agent).simulator.outcome(s[:-1], 0 * s[1:], s[1:])[0] + 1 for s in (state, state.flip(0))
    )
    assert there.sum().item() == pytest.approx(0.3 * 10 * (2.12 + 1.8 - 0.3) / SPEED, rel=0.2)
    assert back.sum().item() == pytest.approx(-there.sum().item(), abs=0.01)
    model_env = agent.make_model_env(64, bonus=False)
    model_env.reset()
    assert set(model_env.step(np.ones((64, 2)))[1]) <= {-1, 9}


@pytest.mark.slow
def test_a_dense_reward_or_one_that_depends_on_a_context_has_no_destination():
    obs, action, next_obs = walk()
    context = np.random.default_rng(1).uniform(0, 3, (len(obs), 1))
    steps = np.hstack([obs, context]), action, np.hstack([next_obs, context])

    def destination(reward_fn):
        return routed_task(logged_agent(*steps, reward_fn)).simulator.destination

    assert destination(at_goal).reward_range == 1
    assert destination(lambda o, a, n: -n[:, 0]) is None
    assert destination(lambda o, a, n: np.abs(n[:, 0] - n[:, 2]) < 0.2) is None


@pytest.mark.slow
def test_a_goal_env_heads_for_each_states_own_goal_and_gets_new_goals(monkeypatch):
    obs, action, next_obs = walk()
    goals = np.array([START, GOAL, [2.7, 1.5]])[np.arange(len(obs)) % 3]
    obs, next_obs = ({"achieved_goal": end, "desired_goal": goals} for end in (obs, next_obs))
    agent = logged_agent(
        obs, action, next_obs, lambda o, a, n: np.linalg.norm(n["achieved_goal"] - n["desired_goal"], axis=1) < 0.3
    )
    problem = routed_task(agent)
    state, next_state = (agent.cover.scaler(np.array([[x, 0.3, *START], [x, 0.3, *GOAL]])) for x in (1.5, 1.8))
    assert problem.simulator.outcome(state, th.zeros(2, 2), next_state)[0].sign().tolist() == [-1, 1]
    assert len(problem.starts[:, 2:].unique(dim=0)) > 30
    # The way to a goal is found on the states' own device, whichever that is.
    monkeypatch.setattr(th.Tensor, "cpu", lambda self: pytest.fail("left the device"))
    assert problem.simulator.destination.lengths(state).shape == (2, len(problem.simulator.routes.states))


@pytest.mark.slow
def test_the_explorer_heads_for_the_thinly_visited_end_and_may_leave_the_map_there():
    obs, action, next_obs = walk()
    kept = (obs[:, 1] < 2.4) | (np.arange(len(obs)) % 3 == 0)
    agent = logged_agent(obs[kept], action[kept], next_obs[kept], at_goal)
    simulator = router(agent).simulator(explores=True)
    places = agent.cover.scaler.restore(simulator.routes.states)
    assert (places[simulator.destination.lengths(None) == 0, 1] > 2.3).mean() > 0.9
    assert simulator.is_open[places[:, 1] > 2.6].all() and not simulator.is_open[places[:, 1] < 0.6].all()


def goal_agent(goals_of, **planner_kwargs):
    obs, action, next_obs = walk()
    obs, next_obs = ({"achieved_goal": end, "desired_goal": goals_of(obs)} for end in (obs, next_obs))

    def reward(obs, action, next_obs):
        return np.linalg.norm(next_obs["achieved_goal"] - next_obs["desired_goal"], axis=1) < 0.3

    return logged_agent(obs, action, next_obs, reward, **planner_kwargs)


@pytest.mark.slow
def test_an_agent_that_is_mostly_at_its_goals_keeps_its_map():
    agent = goal_agent(lambda obs: np.where(np.arange(len(obs))[:, None] % 3, obs, obs[::-1]))
    destination = routed_task(agent).simulator.destination
    assert (destination.is_goal, destination.reward_range) == (True, 1)


@pytest.mark.parametrize("steers", [True, False], ids=["examples", "control"])
@pytest.mark.slow
def test_examples_teach_the_way_round_the_wall_to_either_end(steers, monkeypatch):
    if not steers:
        monkeypatch.setattr("sb3_pcmlp.extensions.routes.extension.can_steer", lambda *_: False)

    def arrives(seed):
        agent = goal_agent(lambda obs: obs[::-1], seed=seed, n_envs=64).plan(n_updates=8)
        position, goals = np.array([START, GOAL]), np.array([GOAL, START])
        for _ in range(400):
            obs = {"achieved_goal": position, "desired_goal": goals}
            position = moved(position, agent.predict(obs, deterministic=True)[0])
        return (np.linalg.norm(position - goals, axis=1) < 0.3).all()

    # About one seed in four gets caught at the wall's corner, and which one depends on the CPU's rounding.
    assert any(map(arrives, range(3))) == steers


@pytest.mark.slow
def test_examples_teach_the_way_to_a_fixed_place_with_few_updates():
    agent, position = logged_agent(*walk(), at_goal, "trpo-slope", n_envs=64).plan(n_updates=1), START
    for _ in range(400):
        position = moved(position, agent.predict(position, deterministic=True)[0])
    assert at_goal(None, None, position[None])[0]


def in_the_pit(obs, action, next_obs):
    return np.linalg.norm(next_obs[:, :2] - [2.7, 1.5], axis=1) < 0.1


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("termination_fn", in_the_pit),
        ("constraint_fn", in_the_pit),
        ("reward_fn", lambda *step: at_goal(*step) - 0.1 * in_the_pit(*step)),
    ],
)
@pytest.mark.slow
def test_the_shortest_road_is_not_taught_where_it_may_cross_a_hazard(name, function):
    agent = logged_agent(*walk(), at_goal, "trpo-slope", n_envs=16)
    agent.plan(termination_fn=at_goal, n_updates=0)
    assert steering.can_steer(routed_task(agent), agent.world_model.codec)
    setattr(agent, name, function)
    assert not steering.can_steer(routed_task(agent.plan(n_updates=0)), agent.world_model.codec)


@pytest.mark.slow
def test_a_policy_is_judged_by_the_road_that_it_leaves_and_not_by_a_quick_start():
    agent = goal_agent(lambda obs: obs[::-1])
    simulator, start = routed_task(agent).simulator, agent.cover.scaler(np.array([[1.5, 0.3, 1.5, 2.7]]))

    def into_the_wall(_, state):
        return (th.tensor([[0.0, 1.0]]),)

    def slowly_round_it(_, state):
        return (0.9 * steering._downhill(simulator, state, 2),)

    assert steering._road_left(simulator, into_the_wall, start) == pytest.approx((0.9 + 2.1 + 0.9) / SPEED, rel=0.2)
    assert steering._road_left(simulator, slowly_round_it, start) < 20
    assert not steering._road_left(simulator, lambda *_: (th.full((1, 2), th.nan),), start) < 100


@pytest.mark.slow
@pytest.mark.parametrize(("road_after", "is_kept"), [(9.0, True), (11.0, False), (np.nan, False)])
def test_a_lesson_is_kept_only_if_it_leaves_less_road(road_after, is_kept, monkeypatch):
    agent, roads = goal_agent(lambda obs: obs[::-1]), iter([10.0, road_after])
    monkeypatch.setattr(steering, "_road_left", lambda *_: next(roads))
    policy = agent._planner.newest
    weights = policy.action_net.weight.clone()
    steering.steer(policy, routed_task(agent), agent._codec)
    assert th.equal(policy.action_net.weight, weights) != is_kept


def test_a_single_slow_column_gets_no_map():
    place = th.linspace(0, 40, 4000).sin()[:, None].repeat(1, 2)
    place[:, 1] = th.linspace(0, 40, 4000).cos()
    assert RouteMap.of(place[:-1], place[1:]) and not RouteMap.of(place[:-1, :1], place[1:, :1])
