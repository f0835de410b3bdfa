"""
The CPU time of each thing that users call, on a small and a large env, beside SB3's SAC where it has the call.

Run ``python benchmarks/calls.py [--arms small large ...]``. It takes about five minutes, and adds to
``benchmarks/results/calls`` the arms that are not there. Agents have the default sizes, and are hardly trained.
"""

import io
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
import rows
from stable_baselines3 import SAC
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_pcmlp import MBPO, PCMLP, PETS
from sb3_pcmlp.export import export_onnx
from sb3_pcmlp.tasks.pixels import FromPixels

ENVS = {"small": "MountainCarContinuous-v0", "large": "Ant-v5"}
N_STEPS, N_ROWS, N_LOGGED = 2000, 10_000, 1_000_000
Calls = dict[str, Callable[[], object]]


def milliseconds(call: Callable[[], object]) -> float:
    """A quick call is repeated for a third of a second."""
    start, n_calls = time.process_time(), 0
    while (elapsed := time.process_time() - start) < 0.3:
        call()
        n_calls += 1
    return float(f"{1000 * elapsed / n_calls:.3g}")


def command_milliseconds(*arguments: str) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return round(1000 * (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before), -1)


def shared_calls(model: BaseAlgorithm, obs: np.ndarray) -> Calls:
    """Those that SB3 has too."""
    model.save(saved := io.BytesIO())
    return {
        "predict": partial(model.predict, obs[0], deterministic=True),
        f"predict, {N_ROWS:,} rows": partial(model.predict, obs, deterministic=True),
        "save": lambda: model.save(io.BytesIO()),
        "load": lambda: type(model).load(io.BytesIO(saved.getvalue())),
    }


def own_calls(model: PCMLP, obs: np.ndarray, folder: str) -> Calls:
    actions = np.zeros((len(obs), *model.action_space.shape))
    model.save(saved := io.BytesIO())
    ahead = PCMLP.load(saved, lookahead=5)
    rng, names = np.random.default_rng(0), [f"x{i}" for i in range(obs.shape[1])]
    frame = pd.DataFrame(obs[rng.integers(len(obs), size=N_LOGGED)], columns=names).assign(reward=rng.random(N_LOGGED))
    inputs = [f"u{i}" for i in range(actions.shape[1])]
    frame[inputs] = rng.uniform(-1, 1, (N_LOGGED, len(inputs)))
    blank = PCMLP.from_spaces(model.observation_space, model.action_space)

    def update() -> None:
        held, last = model.replay_buffer, (slice(N_STEPS - 250, N_STEPS), 0)
        steps = (part[last] for part in (held.observations, held.actions, held.rewards, held.next_observations))
        model.add_transitions(*steps, held.dones[last] > held.timeouts[last], held.timeouts[last])
        model.update()

    return {
        "predict, lookahead=5": partial(ahead.predict, obs[0], episode_start=True, deterministic=True),
        "explore": partial(model.explore, obs[0]),
        f"imagine, {N_ROWS:,} rows": partial(model.imagine, obs, actions),
        "diagnose": model.diagnose,
        "export_onnx": partial(export_onnx, model, f"{folder}/policy.onnx"),
        f"add_table, {N_LOGGED:,} rows": partial(blank.add_table, frame, obs=names, action=inputs, reward="reward"),
        "plan": model.plan,
        "update, 250 steps": update,
    }


def step_milliseconds(model: BaseAlgorithm, n_first: int, n_timed: int) -> float:
    model.learn(n_first)
    return round(milliseconds(partial(model.learn, n_timed, reset_num_timesteps=False)) / n_timed, 2)


def of_an_env(env_id: str) -> dict[str, Any]:
    ours = PCMLP("MlpPolicy", env_id, seed=0, effort=0.05, history=0).learn(N_STEPS)
    theirs, ours.effort = SAC("MlpPolicy", env_id, seed=0, device="cpu").learn(110), 1.0
    obs = np.resize(ours.replay_buffer.observations[:N_STEPS, 0], (N_ROWS, *ours.observation_space.shape))
    pairs = zip(shared_calls(ours, obs).items(), shared_calls(theirs, obs).values(), strict=True)
    row: dict[str, Any] = {name: f"{milliseconds(own)} (SAC {milliseconds(other)})" for (name, own), other in pairs}
    with tempfile.TemporaryDirectory() as folder:
        return row | {name: milliseconds(call) for name, call in own_calls(ours, obs, folder).items()}


def of_real_steps() -> dict[str, Any]:
    """One real step of ``learn``, with its share of training."""
    env_id, frames = ENVS["small"], FromPixels(gym.make("Pendulum-v1", render_mode="rgb_array"))
    return {
        "PCMLP": step_milliseconds(PCMLP("MlpPolicy", env_id, seed=0), 500, 500),
        "MPPI": step_milliseconds(PCMLP("MlpPolicy", env_id, planner="mppi", seed=0), 500, 500),
        "Images": step_milliseconds(PCMLP("CnnPolicy", frames, seed=0), 500, 500),
        "Taxi": step_milliseconds(PCMLP("MlpPolicy", "Taxi-v4", seed=0), 500, 5000),
        "PETS": step_milliseconds(PETS("MlpPolicy", env_id, seed=0), 500, 250),
        "MBPO": step_milliseconds(MBPO("MlpPolicy", env_id, learning_starts=250, seed=0), 250, 250),
        "SAC": step_milliseconds(SAC("MlpPolicy", env_id, seed=0, device="cpu"), 110, 250),
    }


def of_commands() -> dict[str, Any]:
    """Each in a process of its own. ``train`` takes 100 steps, and so mostly shows the cost of starting."""
    row = {f"import {name}": command_milliseconds("-c", f"import {name}") for name in ("sb3_pcmlp", "sb3_contrib")}
    with tempfile.TemporaryDirectory() as folder:
        for algo in ("pcmlp", "sac"):
            common = "--algo", algo, "--env", "Pendulum-v1", "-f", folder, "-n", "100"
            row[f"train {algo}"] = command_milliseconds("-m", "sb3_pcmlp", "train", *common)
            row[f"enjoy {algo}"] = command_milliseconds("-m", "sb3_pcmlp", "enjoy", *common, "--no-render")
    return row


ARMS = {name: partial(of_an_env, env_id) for name, env_id in ENVS.items()}
ARMS |= {"steps": of_real_steps, "commands": of_commands}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rows.main(__doc__, "calls", list(ARMS), lambda arm, _seed: ARMS[arm]())
