"""
Real steps that are recorded once, from fixed seeds, so that world models can be compared on the same data.

Run ``python benchmarks/frozen_steps.py [NAME ...]`` to record sets ahead of time. They are cached in ``cache/``.
The agent that takes them has the model of 0.2.0 and today's planner, so compare only figures from the same cache.
"""

import pickle
import sys
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch as th

from sb3_pcmlp import PCMLP
from sb3_pcmlp.tasks.tanks import TankController

CACHE = Path(__file__).parent / "cache"
#: A branch follows its action for this many steps, so that an action which acts late shows too.
BRANCH_STEPS = 5
N_BRANCHES = 200
#: On the actions' scale of [-1, 1]: about the noise that planners try.
BRANCH_NOISE = 0.4


class Recipe(NamedTuple):
    env_id: str
    n_steps: int
    #: The newest steps, which are predicted before they are fitted.
    n_tested: int
    #: Whether the steps are a PI controller's log, which is fitted all at once. Otherwise a learning agent takes them.
    is_log: bool = False


RECIPES = {
    "Hopper": Recipe("Hopper-v5", 8000, 2000),
    "Walker2d": Recipe("Walker2d-v5", 8000, 2000),
    "Ant": Recipe("Ant-v5", 8000, 2000),
    "reacher-hard": Recipe("sb3_pcmlp.tasks.dmc:dmc/reacher-hard-v0", 8000, 2000),
    "FetchPush": Recipe("gymnasium_robotics:FetchPush-v4", 8000, 2000),
    "HandEgg": Recipe("pcmlp/HandEgg-v0", 8000, 2000),
    "House": Recipe("pcmlp/House-v0", 2000, 500),
    "FourTanks": Recipe("pcmlp/FourTanks-v0", 4000, 1000, is_log=True),
    "Kiln": Recipe("pcmlp/Kiln-v0", 3000, 1000),
    "Queues": Recipe("pcmlp/Queues-v0", 3000, 1000),
    "Store": Recipe("pcmlp/Store-v0", 3000, 1000),
}


class Branch(NamedTuple):
    """What the simulator does if one recorded action is replaced, and the next ones are not."""

    row: int
    action: np.ndarray
    observations: list[Any]


class FrozenSteps(NamedTuple):
    observation_space: gym.Space
    action_space: gym.Space
    #: For each step, the arguments of ``add_transitions``.
    steps: list[tuple]
    branches: list[Branch]


class Recorder(gym.Wrapper):
    """Seeds each episode with the number of its first step, so that any episode can be played again."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.steps: list[tuple] = []

    def reset(self, **_: Any) -> Any:
        self.obs, info = self.env.reset(seed=len(self.steps))
        return self.obs, info

    def step(self, action: np.ndarray) -> Any:
        next_obs, reward, terminated, truncated, info = self.env.step(action)
        self.steps.append((self.obs, action, reward, next_obs, terminated, truncated))
        self.obs = next_obs
        return next_obs, reward, terminated, truncated, info


def load(name: str) -> FrozenSteps:
    path = CACHE / f"{name}.pkl"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        fields = record(RECIPES[name])
        path.write_bytes(pickle.dumps(fields))
    *fields, branches = pickle.loads(path.read_bytes())
    return FrozenSteps(*fields, [Branch(*branch) for branch in branches])


def record(recipe: Recipe) -> tuple:
    env = Recorder(gym.make(recipe.env_id))
    if recipe.is_log:
        controller, obs = TankController(), env.reset()[0]
        for _ in range(recipe.n_steps):
            obs = env.step(controller(obs))[0]
    else:
        policy = "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"
        with warnings.catch_warnings(action="ignore"):
            PCMLP(policy, env, dynamics="noisy", seed=0, device="cpu").learn(recipe.n_steps)
    return env.observation_space, env.action_space, env.steps, branches_of(env.env, env.steps, recipe.n_tested)


def other_action(space: Any, taken: Any, random: np.random.Generator) -> Any:
    if isinstance(space, gym.spaces.Discrete):
        return (taken + random.integers(1, space.n)) % space.n
    offset = BRANCH_NOISE * (space.high - space.low) / 2 * random.normal(size=space.shape)
    offset = np.where((taken + offset < space.low) | (taken + offset > space.high), -offset, offset)
    return np.clip(taken + offset, space.low, space.high).astype(taken.dtype)


def branches_of(env: gym.Env, steps: list[tuple], n_tested: int) -> list[tuple]:
    """Playing an episode again from its seed gives the same state and the same noise, whatever the simulator."""
    random = np.random.default_rng(0)
    ends = np.array([terminated or truncated for *_, terminated, truncated in steps])
    rows = range(len(steps) - n_tested, len(steps) - BRANCH_STEPS)
    branches = []
    for row in random.choice([row for row in rows if not ends[row : row + BRANCH_STEPS].any()], N_BRANCHES, False):
        first = np.flatnonzero(np.append(True, ends[:row]))[-1]
        env.reset(seed=int(first))
        for step in steps[first:row]:
            env.step(step[1])
        other = other_action(env.action_space, steps[row][1], random)
        actions = [other, *(step[1] for step in steps[row + 1 : row + BRANCH_STEPS])]
        branches.append((int(row), other, [env.step(action)[0] for action in actions]))
    return branches


if __name__ == "__main__":
    th.set_num_threads(1)
    for name in sys.argv[1:] or RECIPES:
        print(name, len(load(name).steps), "steps", flush=True)
