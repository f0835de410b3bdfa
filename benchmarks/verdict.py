"""
How often ``diagnose(baseline=rule)`` is right without an env, on good and bad agents, against good and bad rules.

Run ``python benchmarks/verdict.py``. It takes about 15 minutes. The truth is the gain on 100 pairs of real episodes. A
verdict is wrong if that has the other sign.
"""

import argparse
import collections
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import plant
import torch as th

from sb3_pcmlp import PCMLP
from sb3_pcmlp.tasks.messy import kiln_controller
from sb3_pcmlp.tasks.operations import base_stock, shortest_delay

Rules = dict[str, Callable[[np.ndarray], Any]]


def swing_up(obs: np.ndarray) -> float:
    height, side, speed = obs
    return -10 * side - 2 * speed if height > 0.85 else np.sign(speed) * (15 * (1 - height) - speed**2 / 2)


ONLINE: dict[str, tuple[tuple[int, ...], Rules]] = {
    "pcmlp/Store-v0": ((500, 2000), {f"base stock {n}": partial(base_stock, level=n) for n in (14, 19, 26)}),
    "pcmlp/Queues-v0": (
        (500, 2000),
        {"shortest delay": shortest_delay, "shortest queue": np.argmin, "the fastest server": lambda obs: 0},
    ),
    "Pendulum-v1": ((200, 750), {"swing up": swing_up, "no torque": lambda obs: 0.0, "damping": lambda obs: -obs[2]}),
    "CartPole-v1": (
        (100, 750),
        {
            "PD": lambda obs: int(obs[2] + obs[3] / 2 > 0),
            "by the angle": lambda obs: int(obs[2] > 0),
            "left": lambda obs: 0,
        },
    ),
    "pcmlp/Kiln-v0": ((500, 1500), {"cautious": lambda obs: kiln_controller(obs[None]), "constant": lambda obs: 15}),
    "FrozenLake-v1": ((300, 2000), {"down": lambda obs: 1, "best": lambda obs: int("0333002031000210"[obs])}),
}


def agents(seed: int) -> Iterator[tuple[str, PCMLP, gym.Env, Rules]]:
    for name, (budgets, rules) in ONLINE.items():
        model = PCMLP("MlpPolicy", name, seed=seed)
        for budget in budgets:
            model.learn(budget - model.num_timesteps, reset_num_timesteps=False)
            yield f"{name} at {budget}", model, gym.make(name), rules
    for name in ("tanks", "exchanger"):
        own = plant.PLANTS[name]
        env, model = gym.wrappers.TimeLimit(own.env(), 2 * plant.PERIOD), plant.from_log(own, seed)
        middle = (env.action_space.low + env.action_space.high) / 2
        rules = {"PI": own.controller(), "constant": lambda obs, middle=middle: middle}
        yield f"{name} from a log", model, env, rules
        model.plan(lambda obs, action, next_obs: -action[:, 0]).reward_fn = own.reward_fn
        yield f"{name} from a log, planned for another task", model, env, rules


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=100)
    counts: collections.Counter[str] = collections.Counter()
    th.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name, model, env, rules in agents(parser.parse_args().seed):
        for label, rule in rules.items():
            report = model.diagnose(rule)
            truth = model.diagnose(rule, env, n_episodes=20 if model.settings.lookahead else 100).gain.mean
            is_right = (report.verdict == "better") == (truth > 0)
            counts[outcome := "unknown" if report.verdict == "unknown" else "right" if is_right else "wrong"] += 1
            counts["intervals that hold the truth"] += bool(report.gain.low <= truth <= report.gain.high)
            print(f"{name}, {label}: {np.round(report.gain, 3)} against {truth:.3f}: {outcome}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
