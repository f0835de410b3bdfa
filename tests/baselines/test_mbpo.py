"""What MBPO adds to SAC, and the parts of the contract that it keeps in its own way."""

import json
import warnings
import zipfile

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize

from sb3_pcmlp import MBPO, PCMLP
from sb3_pcmlp.data import replay
from tests.agent.test_numbers import slider_return
from tests.agent.test_spaces import ACTIONS, OBSERVATIONS
from tests.envs import TINY_MBPO, AnySpaces, Counter, Slider, same_weights, stored, tiny, weights
from tests.sb3.test_saving import OBS, SB3_KEYS

ACCURATE = {"model_gradient_steps": 100, "model_learning_rate": 2e-2, "model_batch_size": 32}


def mbpo(env, **options):
    return tiny(env, **TINY_MBPO | options)


def imagined(agent):
    return replay.sample(agent._imagined[-1], agent.world_model.codec, 10**6)


def batches_seen_by_sac(agent, monkeypatch):
    seen = []

    def train(self, gradient_steps, batch_size):
        seen.append(self.replay_buffer.sample(batch_size, env=self._vec_normalize_env))

    monkeypatch.setattr(SAC, "train", train)
    agent.learn(30)
    return seen


@pytest.mark.slow
def test_it_learns_from_imagined_steps_alone_and_not_with_an_untrained_model():
    def score(**options):
        settings = {"learning_starts": 160, "gradient_steps": 10, "real_ratio": 0, "batch_size": 64, "gamma": 0.5}
        settings |= {"model_train_freq": 100, "rollouts_per_step": 20, "learning_rate": 3e-3, "ent_coef": 0.003}
        agent = mbpo(Slider(), **settings, **options, tau=0.05, policy_kwargs={"net_arch": [32, 32]})
        return slider_return(agent.learn(190))

    assert score(**ACCURATE) > -5 > -7 > score(model_gradient_steps=0)


@pytest.mark.parametrize(("real_ratio", "n_real"), [(0, 0), (0.05, 2), (0.5, 20), (1, 40)])
def test_batches_hold_the_given_share_of_real_steps(real_ratio, n_real, monkeypatch):
    agent = mbpo(Slider(), real_ratio=real_ratio, batch_size=40, reward_fn=lambda o, a, n: np.full(len(a), 7.0))
    batches = batches_seen_by_sac(agent, monkeypatch)
    assert len(batches) == 20
    assert {(len(batch.rewards), int((batch.rewards != 7).sum())) for batch in batches} == {(40, n_real)}
    assert stored(agent).size == 30 and (stored(agent).reward <= 0).all()


def test_under_vec_normalize_the_model_is_raw_and_sac_sees_normalised_steps(monkeypatch):
    env = VecNormalize(make_vec_env(Slider, env_kwargs={"offset": 50}))
    agent = mbpo(env, real_ratio=0.5)
    batch = batches_seen_by_sac(agent, monkeypatch)[-1]
    assert np.abs(imagined(agent).next_obs - 50).max() < 5
    assert batch.observations.abs().max() < 5 and batch.next_observations.abs().max() < 5


def test_rollouts_end_at_a_learned_termination_but_not_at_a_time_limit():
    options = ACCURATE | {"rollout_length": 3, "learning_starts": 29}
    steps = imagined(mbpo(Counter(), **options).learn(30))
    np.testing.assert_allclose(steps.next_obs, steps.obs + 1, atol=0.1)
    np.testing.assert_array_equal(steps.terminated, steps.next_obs[:, 0] > 4.5)
    assert steps.obs.max() < 4.5 and 20 < steps.size < 60
    limited = imagined(mbpo(gym.wrappers.TimeLimit(Counter(99), 5), **options).learn(30))
    assert limited.size == 60 and not limited.terminated.any()


