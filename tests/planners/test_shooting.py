"""MPPI and CEM, on true dynamics."""

import math

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.interfaces import Simulator
from sb3_pcmlp.planners.shooting.cem import CemRule
from sb3_pcmlp.planners.shooting.mppi import MppiRule
from sb3_pcmlp.planners.shooting.shooter import Shooter
from tests.envs import VARIANTS, Slider, tiny

LINE = spaces.Box(-1, 1, (1,))
RULES = {"mppi": MppiRule(0.2, 0.1, True), "paper": MppiRule(0.2, 1.0, False), "cem": CemRule(0.1)}


class Line(Simulator):
    def __init__(self, reward=lambda x: -10 * (x - 1).abs(), ends_above=math.inf):
        self.reward, self.ends_above, self.actions = reward, ends_above, []

    def advance(self, state, action):
        self.actions.append(action)
        return state + 0.2 * (action[:, -1:] - action[:, :1] if action.shape[1] > 1 else action), th.zeros(len(state))

    def outcome(self, state, action, next_state):
        return self.reward(next_state[:, 0]), next_state[:, 0] > self.ends_above


def shooter(rule, action_space=LINE, **options):
    th.manual_seed(0)
    settings = {"horizon": 4, "n_samples": 100, "n_iterations": 1, "n_particles": 1, "noise_std": 0.4}
    return Shooter(Codec(LINE, action_space), rule, **settings | {"noise_correlation": 0.0, "gamma": 1.0} | options)


def test_one_step_is_algorithm_3():
    temperature, std, plan, world = 0.7, 0.1, np.array([0.1, -0.2, 0.15, 0.05]), Line()
    planner = shooter(MppiRule(temperature, 1.0, False), noise_std=std)
    action, (shifted,) = planner.act(world, None, th.zeros(1, 1), (plan.reshape(1, 4, 1),), None, True)

    noise = th.cat(world.actions, dim=1).numpy() - plan
    rewards = -10 * np.abs(0.2 * (plan + noise).cumsum(axis=1) - 1)
    costs = (-rewards + temperature * plan * noise / std**2).sum(axis=1)
    weights = np.exp(-(costs - costs.min()) / temperature)
    expected = plan + weights @ noise / weights.sum()
    np.testing.assert_allclose([action.item(), *shifted.ravel()], [*expected, 0], atol=1e-5)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("action_space", [LINE, spaces.Discrete(3)])
def test_several_envs_each_reach_the_target(name, action_space):
    planner, state, memory = shooter(RULES[name], action_space), th.tensor([[-1.0], [3.0]]), None
    for _ in range(25):
        action, memory = planner.act(Line(), None, state, memory, None, False)
        state = Line().step(state, planner.codec.action.to_vector(action)).next_state
    th.testing.assert_close(state, th.ones(2, 1), atol=0.25, rtol=0)


def first_step(rule, reward):
    plan = np.full((1, 4, 1), 0.3, dtype=np.float32)
    return shooter(rule).act(Line(reward), None, th.zeros(1, 1), (plan,), None, True)[0].item()


@pytest.mark.parametrize("name", RULES)
def test_equal_large_and_nan_scores(name):
    rule = RULES[name]
    assert first_step(rule, th.ones_like) == first_step(rule, lambda x: x * th.nan) == pytest.approx(0.3)
    assert first_step(rule, lambda x: 1e6 + 100 * x) == pytest.approx(first_step(rule, lambda x: 100 * x), abs=0.02)
    # The best plans would be those that go right, but they score NaN.
    assert first_step(rule, lambda x: th.where(x > 0, th.nan, x)) < 0 < first_step(rule, lambda x: 100 * x) - 0.3


def test_nothing_is_earned_after_a_termination():
    planner = shooter(RULES["mppi"], gamma=0.5)
    plans = th.tensor([1.0, 0.0]).reshape(1, 2, 1, 1).expand(1, 2, 4, 1)
    assert planner.score(Line(th.ones_like, ends_above=0.3), None, th.zeros(1, 1), plans).tolist() == [[1.5, 1.875]]


def test_the_noise_has_the_asked_size_and_correlation():
    world = Line()
    shooter(RULES["mppi"], n_samples=5000, noise_std=0.2, noise_correlation=0.8).act(
        world, None, th.zeros(1, 1), None, None, False
    )
    th.testing.assert_close(th.cat(world.actions, dim=1).T.cov()[0] / 0.04, 0.8 ** th.arange(4.0), atol=0.06, rtol=0)


def test_the_plan_travels_in_state():
    agent, obs = tiny(Slider(), **VARIANTS["mppi"]).learn(40), np.zeros((2, 1))
    cold, state = agent.predict(obs, deterministic=True)
    assert state[0].shape == (2, 3, 1)
    warm, _ = agent.predict(obs, (np.ones((2, 3, 1)),), np.array([True, False]), deterministic=True)
    assert warm[0] == cold[0] and warm[1] != cold[1]
    with pytest.raises(ValueError, match="same envs"):
        agent.predict(obs[:1], state)
