"""
Speed and growth, as ratios within one run: ``python benchmarks/speed.py [planner threads growth mppi]``.

Run it on an otherwise idle machine. It updates ``benchmarks/results/speed.json``. ``mppi`` needs ``pytorch-mppi``.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import torch as th
from sb3_contrib import TRPO
from stable_baselines3.common.logger import Logger

from sb3_pcmlp import PCMLP
from sb3_pcmlp.imagination.starts import exploration_problem, task_problem
from sb3_pcmlp.presets import load_preset

ENV_ID = "MountainCarContinuous-v0"
RESULTS = Path(__file__).parent / "results" / "speed.json"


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
    """One update on 4,096 imagined steps with the bonus, each contender in the planner's own model env."""
    agent = PCMLP("MlpPolicy", ENV_ID, seed=0, device="cpu").learn(500)
    task = task_problem(agent.world_model, agent.cover)
    learner = agent._planner.explore_learner
    learner.episodes.begin(exploration_problem(task, agent._exploring, agent.cover, agent._codec)[0])
    fast = learner.trpo
    fast.target_kl = learner.target_kl
    names = ("batch_size", "n_critic_updates", "cg_max_steps", "target_kl", "learning_rate", "policy_kwargs")
    stock = {"policy": "MlpPolicy", "env": fast.env, "n_steps": fast.n_steps, "device": "cpu"}
    equal = TRPO(**stock, **{name: getattr(fast, name) for name in names})
    times = median_ms({"ours": one_update(fast), "defaults": one_update(TRPO(**stock)), "equal": one_update(equal)}, 25)
    return times | {f"speedup_{name}": times[f"{name}_ms"] / times["ours_ms"] for name in ("defaults", "equal")}


def threads() -> dict[str, float]:
    """One whole iteration on the defaults."""

    def iteration(n_threads: int) -> None:
        th.set_num_threads(n_threads)
        PCMLP("MlpPolicy", ENV_ID, seed=0, device="cpu").learn(500)
        th.set_num_threads(1)

    times = median_ms({"one": lambda: iteration(1), "two": lambda: iteration(2)}, 3)
    return times | {"two_over_one": times["two_ms"] / times["one_ms"]}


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
    simulator, shooter, last = agent._exploring, agent.policy.shooter, []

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
    benchmarks = {function.__name__: function for function in (planner, threads, growth, mppi)}
    for name in sys.argv[1:] or benchmarks:
        result = {key: round(value, 2) for key, value in benchmarks[name]().items()}
        print(name, result, flush=True)
        saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        RESULTS.write_text(json.dumps(saved | {name: result}, indent=1) + "\n")
