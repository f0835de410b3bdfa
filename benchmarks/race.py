"""
CPU seconds until an evaluation first reaches a return: PCMLP against model-free peers, one thread each.

Run ``python benchmarks/race.py [--tasks NAME ...] [--peers NAME ...] [--seeds N ...]``. It adds a row for each run to
``benchmarks/results/race``, and skips those that are there. Evaluations are not timed. A peer is stopped once it has
used ``--patience`` times PCMLP's median. ``sbx-crossq`` needs ``sbx-rl``.
"""

import argparse
import contextlib
import importlib
import statistics
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import rows
from stable_baselines3.common.logger import Logger

from sb3_pcmlp.compare.curve import Evaluation
from sb3_pcmlp.compare.evaluation import train_on_grid
from sb3_pcmlp.compare.suite import expand
from sb3_pcmlp.zoo.commands import ALGOS
from sb3_pcmlp.zoo.manager import build_agent


class Task(NamedTuple):
    env_id: str
    target: float
    #: PCMLP's budget of real steps. A run that has not passed by then counts with the time that it has used.
    steps: int
    #: In real steps, for PCMLP.
    eval_every: int
    eval_episodes: int


TASKS = {
    "Hopper": Task("Hopper-v5", 2500, 25_000, 1250, 5),
    "Walker2d": Task("Walker2d-v5", 2500, 25_000, 1250, 5),
    "HalfCheetah": Task("HalfCheetah-v5", 4500, 25_000, 1250, 3),
    "walker-walk": Task("sb3_pcmlp.tasks.dmc:dmc/walker-walk-v0", 800, 25_000, 1250, 3),
    "Acrobot": Task("Acrobot-v1", -100, 5000, 250, 10),
    "CartPole": Task("CartPole-v1", 475, 5000, 250, 10),
    "MountainCar": Task("MountainCar-v0", -120, 8000, 250, 10),
    "MountainCarContinuous": Task("MountainCarContinuous-v0", 90, 5000, 250, 10),
    "Pendulum": Task("Pendulum-v1", -200, 5000, 250, 10),
}
# RL Zoo's 10,000 random steps suit longer runs, and its critics for CrossQ, which are 2,048 wide, a GPU.
_QUICK_START = {"learning_starts": 1000}
_SMALL_CRITICS = _QUICK_START | {"policy_kwargs": "dict(net_arch=dict(pi=[256, 256], qf=[256, 256]))"}
#: For each: the algorithm, its departures from RL Zoo's settings, and how much less often it is evaluated than PCMLP.
ENTRANTS: dict[str, tuple[str, dict[str, Any], int]] = {
    "pcmlp": ("pcmlp", {}, 1),
    "ppo": ("ppo", {}, 16),
    "trpo": ("trpo", {}, 16),
    "sac": ("sac", _QUICK_START, 2),
    "crossq": ("crossq", _SMALL_CRITICS, 1),
    "sbx-crossq": ("crossq", _SMALL_CRITICS, 1),
}
_UNLIMITED = 10**7


class _Over(Exception):
    """Holds the last evaluation."""


def race(most_seconds: float, arm: str, seed: int) -> dict[str, Any]:
    name, entrant = arm.split("/")
    task, (algo, changes, rarity) = TASKS[name], ENTRANTS[entrant]
    options = {"steps": task.steps if entrant == "pcmlp" else _UNLIMITED, "first_seed": seed, "seeds": 1}
    options |= {"eval_every": task.eval_every * rarity, "eval_episodes": task.eval_episodes, "hyperparams": changes}
    (run,) = expand({"envs": [task.env_id], "algos": [algo]}, options)

    def stop_if_over(_model: Any, curve: list[Evaluation]) -> None:
        last = curve[-1]
        if last.mean_return >= task.target or last.cpu_seconds > most_seconds or last.step >= run.steps:
            raise _Over(last)

    with contextlib.ExitStack() as stack:
        if entrant.startswith("sbx-"):
            stack.callback(ALGOS.update, dict(ALGOS))
            ALGOS[algo] = importlib.import_module("sbx").CrossQ
        model, eval_env = build_agent(algo, run.env_id, {}, run.hyperparams, seed, run.eval_episodes)
    model.set_logger(Logger(None, []))
    try:
        train_on_grid(run, model, eval_env, note=stop_if_over)
    except _Over as over:
        (last,) = over.args
    return {
        "Passed": "yes" if last.mean_return >= task.target else "no",
        "Steps": last.step,
        "Return": round(last.mean_return),
        "Training CPU s": round(last.cpu_seconds, 1),
    }


def our_median(folder: Path, name: str) -> float:
    own = [record["row"] for record in rows.load(folder) if record["row"]["Agent"] == f"{name}/pcmlp"]
    return statistics.median(row["Training CPU s"] for row in own)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--peers", nargs="*", choices=list(ENTRANTS)[1:], default=["ppo"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[100, 101, 102])
    parser.add_argument("--patience", type=float, default=4.0)
    parser.add_argument("--out", type=Path, default=rows.RESULTS / "race")
    options = parser.parse_args()
    for name in options.tasks:
        for entrant in ["pcmlp", *options.peers]:
            most_seconds = float("inf") if entrant == "pcmlp" else options.patience * our_median(options.out, name)
            for seed in options.seeds:
                rows.measure(options.out, f"{name}/{entrant}", seed, partial(race, most_seconds))


if __name__ == "__main__":
    main()
