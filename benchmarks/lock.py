"""
Real steps that ExactPCMLP takes to open a combination lock, against its depth, with and without the bonus.

    python benchmarks/lock.py              # measure, then print and plot
    python benchmarks/lock.py --plot-only  # print and plot the saved results
"""

import argparse
import csv
import dataclasses
import math
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from sb3_pcmlp.exact import ExactPCMLP
from sb3_pcmlp.tasks.lock import CombinationLock

ROOT = Path(__file__).resolve().parent.parent
N_ACTIONS = 4
N_ENVS = 16
TARGET_DEPTH, TARGET_BUDGET = 10, 20_000


@dataclasses.dataclass(frozen=True)
class Arm:
    label: str
    color: str
    depths: tuple[int, ...]
    bonus_coef: float
    model_episodes: int = 64
    reverse_class: bool = False


ARMS = {
    "bonus": Arm("bonus", "tab:blue", (2, 3, 4, 5, 6, 7, 8, 10, 15, 20, 25, 30), 0.1),
    "no_bonus": Arm("no bonus", "tab:red", (2, 3, 4, 5, 6, 7, 8, 10), 0.0),
    # A model that predicts untried actions to advance is optimistic by itself, if M is large enough to
    # rule out every wrong action anew in each iteration.
    "optimistic_ties": Arm("no bonus, optimistic ties, M = 512", "tab:gray", (2, 4, 6, 10), 0.0, 512, True),
}


def opens(model: ExactPCMLP, lock: CombinationLock) -> bool:
    obs, _ = lock.reset()
    state = None
    for _ in range(lock.depth + 1):
        action, state = model.predict(np.array(obs), state)
        obs, _, _, _, info = lock.step(int(action))
    return info["is_success"]


def steps_to_open(arm: Arm, depth: int, seed: int, budget: int) -> int | None:
    """Training steps until the agent opens the lock in 10 test episodes of 10, or ``None`` beyond the budget."""
    lock_kwargs = {"depth": depth, "n_actions": N_ACTIONS, "combination_seed": seed}
    lock = CombinationLock(**lock_kwargs)
    problem = lock.problem()
    if arm.reverse_class:
        problem = dataclasses.replace(problem, models=problem.models[::-1])
    env = make_vec_env(CombinationLock, N_ENVS, env_kwargs=lock_kwargs)
    model = ExactPCMLP(
        "ExactPolicy", env, problem=problem, bonus_coef=arm.bonus_coef, model_episodes=arm.model_episodes, seed=seed
    )
    iteration_steps = (model.cover_episodes + model.model_episodes) * problem.horizon
    while model.num_timesteps + iteration_steps <= budget:
        model.learn(iteration_steps, log_interval=None, reset_num_timesteps=False)
        if all(opens(model, lock) for _ in range(10)):
            return model.num_timesteps
    return None


def measure(path: Path, seeds: list[int], budget: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["arm", "depth", "seed", "budget", "steps_to_open"])
        for name, arm in ARMS.items():
            for depth in arm.depths:
                for seed in seeds:
                    writer.writerow([name, depth, seed, budget, steps_to_open(arm, depth, seed, budget)])


def report(path: Path, picture: Path) -> None:
    """Print the table and draw the plot. A run that never opened the lock counts as infinitely long."""
    with path.open() as file:
        rows = list(csv.DictReader(file))
    budget = int(rows[0]["budget"])
    runs: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        runs[row["arm"]][int(row["depth"])].append(float(row["steps_to_open"] or math.inf))

    figure, axes = plt.subplots(figsize=(7.5, 4.6), layout="constrained")
    for name, by_depth in runs.items():
        arm = ARMS[name]
        medians = [np.median(steps) for steps in by_depth.values()]
        axes.plot(list(by_depth), medians, color=arm.color, label=arm.label)
        for (depth, steps), median in zip(by_depth.items(), medians, strict=True):
            n_failed = steps.count(math.inf)
            print(f"{name:16} depth {depth:2}: opened {len(steps) - n_failed}/{len(steps)}, median {median:,.0f} steps")
            axes.scatter([depth] * len(steps), steps, s=10, color=arm.color, alpha=0.4, linewidths=0)
            if n_failed:
                axes.scatter(depth, budget, marker="^", color=arm.color)
                axes.text(depth, 1.2 * budget, str(n_failed), ha="center", color=arm.color)
    for name, by_depth in runs.items():
        opened = np.array(by_depth[TARGET_DEPTH]) <= TARGET_BUDGET
        print(f"{name}: depth {TARGET_DEPTH} in {TARGET_BUDGET:,} steps: {opened.sum()}/{len(opened)}")

    depths = np.linspace(2, 10)
    axes.plot(depths, (depths + 1) * N_ACTIONS**depths, "k:", linewidth=1, label="mean wait for a random success")
    axes.axhline(budget, color="black", linewidth=0.5)
    axes.text(30, 1.2 * budget, "▲ runs still closed at the budget", ha="right", fontsize=9)
    axes.set(xscale="log", yscale="log", ylim=(100, 3 * budget), xlabel="depth", ylabel="real steps to open the lock")
    axes.set_title(f"Combination lock with {N_ACTIONS} actions: each seed, and the median")
    ticks = [2, 3, 4, 5, 6, 7, 8, 10, 15, 20, 30]
    axes.set_xticks(ticks, map(str, ticks))
    axes.legend(loc="lower right")
    picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(picture, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(100, 110)))
    parser.add_argument("--budget", type=int, default=200_000, help="real steps after which a run is given up")
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/results/lock/steps_to_open.csv")
    parser.add_argument("--picture", type=Path, default=ROOT / "docs/img/lock.png")
    parser.add_argument("--plot-only", action="store_true")
    args = parser.parse_args()
    th.set_num_threads(1)
    if not args.plot_only:
        measure(args.results, args.seeds, args.budget)
    report(args.results, args.picture)


if __name__ == "__main__":
    main()
