"""What the agent does to the user's env, and what copies of its policy do."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_pcmlp import PCMLP
from tests.envs import Slider, tiny


def scaled(env, values):
    return env.price * values


class Paying(Slider):
    price = 2.0

    def plain(self, obs, action, next_obs):
        return self.price * next_obs[:, 0]

    def passes_self_on(self, obs, action, next_obs):
        return scaled(self, next_obs[:, 0])

    def asks_its_class(self, obs, action, next_obs):
        return self.__class__.price * next_obs[:, 0]

    @th.no_grad()
    def decorated(self, obs, action, next_obs):
        return self.price * next_obs[:, 0]


def test_a_method_of_the_env_is_saved_with_what_it_reads(tmp_path):
    tiny(Paying(), reward_fn=Paying().plain).save(tmp_path / "agent")
    assert PCMLP.load(tmp_path / "agent").reward_fn(None, None, np.ones((1, 1))) == 2


@pytest.mark.parametrize("name", ["passes_self_on", "asks_its_class", "decorated"])
def test_a_method_that_may_need_the_whole_env_is_left_out_with_a_warning(name):
    with pytest.warns(UserWarning, match="cannot be pickled"):
        tiny(Paying(), reward_fn=getattr(Paying(), name))


def test_set_attr_still_reaches_the_users_envs():
    envs = DummyVecEnv([Paying])
    own = envs.envs[0]
    tiny(envs).learn(20)
    envs.set_attr("price", 9.0)
    assert own.price == 9 and envs.envs[0] is own


@pytest.mark.slow
def test_an_agent_outlives_its_closed_envs():
    envs = make_vec_env("CartPole-v1", vec_env_cls=SubprocVecEnv)
    agent = tiny(envs).learn(20)
    envs.close()
    agent.learning_rate = 1e-4
    agent.set_parameters(agent.get_parameters())
    assert agent.plan(lambda obs, action, next_obs: next_obs[:, 0], n_updates=1).settings.learning_rate == 1e-4


def test_the_policy_keeps_the_agents_constraint_and_a_copy_refuses():
    agent = tiny(gym.make("Pendulum-v1"), constraint_fn=lambda obs, action, next_obs: action[:, 0] > -1).learn(20)
    obs = np.array([1, 0, 0], np.float32)
    assert agent.policy.predict(obs, deterministic=True)[0] <= -1
    with pytest.raises(ValueError, match="needs its agent"):
        copy.deepcopy(agent.policy).predict(obs)


def test_a_sensor_that_never_works_is_named():
    env = gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda obs: np.append(obs[:2], -9999), None)
    with pytest.raises(ValueError, match=r"-9999 in obs\[2\]"):
        tiny(env).learn(100)
