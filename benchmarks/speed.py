"""
Speed and growth, as ratios within one run.

Run ``python benchmarks/speed.py [planner step threads flops growth width mppi]`` on an otherwise idle machine. It
updates ``benchmarks/results/speed.json``. ``mppi`` needs ``pytorch-mppi``, and ``step`` a clone with its history.
"""

import copy
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import psutil
import torch as th
from sb3_contrib import TRPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from torch.utils.flop_counter import FlopCounterMode

from sb3_pcmlp import PCMLP
from sb3_pcmlp.compare.provenance import peak_memory_mib
from sb3_pcmlp.core import threads as thread_limit
from sb3_pcmlp.core.nets import fastest_dtype
from sb3_pcmlp.data.replay import step_bytes
from sb3_pcmlp.presets import load_preset

ENV_ID = "MountainCarContinuous-v0"
ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results" / "speed.json"
#: Version 0.3.0.
RELEASE = "74db8e3"
BODIES = "HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "sb3_pcmlp.tasks.dmc:dmc/walker-walk-v0"
# Prints the CPU milliseconds of a real step, once the random steps and the first updates are over.
_TIMED_STEPS = """
import sys, time, torch, sb3_pcmlp
torch.set_num_threads(1)
agent = sb3_pcmlp.PCMLP("MlpPolicy", sys.argv[1], seed=0, device="cpu").learn(2000)
start = time.process_time()
agent.learn(1500, reset_num_timesteps=False)
print((time.process_time() - start) / 1.5)
"""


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


def step() -> dict[str, float]:
    """The CPU time of a real step, against that of 0.3.0."""
    figures = {}
    with tempfile.TemporaryDirectory() as released:
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, released], check=True)
        subprocess.run(["git", "checkout", "--quiet", RELEASE], cwd=released, check=True)
        for env_id in BODIES:
            command, name = [sys.executable, "-c", _TIMED_STEPS, env_id], env_id.rpartition("/")[2]
            ours, theirs = (float(subprocess.check_output(command, cwd=tree)) for tree in (ROOT, released))
            figures |= {f"{name}_ms": ours, f"{name}_over_released": ours / theirs}
    return figures


def _warmed_up(env: Any, n_steps: int = 1500, **options: Any) -> PCMLP:
    """An agent on the defaults that has had its first update. To save time, that was a short one."""
    agent = PCMLP("MlpPolicy", env, seed=0, effort=0.05, **options).learn(n_steps)
    agent.effort = 1.0
    return agent


def _iteration(agent: PCMLP) -> Callable[[], object]:
    """The same next iteration, whenever it is called. Copying the agent takes a hundredth of its time."""
    return lambda: copy.deepcopy(agent).learn(agent.settings.steps_per_iteration, reset_num_timesteps=False)


def threads() -> dict[str, float]:
    """An iteration on two threads over one: as the agent runs it, and with both threads forced on every operation."""
    iteration = _iteration(_warmed_up("HalfCheetah-v5", buffer_size=10_000))

    def run_on(n_threads: int, widest: int) -> None:
        th.set_num_threads(n_threads)
        with mock.patch.object(thread_limit, "_WIDEST_FOR_ONE_THREAD", widest):
            iteration()
        th.set_num_threads(1)

    usual = thread_limit._WIDEST_FOR_ONE_THREAD
    runs = {"one": partial(run_on, 1, usual), "two": partial(run_on, 2, usual), "forced": partial(run_on, 2, 0)}
    times = median_ms(runs, 2)
    return {f"{name}_over_one": times[f"{name}_ms"] / times["one_ms"] for name in ("two", "forced")}


def flops() -> dict[str, float]:
    """The matrix products of a fit and of planning in GFLOP/s, over those of one large product in either type."""
    agent, dtypes = _warmed_up("HalfCheetah-v5"), {"float32": th.float32, "fastest": fastest_dtype(th.device("cpu"))}
    work = {"fit": partial(agent._fit_model, 50, agent.batch_size), "planning": partial(agent._plan_policy, False)}
    work |= {name: partial(th.mm, *th.randn(2, 1024, 1024, dtype=dtype)) for name, dtype in dtypes.items()}
    times, rates = median_ms(work, 3), {}
    for name, function in work.items():
        with FlopCounterMode(display=False) as counter:
            function()
        rates[name] = counter.get_total_flops() / times[f"{name}_ms"] / 1e6
    shares = {f"{name}_over_{dtype}": rates[name] / rates[dtype] for name in ("fit", "planning") for dtype in dtypes}
    return {f"{name}_gflops": rate for name, rate in rates.items()} | shares


