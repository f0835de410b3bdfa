"""
Speed and growth, as ratios within one run.

Run ``python benchmarks/speed.py [planner threads busy flops growth mppi compiled clock]`` on an otherwise idle
machine. It updates ``benchmarks/results/speed.json``. ``mppi`` needs ``pytorch-mppi``, ``compiled`` a C++ compiler, and
``clock`` a clone with its history.
"""

import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import torch as th
from sb3_contrib import TRPO
from stable_baselines3.common.logger import Logger
from torch.utils.flop_counter import FlopCounterMode

from sb3_pcmlp import PCMLP
from sb3_pcmlp.compare.groups import spent_to_solve
from sb3_pcmlp.compare.results import load_all
from sb3_pcmlp.presets import load_preset

ENV_ID = "MountainCarContinuous-v0"
ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results" / "speed.json"
#: Version 0.1.0.
RELEASE = "879ff4c"
#: Of the baselines that solve most seeds in the suite ``classic``, the one that takes the least CPU time.
QUICKEST = {
    "Acrobot-v1": "ppo",
    "CartPole-v1": "trpo",
    "MountainCar-v0": "ppo",
    "MountainCarContinuous-v0": "trpo",
    "Pendulum-v1": "ppo",
}
CLOCK_SEEDS = 2


def median_ms(candidates: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Wall-clock medians. The candidates take turns, so that a change in the machine's load hits them all."""
    times: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(repeats + 1):
        for name, candidate in candidates.items():
            start = time.perf_counter()
            candidate()
            times[name].append(1000 * (time.perf_counter() - start))
    return {f"{name}_ms": statistics.median(values[1:]) for name, values in times.items()}


def one_update(learner: TRPO) -> Callable[[], None]:
    learner.set_logger(Logger(None, []))
    _, callback = learner._setup_learn(1)

    def update() -> None:
        learner.collect_rollouts(learner.env, callback, learner.rollout_buffer, learner.n_steps)
        learner.train()

    return update


def planner() -> dict[str, float]:
    """One update of ``planner="trpo"`` with the bonus, against sb3-contrib's TRPO in the same model env."""
    # The default planner is not on-policy, so sb3-contrib has no update that does the same work.
    agent = PCMLP("MlpPolicy", ENV_ID, planner="trpo", seed=0, device="cpu").learn(500)
    learner = agent._planner
    learner.episodes.begin(agent._problems.pose(0.0, 0.0, 1.0, has_bonus=True).exploration)
    fast = learner.trpo
    fast.target_kl = learner.target_kl
    names = ("batch_size", "n_critic_updates", "cg_max_steps", "target_kl", "learning_rate")
    stock = {"policy": "MlpPolicy", "env": fast.env, "n_steps": fast.n_steps, "device": "cpu"}
    equal = TRPO(
        **stock, policy_kwargs=dict(agent.settings.policy_kwargs), **{name: getattr(fast, name) for name in names}
    )
    times = median_ms({"ours": one_update(fast), "defaults": one_update(TRPO(**stock)), "equal": one_update(equal)}, 25)
    return times | {f"speedup_{name}": times[f"{name}_ms"] / times["ours_ms"] for name in ("defaults", "equal")}


def _iteration(env_id: str) -> Callable[[], object]:
    """The same second iteration on the defaults, whenever it is called. The copy that it runs on takes a hundredth."""
    agent = PCMLP("MlpPolicy", env_id, seed=0, device="cpu")
    n_steps = agent.settings.steps_per_iteration
    agent.learn(n_steps)
    return lambda: copy.deepcopy(agent).learn(n_steps, reset_num_timesteps=False)


def threads(env_ids: Sequence[str] = (ENV_ID, "Pendulum-v1", "HalfCheetah-v5")) -> dict[str, float]:
    """An iteration on two threads against one."""
    ratios = {}
    for env_id in env_ids:
        iteration = _iteration(env_id)

        def run_on(n_threads: int, iteration: Callable[[], object] = iteration) -> None:
            th.set_num_threads(n_threads)
            iteration()
            th.set_num_threads(1)

        times = median_ms({"one": partial(run_on, 1), "two": partial(run_on, 2)}, 3)
        ratios[env_id] = times["two_ms"] / times["one_ms"]
    return ratios


def busy() -> dict[str, float]:
    """The same on two cores, beside a process that keeps one of them busy."""
    own, cores = psutil.Process(), psutil.Process().cpu_affinity()
    own.cpu_affinity(cores[:2])
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            return threads([ENV_ID])
        finally:
            other.kill()
            own.cpu_affinity(cores)


def flops() -> dict[str, float]:
    """The matrix products of an iteration in GFLOP/s, over those of one large product."""
    large, figures = th.randn(2048, 2048), {}
    for env_id in ("Pendulum-v1", "HalfCheetah-v5"):
        iteration = _iteration(env_id)
        with FlopCounterMode(display=False) as counter:
            iteration()
        times = median_ms({"iteration": iteration, "mm": lambda: large @ large}, 3)
        ours, peak = counter.get_total_flops() / times["iteration_ms"], 2 * len(large) ** 3 / times["mm_ms"]
        figures |= {f"{env_id}_gflops": ours / 1e6, f"{env_id}_over_mm": ours / peak}
    return figures


def compiled() -> dict[str, float]:
    """``torch.compile`` on an imagined step, with an empty cache."""
    agent = PCMLP("MlpPolicy", ENV_ID, seed=0, device="cpu").learn(500)
    state, action = th.randn(256, 2), th.randn(256, 1)
    steps = {"rollout": lambda: agent._parts.exploring.step(state, action)}
    figures = {}
    with tempfile.TemporaryDirectory() as cache, th.no_grad():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        for name, step in steps.items():
            quick, start = th.compile(step), time.perf_counter()
            quick()
            figures[f"{name}_start_up_s"] = time.perf_counter() - start
            times = median_ms({"plain": step, "compiled": quick}, 300)
            figures[f"{name}_plain_ms"] = times["plain_ms"]
            figures[f"{name}_compiled_over_plain"] = times["compiled_ms"] / times["plain_ms"]
    return figures


def clock() -> dict[str, float]:
    """Mean CPU seconds to solve each classic task: of this version, of 0.1.0, and of the quickest baseline."""
    figures = {}
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, f"{scratch}/released"], check=True)
        subprocess.run(["git", "checkout", "--quiet", RELEASE], cwd=f"{scratch}/released", check=True)
        for env_id, baseline in QUICKEST.items():
            contenders = {"ours": (ROOT, "pcmlp"), "released": (f"{scratch}/released", "pcmlp")}
            for name, (tree, algo) in (contenders | {"baseline": (ROOT, baseline)}).items():
                out = Path(scratch, f"{env_id}-{name}")
                command = [sys.executable, "-m", "sb3_pcmlp", "benchmark", "benchmarks/suites/classic.yml"]
                options = ["--envs", env_id, "--algos", algo, "--seeds", str(CLOCK_SEEDS), "--out", str(out)]
                subprocess.run(command + options, cwd=tree, check=True, capture_output=True)
                seconds, is_unsolved = spent_to_solve(load_all(out), "cpu_seconds")
                figures[f"{env_id}_{name}_s"] = statistics.mean(seconds)
                figures[f"{env_id}_{name}_unsolved"] = int(is_unsolved.sum())
    ours, released = (sum(figures[f"{env_id}_{name}_s"] for env_id in QUICKEST) for name in ("ours", "released"))
    return figures | {"ours_over_released": ours / released}


