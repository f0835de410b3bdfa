"""The commands, from an installed copy and outside the checkout."""

import re
import shutil
import subprocess

import optuna
import pytest
from filelock import FileLock
from moviepy import VideoFileClip
from stable_baselines3 import PPO

from sb3_pcmlp import PCMLP
from tests.zoo.conftest import copy_source, pip, run_installed

pytestmark = pytest.mark.slow

TINY = ["-params", "gradient_steps:5", "steps_per_iteration:50", "planner_kwargs:dict(n_updates=1, n_envs=16)"]
OWN_ENV = ["--algo", "pcmlp", "--env", "mine/Short-v0", "--gym-packages", "my_envs"]
MY_ENVS = """
import gymnasium as gym

gym.register("mine/Short-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=5)
"""
RUN = "logs/pcmlp/mine-Short-v0_1"


@pytest.fixture
def command(wheel_site, tmp_path):
    return lambda *args: run_installed(wheel_site, tmp_path, "-m", "sb3_pcmlp", *args)


@pytest.fixture
def trained(wheel_site, shared_folder, tmp_path):
    """Puts a run on a user's own env in the test's folder. The console script trains it, once."""
    folder = shared_folder / "trained"
    with FileLock(shared_folder / "trained.lock"):
        if not folder.exists():
            folder.mkdir()
            (folder / "my_envs.py").write_text(MY_ENVS)
            args = ["train", *OWN_ENV, "-n", 100, "--save-replay-buffer", "--eval-freq", 50, *TINY]
            (folder / "output.txt").write_text(run_installed(wheel_site, folder, wheel_site / "bin/sb3-pcmlp", *args))
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    return tmp_path


def test_train_needs_no_settings_for_an_unlisted_env(trained, wheel_site):
    assert f"from: {wheel_site}/sb3_pcmlp/hyperparams/pcmlp.yml" in (trained / "output.txt").read_text()
    model = PCMLP.load(trained / RUN / "mine-Short-v0.zip")
    assert (model.num_timesteps, model.gradient_steps) == (100, 5)
    assert (trained / RUN / "best_model.zip").exists()


def test_enjoy_finds_the_run(trained, command):
    output = command("enjoy", *OWN_ENV, "--no-render", "-n", 15)
    assert "3 Episodes\nMean reward: 5.00" in output


def test_record_video(trained, command):
    command("record-video", *OWN_ENV, "-n", 10)
    (video,) = (trained / RUN / "videos").glob("*.mp4")
    with VideoFileClip(video) as clip:
        assert clip.n_frames >= 10
        assert clip.get_frame(0).std() > 0


def test_plot(trained, command):
    command("plot", "-a", "pcmlp", "-e", "mine/Short-v0", "-o", "curve.png")
    assert (trained / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_training_continues_with_the_buffer_and_a_conf_file(trained, command):
    (trained / "mine.yml").write_bytes(
        b"\xef\xbb\xbfmine/Short-v0:\r\n  n_timesteps: 5e1\r\n  learning_rate: 2e-3\r\n  planner: TRPO-Slope\r\n"
    )
    agent = f"{RUN}/mine-Short-v0.zip"
    command("train", *OWN_ENV, "--trained-agent", agent, "--conf-file", "mine.yml", "--save-replay-buffer")
    second = trained / "logs/pcmlp/mine-Short-v0_2"
    model = PCMLP.load(second / "mine-Short-v0.zip")
    model.load_replay_buffer(second / "replay_buffer.pkl")
    assert (model.replay_buffer.size(), model.lr_schedule(1), model.gradient_steps) == (150, 2e-3, 5)


def test_inspect_and_a_preset_by_name(trained, command, tmp_path):
    assert "num_timesteps: 100" in command("inspect", RUN)
    assert (tmp_path / RUN / "diagnostics.png").exists()
    command("train", "--algo", "pcmlp", "--env", "MountainCarContinuous-v0", "--conf-file", "table5", "-n", 5)
    agent = PCMLP.load(tmp_path / "logs/pcmlp/MountainCarContinuous-v0_1/MountainCarContinuous-v0.zip")
    assert (agent.planner, agent.buffer_size) == ("mppi", 10_000) and agent.reward_fn.endswith("continuous_reward")


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("mbpo", ["learning_starts:20", "gradient_steps:1", "model_gradient_steps:2", "rollouts_per_step:1"]),
        ("pets", ["gradient_steps:2", "planner_kwargs:dict(horizon=2, n_samples=4, n_iterations=1)"]),
    ],
)
def test_a_baseline_trains_on_its_packaged_entry_and_is_enjoyed(algo, settings, command):
    run = ["--algo", algo, "--env", "Pendulum-v1"]
    assert f"hyperparams/{algo}.yml" in command("train", *run, "-n", 30, "-params", *settings)
    assert "Episode Length 200" in command("enjoy", *run, "--no-render", "-n", 200)


def test_optimize(command, tmp_path):
    search = ["-optimize", "--n-trials", 2, "--no-optim-plots", "--storage", "study.log", "--study-name", "tiny"]
    command("train", "--algo", "pcmlp", "--env", "CartPole-v1", "-n", 60, "--eval-episodes", 1, *search, *TINY)
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(tmp_path / "study.log")))
    first, second = optuna.load_study(study_name="tiny", storage=storage).trials
    assert first.params["bonus_coef"] != second.params["bonus_coef"]
    assert min(first.value, second.value) >= 8


def test_the_zoos_own_algorithms_keep_their_settings(command, tmp_path):
    command("train", "--algo", "ppo", "--env", "CartPole-v1", "-n", 1, "-params", "n_epochs:1")
    model = PPO.load(tmp_path / "logs/ppo/CartPole-v1_1/CartPole-v1.zip")
    assert (model.n_envs, model.n_steps, model.num_timesteps) == (8, 32, 256)


def test_the_core_works_without_the_extras_and_each_command_names_its_own(wheel_site, tmp_path):
    script = """
import sys
import sb3_pcmlp.__main__
assert "rl_zoo3" not in sys.modules
sys.modules["rl_zoo3"] = None
for command in "train", "benchmark":
    sys.argv = ["sb3-pcmlp", command]
    try:
        sb3_pcmlp.__main__.main()
    except SystemExit as stop:
        print(stop)
try:
    import sb3_pcmlp.zoo
except ImportError as error:
    print(error)
"""
    output = run_installed(wheel_site, tmp_path, "-c", script)
    assert re.findall(r"sb3_pcmlp\[(\w+)\]", output) == ["zoo", "benchmark", "zoo"]


def test_an_install_from_a_git_url_trains_and_knows_its_commit(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    copy_source(source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for args in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        subprocess.run([*git, *args], check=True, capture_output=True)
    pip("install", "--target", site, f"git+{source.as_uri()}")
    script = """
import sb3_pcmlp.compare.provenance, sb3_pcmlp.zoo, rl_zoo3.train
sb3_pcmlp.zoo.register()
rl_zoo3.train.train()
print(sb3_pcmlp.compare.provenance.provenance()["commit"])
"""
    output = run_installed(site, tmp_path, "-c", script, "--algo", "pcmlp", "--env", "Pendulum-v1", "-n", 50, *TINY)
    assert f"from: {site}/sb3_pcmlp/hyperparams/pcmlp.yml" in output
    assert PCMLP.load(tmp_path / "logs/pcmlp/Pendulum-v1_1/Pendulum-v1.zip").num_timesteps == 50
    assert output.split()[-1] == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)[:10]
