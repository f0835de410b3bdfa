import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_pcmlp import VecCoverBonus
from tests.agent.test_spaces import ACTIONS, OBSERVATIONS
from tests.envs import AnySpaces, Counter, Slider


def run(env, actions):
    """The observations acted on, the rewards and the infos."""
    obs, records = env.reset(), []
    for action in actions:
        next_obs, reward, _, infos = env.step(action)
        records.append((obs, reward, infos))
        obs = next_obs
    return list(zip(*records, strict=True))


def test_the_bonus_is_the_papers_formula_on_the_executed_action():
    options = {"bonus_coef": 3, "normalize_bonus": False, "steps_per_iteration": 40, "cover_reg": 0.1}
    env = VecCoverBonus(make_vec_env(lambda: gym.make("Pendulum-v1"), 2, seed=0), **options)
    actions = np.random.default_rng(0).uniform(-4, 4, (30, 2, 1)).astype(np.float32)
    obs, rewards, infos = run(env, actions)
    state = env._cover.scaler(np.concatenate(obs))
    features = env._cover.embed(state, th.as_tensor(actions.reshape(-1, 1).clip(-2, 2) / 2)).double().numpy()
    inverse = np.linalg.inv(features[:40].T @ features[:40] / 40 + 0.1 * np.eye(192))
    expected = np.append(np.zeros(40), 3 * np.sqrt(np.einsum("bi,ij,bj->b", features[40:], inverse, features[40:])))
    np.testing.assert_allclose([info["bonus"] for pair in infos for info in pair], expected, rtol=1e-3)
    plain = run(make_vec_env(lambda: gym.make("Pendulum-v1"), 2, seed=0), actions)[1]
    np.testing.assert_allclose(np.ravel(rewards) - np.ravel(plain), expected, atol=1e-2)


def test_monitor_sees_the_envs_own_returns_and_the_cover_only_true_steps():
    env = VecCoverBonus(make_vec_env(Counter, 3), steps_per_iteration=10)
    _, rewards, infos = run(env, np.random.default_rng(0).uniform(-1, 1, (20, 3, 1)))
    assert [info["episode"]["r"] for step in infos for info in step if "episode" in info] == [1] * 12
    assert np.abs(np.sum(rewards[-5:], axis=0) - 1).min() > 1e-3
    steps, weights = env._cover.reservoir.read()
    np.testing.assert_array_equal(steps.next_obs, steps.obs + 1)
    assert weights.sum() == 60


@pytest.mark.slow
def test_ppo_goes_further_with_it_than_without():
    def reach(bonus_coef):
        env = VecCoverBonus(make_vec_env(lambda: Slider(reward_scale=0), 8), bonus_coef=bonus_coef)
        PPO("MlpPolicy", VecNormalize(env), n_steps=40, n_epochs=4, learning_rate=3e-3, seed=0).learn(3200)
        return np.abs(env._cover.reservoir.read()[0].next_obs).max()

    assert reach(15) > reach(0) + 0.4


@pytest.mark.filterwarnings("ignore:.*Casting input x to numpy array")
@pytest.mark.parametrize("name", ["matrix", "discrete", "multi-discrete", "multi-binary"])
def test_spaces(name):
    env = VecCoverBonus(DummyVecEnv([lambda: AnySpaces(OBSERVATIONS["dict"], ACTIONS[name])]), steps_per_iteration=10)
    infos = run(env, [np.array([env.action_space.sample()]) for _ in range(12)])[2]
    assert 0 < abs(infos[-1][0]["bonus"]) < np.inf


def test_its_state_carries_over_and_it_leaves_the_global_generators_alone():
    first, second = (VecCoverBonus(make_vec_env(Counter), steps_per_iteration=10, seed=seed) for seed in (0, 1))
    actions, before = np.linspace(-1, 1, 10).reshape(10, 1, 1), th.get_rng_state()
    run(first, actions)
    second.load_state_dict(first.state_dict())
    np.testing.assert_array_equal(run(first, -actions)[1], run(second, -actions)[1])
    assert th.equal(before, th.get_rng_state())


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Slider(), {}, "make_vec_env"),
        (VecNormalize(DummyVecEnv([Slider])), {}, "outside"),
        (DummyVecEnv([Slider]), {"bonus_coef": -1}, "bonus_coef"),
        (DummyVecEnv([Slider]), {"feature_map_kwargs": {"width": 1}}, "bandwidth"),
        (DummyVecEnv([lambda: Slider(offset=np.nan)]), {}, "observation of env 0 is NaN"),
    ],
)
def test_bad_input_is_named(env, options, message):
    with pytest.raises(ValueError, match=message):
        run(VecCoverBonus(env, **options), np.zeros((1, 1, 1), np.float32))
