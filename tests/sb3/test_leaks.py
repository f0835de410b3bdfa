"""What an agent writes holds nothing that it was not asked to, and destroys nothing."""

import base64
import json
import pickle
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

import sb3_pcmlp
from sb3_pcmlp import PCMLP
from sb3_pcmlp.export import export_onnx
from sb3_pcmlp.inspection import inspect
from tests.envs import VARIANTS, Counter, Reach, Slider, logged, stored, tiny


def content(path):
    with zipfile.ZipFile(path) as archive:
        data = json.loads(archive.read("data"))
    pickled = (value[":serialized:"] for value in data.values() if isinstance(value, dict) and ":serialized:" in value)
    return b"".join(map(base64.b64decode, pickled))


class Guarded(Reach):
    def __init__(self):
        super().__init__()
        self.password, self.tolerance = "open sesame", 0.2

    def is_near(self, distance):
        return distance < self.tolerance

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 1.0 * self.is_near(np.abs(achieved_goal - desired_goal)[..., 0])

    def reward(self, obs, action, next_obs):
        return self.compute_reward(next_obs["achieved_goal"], obs["desired_goal"], None)


@pytest.mark.parametrize("is_given", [False, True])
def test_a_zip_holds_an_envs_reward_and_not_the_env(is_given, tmp_path):
    env = Guarded()
    tiny(env, reward_fn=env.reward if is_given else None).learn(20).save(tmp_path / "agent")
    assert b"sesame" not in content(tmp_path / "agent.zip")
    obs = {"observation": np.zeros((2, 1)), "achieved_goal": np.zeros((2, 1)), "desired_goal": np.array([[0.0], [0.9]])}
    assert PCMLP.load(tmp_path / "agent").imagine(obs, np.zeros((2, 1)))[1].tolist() == [1, 0]


def test_a_function_that_would_take_its_env_along_is_left_out(tmp_path):
    env = Guarded()
    with pytest.warns(UserWarning, match="refers to the env Guarded"):
        tiny(env, reward_fn=lambda *step: env.reward(*step)).save(tmp_path / "agent")
    assert b"sesame" not in content(tmp_path / "agent.zip")


@pytest.mark.parametrize("options", [{}, {"lookahead": 2}, VARIANTS["mppi"]], ids=["plain", "lookahead", "mppi"])
def test_a_policy_file_names_no_class_of_ours_and_acts_as_its_agent(options, tmp_path):
    agent, obs = tiny(Slider(), **options).learn(20), np.linspace(-1, 1, 5)[:, None]
    agent.policy.save(tmp_path / "policy")
    with zipfile.ZipFile(tmp_path / "policy") as archive:
        assert b"sb3_pcmlp" not in next(archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))
    actions = sb3_pcmlp.MlpPolicy.load(tmp_path / "policy").predict(obs, deterministic=True)[0]
    np.testing.assert_array_equal(actions, agent.predict(obs, deterministic=True)[0])


@pytest.mark.slow
def test_an_export_names_no_local_path(tmp_path):
    export_onnx(tiny(Slider(), history=1).learn(20), tmp_path / "policy.onnx")
    assert str(Path(sb3_pcmlp.__file__).parent).encode() not in (tmp_path / "policy.onnx").read_bytes()


class Trap:
    def __init__(self, path):
        self.path = path

    def __call__(self, *arguments):
        return 1e-3 if len(arguments) == 1 else np.zeros(len(arguments[1]))

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.slow
def test_inspect_runs_no_pickled_code(tmp_path, monkeypatch, capsys):
    trap = Trap(tmp_path / "sprung")
    tiny(Reach(), reward_fn=trap, learning_rate=trap, train_freq=20).learn(40).save(tmp_path / "agent")
    monkeypatch.setattr(sys, "argv", ["inspect", str(tmp_path / "agent.zip")])
    inspect()
    assert "Expected return" in capsys.readouterr().out
    (tmp_path / "replay_buffer.pkl").write_bytes(pickle.dumps(trap))
    with pytest.raises(SystemExit, match="not a plain replay buffer"):
        inspect()
    assert not trap.path.exists()


def test_learning_leaves_no_temporary_folder(either, tmp_path, monkeypatch):
    tiny(Slider(), **either).learn(20)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    tiny(Slider(), verbose=1, **either).learn(20)
    assert not list(tmp_path.iterdir())


def test_one_name_with_a_dot_does_not_serve_two_kinds_of_file(tmp_path):
    agent, path = tiny(Slider()).learn(20), tmp_path / "run.v1"
    agent.save(path)
    for save in (agent.save_replay_buffer, agent.policy.save):
        with pytest.raises(FileExistsError, match="holds an agent"):
            save(path)
    agent.save(path)
    assert PCMLP.load(path).num_timesteps == 20 and list(tmp_path.iterdir()) == [path]


def test_a_loaded_buffer_joins_the_steps_that_are_there(either, tmp_path):
    tiny(Counter(3), **either | {"seed": 1}).learn(9).save_replay_buffer(tmp_path / "other")
    agent = tiny(Counter(), **either).learn(5)
    agent.load_replay_buffer(tmp_path / "other")
    assert sorted(stored(agent).obs[:, 0]) == sorted([*range(5), *[0, 1, 2] * 3])
    agent.save_replay_buffer(tmp_path / "own")
    agent.load_replay_buffer(tmp_path / "own")
    assert stored(agent).size == 14
    agent.replay_buffer = None
    agent.load_replay_buffer(tmp_path / "own")
    assert stored(agent.learn(1, reset_num_timesteps=False)).size == 15


def test_a_buffer_that_is_loaded_late_goes_before_the_newer_steps(tmp_path):
    agent, log = tiny(Counter(99)), logged(Counter(99), 30)
    agent.add_transitions(*(column[:20] for column in log))
    agent.save(tmp_path / "agent")
    agent.save_replay_buffer(tmp_path / "buffer")
    agent = PCMLP.load(tmp_path / "agent", Counter(99))
    agent.add_transitions(*(column[20:] for column in log))
    with pytest.warns(UserWarning, match="load_replay_buffer"):
        agent.learn(0)
    agent.load_replay_buffer(tmp_path / "buffer")
    assert stored(agent).obs[:, 0].tolist() == list(range(30))


def test_steps_that_do_not_fill_a_row_of_envs_count_once(tmp_path):
    agent, other = tiny(DummyVecEnv([Counter] * 8), history=1), tiny(Counter())
    for step in zip(*logged(Counter(), 10), strict=True):
        agent.add_transitions(*step)
    agent.save_replay_buffer(tmp_path / "buffer")
    other.load_replay_buffer(tmp_path / "buffer")
    assert stored(agent).obs[:, 0].tolist() == stored(other).obs[:, 0].tolist() == [*range(5)] * 2
