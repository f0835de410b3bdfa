"""
Manipulation with sparse rewards: success over 50 episodes, from the policy alone and with a lookahead.

An arm is a task and an agent, such as ``push/pcmlp``. The agent ``lookahead`` also looks ahead while it collects.
"""

import io
from typing import Any

import rows
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_pcmlp import PCMLP
from sb3_pcmlp.compare.agent_settings import settings_in_force

#: For each: its id and the real steps.
TASKS = {
    "push": ("gymnasium_robotics:FetchPush-v4", 20_000),
    "pick": ("gymnasium_robotics:FetchPickAndPlace-v4", 40_000),
}
LOOKAHEAD, N_EPISODES = 3, 50
AGENTS: dict[str, Any] = {"pcmlp": {}, "lookahead": {"lookahead": LOOKAHEAD}, "no-bonus": {"bonus_coef": 0}}


def success_rate(model: PCMLP, lookahead: int, env_id: str, seed: int) -> str:
    successes, saved = [], io.BytesIO()
    model.save(saved)
    saved.seek(0)
    env = make_vec_env(env_id, 10, seed=seed + 1000)

    def note(variables: dict[str, Any], _: Any) -> None:
        if variables["done"]:
            successes.append(variables["info"]["is_success"])

    evaluate_policy(PCMLP.load(saved, model.get_env(), lookahead=lookahead), env, N_EPISODES, callback=note)
    return f"{sum(successes) / N_EPISODES:.0%}"


def run(arm: str, seed: int) -> dict[str, Any]:
    task, _, agent = arm.partition("/")
    env_id, n_steps = TASKS[task]
    model = PCMLP("MultiInputPolicy", env_id, seed=seed, device="cpu", **AGENTS[agent]).learn(n_steps)
    return {
        "Steps": f"{n_steps:,}",
        "Policy": success_rate(model, 0, env_id, seed),
        "With lookahead": success_rate(model, LOOKAHEAD, env_id, seed),
        "settings": settings_in_force(model, {}),
    }


if __name__ == "__main__":
    rows.main(__doc__, "fetch", [f"{task}/{agent}" for task in TASKS for agent in AGENTS], run)
