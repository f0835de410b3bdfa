"""
Learning from pixels, beside PPO's CnnPolicy and the same task from its state.

An arm is a task and an agent, such as ``car/no-bonus``. Peak memory is the process's, so run one arm at a time.
"""

import time
from functools import partial
from typing import Any

import gymnasium as gym
import rows
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_pcmlp import PCMLP
from sb3_pcmlp.compare.provenance import peak_memory_mib
from sb3_pcmlp.tasks.pixels import FromPixels, minigrid_frames

#: For each: its id and the real steps.
TASKS = {
    "pendulum": ("Pendulum-v1", 6000),
    "car": ("MountainCarContinuous-v0", 8000),
    "grid": ("MiniGrid-Empty-Random-6x6-v0", 5000),
}
AGENTS: dict[str, Any] = {
    "pixels": partial(PCMLP, "CnnPolicy"),
    "no-bonus": partial(PCMLP, "CnnPolicy", bonus_coef=0),
    "state": partial(PCMLP, "MlpPolicy"),
    "ppo": partial(PPO, "CnnPolicy"),
}
ARMS = [
    *("pendulum/pixels", "pendulum/state", "pendulum/ppo"),
    *("car/pixels", "car/no-bonus", "car/state", "car/ppo"),
    *("grid/pixels", "grid/ppo"),
]
N_EPISODES = 10


def make_env(env_id: str, from_state: bool) -> gym.Env:
    if env_id.startswith("MiniGrid"):
        return minigrid_frames(env_id)
    return gym.make(env_id) if from_state else FromPixels(gym.make(env_id, render_mode="rgb_array"))


def run(arm: str, seed: int) -> dict[str, Any]:
    task, _, agent = arm.partition("/")
    env_id, n_steps = TASKS[task]
    env, test_env = (Monitor(make_env(env_id, agent == "state")) for _ in range(2))
    test_env.reset(seed=seed + 1000)
    start = time.process_time()
    model = AGENTS[agent](env, seed=seed, device="cpu").learn(n_steps)
    seconds = time.process_time() - start
    return {
        "Steps": f"{model.num_timesteps:,}",
        "Return": f"{evaluate_policy(model, test_env, N_EPISODES)[0]:.4g}",
        "CPU ms a step": round(1000 * seconds / model.num_timesteps),
        "Peak MiB": peak_memory_mib(),
    }


if __name__ == "__main__":
    rows.main(__doc__, "images", ARMS, run)
