import pytest
import torch as th
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_pcmlp import PCMLP
from sb3_pcmlp.compare import results
from sb3_pcmlp.compare.suite import expand
from tests.compare.samples import make_result

SUITE = """
steps: 1e2
seeds: 1
eval_every: 50
gym_packages: [tests.compare.toy_envs]
envs:
  dies: {id: Toy-v0, env_kwargs: {fault: die}}
  raises: {id: Toy-v0, env_kwargs: {fault: raise}}
  longer: {id: Toy-v0, env_kwargs: {max_episode_steps: 7}}
algos:
  tiny:
    algo: pcmlp
    hyperparams: {gradient_steps: 5, steps_per_iteration: 50, planner_kwargs: "dict(n_updates=1, n_envs=16)"}
"""
PPO_ON_CARTPOLE = ["--algos", "ppo", "--envs", "CartPole-v1", "--seeds", 1, "--eval-episodes", 1]


@pytest.mark.slow
def test_a_suite_survives_failed_and_killed_runs_and_resumes(benchmark_command, tmp_path, capsys):
    (tmp_path / "suites").mkdir()
    (tmp_path / "suites" / "toy.yml").write_text(SUITE)
    folder = tmp_path / "results" / "toy"
    ballast = th.ones(2**28)  # 1 GiB of the caller's, which must not count as the run's.

    assert "2 of 3 runs failed" in benchmark_command("suites/toy.yml", "--jobs", 1)
    (result,) = results.load_all(folder)
    assert [(point.step, point.mean_return) for point in result.curve] == [(50, 7), (100, 7)]
    assert 0 < result.curve[0].cpu_seconds < result.curve[1].cpu_seconds
    assert 50 < result.peak_memory_mib < ballast.nbytes / 2**20
    assert (result.updated, result.random_return, result.settings["gradient_steps"]) == (True, 7, 5)
    assert result.settings["cover_reg"] == 0.01
    assert result.versions["torch"] == th.__version__
    tables = (folder / "results.md").read_text(encoding="utf-8")
    assert "| tiny | defaults, gradient_steps=5," in tables
    assert "tiny on dies, seed 100: killed by signal 9" in tables
    assert "tiny on raises, seed 100: RuntimeError: the motor burnt out" in tables
    assert "Traceback" in (folder / "raises" / "tiny" / "seed100.failed.txt").read_text()
    assert (folder / "longer.png").read_bytes().startswith(b"\x89PNG")

    capsys.readouterr()
    assert benchmark_command("suites/toy.yml", "--envs", "longer") == 0
    assert "0 of 1 runs to do" in capsys.readouterr().out
    assert results.load_all(folder) == [result]


@pytest.mark.slow
def test_results_with_other_settings_are_replaced_only_on_request(benchmark_command, tmp_path, capsys):
    (run,) = expand({"algos": ["ppo"], "envs": ["CartPole-v1"], "seeds": 1, "eval_episodes": 1, "steps": 400}, {})
    old, folder = make_result([1, 2, 3, 4], **vars(run)), tmp_path / "logs" / "benchmark"
    results.save(folder, old)

    assert benchmark_command(*PPO_ON_CARTPOLE, "--steps", 16) == 2
    assert "steps was 400, and is now 16" in capsys.readouterr().err
    assert results.load_all(folder) == [old]

    assert benchmark_command(*PPO_ON_CARTPOLE, "--steps", 16, "--rerun") == 0
    printed = capsys.readouterr()
    assert "| ppo | RL Zoo (CartPole-v1) | 16 | 1 | 475 | 0/1 |" in printed.out
    assert "ppo on CartPole-v1 will make no update. Its first needs 256 real steps" in printed.err
    assert "No update within the budget in 1/1" in printed.out
    assert [point.step for point in results.load_all(folder)[0].curve] == [16]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "Give a suite file"),
        (["missing.yml"], "Cannot read missing.yml"),
        (PPO_ON_CARTPOLE, "Give --steps"),
        ([*PPO_ON_CARTPOLE, "--steps", 10, "--jobs", 0], "--jobs should be 1 or more"),
        ([*PPO_ON_CARTPOLE, "--steps", 10, "-params", "planner:mppi"], "with the value in Python"),
    ],
)
def test_bad_input_stops_the_command_before_it_writes(benchmark_command, tmp_path, capsys, args, message):
    assert benchmark_command(*args) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


