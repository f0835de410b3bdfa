"""
Measures the recipe of docs/plant.md against the PI controller that already runs a plant.

    python benchmarks/plant.py [--plant tanks] [--cases log explore diagnose speed house] [--seeds 100 101 102]

Errors and travel are ratios to the PI's on the same noise. It prints each seed's figures, and then their medians.
"""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_pcmlp import PCMLP
from sb3_pcmlp.tasks import contexts, exchanger, tanks

LOG_ROWS, EXPLORED_STEPS, UPDATE_EVERY, WEAR = 3000, 2000, 500, 0.2
SCORED_SEEDS, SCORED_STEPS = (900, 901, 902), 600
#: Set points last this long, and count as settled for the last third of that.
PERIOD = 60

Controller = Callable[[np.ndarray], np.ndarray]


class Plant(NamedTuple):
    env: type
    controller: type
    reward_fn: Callable[..., np.ndarray]
    #: The dead time, plus 4.
    lookahead: int
    #: A twelfth of the action's range.
    max_deviation: float


PLANTS = {
    "tanks": Plant(tanks.FourTanks, tanks.TankController, tanks.tank_reward, 4, 0.5),
    "exchanger": Plant(exchanger.HeatExchanger, exchanger.ExchangerController, exchanger.exchanger_reward, 7, 8.0),
}


class Run(NamedTuple):
    """Arrays by step, and then by env."""

    obs: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    errors: np.ndarray

    def figures(self) -> dict[str, float]:
        settled = self.errors[np.arange(len(self.errors)) % PERIOD >= 2 * PERIOD // 3].mean()
        return {"error": self.errors.mean(), "settled": settled, "travel": np.abs(np.diff(self.actions, axis=0)).mean()}

    def over(self, other: "Run", prefix: str) -> dict[str, float]:
        return {f"{prefix} {name}": value / other.figures()[name] for name, value in self.figures().items()}


def run(plant: Plant, act: Controller, seeds: Any = SCORED_SEEDS, n_steps: int = SCORED_STEPS, wear: float = 0) -> Run:
    envs, rows = [plant.env(wear) for _ in seeds], []
    obs = np.array([env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)])
    for _ in range(n_steps):
        actions = act(obs)
        steps = [env.step(action) for env, action in zip(envs, actions, strict=True)]
        rows.append((obs, actions, [step[1] for step in steps], [step[4]["error"] for step in steps]))
        obs = np.array([step[0] for step in steps])
    return Run(*map(np.array, zip(*rows, strict=True)))


def predicting(model: PCMLP) -> Controller:
    state = None

    def act(obs: np.ndarray) -> np.ndarray:
        nonlocal state
        action, state = model.predict(obs, state, deterministic=True)
        return action

    return act


def new_agent(plant: Plant, seed: int, **options: Any) -> PCMLP:
    env, recipe = plant.env(), {"reward_fn": plant.reward_fn, "lookahead": plant.lookahead}
    return PCMLP.from_spaces(env.observation_space, env.action_space, seed=seed, **recipe | options)


def from_log(plant: Plant, seed: int, **options: Any) -> PCMLP:
    """From the PI's log as a historian exports it: two decimals, blank cells, an error code and an outage."""
    logged = run(plant, plant.controller(), [seed], LOG_ROWS)
    table = np.hstack([logged.obs[:, 0], logged.actions[:, 0]]).astype(float).round(2)
    table[[400, 401, 1777], 0], table[900, 0] = np.nan, -9999
    log = pd.DataFrame(table, index=pd.date_range("2026-03-01", periods=LOG_ROWS, freq="5s")).add_prefix("tag")
    model, n_readings = new_agent(plant, seed, **options), logged.obs.shape[2]
    readings, actions = list(log.columns[:n_readings]), list(log.columns[n_readings:])
    model.add_table(log.drop(log.index[2000:2100]), obs=readings, action=actions, clip_actions=True)
    return model.plan()


def control(plant: Plant, model: PCMLP) -> dict[str, float]:
    new, worn = (run(plant, predicting(model), wear=wear) for wear in (0, WEAR))
    figures = new.over(run(plant, plant.controller()), "log") | worn.over(
        run(plant, plant.controller(), wear=WEAR), "worn"
    )
    return figures | {"worn settled, in its units": worn.figures()["settled"]}