class Springs(gym.Env):
    """A linear plant of any size."""

    def __init__(self, size: int) -> None:
        self.observation_space, self.action_space = (
            gym.spaces.Box(-np.inf, np.inf, (size,)),
            gym.spaces.Box(-1, 1, (4,)),
        )
        self.gains = np.random.default_rng(0).normal(size=(size, 4))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = self.np_random.normal(size=len(self.gains))
        return self.state.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.state = 0.95 * np.roll(self.state, 1) + 0.1 * self.gains @ action
        return self.state.astype(np.float32), -float(np.mean(self.state**2)), False, False, {}


def _cost_of_springs(size: int, n_envs: int) -> tuple[float, int]:
    """The CPU seconds of an iteration, and the peak memory of the process."""
    th.set_num_threads(1)
    env = make_vec_env(lambda: gym.wrappers.TimeLimit(Springs(size), 100), n_envs)
    agent, start = _warmed_up(env, 2500), time.process_time()
    agent.learn(agent.settings.steps_per_iteration, reset_num_timesteps=False)
    return time.process_time() - start, peak_memory_mib()


def width() -> dict[str, float]:
    """Ten times the observation's size, and ten times the envs. Each case has a process of its own."""
    cases = {"small": (30, 5), "wide": (300, 5), "many": (30, 50)}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        small, *others = pool.starmap(_cost_of_springs, cases.values(), chunksize=1)
    return {
        f"{name}_{measure}_over_small": cost[index] / small[index]
        for name, cost in zip(list(cases)[1:], others, strict=True)
        for index, measure in enumerate(["time", "memory"])
    }


def log_steps(agent: PCMLP, n_steps: int) -> None:
    """Add true steps of the mountain car from random states."""
    rng = np.random.default_rng(n_steps)
    obs, action = rng.uniform([-1.1, -0.06], [0.3, 0.06], (n_steps, 2)), rng.uniform(-1, 1, (n_steps, 1))
    speed = obs[:, 1] + 0.0015 * action[:, 0] - 0.0025 * np.cos(3 * obs[:, 0])
    never = np.zeros(len(obs), dtype=bool)
    agent.add_transitions(obs, action, -0.1 * action[:, 0] ** 2, np.c_[obs[:, 0] + speed, speed], never, never)


def growth() -> dict[str, float]:
    """An iteration with 200,000 stored steps over one with 20,000, and the memory that each further step then takes."""
    agents, sizes = {}, {"small": 20_000, "large": 200_000}
    for name, n_steps in sizes.items():
        agents[name] = agent = PCMLP("MlpPolicy", ENV_ID, effort=0.01, seed=0)
        log_steps(agent, n_steps)
        agent.learn(250).effort = 1.0
    times = median_ms({name: partial(agent.learn, 250) for name, agent in agents.items()}, 3)
    before = psutil.Process().memory_info().rss
    for _ in range(40):
        log_steps(agents["large"], sizes["small"])
    agents["large"].effort = 0.01
    agents["large"].learn(250)
    memory = {"bytes_a_step": (psutil.Process().memory_info().rss - before) / (40 * sizes["small"])}
    memory["bytes_a_step_in_the_buffer"] = step_bytes(agents["large"].world_model.codec)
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
    functions = planner, step, threads, flops, growth, width, mppi
    benchmarks = {function.__name__: function for function in functions}
    for name in sys.argv[1:] or benchmarks:
        result = {key: round(value, 2) for key, value in benchmarks[name]().items()}
        print(name, result, flush=True)
        saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        RESULTS.write_text(json.dumps(saved | {name: result}, indent=1) + "\n")
