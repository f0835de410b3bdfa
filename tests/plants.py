"""A small plant that is never reset, its controller, and an agent that has only their log."""

import functools

import gymnasium as gym
import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_pcmlp import PCMLP
from tests.envs import TINY, TINY_TRPO, logged


class Lag(gym.Env):
    """A level that follows the action with a lag, and its set point, which jumps every ``period`` steps."""

    def __init__(self, load=0.0, feedthrough=0.0, period=30):
        self.load, self.feedthrough, self.period = load, feedthrough, period
        self.observation_space, self.action_space = spaces.Box(-3, 3, (2,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.target, self.time = 0.0, 0.2, 0
        return np.float32([self.level, self.target]), {}

    def step(self, action):
        self.level += 0.2 * (float(action[0]) - self.level) + self.load + self.feedthrough * self.target
        reward, self.time = -abs(self.level - self.target), self.time + 1
        if self.time % self.period == 0:
            self.target = self.np_random.uniform(-0.4, 0.4)
        return np.float32([self.np_random.normal(self.level, 0.01), self.target]), reward, False, False, {}


class Integrating:
    """A slow PI controller. It keeps what it was called with, and what it answered."""

    def __init__(self):
        self.integral, self.calls, self.answers = 0.0, [], []

    def __call__(self, obs):
        error = obs[:, 1:] - obs[:, :1]
        self.integral = self.integral + 0.2 * error
        self.calls.append(obs.copy())
        self.answers.append(np.clip(0.5 * error + self.integral, -1, 1).astype(np.float32))
        return self.answers[-1]


def lag_reward(obs, action, next_obs):
    return -np.abs(next_obs[:, 0] - obs[:, 1])


@functools.cache
def lag_agent(period=30, **options):
    """Tests share it, so they must not change it."""
    env = Lag(period=period)
    obs, action, *_ = logged(env, 900, Integrating())
    small = {"gradient_steps": 100, "batch_size": 64, "history": 0, "planner_kwargs": TINY_TRPO | {"n_updates": 0}}
    small["planner_kwargs"] |= {"critic_arch": [8]}
    small["dynamics_kwargs"] = {"net_arch": [8], "n_waves": 0}
    settings = TINY | small | {"reward_fn": lag_reward, "policy_kwargs": {"net_arch": [16]}} | options
    agent = PCMLP.from_spaces(env.observation_space, env.action_space, **settings)
    log = pd.DataFrame(np.hstack([obs, action]), columns=["level", "target", "valve"])
    agent.add_table(log, obs=["level", "target"], action="valve")
    return agent.plan()


def predicting(agent):
    state = None

    def act(obs):
        nonlocal state
        action, state = agent.predict(obs, state, np.array([state is None]), deterministic=True)
        return action

    return act


def mean_error(controller, load=0.0, is_settled=False):
    """On other set points than the log's; if ``is_settled``, over the last third of each."""
    errors = -logged(Lag(load), 180, controller, seed=1)[2].reshape(-1, 30)
    return errors[:, 20 * is_settled :].mean()
