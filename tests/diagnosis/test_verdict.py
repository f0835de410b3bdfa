"""Is ``predict`` better than the user's rule?"""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecCheckNan, VecNormalize

from sb3_pcmlp import PCMLP
from tests.envs import Reach, Slider, modelling, same_weights, tiny, weights

pytestmark = pytest.mark.filterwarnings("ignore::sb3_pcmlp.LearningWarning")


class Counting:
    """A rule with a state."""

    n_calls = 0

    def __call__(self, obs):
        self.n_calls += 1
        assert self.n_calls <= 200
        return 0.0


class Gamble(gym.Env):
    """Action 0 pays 0.1. Action 1 pays 1, or one time in ten ends the episode at a cost of 30."""

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.obs, {}

    def step(self, action):
        self.obs, crashes = 0.95 * self.obs, bool(action and self.np_random.random() < 0.1)
        return self.obs, -30.0 if crashes else (0.1, 1.0)[action], crashes, False, {}


class Boiler(Gamble):
    """It pays for heat, and trips after about eleven steps at full heat."""

    observation_space, action_space = Box(-2, 2, (1,)), Box(-1, 1, (1,))

    def step(self, action):
        self.obs = 0.9 * self.obs + 0.15 * action
        return self.obs, 1 + float(action[0]), bool(self.obs[0] > 1), False, {}


class Bandit(Gamble):
    """Action 0 is the best of ten, by a tenth of the noise."""

    observation_space, action_space = Discrete(2), Discrete(10)

    def reset(self, *, seed=None, options=None):
        return 0, super().reset(seed=seed)[1]

    def step(self, action):
        return 0, 0.1 * (action == 0) + self.np_random.normal(), False, False, {}


@pytest.mark.slow
def test_a_rule_pays_for_an_unlikely_crash():
    agent = modelling(gym.wrappers.TimeLimit(Gamble(), 20), steps_per_iteration=600, seed=0).learn(600)
    agent.policy.action_net.bias.data[0] += 100
    # 0.1 + 2.1 * (1 - 0.9**20) / 0.1 / 20. Without the crashes' cost it would be below 0.
    assert agent.diagnose(lambda obs: 1).gain.mean == pytest.approx(1.02, abs=0.6)


@pytest.mark.slow
def test_a_rule_that_trips_a_plant_loses_the_rest_of_the_stretch():
    functions = {"reward_fn": lambda _, action, __: 1 + action[:, 0], "termination_fn": lambda *step: step[2][:, 0] > 1}
    agent = modelling(Boiler(), seed=0, **functions).learn(300)
    agent.policy.action_net.weight.data[:] = agent.policy.action_net.bias.data[:] = 0
    assert agent.diagnose(lambda obs: 1.0).gain.mean == pytest.approx(1, abs=0.05)


def test_a_lucky_action_is_not_called_better_than_the_best():
    agents = [PCMLP("MlpPolicy", gym.wrappers.TimeLimit(Bandit(), 10), seed=seed).learn(500) for seed in range(6)]
    reports = [agent.diagnose(lambda obs: 0) for agent in agents]
    assert max(report.gain.mean for report in reports) > 0.1
    assert {report.verdict for report in reports} == {"unknown"}


@pytest.mark.slow
def test_it_beats_a_poor_rule_and_loses_to_a_good_one_in_the_model_as_in_the_env():
    def balancing(obs):
        return int(obs[2] + obs[3] / 2 > 0)

    env = gym.make("CartPole-v1", max_episode_steps=100)
    agent = PCMLP("MlpPolicy", env, seed=0, effort=0.4).learn(1500)
    before = weights(agent)
    assert [agent.diagnose(lambda obs: 0, where).verdict for where in (None, env)] == ["better"] * 2
    assert agent.diagnose(balancing).verdict == "unknown" and same_weights(before, weights(agent))
    assert not agent.diagnose().findings
    agent.policy.action_net.bias.data[0] += 100
    for where in (None, env):
        report = agent.diagnose(balancing, where)
        # It earns about 9 of the rule's 100.
        assert report.verdict == "worse" and report.gain.mean == pytest.approx(-0.9, abs=0.05)
        assert "Gain over the baseline" in str(report)
    assert "collapse" in dict(report.findings)


def test_episodes_are_paired_so_an_agent_exactly_ties_with_itself():
    agent = tiny(Reach()).learn(20)
    report = agent.diagnose(agent, make_vec_env(Reach, 2), n_episodes=4)
    assert (report.verdict, report.gain) == ("unknown", (0, 0, 0))


def test_under_vec_normalize_both_get_the_right_readings():
    wrapper = VecNormalize(make_vec_env(lambda: Slider(scale=30, offset=500)))
    agent = tiny(wrapper).learn(40)
    gain = agent.diagnose(lambda raw: agent.predict(wrapper.normalize_obs(raw), deterministic=True)[0], wrapper).gain
    assert gain == pytest.approx((0, 0, 0), abs=1e-5)
    assert agent.diagnose(agent, wrapper).gain == pytest.approx((0, 0, 0), abs=1e-5)
    with pytest.raises(ValueError, match="VecNormalize inside"):
        agent.diagnose(agent, VecCheckNan(wrapper))


@pytest.mark.slow
def test_each_episode_gets_its_own_copy_of_a_rule_with_a_state():
    agent, rule = tiny(gym.make("Pendulum-v1")).learn(220), Counting()
    assert all(np.isfinite(agent.diagnose(rule, env, n_episodes=2).gain).all() for env in (None, "Pendulum-v1"))
    assert rule.n_calls == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((None, "CartPole-v1"), "Give a `baseline`"),
        ((SimpleNamespace(predict=lambda obs: 0), None), "must take"),
        ((PPO("MlpPolicy", "MountainCar-v0", device="cpu"), None), "spaces do not match"),
        ((3, None), "function of one observation"),
        ((lambda obs: [0, 1], "CartPole-v1"), "one action"),
        ((lambda obs: 2, "CartPole-v1"), "no action of"),
        ((lambda obs: 0, "Pendulum-v1"), "spaces do not match"),
    ],
)
def test_a_mistake_is_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        tiny(gym.make("CartPole-v1")).diagnose(*arguments)


def test_with_no_model_there_is_no_verdict():
    assert tiny(Slider()).diagnose(lambda obs: 0).verdict == "unknown"