def log_steps(agent: PCMLP, n_steps: int) -> None:
    """Add true steps of the mountain car from random states."""
    rng = np.random.default_rng(n_steps)
    for _ in range(n_steps // 50_000):
        obs, action = rng.uniform([-1.1, -0.06], [0.3, 0.06], (50_000, 2)), rng.uniform(-1, 1, (50_000, 1))
        speed = obs[:, 1] + 0.0015 * action[:, 0] - 0.0025 * np.cos(3 * obs[:, 0])
        never = np.zeros(len(obs), dtype=bool)
        agent.add_transitions(obs, action, -0.1 * action[:, 0] ** 2, np.c_[obs[:, 0] + speed, speed], never, never)
    agent.plan(n_updates=0)


def growth() -> dict[str, float]:
    """An iteration with 50,000 and with 500,000 stored steps, and the memory once a buffer of 500,000 is full."""
    small, large = (PCMLP("MlpPolicy", ENV_ID, buffer_size=n, seed=0, device="cpu") for n in (50_000, 500_000))
    log_steps(small, 50_000)
    log_steps(large, 500_000)
    times = median_ms({"small": lambda: small.learn(500), "large": lambda: large.learn(500)}, 3)
    when_full = psutil.Process().memory_info().rss / 2**20
    log_steps(large, 500_000)
    large.learn(1000)
    memory = {"mib_when_full": when_full, "mib_after_as_many_again": psutil.Process().memory_info().rss / 2**20}
    return times | {"large_over_small": times["large_ms"] / times["small_ms"]} | memory


def mppi() -> dict[str, float]:
    """One step of MPPI at Table 5's sizes. Both planners use the same simulator."""
    from pytorch_mppi import MPPI

    agent = PCMLP(env=gym.make(ENV_ID), **load_preset("table5", ENV_ID).hyperparams, seed=0, device="cpu").learn(200)
    simulator, shooter, last = agent._parts.exploring, agent.policy.shooter, []

    def dynamics(state: th.Tensor, action: th.Tensor) -> th.Tensor:
        last[:] = [simulator.step(state, action)]
        return last[0].next_state

    bounds = {"u_min": -th.ones(1), "u_max": th.ones(1)}
    theirs = MPPI(dynamics, lambda *_: -last[0].reward, 2, 0.3 * th.eye(1), 200, 30, lambda_=0.2, **bounds)
    times = median_ms(
        {
            "ours": lambda: shooter.act(simulator, None, th.zeros(1, 2), None, None, False),
            "pytorch_mppi": lambda: theirs.command(th.zeros(2)),
            "eight_envs": lambda: shooter.act(simulator, None, th.zeros(8, 2), None, None, False),
        },
        200,
    )
    ratios = {"ours_over_pytorch_mppi": times["ours_ms"] / times["pytorch_mppi_ms"]}
    return times | ratios | {"eight_over_one": times["eight_envs_ms"] / times["ours_ms"]}


if __name__ == "__main__":
    th.set_num_threads(1)
    functions = planner, threads, busy, flops, growth, mppi, compiled, clock
    benchmarks = {function.__name__: function for function in functions}
    for name in sys.argv[1:] or benchmarks:
        result = {key: round(value, 2) for key, value in benchmarks[name]().items()}
        print(name, result, flush=True)
        saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        RESULTS.write_text(json.dumps(saved | {name: result}, indent=1) + "\n")
