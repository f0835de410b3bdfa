"""ExactPCMLP learns, and lives SB3's lifecycle."""

import csv
import dataclasses
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_pcmlp.exact import KNR, ExactPCMLP, LinearMDP
from sb3_pcmlp.tasks.lock import CombinationLock
from sb3_pcmlp.tasks.upstream import Upstream

SMALL = {"cover_episodes": 2, "model_episodes": 4, "seed": 0}


def small_lock():
    return CombinationLock(depth=3)


def agent(make_env=small_lock, n_envs=1, **kwargs):
    return ExactPCMLP("ExactPolicy", make_vec_env(make_env, n_envs), **{"problem": make_env().problem()} | kwargs)


def mean_return(model, env):
    env = Monitor(env)
    env.reset(seed=0)
    return evaluate_policy(model, env, n_eval_episodes=3)[0]


def assert_same_cover(first, second):
    th.testing.assert_close(first.policy.state_dict(), second.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("bonus_coef", "expected"), [(0.1, 1), (0, 0)])
@pytest.mark.slow
def test_only_the_bonus_opens_the_lock_of_depth_10(seed, bonus_coef, expected):
    def lock():
        return CombinationLock(depth=10, combination_seed=seed)

    assert mean_return(agent(lock, 16, bonus_coef=bonus_coef, seed=seed).learn(20_000), lock()) == expected


@pytest.mark.slow
def test_only_the_bonus_finds_the_reward_upstream():
    def score(bonus_coef):
        model = agent(Upstream, cover_episodes=2, model_episodes=8, bonus_coef=bonus_coef, seed=0)
        return mean_return(model.learn(840), Upstream())

    assert score(0.1) >= 3
    assert score(0) == 0


class Lever(gym.Env):
    """s' = gain · a, and the reward is the state. The first of two actions decides the return."""

    observation_space = action_space = spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, gain):
        self.gain = gain

    def reset(self, *, seed=None, options=None):
        self.state, self.steps = np.zeros(1), 0
        return self.state, {}

    def step(self, action):
        reward = max(self.state[0], 0)
        self.state, self.steps = self.gain * action, self.steps + 1
        return self.state, reward, self.steps == 2, False, {}

    def problem(self):
        return KNR(feature_fn=lambda s, a: a, reward_fn=lambda s, a: s[:, 0].clip(0, 1), horizon=2, norm_bound=1)


@pytest.mark.parametrize("gain", [0.8, -0.8])
def test_sgd_finds_the_gain_and_the_planner_uses_it(gain):
    model = agent(lambda: Lever(gain), cover_episodes=2, model_episodes=100, bonus_coef=0.01, seed=0).learn(208)
    assert model.policy.plans[1, 0, 0].item() == pytest.approx(gain, abs=0.15)
    assert mean_return(model, Lever(gain)) == pytest.approx(0.8)
    assert mean_return(model, Lever(-gain)) == 0


def test_the_covariance_sums_each_policys_mean_over_its_own_fresh_episodes():
    seen = []

    def record(locals_, _):
        seen.append((locals_["obs"][0], locals_["actions"][0], locals_["indices"][0]))
        return True

    model = agent(cover_reg=0.5, **SMALL).learn(10 * 6 * 4, callback=record)
    obs, actions, policies = np.reshape(seen, (10, 6 * 4, 3)).transpose(2, 0, 1)
    assert (policies[:, :8] == np.arange(10)[:, None]).all()
    assert len(set(policies[5:, 8:].ravel())) > 4  # the model's data comes from old policies too
    features = model.problem.features[obs[:, :8], actions[:, :8]]
    expected = 0.5 * np.eye(14) + np.einsum("nki,nkj->ij", features, features) / 8
    np.testing.assert_allclose(model.policy.covariance, expected)


def test_predict_uses_the_best_policy_not_the_newest():
    model = agent(n_envs=8, seed=0).learn(1600)
    model.policy.add(model.policy.plans[0].numpy(), model.policy.covariance)  # the first, uniform policy again
    assert mean_return(model, small_lock()) == 1
    model.learn(64)
    assert model.policy.return_sums[-1] < model.policy.episode_counts[-1]
    assert mean_return(model, small_lock()) == 1


def test_the_step_of_the_episode_travels_in_the_state():
    """Action 1 pays less than action 0 but leads to a state that pays most, so it is wrong on the last step alone."""
    moves = np.array([[[1, 0], [0, 1]], [[1, 0], [1, 0]]])
    mdp = LinearMDP(features=moves, rewards=[[0.2, 0], [1, 1]], models=[np.eye(2)], horizon=2)
    env = CombinationLock(depth=1, n_actions=2)
    env.observation_space = spaces.Discrete(2)
    model = ExactPCMLP("ExactPolicy", env, problem=mdp, bonus_coef=0)
    actions, state = model.predict(np.zeros(2, dtype=int))
    assert actions.tolist() == [1, 1]
    assert model.predict(np.zeros(2, dtype=int), state, np.array([False, True]))[0].tolist() == [0, 1]
    with pytest.raises(ValueError, match="another size"):
        model.predict(np.zeros(3, dtype=int), state)


