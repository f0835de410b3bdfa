"""The commands, called in this process."""

import sys

import pytest

from sb3_pcmlp import MBPO, PCMLP
from sb3_pcmlp.__main__ import main
from sb3_pcmlp.zoo import register
from sb3_pcmlp.zoo.commands import ALGOS
from sb3_pcmlp.zoo.manager import build_agent

TOY = "tests.compare.toy_envs:Toy-v0"
TINY = {"gradient_steps": 2, "steps_per_iteration": 50, "planner_kwargs": {"n_updates": 1, "n_envs": 16}}


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def call(*args):
        monkeypatch.setattr(sys, "argv", ["sb3-pcmlp", *map(str, args)])
        main()
        return capsys.readouterr().out

    return call


def params(settings):
    return ["-params", *(f"{key}:{value!r}" for key, value in settings.items())]


@pytest.mark.parametrize(("algo", "cls"), [("pcmlp", PCMLP), ("mbpo", MBPO)])
@pytest.mark.parametrize(("fault", "message"), [("raise", "burnt out"), ("nan", "NaN")])
def test_a_fault_of_the_env_loses_no_step(command, algo, cls, fault, message):
    faulty = ["--env-kwargs", f"fault:{fault!r}", "n_sound_steps:13"]
    with pytest.raises((RuntimeError, ValueError), match=message):
        command("train", "--algo", algo, "--env", TOY, "--save-replay-buffer", *faulty, *params({"buffer_size": 1000}))
    model = cls.load(f"logs/{algo}/Toy-v0_1/Toy-v0.zip")
    model.load_replay_buffer(f"logs/{algo}/Toy-v0_1/replay_buffer.pkl")
    assert model.num_timesteps == model.replay_buffer.size() == 13


@pytest.mark.parametrize("wrapper", ["sb3_pcmlp.VecCoverBonus", "sb3_pcmlp.wrappers.VecCoverBonus"])
def test_enjoy_prints_the_envs_own_returns(command, wrapper):
    run = ["--algo", "ppo", "--env", TOY, "-f", "logs"]
    settings = {"n_steps": 8, "batch_size": 8, "vec_env_wrapper": [{wrapper: {"steps_per_iteration": 4}}]}
    command("train", *run, "-n", 8, *params(settings))
    assert "3 Episodes\nMean reward: 5.00 +/- 0.00" in command("enjoy", *run, "--no-render", "-n", 15)


@pytest.mark.slow
def test_every_command_gets_the_env_that_was_trained_on(command, tmp_path):
    """Without its ``env_kwargs`` and its stack of frames, the env's observations would not fit the agent."""
    (tmp_path / "frames_env.py").write_text(
        """
import gymnasium as gym

def make(n_frames=1, render_mode=None):
    env = gym.make("CartPole-v1", max_episode_steps=5, render_mode=render_mode)
    return gym.wrappers.FlattenObservation(gym.wrappers.FrameStackObservation(env, n_frames))

gym.register("Frames-v0", make)
"""
    )
    run = ["--algo", "pcmlp", "--env", "frames_env:Frames-v0"]
    settings = TINY | {"env_kwargs": "dict(n_frames=3)", "normalize": True, "frame_stack": 2}
    command("train", *run, "-n", 50, *params(settings))
    folder = tmp_path / "logs/pcmlp/Frames-v0_1"
    assert PCMLP.load(folder / "Frames-v0.zip").observation_space.shape == (4 * 3 * 2,)
    assert "Mean reward: 5.00" in command("enjoy", *run, "--no-render", "-n", 10)
    command("record-video", *run, "-n", 3)
    assert list(folder.glob("videos/*.mp4"))
    command("plot", *run, "-o", "returns.png")
    assert (tmp_path / "returns.png").exists()


def test_a_benchmark_run_normalises_stacked_frames():
    register()
    model, eval_env = build_agent("pcmlp", "Pendulum-v1", {}, {"normalize": True, "frame_stack": 2}, 0, 1)
    assert model.get_vec_normalize_env().obs_rms.mean.shape == eval_env.observation_space.shape == (6,)


def test_a_missing_module_is_named(command):
    with pytest.raises(SystemExit, match="No module named 'no_such_module'"):
        command("train", "--algo", "pcmlp", "--env", "no_such_module:Mine-v0")


def test_the_commands_keep_to_an_envs_masks(command):
    run = ["--algo", "pcmlp", "--env", "tests.compare.toy_envs:Lottery-v0"]
    assert "episode_reward=5.00" in command("train", *run, "-n", 50, "--eval-freq", 50, *params(TINY))
    assert "Mean reward: 5.00 +/- 0.00" in command("enjoy", *run, "--no-render", "-n", 15)
    assert ALGOS["pcmlp"] is PCMLP


@pytest.mark.slow
def test_a_run_goes_on_from_its_checkpoint_with_its_step_count(command, tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_pcmlp.zoo.checkpoints.DEFAULT_INTERVAL", 50)
    train = ["train", "--algo", "pcmlp", "--env", TOY, "-n", 200, *params(TINY | {"normalize": True})]
    with pytest.raises(RuntimeError, match="burnt out"):
        command(*train, "--env-kwargs", "fault:'raise'", "n_sound_steps:120")
    (checkpoint,) = tmp_path.glob("logs/pcmlp/*/rl_model_*.zip")
    assert checkpoint.name == "rl_model_100_steps.zip"
    command(*train, "--trained-agent", checkpoint, "--save-replay-buffer")
    model = PCMLP.load("logs/pcmlp/Toy-v0_2/Toy-v0.zip")
    model.load_replay_buffer("logs/pcmlp/Toy-v0_2/replay_buffer.pkl")
    assert model.num_timesteps == model.replay_buffer.size() == 200
    assert not list(tmp_path.glob("logs/pcmlp/Toy-v0_2/rl_model*"))
