"""
Hand Egg: on the defaults, in the paper's way, and as PDDM learns it (Nagabandi et al., 2019), beside no learning.

PDDM is told how near the egg is to its goal, ends an episode when the egg drops, and collects with a planner and smooth
noise. The ``position`` arms leave the egg's angle out of that reward. Every agent is tested on the env as it is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import rows
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise

import sb3_pcmlp.tasks  # noqa: F401
from sb3_pcmlp import PCMLP
from sb3_pcmlp.compare.agent_settings import settings_in_force
from sb3_pcmlp.presets import load_preset

ENV_ID = "pcmlp/HandEgg-v0"
EPISODES = 50
STEPS, POSITION_STEPS = 100_000, 20_000
#: The env's tolerances.
METRES, RADIANS = 0.01, 0.1
#: An egg below this height has left the hand.
DROP_HEIGHT = 0.1
Observation = dict[str, np.ndarray]


def gaps(obs: Observation) -> tuple[np.ndarray, np.ndarray]:
    """The metres and the radians between the egg and its goal."""
    (place, turn), (goal, goal_turn) = (np.split(obs[key], [3], axis=-1) for key in ("achieved_goal", "desired_goal"))
    cosine = (
        np.abs((turn * goal_turn).sum(axis=-1)) / np.linalg.norm(turn, axis=-1) / np.linalg.norm(goal_turn, axis=-1)
    )
    return np.linalg.norm(place - goal, axis=-1), 2 * np.arccos(cosine.clip(max=1))


def nearness(angle_weight: float, _obs: Any, _action: Any, next_obs: Observation) -> np.ndarray:
    """From 0 to 1, so that a drop loses the rest of the episode."""
    metres, radians = gaps(next_obs)
    return 3 / (3 + metres / METRES + angle_weight * radians / RADIANS)


def has_dropped(_obs: Any, _action: Any, next_obs: Observation) -> np.ndarray:
    return next_obs["achieved_goal"][..., 2] < DROP_HEIGHT


class Guided(gym.Wrapper):
    """Pays a dense reward, and ends at a drop."""

    def __init__(self, env: gym.Env, reward_fn: Callable[..., np.ndarray]) -> None:
        super().__init__(env)
        self.reward_fn = reward_fn

    def step(self, action: np.ndarray) -> Any:
        obs, _, _, truncated, info = self.env.step(action)
        return obs, float(self.reward_fn(None, action, obs)), bool(has_dropped(None, action, obs)), truncated, info


def guided(angle_weight: float, **settings: Any) -> dict[str, Any]:
    reward_fn = partial(nearness, angle_weight)
    known = {"env": Guided(gym.make(ENV_ID), reward_fn), "reward_fn": reward_fn, "termination_fn": has_dropped}
    return known | {"gamma": 0.95, "history": 0} | settings


def looking_ahead(angle_weight: float) -> dict[str, Any]:
    noise = OrnsteinUhlenbeckActionNoise(np.zeros(20), np.full(20, 0.1), theta=0.2, dt=1)
    return guided(angle_weight, lookahead=4, action_noise=noise, planner_kwargs={"min_std": 0.15})


def shooting(angle_weight: float) -> dict[str, Any]:
    options = {"horizon": 5, "n_samples": 200, "noise_std": 0.3, "terminal_value": False, "follow_routes": False}
    return guided(angle_weight, planner="mppi", planner_kwargs=options, bonus_coef=0)


AGENTS: dict[str, Callable[[], dict[str, Any]]] = {
    "pcmlp": dict,
    "table6": lambda: load_preset("table6", ENV_ID).hyperparams,
    "position/lookahead": partial(looking_ahead, 0.0),
    "position/mppi": partial(shooting, 0.0),
    "pose/lookahead": partial(looking_ahead, 1.0),
    "pose/mppi": partial(shooting, 1.0),
}


def summary(metres: np.ndarray, radians: np.ndarray) -> dict[str, Any]:
    """:param metres: From the goal, by step and episode"""
    is_success = (metres < METRES) & (radians < RADIANS)
    return {
        "Success at some step": f"{is_success.any(axis=0).mean():.0%}",
        "At the last": f"{is_success[-1].mean():.0%}",
        "Within 1 cm at some step": f"{(metres < METRES).any(axis=0).mean():.0%}",
        "Last distance, cm": f"{100 * np.median(metres[-1]):.1f}",
        "Last angle, rad": f"{np.median(radians[-1]):.2f}",
    }


def evaluate(predict: Callable[[Any, Any], tuple[np.ndarray, Any]], seed: int) -> dict[str, Any]:
    """Every agent meets the same episodes. ``predict`` takes and returns a state, as SB3's does."""
    envs, path = make_vec_env(ENV_ID, EPISODES, seed=1000 * seed), []
    obs, state = envs.reset(), None
    for _ in range(gym.spec(ENV_ID).max_episode_steps):
        action, state = predict(obs, state)
        obs, _, dones, infos = envs.step(action)
        # All episodes end together, and `obs` then is of the next ones.
        last = [info["terminal_observation"] for info in infos] if dones.all() else []
        path.append(np.transpose([gaps(each) for each in last]) if last else gaps(obs))
    return summary(*np.swapaxes(path, 0, 1))


def build(arm: str, seed: int) -> PCMLP:
    return PCMLP(**{"policy": "MultiInputPolicy", "env": ENV_ID, "seed": seed} | AGENTS[arm]())


def run(arm: str, seed: int) -> dict[str, Any]:
    if arm not in AGENTS:
        draw = partial(np.random.default_rng(seed).uniform, -1, 1, (EPISODES, 20))
        return evaluate(lambda *_: (draw() * (arm == "random"), None), seed)
    model = build(arm, seed).learn(POSITION_STEPS if arm.startswith("position") else STEPS)
    row = evaluate(partial(model.predict, deterministic=True), seed)
    return row | {"Steps": f"{model.num_timesteps:,}", "settings": settings_in_force(model, {})}


if __name__ == "__main__":
    rows.main(__doc__, "hand-egg", [*AGENTS, "random", "still"], run)