def diagnosis(plant: Plant, model: PCMLP) -> dict[str, float]:
    per_step = model.diagnose().reward_per_step
    low, _, high = np.array(per_step["expected"]) - per_step["log"].mean
    gain = run(plant, predicting(model)).rewards.mean() - run(plant, plant.controller()).rewards.mean()
    return {"gain low": low, "true gain": gain, "gain high": high, "holds": float(low <= gain <= high)}


def exploration(plant: Plant, seed: int, has_log: bool) -> dict[str, float]:
    options = {"fallback_policy": plant.controller(), "max_deviation": plant.max_deviation}
    model = from_log(plant, seed, **options) if has_log else new_agent(plant, seed, **options)
    last, state, n_steps = None, None, 0

    def act(obs: np.ndarray) -> np.ndarray:
        nonlocal last, state, n_steps
        if last:
            model.add_transitions(last[0], last[1], None, obs[0], False, False)
            if (n_steps := n_steps + 1) % UPDATE_EVERY == 0:
                model.update()
        action, state = model.explore(obs[0], state)
        last = obs[0], action
        return action[None]

    runs = (run(plant, controller, [seed + 1000], EXPLORED_STEPS) for controller in (act, plant.controller()))
    return next(runs).over(next(runs), "explore" if has_log else "explore with no log")


def speed(plant: Plant, model: PCMLP) -> dict[str, float]:
    """Median milliseconds for one action, and the error of the exported file over that of ``predict``."""
    import onnxruntime

    from sb3_pcmlp.export import export_onnx

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(model, path := Path(folder, "policy.onnx"), guards=True)
        session = onnxruntime.InferenceSession(path, options)
    state = np.zeros((1, session.get_inputs()[1].shape[1]))

    def exported(obs: np.ndarray) -> np.ndarray:
        nonlocal state
        action, state, _ = session.run(None, {"obs": obs, "state": state})
        return action

    def timed(act: Controller) -> tuple[float, float]:
        seconds = []

        def measured(obs: np.ndarray) -> np.ndarray:
            start = time.process_time()
            action = act(obs)
            seconds.append(time.process_time() - start)
            return action

        return run(plant, measured, SCORED_SEEDS[:1]).errors.mean(), 1000 * float(np.median(seconds))

    (own_error, own), (error, onnx) = timed(predicting(model)), timed(exported)
    return {"predict ms": own, "ONNX ms": onnx, "ONNX error": error / own_error}


def house(seed: int) -> dict[str, float]:
    """The mean return after 2,000 steps of ``learn``, and that of a thermostat which holds the highest comfort."""
    model = PCMLP("MlpPolicy", "pcmlp/House-v0", reward_fn=contexts.house_reward, lookahead=12, seed=seed).learn(2000)

    class Thermostat:
        def predict(self, obs: np.ndarray, **_: Any) -> tuple[np.ndarray, None]:
            indoors, outdoors = obs[:, 1:2], obs[:, 2:3]
            return ((294.15 - indoors + 0.05 * (indoors - outdoors)) / 2.5).clip(0, 1), None

    def mean_return(policy: Any) -> float:
        return evaluate_policy(policy, make_vec_env("pcmlp/House-v0", 30, seed=SCORED_SEEDS[0]), 30)[0]

    return {"house": mean_return(model), "thermostat": mean_return(Thermostat())}


def main() -> None:
    of_an_agent = {"log": control, "diagnose": diagnosis, "speed": speed}
    of_a_seed = {
        "explore": lambda seed: exploration(plant, seed, has_log=True),
        "explore-with-no-log": lambda seed: exploration(plant, seed, has_log=False),
        "house": house,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plant", choices=PLANTS, default="tanks")
    parser.add_argument("--cases", nargs="+", choices=[*of_an_agent, *of_a_seed], default=[*of_an_agent, "explore"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[100, 101, 102])
    arguments, rows = parser.parse_args(), []
    plant = PLANTS[arguments.plant]
    th.set_num_threads(1)
    # The log's bad cells are put there on purpose.
    warnings.simplefilter("ignore")
    for seed in arguments.seeds:
        model, row = from_log(plant, seed) if of_an_agent.keys() & arguments.cases else None, {}
        for case in arguments.cases:
            row |= of_an_agent[case](plant, model) if case in of_an_agent else of_a_seed[case](seed)
        print(f"Seed {seed}: " + ", ".join(f"{name} {value:.3g}" for name, value in row.items()), flush=True)
        rows.append(row)
    print(pd.DataFrame(rows).agg(["median", "mean"]).T.round(3).to_string())


if __name__ == "__main__":
    main()
