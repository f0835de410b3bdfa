"""Is ``predict`` better than the user's rule?"""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_pcmlp import PCMLP
from tests.envs import Reach, Slider, same_weights, tiny, weights

pytestmark = pytest.mark.filterwarnings("ignore::sb3_pcmlp.LearningWarning")


class Counting:
    """A rule with a state."""

    n_calls = 0

    def __call__(self, obs):
        self.n_calls += 1
        assert self.n_calls <= 200
        return 0.0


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


@pytest.mark.slow
def test_each_episode_gets_its_own_copy_of_a_rule_with_a_state():
    agent, rule = tiny(gym.make("Pendulum-v1")).learn(220), Counting()
    assert all(np.isfinite(agent.diagnose(rule, env, n_episodes=2).gain).all() for env in (None, "Pendulum-v1"))
    assert rule.n_calls == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((None, "CartPole-v1"), "Give a `baseline`"),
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
