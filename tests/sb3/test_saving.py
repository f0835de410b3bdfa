"""Saving, loading and resuming."""

import copy
import io
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch as th
from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import CheckpointCallback, ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_pcmlp import PCMLP
from tests.agent.test_numbers import PLANNING, slider_return
from tests.data.test_true_data import StopAt
from tests.envs import TINY, VARIANTS, Counter, Reach, Slider, modelling, same_weights, stored, tiny, weights

ROOT = Path(__file__).parents[2]
OBS, ACTION = np.linspace(-1, 1, 5)[:, None], np.linspace(1, -1, 5)[:, None]
SB3_KEYS = set(
    """_current_progress_remaining _episode_num _last_episode_starts _last_obs _last_original_obs _n_updates
    _num_timesteps_at_start _stats_window_size _total_timesteps action_noise action_space batch_size buffer_size
    ep_info_buffer ep_success_buffer gamma gradient_steps learning_rate learning_starts lr_schedule n_envs n_steps
    num_timesteps observation_space optimize_memory_usage policy_class policy_kwargs replay_buffer_class
    replay_buffer_kwargs sde_sample_freq seed start_time tau tensorboard_log train_freq use_sde use_sde_at_warmup
    verbose""".split()  # noqa: SIM905
)
OUR_KEYS = set(
    """_given _part_defaults _snapshots bonus_cap bonus_coef cover_reg dynamics dynamics_kwargs feature_map
    feature_map_kwargs format_name format_version normalize_bonus planner planner_kwargs recent_share reward_fn
    reward_free steps_per_iteration termination_fn action_change_cost constraint_fn effort effort_steps fallback_policy
    history lookahead max_action_change max_deviation action_mask_fn hide_noise follow_changes imitate_logs hindsight
    adds_history shows_gap""".split()  # noqa: SIM905
)


def answers(agent):
    return [agent.predict(OBS, deterministic=True)[0], agent.uncertainty(OBS, ACTION), *agent.imagine(OBS, ACTION)]


def counted(agent):
    return round(agent.cover.reservoir.read()[1].sum())


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    files["data"] = json.dumps(json.loads(files["data"]) | change)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)


