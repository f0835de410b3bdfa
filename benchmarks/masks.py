"""PCMLP against MaskablePPO on envs with illegal actions. It prints the masked return after each stretch of steps."""

import argparse
import time

import torch as th
from sb3_contrib import MaskablePPO
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_pcmlp import PCMLP
from sb3_pcmlp.tasks.board import TicTacToe

#: For each: how to make it, MaskablePPO's steps, and the episodes of an evaluation. PCMLP gets a fifth of the steps.
TASKS = {
    "invalid": (lambda: InvalidActionEnvDiscrete(dim=20, n_invalid_actions=10), 10_240, 10),
    "tictactoe": (TicTacToe, 51_200, 1000),
}
N_EVALUATIONS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("algorithm", choices=["pcmlp", "maskable-ppo"])
    parser.add_argument("--seed", type=int, default=100)
    args = parser.parse_args()
    th.set_num_threads(1)
    make_env, n_steps, n_episodes = TASKS[args.task]
    algorithm, n_steps = (PCMLP, n_steps // 5) if args.algorithm == "pcmlp" else (MaskablePPO, n_steps)
    model, test_env = algorithm("MlpPolicy", make_env(), seed=args.seed, device="cpu"), Monitor(make_env())
    test_env.reset(seed=args.seed + 1)
    for _ in range(N_EVALUATIONS):
        model.learn(n_steps // N_EVALUATIONS, reset_num_timesteps=False)
        mean, std = evaluate_policy(model, test_env, n_episodes)
        error, seconds = std / n_episodes**0.5, time.process_time()
        print(f"{model.num_timesteps} steps: {mean:.2f} ± {error:.2f}, {seconds:.0f} CPU s", flush=True)


if __name__ == "__main__":
    main()