@pytest.mark.slow
def test_the_schedule_the_lifetime_and_the_log(tmp_path):
    agent = mbpo(Counter(99), rollout_length=[[21, 1], [41, 5]], rollout_lifetime=40, **ACCURATE).learn(55)
    assert [replay.count(buffer) // 20 for buffer in agent._imagined] == [1, 3, 5, 5]
    agent = mbpo(Slider(), termination_fn=lambda o, a, n: np.ones(len(a)), rollout_length=4)
    agent.set_logger(configure(str(tmp_path), ["csv"]))
    agent.learn(40, log_interval=1)
    log = pd.read_csv(tmp_path / "progress.csv")
    assert log["time/total_timesteps"].tolist() == [20, 40] and log["model/rollout_length"].tolist() == [1, 1]
    assert np.isfinite(log[["model/dynamics_loss", "train/critic_loss"]]).all(axis=None)


def test_a_model_of_nans_leaves_sac_the_real_steps():
    agent = mbpo(Slider()).learn(20)
    agent.model_gradient_steps = 0
    agent.world_model.dynamics.net.biases[0].data.fill_(th.nan)
    agent._imagined.clear()
    agent.learn(20, reset_num_timesteps=False)
    assert not agent._imagined and agent._n_updates == 30 and np.isfinite(agent.predict(OBS)[0]).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Casting input x to numpy array")
@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [
        *((OBSERVATIONS[name], None) for name in ("float64", "matrix", "multi-binary", "integer")),
        (spaces.Dict(a=spaces.Discrete(3), b=spaces.MultiDiscrete([2, 4]), c=OBSERVATIONS["matrix"]), None),
        *((None, ACTIONS[name]) for name in ("float64", "matrix", "fixed")),
    ],
)
def test_spaces(observation_space, action_space):
    env = AnySpaces(observation_space, action_space)
    agent = mbpo(env, rollout_length=2).learn(25)
    action = agent.predict(env.reset()[0])[0]
    assert imagined(agent).size > 20 and env.action_space.contains(action.astype(env.action_space.dtype))


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (AnySpaces(action_space=spaces.Discrete(2)), {}, "Box action space"),
        (AnySpaces(spaces.Discrete(2, start=1)), {}, "start at 0"),
        (Slider(), {"bonus_coef": 1}, "no argument.*bonus_coef.*tau"),
        (Slider(), {"use_sde": True}, "use_sde"),
        (Slider(), {"real_ratio": 5}, "real_ratio"),
        (Slider(), {"rollout_length": [20, 100, 1, 15]}, "pairs"),
        (Slider(), {"rollout_length": [[9, 1], [3, 5]]}, "increase"),
        (Slider(), {"rollout_length": 0}, "rollout_length"),
        (Slider(), {"rollouts_per_step": 10**9}, "rollouts_per_step"),
        (Slider(), {"dynamics_kwargs": {"n_members": 2, "n_elites": 3}}, "n_elites"),
        (Slider(), {"policy_kwargs": {"net_arch": {"pi": [8], "qf": [100000]}}}, "net_arch"),
        (Slider(), {"reward_fn": "no.such:thing"}, "cannot be imported"),
    ],
)
def test_bad_arguments_are_named(env, options, message):
    with pytest.raises(ValueError, match=message):
        mbpo(env, **options)


def test_the_seed_alone_decides_the_weights():
    plain = weights(mbpo(Slider()).learn(30))
    evaluation = EvalCallback(make_vec_env(Slider), eval_freq=15, n_eval_episodes=1, verbose=0)
    assert same_weights(weights(mbpo(Slider()).learn(30, evaluation)), plain)
    assert not same_weights(weights(mbpo(Slider(), seed=1).learn(30)), plain)


def test_saving_and_resuming(tmp_path):
    agent = mbpo(Slider()).learn(30)
    agent.save(tmp_path / "agent")
    agent.save_replay_buffer(tmp_path / "buffer")
    with zipfile.ZipFile(tmp_path / "agent.zip") as archive:
        ours = json.loads(archive.read("data")).keys() - SB3_KEYS
    assert ours == set(
        """_given _n_steps_seen _part_defaults batch_norm_stats batch_norm_stats_target dynamics dynamics_kwargs
        ent_coef
        format_name format_version model_batch_size model_gradient_steps model_learning_rate model_train_freq real_ratio
        reward_fn rollout_length rollout_lifetime rollouts_per_step target_entropy target_update_interval
        termination_fn""".split()  # noqa: SIM905
    )
    assert same_weights(weights(MBPO.load(tmp_path / "agent", device="cpu")), weights(agent))
    with pytest.raises(ValueError, match="not saved by PCMLP"):
        PCMLP.load(tmp_path / "agent")

    bare = MBPO.load(tmp_path / "agent", Slider(), device="cpu")
    with pytest.warns(UserWarning, match="load_replay_buffer"):
        bare.learn(10, reset_num_timesteps=False)
    assert same_weights(weights(bare), weights(agent))

    resumed = MBPO.load(tmp_path / "agent", make_vec_env(Slider, 2), device="cpu", tau=0.1)
    resumed.load_replay_buffer(tmp_path / "buffer")
    with warnings.catch_warnings(action="error"):
        resumed.learn(10, reset_num_timesteps=False)
    assert (stored(resumed).size, resumed._n_updates, len(resumed._imagined)) == (40, 25, 1)


@pytest.mark.parametrize(("n_members", "n_elites"), [(3, 3), (6, 5)])
def test_the_default_number_of_elites_fits_the_number_of_members(n_members, n_elites):
    assert mbpo(Slider(), dynamics_kwargs={"n_members": n_members}).world_model.dynamics.n_elites == n_elites


def test_it_warms_up_once_in_its_life_and_a_loaded_buffer_counts(tmp_path):
    agent = mbpo(Slider())
    assert [agent.learn(10)._n_updates for _ in range(3)] == [0, 10, 20]
    agent.save_replay_buffer(tmp_path / "buffer")
    agent = mbpo(Slider())
    agent.load_replay_buffer(tmp_path / "buffer")
    assert agent.learn(8)._n_updates == 8


def test_with_several_envs_it_makes_as_many_updates_as_sac():
    sac = SAC("MlpPolicy", make_vec_env(Slider, 4), learning_starts=10, policy_kwargs={"net_arch": [8]}, buffer_size=99)
    assert mbpo(make_vec_env(Slider, 4)).learn(40)._n_updates == sac.learn(40)._n_updates == 8
