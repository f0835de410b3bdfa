"""
The recipe of docs/plant.md against the PI controller that already runs a plant.

An arm is a plant and a case, such as ``tanks/worn``. Errors and travel are ratios to the PI's on the same noise.
"""

import functools
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import rows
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
    has_change_cost: bool = False


PLANTS = {
    "tanks": Plant(tanks.FourTanks, tanks.TankController, tanks.tank_reward, 4, 0.5),
    "exchanger": Plant(exchanger.HeatExchanger, exchanger.ExchangerController, exchanger.exchanger_reward, 7, 8.0),
}
PLANTS["exchanger-with-cost"] = PLANTS["exchanger"]._replace(has_change_cost=True)


class Run(NamedTuple):
    """Arrays by step, and then by env."""

    obs: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    errors: np.ndarray

    def figures(self) -> dict[str, float]:
        settled = self.errors[np.arange(len(self.errors)) % PERIOD >= 2 * PERIOD // 3].mean()
        travel = np.abs(np.diff(self.actions, axis=0)).mean()
        return {"Error": self.errors.mean(), "Settled error": settled, "Travel": travel}

    def over(self, other: "Run") -> dict[str, float]:
        return {name: value / other.figures()[name] for name, value in self.figures().items()}


def run(plant: Plant, act: Controller, seeds: Any = SCORED_SEEDS, n_steps: int = SCORED_STEPS, wear: float = 0) -> Run:
    envs, record = [plant.env(wear) for _ in seeds], []
    obs = np.array([env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)])
    for _ in range(n_steps):
        actions = act(obs)
        steps = [env.step(action) for env, action in zip(envs, actions, strict=True)]
        record.append((obs, actions, [step[1] for step in steps], [step[4]["error"] for step in steps]))
        obs = np.array([step[0] for step in steps])
    return Run(*map(np.array, zip(*record, strict=True)))


def predicting(model: PCMLP) -> Controller:
    state = None

    def act(obs: np.ndarray) -> np.ndarray:
        nonlocal state
        action, state = model.predict(obs, state, deterministic=True)
        return action

    return act


def change_cost(plant: Plant, logged: Run) -> float:
    """A tenth of the log's mean cost per step, over its mean squared change of action on the scale of [-1, 1]."""
    space = plant.env().action_space
    changes = 2 * np.diff(logged.actions, axis=0) / (space.high - space.low)
    return float(-0.1 * logged.rewards.mean() / np.square(changes).sum(axis=-1).mean())


def from_log(plant: Plant, seed: int, **options: Any) -> PCMLP:
    """From the PI's log as a historian exports it: two decimals, blank cells, an error code and an outage."""
    logged, env = run(plant, plant.controller(), [seed], LOG_ROWS), plant.env()
    table = np.hstack([logged.obs[:, 0], logged.actions[:, 0]]).astype(float).round(2)
    table[[400, 401, 1777], 0], table[900, 0] = np.nan, -9999
    log = pd.DataFrame(table, index=pd.date_range("2026-03-01", periods=LOG_ROWS, freq="5s")).add_prefix("tag")
    options |= {"reward_fn": plant.reward_fn, "lookahead": plant.lookahead}
    if plant.has_change_cost:
        options["action_change_cost"] = change_cost(plant, logged)
    model = PCMLP.from_spaces(env.observation_space, env.action_space, seed=seed, **options)
    readings, actions = np.split(log.columns.to_numpy(), [logged.obs.shape[2]])
    model.add_table(log.drop(log.index[2000:2100]), obs=list(readings), action=list(actions), clip_actions=True)
    return model.plan()


#: For the cases that leave the agent as it is.
shared_agent = functools.lru_cache(maxsize=1)(from_log)


def control(plant: Plant, seed: int, wear: float = 0.0) -> dict[str, float]:
    ours = run(plant, predicting(shared_agent(plant, seed)), wear=wear)
    return ours.over(run(plant, plant.controller(), wear=wear)) | {"Own settled error": ours.figures()["Settled error"]}


def diagnosis(plant: Plant, seed: int) -> dict[str, float]:
    """The interval that ``diagnose`` gives for the gain in reward per step over the log, and the true gain."""
    model = shared_agent(plant, seed)
    per_step = model.diagnose().reward_per_step
    low, _, high = np.array(per_step["expected"]) - per_step["log"].mean
    gain = run(plant, predicting(model)).rewards.mean() - run(plant, plant.controller()).rewards.mean()
    return {"Low": low, "True gain": gain, "High": high}


def exploration(plant: Plant, seed: int) -> dict[str, float]:
    model = from_log(plant, seed, fallback_policy=plant.controller(), max_deviation=plant.max_deviation)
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
    return next(runs).over(next(runs))


def speed(plant: Plant, seed: int) -> dict[str, float]:
    """Median milliseconds for one action, and the error of the exported file over that of ``predict``."""
    import onnxruntime

    from sb3_pcmlp.export import export_onnx

    model, options = shared_agent(plant, seed), onnxruntime.SessionOptions()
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

    return {"Return": mean_return(model), "Thermostat": mean_return(Thermostat())}


CASES: dict[str, Callable[[Plant, int], dict[str, float]]] = {
    "log": control,
    "worn": functools.partial(control, wear=WEAR),
    "diagnose": diagnosis,
    "speed": speed,
    "explore": exploration,
}


def measure(arm: str, seed: int) -> dict[str, float]:
    name, _, case = arm.partition("/")
    figures = house(seed) if arm == "house" else CASES[case](PLANTS[name], seed)
    return {column: float(f"{value:.4g}") for column, value in figures.items()}


if __name__ == "__main__":
    # The log's bad cells are put there on purpose.
    warnings.simplefilter("ignore")
    rows.main(__doc__, "plant", [*(f"{name}/{case}" for name in PLANTS for case in CASES), "house"], measure)