@pytest.mark.slow
def test_a_fresh_process_with_no_env_gives_the_same_answers(tmp_path):
    expected = {}
    for name, options in VARIANTS.items():
        agent = tiny(Slider(), **options).learn(50)
        agent.save(tmp_path / name)
        expected[name] = answers(agent)
    program = f"""
import pickle
from tests.sb3.test_saving import *
folder = Path({str(tmp_path)!r})
agents = {{n: options.get("algorithm", PCMLP).load(folder / n, device="cpu") for n, options in VARIANTS.items()}}
(folder / "out").write_bytes(pickle.dumps({{name: answers(agent) for name, agent in agents.items()}}))
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
    np.testing.assert_equal(pickle.loads((tmp_path / "out").read_bytes()), expected)


def test_the_zip_holds_only_what_is_allowed(variant):
    file = io.BytesIO()
    agent = tiny(Slider(), **variant).learn(20)
    agent.save(file)
    with zipfile.ZipFile(file) as archive:
        # The count of updates is among the snapshots.
        allowed = (SB3_KEYS - {"_n_updates"}) | OUR_KEYS | ({"dynamics_fn"} & vars(agent).keys())
        assert json.loads(archive.read("data")).keys() == allowed
        assert len(archive.read("data")) < 20_000
    assert {"policy", "policy.optimizer"} <= agent.get_parameters().keys()
    fresh = weights(tiny(Slider(), **variant))
    assert all(v.is_floating_point() and v.shape == fresh[name].shape for name, v in weights(agent).items())
    file.seek(0)
    np.testing.assert_equal(answers(type(agent).load(file, device="cpu")), answers(agent))


@pytest.mark.slow
def test_set_parameters_carries_everything(variant):
    source, target = tiny(Slider(), **variant).learn(40), tiny(Slider(), **variant, seed=1)
    target.set_parameters(source.get_parameters())
    np.testing.assert_equal(answers(target), answers(source))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("draw", [th.rand_like, th.randn_like])
def test_random_parameters_do_not_crash(any_variant, draw, tmp_path):
    agent = tiny(Slider(), **any_variant).learn(20)
    parameters = agent.get_parameters()
    noise = {n: {k: draw(v) for k, v in state.items()} for n, state in parameters.items() if "optimizer" not in n}
    agent.set_parameters(parameters | noise)
    agent.save(tmp_path / "agent")
    loaded = type(agent).load(tmp_path / "agent", Slider(), device="cpu")
    assert same_weights(weights(loaded), weights(agent))
    assert np.isfinite(loaded.predict(OBS)[0]).all() and np.isfinite(loaded.learn(40).predict(OBS)[0]).all()


@pytest.mark.slow
def test_the_policy_alone_can_be_saved(variant, tmp_path):
    agent = tiny(Slider(2, 10, offset=0.3), reward_fn=lambda o, a, n: -n[:, 0], **variant).learn(40)
    agent.policy.save(tmp_path / "policy")
    policy = type(agent.policy).load(tmp_path / "policy", device="cpu")
    np.testing.assert_array_equal(policy.predict(OBS, deterministic=True)[0], answers(agent)[0])


def test_an_agent_still_loads_once_the_defaults_of_its_parts_have_changed(tmp_path, monkeypatch):
    from sb3_pcmlp.world_model.dynamics import HybridEnsemble

    agent = tiny(Slider(), dynamics_kwargs={}).learn(20)
    agent.save(tmp_path / "agent")
    monkeypatch.setitem(HybridEnsemble.__init__.__kwdefaults__, "net_arch", (5,))
    np.testing.assert_equal(answers(PCMLP.load(tmp_path / "agent", device="cpu")), answers(agent))


def test_other_versions_other_algorithms_and_damaged_files_are_refused(tmp_path):
    path = tmp_path / "agent.zip"
    tiny(Slider()).save(path)
    whole = path.read_bytes()
    middle = len(whole) // 2
    for content in (b"", whole[:middle], whole[:middle] + b"damage" + whole[middle + 6 :]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            PCMLP.load(path)
    path.write_bytes(whole)
    rewrite(path, {"format_version": 99})
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        PCMLP.load(path)
    SAC("MlpPolicy", Slider(), buffer_size=10).save(path)
    with pytest.raises(ValueError, match="not saved by PCMLP"):
        PCMLP.load(path)


def test_a_failed_save_leaves_the_previous_file(tmp_path, either):
    agent = tiny(Slider(), **either).learn(20)
    agent.save(tmp_path / "agent")
    agent.save_replay_buffer(tmp_path / "buffer")
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    agent.unpicklable = agent.replay_buffer.unpicklable = (step for step in ())
    for save, name in ((agent.save, "agent"), (agent.save_replay_buffer, "buffer")):
        with pytest.raises(TypeError, match="unpicklable.*exclude" if name == "agent" else "generator"):
            save(tmp_path / name)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.slow
def test_ctrl_c_in_the_middle_of_an_update_leaves_a_whole_agent(variant, tmp_path, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    agent = tiny(Slider(), **variant).learn(20)
    before = answers(agent)
    monkeypatch.setattr(agent._planner, "update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        agent.learn(20)
    agent.save(tmp_path / "agent")
    after = answers(type(agent).load(tmp_path / "agent", device="cpu"))
    np.testing.assert_equal([after[0], *after[2:]], [before[0], *before[2:]])


@pytest.mark.parametrize("as_text", [False, True])
def test_a_reward_fn_that_can_no_longer_be_imported_is_named(as_text, tmp_path, monkeypatch):
    import tests.envs

    function = tests.envs.distance_to_half
    agent = tiny(Slider(), reward_fn="tests.envs:distance_to_half" if as_text else function).learn(20)
    agent.save(tmp_path / "agent")
    expected = answers(agent)
    monkeypatch.delattr(tests.envs, "distance_to_half")
    with pytest.warns(UserWarning, match="`reward_fn` cannot be restored"):
        loaded = PCMLP.load(tmp_path / "agent", device="cpu")
    np.testing.assert_array_equal(loaded.predict(OBS, deterministic=True)[0], expected[0])
    with pytest.raises(ValueError, match="Pass it again"):
        loaded.imagine(OBS, ACTION)
    np.testing.assert_equal(answers(PCMLP.load(tmp_path / "agent", device="cpu", reward_fn=function)), expected)


def test_load_takes_custom_objects_and_arguments(tmp_path):
    tiny(Slider(), train_freq=25).save(tmp_path / "agent")
    agent = PCMLP.load(tmp_path / "agent", custom_objects={"learning_rate": 0.0}, steps_per_iteration=30, seed=4)
    assert (agent.lr_schedule(1), agent.steps_per_iteration, agent.seed) == (0, 30, 4)
    with pytest.raises(ValueError, match="`tau`"):
        PCMLP.load(tmp_path / "agent", tau=0.1)
    with pytest.raises(ValueError, match="no env"):
        agent.learn(1)


def test_a_subclass_loads_with_its_own_arguments_an_env_id_and_an_included_buffer(tmp_path):
    class Mine(PCMLP):
        def __init__(self, *args, flavour="plain", **kwargs):
            super().__init__(*args, **kwargs)
            self.flavour, self.first_coef = flavour, self.bonus_coef

    Mine("MlpPolicy", "CartPole-v1", **TINY).learn(20).save(tmp_path / "agent", include=["replay_buffer"])
    agent = Mine.load(tmp_path / "agent", "CartPole-v1", flavour="mint")
    assert agent.flavour == "mint" and stored(agent.learn(5)).size == 25


@pytest.mark.slow
@pytest.mark.parametrize("stop", [25, 40])
def test_with_its_buffer_training_goes_on_as_if_it_had_not_stopped(variant, stop, tmp_path):
    unbroken = tiny(Counter(), **variant).learn(60)
    agent = tiny(Counter(), **variant).learn(60, StopAt(stop))
    agent.save(tmp_path / "agent")
    agent.save_replay_buffer(tmp_path / "buffer")
    resumed = type(agent).load(tmp_path / "agent", Counter(), device="cpu")
    resumed.load_replay_buffer(tmp_path / "buffer")
    with warnings.catch_warnings(action="error"):
        resumed.learn(60 - stop, reset_num_timesteps=False)
    assert same_weights(weights(resumed), weights(unbroken))


@pytest.mark.slow
def test_without_its_buffer_it_warns_and_does_not_collapse(tmp_path):
    agent = modelling(Slider(), planner_kwargs=PLANNING | {"n_envs": 128}, gamma=0.9).learn(600)
    agent.save(tmp_path / "agent")
    resumed = PCMLP.load(tmp_path / "agent", Slider())
    with pytest.warns(UserWarning, match="load_replay_buffer"):
        resumed.learn(3)
    assert counted(resumed) == 603
    assert slider_return(resumed) > slider_return(agent) - 0.5 > -4.5
    np.testing.assert_allclose(resumed.uncertainty(OBS, ACTION), agent.uncertainty(OBS, ACTION), rtol=0.2)
    np.testing.assert_allclose(resumed.imagine(OBS, ACTION)[0], OBS + 0.1 * ACTION, atol=0.02)


@pytest.mark.slow
def test_a_buffer_from_sac_with_other_envs_is_starting_data_and_counts_once(tmp_path):
    sac = SAC("MlpPolicy", make_vec_env(Slider, 3, env_kwargs={"low": 2, "high": 10}), learning_starts=999)
    sac.learn(300).save_replay_buffer(tmp_path / "buffer")
    agent = modelling(make_vec_env(Slider, 2, env_kwargs={"low": 2, "high": 10}))
    for _ in range(2):
        agent.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    assert counted(agent) == stored(agent).size == 300
    np.testing.assert_allclose(agent.plan().imagine(OBS, 6 + 4 * ACTION)[0], OBS + 0.1 * ACTION, atol=0.02)
    assert stored(agent.learn(20)).size == 320


def test_a_buffer_that_does_not_fit_is_refused_and_the_old_one_stays(tmp_path):
    agent = tiny(Slider()).learn(20)
    tiny(Slider(2, 10)).learn(5).save_replay_buffer(tmp_path / "other")
    (tmp_path / "cut.pkl").write_bytes((tmp_path / "other.pkl").read_bytes()[:500])
    for name, message in (("other", "same env"), ("cut", "damaged")):
        with pytest.raises(ValueError, match=message):
            agent.load_replay_buffer(tmp_path / name)
    assert counted(agent) == stored(agent).size == 20


def train_until_killed(folder):
    def kill(variables, _):
        return variables["self"].num_timesteps < 55 or os.kill(os.getpid(), signal.SIGKILL)

    checkpoints = CheckpointCallback(25, folder, save_replay_buffer=True, save_vecnormalize=True)
    tiny(VecNormalize(make_vec_env(Counter))).learn(1000, [checkpoints, ConvertCallback(kill)])


@pytest.mark.slow
def test_a_killed_run_resumes_from_its_last_checkpoint(tmp_path):
    program = f"from tests.sb3.test_saving import *; train_until_killed({str(tmp_path)!r})"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == -signal.SIGKILL
    env = VecNormalize.load(tmp_path / "rl_model_vecnormalize_50_steps.pkl", make_vec_env(Counter))
    agent = PCMLP.load(tmp_path / "rl_model_50_steps", env)
    agent.load_replay_buffer(tmp_path / "rl_model_replay_buffer_50_steps")
    steps = stored(agent.learn(30, reset_num_timesteps=False))
    assert agent.num_timesteps == steps.size == counted(agent) == 80 and agent._n_updates == 4
    np.testing.assert_allclose(steps.next_obs, steps.obs + 1, atol=1e-5)


class Locked(Slider):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()

    def batch_reward(self, obs, action, next_obs):
        with self.lock:
            return next_obs[:, 0]


@pytest.mark.slow
def test_a_function_that_cannot_be_pickled_is_named_at_once_and_asked_for_by_load(any_variant, tmp_path):
    env = Locked()
    with pytest.warns(UserWarning, match="`reward_fn` cannot be pickled.*lock"):
        agent = tiny(env, reward_fn=env.batch_reward, **any_variant)
    with pytest.warns(UserWarning, match="`reward_fn` cannot be pickled"):
        agent.learn(20).save(tmp_path / "agent")
    assert agent.settings.reward_fn == env.batch_reward
    with pytest.warns(UserWarning, match=r"load\(path, reward_fn=\.\.\.\)"):
        lost = type(agent).load(tmp_path / "agent", Slider(), device="cpu")
    assert same_weights(weights(lost), weights(agent))
    with pytest.raises(ValueError, match="Pass it again"), warnings.catch_warnings(action="ignore"):
        lost.learn(20)
    loaded = type(agent).load(tmp_path / "agent", device="cpu", reward_fn=lambda obs, action, next_obs: next_obs[:, 0])
    np.testing.assert_array_equal(*(model.predict(OBS, deterministic=True)[0] for model in (agent, loaded)))


@pytest.mark.slow
@pytest.mark.parametrize("env", [Slider, Reach])
def test_each_tensor_has_one_owner_so_that_what_set_parameters_leaves_out_stays(any_variant, env):
    agent = tiny(env(), **any_variant)
    states = {name: state for name, state in agent.get_parameters().items() if "optimizer" not in name}
    states.pop("_learned", None)
    addresses = [tensor.data_ptr() for state in states.values() for tensor in state.values()]
    assert len(set(addresses)) == len(addresses)
    before = copy.deepcopy(states)
    drawn = {name: {key: th.rand_like(state[key]) for key in list(state)[1:-1]} for name, state in states.items()}
    agent.set_parameters(drawn, exact_match=False)
    expected = {name: before[name] | drawn[name] for name in states}
    th.testing.assert_close({name: dict(agent.get_parameters()[name]) for name in states}, expected, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="Missing key"):
        agent.set_parameters(agent.get_parameters() | drawn)


def paid_bonus(agent):
    return agent._bonus(agent.cover.scaler(OBS), th.as_tensor(ACTION).float()).numpy()


@pytest.mark.parametrize("change", [{"cover_reg": 1.0}, {"steps_per_iteration": 200}, {"bonus_coef": 0.5}])
def test_uncertainty_and_bonus_follow_the_arguments_of_load(change, tmp_path):
    tiny(Slider(), normalize_bonus=False, bonus_coef=2).learn(40).save(tmp_path / "agent")
    agent = PCMLP.load(tmp_path / "agent", device="cpu", **change)
    cover, settings = agent.cover, agent.settings
    features = cover.embed(cover.scaler(OBS), th.as_tensor(ACTION).float()).double()
    covariance = cover.gram / settings.steps_per_iteration + settings.cover_reg * th.eye(16)
    expected = (features * th.linalg.solve(covariance, features.T).T).sum(dim=1).sqrt().numpy()
    np.testing.assert_allclose(agent.uncertainty(OBS, ACTION), expected, rtol=1e-4)
    np.testing.assert_allclose(paid_bonus(agent), settings.bonus_coef * expected, rtol=1e-3)


def test_the_bonus_follows_a_plan_that_rescales_the_features():
    agent, zeros = tiny(Slider(), normalize_bonus=False, bonus_coef=2).learn(20), np.zeros(5)
    agent.add_transitions(30 * OBS, ACTION, zeros, 30 * OBS + 0.1 * ACTION, zeros, zeros)
    np.testing.assert_allclose(paid_bonus(agent.plan(n_updates=0)), 2 * agent.uncertainty(OBS, ACTION), rtol=1e-3)


def test_load_names_a_part_that_the_saved_weights_do_not_fit(tmp_path):
    PCMLP("MlpPolicy", Slider(), device="cpu").save(tmp_path / "agent")
    with pytest.raises(RuntimeError, match="do not fit the `planner` that `load` was given"):
        PCMLP.load(tmp_path / "agent", planner="trpo")
    with pytest.raises(RuntimeError, match="do not fit the `dynamics` or `planner` that"):
        PCMLP.load(tmp_path / "agent", dynamics="hybrid", planner="trpo")
