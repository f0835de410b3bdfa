"""
CPU seconds until an evaluation first reaches a return: model-free peers against PCMLP, one thread each.

PCMLP's runs are those of the suites ``headline`` and ``classic``, so make them first, on the same machine. Then run
``python benchmarks/race.py [--tasks NAME ...] [--peers NAME ...] [--seeds N ...]``. It adds a row for each run to
``benchmarks/results/race``, and skips those that are there. Evaluations are not timed. A peer is stopped once it has
used ``--patience`` times PCMLP's median, or another peer's median. Since it has no budget of steps, its schedules stay
at their first values. ``sbx-crossq`` needs ``sbx-rl``.
"""

import argparse
import contextlib
import importlib
import os
import statistics
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import rows
from stable_baselines3.common.logger import Logger

from sb3_pcmlp.compare.curve import Evaluation
from sb3_pcmlp.compare.evaluation import train_on_grid
from sb3_pcmlp.compare.provenance import provenance
from sb3_pcmlp.compare.results import Result, load_all
from sb3_pcmlp.compare.run import Run
from sb3_pcmlp.compare.suite import expand
from sb3_pcmlp.zoo.commands import ALGOS
from sb3_pcmlp.zoo.manager import build_agent

#: The return to reach, by the env's label in the suites.
TARGETS = {
    "Hopper": 2500,
    "Walker2d": 2500,
    "HalfCheetah": 4500,
    "walker-walk": 800,
    "Acrobot-v1": -100,
    "CartPole-v1": 475,
    "MountainCar-v0": -120,
    "MountainCarContinuous-v0": 90,
    "Pendulum-v1": -200,
}
# RL Zoo's 10,000 random steps suit longer runs, and its critics for CrossQ, which are 2,048 wide, a GPU.
_QUICK_START = {"learning_starts": 1000}
_SMALL_CRITICS = _QUICK_START | {"policy_kwargs": "dict(net_arch=dict(pi=[256, 256], qf=[256, 256]))"}
#: For each: the algorithm, its departures from RL Zoo's settings, and how many times PCMLP's steps it takes between
#: evaluations. PPO's and TRPO's steps are far cheaper, so 8 times as many take at most about as long.
PEERS: dict[str, tuple[str, dict[str, Any], int]] = {
    "ppo": ("ppo", {}, 8),
    "trpo": ("trpo", {}, 8),
    "sac": ("sac", _QUICK_START, 1),
    "crossq": ("crossq", _SMALL_CRITICS, 1),
    "sbx-crossq": ("crossq", _SMALL_CRITICS, 1),
}
_UNLIMITED = 10**7
#: The CPU seconds and the return of each evaluation.
Curve = list[tuple[float, float]]


class Finish(NamedTuple):
    """In this order, a run that has not reached the target ranks last."""

    has_failed: bool
    seconds: float


def finish(curve: Curve, target: float) -> Finish:
    return next((Finish(False, seconds) for seconds, value in curve if value >= target), Finish(True, curve[-1][0]))


def _by_time(evaluations: list[Evaluation]) -> Curve:
    return [(point.cpu_seconds, point.mean_return) for point in evaluations]


def _our_runs(results: Path, task: str) -> list[Result]:
    found = load_all(results / "headline") + load_all(results / "classic")
    return [result for result in found if (result.run.env_label, result.run.label) == (task, "pcmlp")]


def curves(results: Path, task: str) -> dict[str, list[Curve]]:
    """Return the curve of each seed, for PCMLP and for each peer that has run."""
    found = {"pcmlp": [_by_time(result.curve) for result in _our_runs(results, task)]}
    for record in rows.load(results / "race"):
        name, peer = record["row"]["Agent"].split("/")
        if name == task:
            found.setdefault(peer, []).append(record["curve"])
    return found


def medians(results: Path, task: str) -> dict[str, Finish]:
    """Of two seeds, the faster one counts."""
    runs = curves(results, task)
    return {name: statistics.median_low(finish(curve, TARGETS[task]) for curve in own) for name, own in runs.items()}


class _Over(Exception):
    """Holds the evaluations."""


def race(ours: Run, most_seconds: float, arm: str, seed: int) -> dict[str, Any]:
    task, peer = arm.split("/")
    algo, changes, rarity = PEERS[peer]
    options = {"steps": _UNLIMITED, "first_seed": seed, "seeds": 1, "gym_packages": ours.gym_packages}
    options |= {"eval_every": ours.eval_every * rarity, "eval_episodes": ours.eval_episodes, "hyperparams": changes}
    (run,) = expand({"envs": [ours.env_id], "algos": [algo]}, options)

    def stop_if_over(_model: Any, curve: list[Evaluation]) -> None:
        if curve[-1].mean_return >= TARGETS[task] or curve[-1].cpu_seconds > most_seconds:
            raise _Over(curve)

    with contextlib.ExitStack() as stack:
        if peer.startswith("sbx-"):
            os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
            stack.callback(ALGOS.update, dict(ALGOS))
            ALGOS[algo] = importlib.import_module("sbx").CrossQ
        model, eval_env = build_agent(algo, run.env_id, {}, run.hyperparams, seed, run.eval_episodes)
    model.set_logger(Logger(None, []))
    try:
        train_on_grid(run, model, eval_env, note=stop_if_over)
    except _Over as over:
        (curve,) = over.args
    return {"Steps": curve[-1].step, "Return": round(curve[-1].mean_return), "curve": _by_time(curve)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=["ppo"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[100, 101, 102])
    parser.add_argument("--patience", type=float, default=2.0)
    parser.add_argument("--results", type=Path, default=rows.RESULTS, help="holds a folder for each suite")
    options = parser.parse_args()
    cpu = provenance()["hardware"]["cpu"]
    if any(record["hardware"]["cpu"] != cpu for record in rows.load(options.results / "race")):
        parser.error(f"{options.results / 'race'} has runs from another CPU. Delete it, or give other --results.")
    for task in options.tasks:
        ours = _our_runs(options.results, task)
        if {result.hardware["cpu"] for result in ours} != {cpu}:
            parser.error(f"{options.results} has no runs of PCMLP on {task} from this CPU. Run its suite with --rerun.")
        for peer in options.peers:
            others = medians(options.results, task)
            limits = [options.patience * others.pop("pcmlp").seconds]
            limits += [seconds for name, (has_failed, seconds) in others.items() if name != peer and not has_failed]
            for seed in options.seeds:
                run = partial(race, ours[0].run, min(limits))
                rows.measure(options.results / "race", f"{task}/{peer}", seed, run)


if __name__ == "__main__":
    main()