OWN_ENV = """
import gymnasium as gym
from own_constants import LENGTH

gym.register("Own-v0", "tests.compare.toy_envs:Lottery", max_episode_steps=LENGTH)
"""


@pytest.mark.slow
def test_a_run_keeps_to_masks_spares_the_users_notes_and_goes_stale_with_its_code(benchmark_command, tmp_path, capsys):
    (tmp_path / "own_env.py").write_text(OWN_ENV)
    (constants := tmp_path / "own_constants.py").write_text("LENGTH = 5")
    (tmp_path / "results.md").write_text("My notes")
    flags = ["--algos", "pcmlp", "--envs", "own_env:Own-v0", "--steps", 20, "--seeds", 1, "--out", tmp_path]
    flags += ["-params", "gradient_steps:2", "planner_kwargs:dict(n_updates=1)"]
    assert benchmark_command(*flags) == benchmark_command(*flags) == 0
    (result,) = results.load_all(tmp_path)
    assert result.curve[-1].mean_return == result.random_return == 5
    assert [path.read_text() for path in tmp_path.glob("results.*.md")] == ["My notes"]
    assert "Not current" not in (tmp_path / "results.md").read_text()

    constants.write_text("LENGTH = 50")
    assert benchmark_command(*flags) == 2 and "stale" in capsys.readouterr().err


TOY = ["--envs", "tests.compare.toy_envs:GlobalNoise-v0", "--seeds", 1, "--steps", 100, "--eval-every", 50]
TINY = "pcmlp gradient_steps:5 steps_per_iteration:25 planner_kwargs:dict(n_updates=1,n_envs=16)"


@pytest.mark.slow
def test_rules_and_variants_are_rows_and_each_run_keeps_its_agent_and_logs(benchmark_command, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    arguments, folder = [*TOY, "--algos", TINY, "tests.compare.toy_envs:push"], tmp_path / "logs" / "benchmark"
    assert benchmark_command(*arguments, "--track", "-params", "gradient_steps:9", "gamma:0.9") == 0
    agent, rule = results.load_all(folder)
    assert -9 < rule.curve[-1].mean_return < -6 and rule.curve[-1].cpu_seconds == 0

    kept = results.run_folder(folder, agent.run)
    model = PCMLP.load(kept / "agent.zip")
    assert (model.num_timesteps, model.gradient_steps, model.gamma) == (100, 5, 0.9)
    log = EventAccumulator(str(kept)).Reload()
    assert [event.step for event in log.Scalars("eval/mean_reward")] == [50, 100] and log.Scalars("task/std")
    assert b"cover_reg" in log.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    (tracked,) = kept.glob("wandb/offline-run-*/*.wandb")
    assert b"eval/mean_reward" in tracked.read_bytes() and not list(kept.glob("checkpoint*"))

    monkeypatch.setattr("sb3_pcmlp.compare.cli.sweep", None)
    assert benchmark_command(*arguments, "-params", "gradient_steps:9", "gamma:0.9", "--threshold", -99) == 0
    assert (folder / "results.md").read_text(encoding="utf-8").count("| -99 | 1/1 |") == 2


@pytest.mark.slow
@pytest.mark.parametrize("algo", [TINY, "ppo n_steps:25 batch_size:25 normalize:True"])
def test_a_killed_run_goes_on_from_its_checkpoint(benchmark_command, tmp_path, algo):
    # Each process dies at its env's 71st step, so only one that goes on from step 50 can finish.
    faulty = ["--env-kwargs", "fault:'die'", "n_sound_steps:70", "--envs", "tests.compare.toy_envs:Toy-v0"]
    assert "1 of 1 runs failed" in benchmark_command(*TOY, *faulty, "--algos", algo)
    assert benchmark_command(*TOY, *faulty, "--algos", algo) == 0
    (result,) = results.load_all(tmp_path / "logs" / "benchmark")
    assert [point.step for point in result.curve] == [50, 100] and result.updated and result.resumed_at == 50
    assert result.curve[0].cpu_seconds < result.curve[1].cpu_seconds
