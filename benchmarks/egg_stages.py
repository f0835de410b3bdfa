"""
Where Hand Egg fails: one greedy planner that is told the distance to the goal, in the true simulator and in our model.

The model is fitted on the steps that the planner tried in the simulator, and is tested on other episodes.
"""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
import rows
from egg import ENV_ID, summary

from sb3_pcmlp import PCMLP

#: Each step of the planner costs 120 of the simulator, so the episodes are few, and half as long as the env's own.
EPISODES, EPISODE_STEPS = 10, 50
#: The planner tries this many actions around its last one, and holds each for some steps.
N_TRIED, NOISE, HORIZON = 40, 0.3, 3
#: The env's dense reward weighs a metre as ten radians.
RADIANS_PER_METRE = 10
#: For the model's fit. The agent multiplies it by ten, since all the steps arrive at once.
GRADIENT_STEPS = 1500

Observation = dict[str, np.ndarray]
#: From the env, its observation and a batch of actions, to where the egg is after holding each.
Foresight = Callable[[Any, Observation, np.ndarray], np.ndarray]


def follow_plans(foresee: Foresight | None, first_episode: int) -> dict[str, Any]:
    """The ends of the planner's episodes or, with no foresight, of a still hand's."""
    env, ends, random = gym.make(ENV_ID).unwrapped, [], np.random.default_rng(first_episode)
    for episode in range(EPISODES):
        obs, action = env.reset(seed=first_episode + episode)[0], np.zeros(env.action_space.shape)
        for _ in range(EPISODE_STEPS):
            if foresee:
                # Small changes settle the egg, and large ones move it. The first candidate repeats the last action.
                sizes = np.linspace(0, NOISE, N_TRIED)[:, None]
                tried = (action + sizes * random.normal(size=(N_TRIED, len(action)))).clip(-1, 1)
                metres, radians = env._goal_distance(foresee(env, obs, tried), batch([obs] * N_TRIED)["desired_goal"])
                action = tried[np.argmin(RADIANS_PER_METRE * metres + radians)]
            obs, *_, info = env.step(action)
        ends.append([info["is_success"], *env._goal_distance(obs["achieved_goal"], obs["desired_goal"])])
    return summary(ends)


def batch(observations: Any) -> Observation:
    return {key: np.array([obs[key] for obs in observations]) for key in observations[0]}


@functools.cache
def in_the_simulator(first_episode: int) -> tuple[dict[str, Any], list[tuple[Any, ...]]]:
    """The planner's result, and every step that it tried."""
    steps = []

    def foresee(env: Any, start: Observation, actions: np.ndarray) -> np.ndarray:
        state = np.empty(mujoco.mj_stateSize(env.model, mujoco.mjtState.mjSTATE_INTEGRATION))
        mujoco.mj_getState(env.model, env.data, state, mujoco.mjtState.mjSTATE_INTEGRATION)
        eggs = []
        for action in actions:
            obs = start
            for time in range(1, HORIZON + 1):
                next_obs, reward, *_ = env.step(action)
                steps.append((obs, action, reward, next_obs, time == HORIZON))
                obs = next_obs
            eggs.append(obs["achieved_goal"])
            mujoco.mj_setState(env.model, env.data, state, mujoco.mjtState.mjSTATE_INTEGRATION)
        return np.array(eggs)

    return follow_plans(foresee, first_episode), steps


def model_foresight(steps: list[tuple[Any, ...]], seed: int) -> Foresight:
    env, (obs, action, reward, next_obs, truncated) = gym.make(ENV_ID), zip(*steps, strict=True)
    settings = {"history": 0, "gradient_steps": GRADIENT_STEPS, "planner_kwargs": {"n_updates": 0}}
    model = PCMLP.from_spaces(env.observation_space, env.action_space, seed=seed, device="cpu", **settings)
    terminated = np.zeros(len(steps), dtype=bool)
    model.add_transitions(
        batch(obs), np.array(action), np.array(reward), batch(next_obs), terminated, np.array(truncated)
    )
    model.update()

    def foresee(_: Any, start: Observation, actions: np.ndarray) -> np.ndarray:
        obs = batch([start] * len(actions))
        for _ in range(HORIZON):
            obs = model.imagine(obs, actions)[0]
        return obs["achieved_goal"]

    return foresee


def run(arm: str, seed: int) -> dict[str, Any]:
    if arm == "still":
        return follow_plans(None, 1000 * seed)
    result, steps = in_the_simulator(1000 * seed)
    return result if arm == "true-simulator" else follow_plans(model_foresight(steps, seed), 1000 * seed + EPISODES)


if __name__ == "__main__":
    rows.main(__doc__, "egg-stages", ["still", "true-simulator", "our-model"], run)
