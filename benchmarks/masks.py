"""PCMLP against MaskablePPO on envs with illegal actions. An arm is a task and an agent, such as ``invalid/pcmlp``."""

from typing import Any

import rows
from sb3_contrib import MaskablePPO
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_pcmlp import PCMLP
from sb3_pcmlp.tasks.board import TicTacToe

#: For each: how to make it, MaskablePPO's steps, and the episodes of an evaluation.
TASKS = {
    "invalid": (lambda: InvalidActionEnvDiscrete(dim=20, n_invalid_actions=10), 10_240, 10),
    "tictactoe": (TicTacToe, 51_200, 1000),
}
#: For each: its class, and its share of those steps.
AGENTS: dict[str, Any] = {"pcmlp": (PCMLP, 0.2), "maskable-ppo": (MaskablePPO, 1.0)}


def run(arm: str, seed: int) -> dict[str, Any]:
    task, _, agent = arm.partition("/")
    (make_env, n_steps, n_episodes), (algorithm, share) = TASKS[task], AGENTS[agent]
    model = algorithm("MlpPolicy", make_env(), seed=seed, device="cpu").learn(round(share * n_steps))
    test_env = Monitor(make_env())
    test_env.reset(seed=seed + 1000)
    return {"Steps": f"{model.num_timesteps:,}", "Return": f"{evaluate_policy(model, test_env, n_episodes)[0]:.3g}"}


if __name__ == "__main__":
    rows.main(__doc__, "masks", [f"{task}/{agent}" for task in TASKS for agent in AGENTS], run)
