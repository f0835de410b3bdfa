"""``learn``, ``predict`` and SB3's tools."""

import subprocess
import sys
import tempfile

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
import tqdm.rich
from stable_baselines3.common import callbacks
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_pcmlp import PCMLP, CoverCallback
from tests.envs import TINY_TRPO, Counter, Slider, modelling, same_weights, stored, tiny, weights


class Recorder(callbacks.BaseCallback):
    def __init__(self):
        super().__init__()
        self.events = []

    def _on_rollout_start(self):
        self.events.append("start")

    def _on_step(self):
        assert {"rewards", "dones", "infos", "actions", "new_obs"} <= self.locals.keys()
        self.events.append(self.model._n_updates)
        return True

    def _on_rollout_end(self):
        self.events.append("end")


def test_callbacks_count_real_steps_and_see_the_update_that_is_due(variant):
    recorder = Recorder()
    tiny(Slider(), **variant).learn(25, recorder)
    assert recorder.events == ["start", *[0] * 19, 1, "end", "start", *[1] * 4, 2, "end"]


@pytest.mark.slow
@pytest.mark.parametrize("n_envs", [1, 3, 8])
def test_more_envs_neither_overshoot_nor_mean_fewer_updates(n_envs):
    rates = []
    agent = tiny(make_vec_env(Slider, n_envs), learning_rate=lambda left: rates.append(left) or 1e-3 * left)
    agent.learn(110)
    assert 110 <= agent.num_timesteps < 110 + n_envs
    assert agent._n_updates == 6
    starts = np.array([-(-step // n_envs) * n_envs for step in range(0, 110, 20)])
    assert rates[-6:] == pytest.approx(1 - starts / 110)


def test_with_a_linear_schedule_a_single_iteration_and_a_later_plan_both_train_the_model():
    agent = modelling(Slider(), learning_rate=lambda left: 1e-2 * left, gradient_steps=100).learn(100)
    obs, action = np.zeros((2, 1)), np.array([[-1.0], [1.0]])
    np.testing.assert_allclose(agent.imagine(obs, action)[0], 0.1 * action, atol=0.02)
    before = agent.world_model.dynamics.net.weights[0].clone()
    agent.add_transitions(obs, action, np.zeros(2), obs + 0.1 * action, np.zeros(2), np.zeros(2))
    assert not th.equal(agent.plan(n_updates=0).world_model.dynamics.net.weights[0], before)


def test_training_starts_above_learning_starts():
    assert [tiny(Slider(), learning_starts=40).learn(n)._n_updates for n in (40, 41)] == [0, 1]


def test_train_freq_is_k_for_each_env():
    agent = tiny(make_vec_env(Slider, 2), train_freq=15).learn(60)
    assert (agent.steps_per_iteration, agent._n_updates) == (30, 2)
    assert tiny(Counter(), train_freq=(2, "episode")).learn(30)._n_updates == 3


@pytest.mark.parametrize("setting", [{"gradient_steps": 0}, {"lr_schedule": lambda left: 0.0}])
def test_no_gradient_steps_or_a_rate_of_0_freeze_the_model_and_still_plan(setting):
    agent = tiny(Slider()).learn(20)
    vars(agent).update(setting)
    before = weights(agent)
    after = weights(agent.learn(40))
    changed = {name.split(".")[0] for name in before if not th.equal(before[name], after[name])}
    assert {"policy", "cover"} <= changed and "world_model" not in changed


def test_bonus_coef_can_be_changed_during_training():
    def bonus_mean(later_coef):
        agent = tiny(Slider()).learn(20)
        agent.bonus_coef = later_coef
        return agent.learn(20, log_interval=None).logger.name_to_value["cover/bonus_mean"]

    assert bonus_mean(6) == pytest.approx(3 * bonus_mean(2))


@pytest.mark.slow
def test_every_iteration_is_logged_once(variant, tmp_path):
    agent = tiny(Slider(), **variant)
    agent.set_logger(configure(str(tmp_path), ["csv"]))
    agent.learn(50)
    log = pd.read_csv(tmp_path / "progress.csv")
    assert log["time/total_timesteps"].tolist() == [20, 40, 50]
    expected = ["model/dynamics_error", "model/real_return", "model/imagined_return"]
    expected += ["cover/bonus_mean"] if agent.bonus_coef else []
    expected += ["cover/information_gain", "time/model_seconds", "time/plan_seconds", "time/collect_seconds"]
    assert np.isfinite(log[expected].iloc[1:]).all(axis=None)
    real_return = stored(agent).reward[:40].sum() / 2
    assert log["rollout/ep_rew_mean"].iloc[-1] == pytest.approx(real_return, rel=1e-4)


def test_what_a_callback_records_at_the_end_of_a_rollout_is_in_that_rollouts_row(tmp_path):
    class Noting(Recorder):
        def _on_rollout_end(self):
            self.logger.record("mine/steps", self.num_timesteps)

    agent = tiny(Slider())
    agent.set_logger(configure(str(tmp_path), ["csv"]))
    agent.learn(50, Noting())
    log = pd.read_csv(tmp_path / "progress.csv")
    assert log["mine/steps"].tolist() == log["time/total_timesteps"].tolist() == [20, 40, 50]


def test_the_result_of_gymnasiums_reset_gets_sb3s_message(any_variant):
    with pytest.raises(ValueError, match="mixing Gym API with SB3 VecEnv API"):
        tiny(Slider(), **any_variant).predict(Slider().reset())


def test_tensorboard_and_the_progress_bar(tmp_path, capsys):
    tiny(Slider(), tensorboard_log=str(tmp_path)).learn(40, progress_bar=True)
    assert "40/40" in capsys.readouterr().out
    assert [folder.name for folder in tmp_path.iterdir()] == ["PCMLP_1"]
    events = EventAccumulator(str(tmp_path / "PCMLP_1")).Reload()
    assert [event.step for event in events.Scalars("task/rollout_length")] == [20, 40]


def test_the_progress_bar_shows_fitting_and_planning(monkeypatch):
    shown = []
    monkeypatch.setattr(tqdm.rich.tqdm, "set_description_str", lambda bar, text: shown.append((bar.n, text)))
    tiny(Slider(), gradient_steps=4, planner_kwargs=TINY_TRPO | {"n_updates": 2}).learn(20, progress_bar=True)
    assert [text for _, text in shown[:4]] == ["fitting   0%", "fitting  25%", "fitting  50%", "fitting  75%"]
    assert (19, "planning  50%") in shown
    assert shown[-1] == (19, "")


def test_the_inner_trpo_leaves_no_folders(variant, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    agent = tiny(Slider(), **variant)
    agent.set_logger(configure(str(tmp_path / "log"), []))
    agent.learn(40)
    assert [folder.name for folder in tmp_path.iterdir() if folder.name.startswith("SB3")] == []


@pytest.mark.slow
def test_the_seed_alone_decides_the_weights_with_or_without_evaluation(variant):
    plain = weights(tiny(Slider(), **variant).learn(60))
    evaluation = callbacks.EvalCallback(make_vec_env(Slider, 3), eval_freq=25, deterministic=False, verbose=0)
    assert same_weights(weights(tiny(Slider(), **variant).learn(60, evaluation)), plain)
    assert not same_weights(weights(tiny(Slider(), **variant, seed=1).learn(60)), plain)


def test_deterministic_predict_repeats_exactly(any_variant):
    agent = tiny(Slider(), **any_variant).learn(20)
    obs = np.linspace(-1, 1, 8)[:, None]
    first = agent.predict(obs, deterministic=True)[0]
    assert not np.array_equal(agent.predict(obs)[0], agent.predict(obs)[0])
    agent.predict(obs[:3])
    np.testing.assert_array_equal(agent.predict(obs, deterministic=True)[0], first)


@pytest.mark.slow
def test_the_stopping_callbacks(any_variant, tmp_path):
    def steps_with(callback):
        return tiny(Counter(), **any_variant).learn(200, callback).num_timesteps

    def evaluation(**options):
        return callbacks.EvalCallback(make_vec_env(Counter), eval_freq=10, n_eval_episodes=1, verbose=0, **options)

    assert steps_with(callbacks.StopTrainingOnMaxEpisodes(3)) == 15
    assert steps_with(evaluation(callback_after_eval=callbacks.StopTrainingOnNoModelImprovement(1))) == 30
    threshold = callbacks.StopTrainingOnRewardThreshold(1)
    assert steps_with(evaluation(callback_on_new_best=threshold, best_model_save_path=str(tmp_path))) == 10
    assert any_variant.get("algorithm", PCMLP).load(tmp_path / "best_model").num_timesteps == 10


@pytest.mark.slow
def test_a_stack_of_vec_env_wrappers(any_variant):
    env = VecNormalize(VecFrameStack(VecMonitor(SubprocVecEnv([Counter] * 2, start_method="fork")), 2))
    agent = tiny(env, **any_variant).learn(40)
    steps = stored(agent)
    np.testing.assert_allclose(steps.next_obs, np.column_stack([steps.obs[:, 1], steps.obs[:, 1] + 1]), atol=1e-5)
    assert evaluate_policy(agent, env, 2)[0] == 1
    env.close()


@pytest.mark.slow
def test_under_vec_normalize_predict_takes_normalised_observations(variant, tmp_path):
    env = VecNormalize(make_vec_env(Slider, env_kwargs={"offset": 50}))
    agent = tiny(env, **variant).learn(40)
    raw = np.array([[49.5], [50.2]])
    agent.save(tmp_path / "agent")
    plain = type(agent).load(tmp_path / "agent", device="cpu")
    plain.policy.front.copy_statistics(None)
    expected = plain.predict(raw, deterministic=True)[0]
    assert not np.allclose(agent.predict(raw, deterministic=True)[0], expected, atol=1e-4)
    for model in (agent, type(agent).load(tmp_path / "agent", device="cpu")):
        np.testing.assert_allclose(model.predict(env.normalize_obs(raw), deterministic=True)[0], expected, atol=1e-4)


@pytest.mark.slow
def test_a_rare_flag_that_vec_normalize_clips_reaches_the_policy_whole(variant, tmp_path):
    env = VecNormalize(make_vec_env(Slider, env_kwargs={"extra": lambda step: step == 7}), clip_obs=3.3)
    agent = tiny(env, **variant).learn(40)
    raw = np.array([[0.1, 1.0], [0.1, 0.0]])
    assert env.unnormalize_obs(env.normalize_obs(raw))[0, 1] < 0.6
    agent.save(tmp_path / "agent")
    loaded = type(agent).load(tmp_path / "agent", device="cpu")
    for model in (agent, loaded):
        expected = agent.cover.scaler(agent.world_model.codec.obs.encode(raw))
        th.testing.assert_close(model.policy.front.observe(env.normalize_obs(raw))[0], expected)


def test_clipping_that_cannot_be_undone_gets_a_warning():
    env = make_vec_env(Slider, env_kwargs={"extra": lambda step: {7: 1, 9: 2}.get(step, 0)})
    with pytest.warns(UserWarning, match=r"columns \[1\].*clip_obs"):
        tiny(VecNormalize(env, clip_obs=2.5)).learn(60)


@pytest.mark.slow
@pytest.mark.parametrize("n_envs", [1, 2])
def test_action_noise_is_added_and_stored(any_variant, n_envs):
    for noise in (
        NormalActionNoise(np.full(1, 9.0), np.zeros(1)),
        OrnsteinUhlenbeckActionNoise(np.full(1, 1e4), np.zeros(1)),
    ):
        agent = tiny(make_vec_env(Slider, n_envs), action_noise=noise, **any_variant).learn(50)
        assert (stored(agent).action == 1).all()


@pytest.mark.slow
def test_set_env_and_a_custom_buffer_class(any_variant):
    class Mine(ReplayBuffer):
        pass

    agent = tiny(Counter(3), replay_buffer_class=Mine, **any_variant).learn(20)
    agent.set_env(Counter(7))
    steps = stored(agent.learn(20, reset_num_timesteps=False))
    assert isinstance(agent.replay_buffer, Mine)
    assert steps.next_obs[steps.terminated, 0].tolist() == [3] * 6 + [7] * 2
    np.testing.assert_array_equal(steps.next_obs, steps.obs + 1)


def test_a_given_cover_callback_takes_the_place_of_the_automatic_one():
    class Watching(CoverCallback):
        def _on_rollout_end(self):
            before = self.model.cover.information_gain()
            super()._on_rollout_end()
            gains.append(self.model.cover.information_gain() - before)

    gains = []
    agent = tiny(Slider()).learn(60, [Recorder(), Watching()])
    assert len(gains) == 3 and gains[0] > 0
    assert agent.cover.gram.trace().item() == pytest.approx(60, rel=1e-4)


@pytest.mark.slow
def test_import_changes_no_global_state():
    program = """
import warnings, numpy, torch, gymnasium, stable_baselines3, sb3_contrib, sys
def state():
    return (torch.get_num_threads(), torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(),
            list(warnings.filters), torch.get_default_dtype(), len(gymnasium.registry))
before = state()
import sb3_pcmlp
assert state() == before and "rl_zoo3" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("device", ["cuda", "auto"])
def test_on_a_gpu(variant, device, tmp_path):
    agent = tiny(DummyVecEnv([lambda: gym.make("CartPole-v1")] * 2), **variant | {"device": device}).learn(60)
    assert agent.cover.gram.is_cuda and agent.world_model.change_scale.is_cuda
    obs, action = agent.make_model_env(4).reset(), np.zeros(4, dtype=int)
    agent.save(tmp_path / "agent")
    on_cpu = type(agent).load(tmp_path / "agent", device="cpu")
    np.testing.assert_allclose(on_cpu.imagine(obs, action)[0], agent.imagine(obs, action)[0], atol=1e-3)
    assert agent.predict(obs)[0].shape == (4,)


def test_what_training_draws_differs_from_seed_to_seed_and_after_load_with_another(tmp_path):
    def random_actions(agent):
        return tuple(agent.learn(10).replay_buffer.actions[:10].ravel())

    agents = [tiny(Slider(), learning_starts=100, seed=seed) for seed in (0, 1, None, None)]
    agents[0].save(tmp_path / "agent")
    same, other = (random_actions(PCMLP.load(tmp_path / "agent", Slider(), seed=seed)) for seed in (0, 1))
    actions = list(map(random_actions, agents))
    assert len(set(actions)) == 4 and [same, other] == actions[:2]
