"""Learning from pixels. It prints the return, the CPU time of learning and the peak memory after each stretch."""

import argparse
import resource
import time
from functools import partial

import gymnasium as gym
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_pcmlp import PCMLP
from sb3_pcmlp.tasks.pixels import FromPixels, minigrid_frames

#: For each: its id, the steps, and the return to reach by then.
TASKS = {
    "pendulum": ("Pendulum-v1", 6000, -250),
    "car": ("MountainCarContinuous-v0", 8000, 85),
    "grid": ("MiniGrid-Empty-Random-6x6-v0", 5000, 0.85),
}
N_EPISODES = 5


def make_env(env_id: str, from_state: bool) -> gym.Env:
    if env_id.startswith("MiniGrid"):
        return minigrid_frames(env_id)
    return gym.make(env_id) if from_state else FromPixels(gym.make(env_id, render_mode="rgb_array"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--variant", choices=["pixels", "no-bonus", "state", "ppo"], default="pixels")
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--every", type=int, default=1000, help="the steps between evaluations")
    args = parser.parse_args()
    if (args.task, args.variant) == ("grid", "state"):
        parser.error("MiniGrid has no observation of its state as a vector.")
    th.set_num_threads(1)
    env_id, n_steps, target = TASKS[args.task]
    env, test_env = (Monitor(make_env(env_id, args.variant == "state")) for _ in range(2))
    test_env.reset(seed=args.seed + 1)
    algorithm = {"ppo": PPO, "no-bonus": partial(PCMLP, bonus_coef=0)}.get(args.variant, PCMLP)
    model = algorithm("MlpPolicy" if args.variant == "state" else "CnnPolicy", env, seed=args.seed, device="cpu")
    seconds = 0.0
    while model.num_timesteps < n_steps:
        start = time.process_time()
        model.learn(args.every, reset_num_timesteps=False)
        seconds += time.process_time() - start
        result = evaluate_policy(model, test_env, N_EPISODES)[0]
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(
            f"{model.num_timesteps} steps: {result:.2f} (target {target}), {seconds:.0f} CPU s, {megabytes:.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