@pytest.mark.parametrize(("n_envs", "steps", "n_policies"), [(1, 52, 3), (3, 60, 2)])
def test_steps_are_real_and_overshoot_by_less_than_a_round(n_envs, steps, n_policies):
    model = agent(n_envs=n_envs, **SMALL).learn(50)
    assert model.num_timesteps == sum(model.env.env_method("get_total_steps")) == steps
    assert model.n_policies == n_policies


@pytest.mark.parametrize("make_env", [small_lock, Upstream])
def test_a_seed_fixes_the_run_however_it_is_split_or_evaluated(make_env):
    steps = 96
    whole = agent(make_env, **SMALL).learn(steps)
    evaluation = EvalCallback(Monitor(make_env()), n_eval_episodes=1, eval_freq=25, deterministic=False, verbose=0)
    split = agent(make_env, **SMALL).learn(36).learn(steps - 36, evaluation, reset_num_timesteps=False)
    assert_same_cover(whole, split)
    assert not th.equal(whole.policy.covariance, agent(make_env, **SMALL | {"seed": 1}).learn(steps).policy.covariance)


def test_a_callback_stops_training_and_the_broken_episode_is_dropped():
    model = agent(**SMALL)
    model.learn(100, callback=lambda *_: model.num_timesteps < 6)
    assert (model.num_timesteps, model.policy.episode_counts.sum()) == (6, 1)
    model.learn(20, reset_num_timesteps=False)
    assert (model.num_timesteps, model.n_policies) == (26, 2)


def test_logs_are_dumped_every_log_interval_iterations(tmp_path):
    model = agent(**SMALL)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(96, log_interval=2)
    logs = list(csv.DictReader((tmp_path / "progress.csv").read_text().splitlines()))
    assert [(row["time/total_timesteps"], row["rollout/ep_len_mean"]) for row in logs] == [("48", "4.0"), ("96", "4.0")]
    assert float(logs[-1]["cover/information_gain"]) == pytest.approx(th.logdet(model.policy.covariance / 0.01).item())


@pytest.mark.parametrize("make_env", [small_lock, Upstream])
def test_a_loaded_agent_acts_the_same_and_learns_on(make_env, tmp_path):
    model = agent(make_env, 2, **SMALL).learn(168)
    model.save(tmp_path / "agent")
    loaded = ExactPCMLP.load(tmp_path / "agent")
    assert_same_cover(model, loaded)
    obs = np.array([model.observation_space.sample() for _ in range(5)])
    actions, _ = loaded.predict(obs, deterministic=True)
    np.testing.assert_array_equal(actions, model.predict(obs, deterministic=True)[0])
    assert model.action_space.contains(loaded.predict(obs[0])[0])
    with pytest.raises(ValueError, match="needs an env"):
        loaded.learn(1)

    resumed = ExactPCMLP.load(tmp_path / "agent", env=make_env()).learn(72, reset_num_timesteps=False)
    assert resumed.num_timesteps == 240
    assert resumed.n_policies > model.n_policies
    assert th.equal(resumed.policy.plans[: model.n_policies], model.policy.plans)


def test_a_file_of_a_newer_format_is_refused(tmp_path):
    model = agent()
    model.format_version += 1
    model.save(tmp_path / "agent")
    with pytest.raises(ValueError, match="format version 2"):
        ExactPCMLP.load(tmp_path / "agent")


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"problem": None}, "Pass problem="),
        ({"problem": CombinationLock(depth=4).problem()}, r"Discrete\(6\)"),
        ({"problem": Upstream().problem()}, "flat Box"),
        ({"problem": dataclasses.replace(small_lock().problem(), horizon=3)}, "went on after step 3"),
        ({"problem": dataclasses.replace(small_lock().problem(), horizon=5)}, "ended at step 4"),
        ({"cover_episodes": 0}, "cover_episodes"),
        ({"model_episodes": 2.5}, "model_episodes"),
        ({"bonus_coef": -1}, "bonus_coef"),
        ({"cover_reg": 0}, "cover_reg"),
        ({"device": "cuda"}, "CPU only"),
    ],
)
def test_bad_arguments_are_refused(kwargs, message):
    with pytest.raises(ValueError, match=message):
        agent(**kwargs).learn(1)


def test_bad_envs_and_policies_are_refused():
    with pytest.raises(ValueError, match="Pass 'ExactPolicy'"):
        ExactPCMLP("MlpPolicy", Upstream(), problem=Upstream().problem())
    with pytest.raises(ValueError, match="VecNormalize"):
        ExactPCMLP("ExactPolicy", VecNormalize(make_vec_env(Upstream)), problem=Upstream().problem()).learn(1)
    with pytest.raises(ValueError, match="NaN or infinity at timestep 1"):
        agent(lambda: Lever(np.nan)).learn(1)


def test_a_problem_that_cannot_be_pickled_is_left_out_and_asked_for(tmp_path):
    problem, lock = Upstream().problem(), threading.Lock()
    locked = dataclasses.replace(problem, reward_fn=lambda obs, action: lock and problem.reward_fn(obs, action))
    with pytest.warns(UserWarning, match="`problem` cannot be pickled"):
        model = agent(Upstream, problem=locked, **SMALL)
        model.save(tmp_path / "agent")
    with pytest.raises(ValueError, match="Pass problem="):
        ExactPCMLP.load(tmp_path / "agent")
    assert_same_cover(model, ExactPCMLP.load(tmp_path / "agent", problem=problem))
