"""Odd scales, little data, unstable systems and NaN."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from tests.envs import TINY_TRPO, Counter, Slider, modelling, same_weights, stored, tiny, weights

# On the slider, the best return is about -2.7, and standing still earns -12.5.
PLANNING = {"n_updates": 20, "n_envs": 32, "batch_size": 128}


def slider_return(agent, **env_options):
    env = Monitor(Slider(**env_options))
    env.reset(seed=1)
    return evaluate_policy(agent, env, 10)[0] / env_options.get("reward_scale", 1)


def all_finite(agent):
    return all(value.isfinite().all() for value in weights(agent).values())


def learned_returns(n_seeds, **env_options):
    agents = [modelling(Slider(**env_options), planner_kwargs=PLANNING, gamma=0.9, seed=s) for s in range(n_seeds)]
    returns = [slider_return(agent.learn(600), **env_options) for agent in agents]
    assert all(map(all_finite, agents))
    return returns


@pytest.fixture(scope="module")
def plain_returns():
    assert slider_return(modelling(Slider())) < -8
    returns = learned_returns(5)
    assert np.median(returns) > -4
    return returns


@pytest.mark.parametrize(
    "env_options", [{"scale": 1e6, "reward_scale": 1e-4}, {"scale": 1e-6, "reward_scale": 1e4}, {"offset": 1e9}]
)
@pytest.mark.slow
def test_units_do_not_change_what_is_learned(plain_returns, env_options):
    assert learned_returns(1, **env_options) == pytest.approx(plain_returns[:1], abs=0.7)


@pytest.mark.parametrize("column", [lambda step: 7.0, lambda step: 7.0 + 1e6 * (step > 400)], ids=["constant", "late"])
@pytest.mark.slow
def test_an_idle_column_does_not_change_what_is_learned(plain_returns, column):
    # Wider networks draw other random numbers, so only medians over seeds are comparable.
    assert np.median(learned_returns(5, extra=column)) == pytest.approx(np.median(plain_returns), abs=0.7)


def test_the_bonus_scales_with_the_rewards_only_in_its_unit_free_form():
    def bonus_max(reward_scale, **options):
        agent = tiny(Slider(reward_scale=reward_scale), **options).learn(20, log_interval=None)
        return agent.logger.name_to_value["cover/bonus_max"]

    assert bonus_max(1e3) == pytest.approx(1e3 * bonus_max(1), rel=1e-4)
    assert bonus_max(1e3, normalize_bonus=False) == bonus_max(1, normalize_bonus=False)


class Unstable(Slider):
    def step(self, action):
        self.position *= 1.5
        return super().step(action)


def test_an_unstable_system_stays_bounded_in_imagination():
    options = TINY_TRPO | {"max_drift": 1e9, "n_steps": 64}
    agent = modelling(Unstable(), planner="trpo", planner_kwargs=options).learn(40, log_interval=None)
    assert agent.logger.name_to_value["task/diverged_fraction"] > 0
    seen = np.abs(stored(agent).next_obs).max()
    obs = np.array([[-seen], [seen]])
    for _ in range(100):
        obs, reward, _ = agent.imagine(obs, np.ones((2, 1)))
    assert 1.1 * seen < np.abs(obs).max() < 6 * seen
    assert np.abs(reward).max() < 2 * seen
    assert agent.uncertainty(1e6 * obs, np.ones((2, 1))).max() <= 10 + 1e-4


@pytest.mark.parametrize("fast", [True, False])
def test_one_nan_reward_skips_the_update(fast):
    def reward_fn(obs, action, next_obs):
        return np.where(np.arange(len(obs)) == 3, np.nan, obs[:, 0])

    agent = tiny(Slider(), reward_fn=reward_fn, planner_kwargs=TINY_TRPO | {"fast": fast})
    before = agent.policy.parameters_to_vector()
    with pytest.warns(UserWarning, match="was skipped"):
        agent.learn(20, log_interval=None)
    np.testing.assert_array_equal(agent.policy.parameters_to_vector(), before)
    assert agent.logger.name_to_value["task/skipped_updates"] == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Every update")
@pytest.mark.parametrize("part", ["dynamics", "heads.net"])
def test_a_model_of_nans_never_reaches_the_policy(variant, part):
    agent = tiny(Slider(), **variant).learn(80)
    agent.gradient_steps = 0
    for value in agent.world_model.get_submodule(part).state_dict().values():
        value.fill_(th.nan)
    before = [parameter.clone() for parameter in agent.policy.parameters()]
    agent.learn(20)
    assert all(map(th.equal, before, agent.policy.parameters()))
    assert np.isfinite(agent.predict(np.zeros(1))[0]).all()


@pytest.mark.slow
def test_no_reward_and_no_bonus_keep_the_exploration_noise(variant):
    agent = tiny(Slider(reward_scale=0), bonus_coef=0, **variant)
    before = [parameter.clone() for parameter in agent.policy.parameters()]
    agent.learn(100)
    assert all_finite(agent) and all(map(th.equal, before, agent.policy.parameters()))
    assert stored(agent).action[-40:].std() > 0.4


@pytest.mark.slow
@pytest.mark.parametrize("learning_starts", [0, 1])
def test_one_sample_and_one_step_episodes(variant, learning_starts):
    agent = tiny(Counter(length=1), learning_starts=learning_starts, **variant).learn(1)
    assert agent._n_updates == 1 - learning_starts
    assert all_finite(agent.learn(25))


class Breaks(gym.Wrapper):
    def __init__(self, field, value):
        super().__init__(Slider())
        self.field, self.value = field, value

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if self.env.n_steps == 13:
            obs, reward = (obs * self.value, reward) if self.field == "observation" else (obs, self.value)
        return obs, reward, *rest


@pytest.mark.slow
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("field", ["observation", "reward"])
def test_nan_from_the_env_is_named_and_changes_nothing(field, value, tmp_path, either):
    agent = tiny(DummyVecEnv([Slider, lambda: Breaks(field, value)]), **either)
    with pytest.raises(ValueError, match=f"{field} of env 1 is NaN or infinite at step 26"):
        agent.learn(100)
    assert stored(agent).size == 24 and all_finite(agent)
    agent.save(tmp_path / "agent")
    assert same_weights(weights(type(agent).load(tmp_path / "agent", device="cpu")), weights(agent))
    assert all_finite(agent.learn(20, reset_num_timesteps=False))
