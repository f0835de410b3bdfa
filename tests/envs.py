"""Small envs and agents for the tests."""

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces

import sb3_pcmlp.tasks  # noqa: F401
from sb3_pcmlp import MBPO, PCMLP, PETS
from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.snapshots import snapshot_parts
from sb3_pcmlp.data import replay

TINY_TRPO = {"n_updates": 1, "n_envs": 8, "n_steps": 4, "cg_max_steps": 2}
TINY_SLOPE = TINY_TRPO | {"critic_steps": 2, "critic_arch": [8]}
TINY_SHOOTING = {"horizon": 3, "n_samples": 4}
TINY = {
    "steps_per_iteration": 20,
    "gradient_steps": 3,
    "batch_size": 16,
    "buffer_size": 1000,
    "dynamics_kwargs": {"net_arch": [8], "n_members": 2},
    "feature_map_kwargs": {"n_features": 16},
    "planner_kwargs": TINY_SLOPE,
    "seed": 0,
    "device": "cpu",
}
#: Every choice of parts that has to keep SB3's contract.
VARIANTS = {
    "trpo": {"planner": "trpo", "planner_kwargs": TINY_TRPO},
    "trpo-slope": {"planner_kwargs": TINY_SLOPE},
    "history": {"history": 2, "dynamics": "noisy"},
    "stock-trpo": {"planner_kwargs": TINY_TRPO | {"fast": False}, "feature_map": "random_net", "dynamics": "ensemble"},
    "mppi": {"planner": "mppi", "planner_kwargs": TINY_SHOOTING | {"critic_kwargs": TINY_TRPO}},
    "cem-knr": {
        "planner": "cem",
        "planner_kwargs": TINY_SHOOTING | {"terminal_value": False},
        "dynamics": "knr",
        "dynamics_kwargs": {"feature_map_kwargs": {"n_features": 16}},
    },
    "pets": {"algorithm": PETS, "planner_kwargs": TINY_SHOOTING | {"n_iterations": 1}},
}
TINY_MBPO = {
    "algorithm": MBPO,
    "gradient_steps": 1,
    "learning_starts": 10,
    "batch_size": 16,
    "buffer_size": 1000,
    "rollouts_per_step": 2,
    "model_train_freq": 10,
    "model_gradient_steps": 3,
    "policy_kwargs": {"net_arch": [8]},
    "dynamics_kwargs": {"net_arch": [8], "n_members": 3, "n_elites": 2},
    "seed": 0,
    "device": "cpu",
}


def tiny(env, policy=None, algorithm=PCMLP, **options):
    """An agent that trains in milliseconds."""
    is_dict = isinstance(getattr(env, "observation_space", None), spaces.Dict)
    settings = options if algorithm is MBPO else TINY | options
    if "train_freq" in options:
        settings.pop("steps_per_iteration", None)
    return algorithm(policy or ("MultiInputPolicy" if is_dict else "MlpPolicy"), env, **settings)


def modelling(env, **options):
    """An agent whose model fits a simple env well, and which hardly plans."""
    settings = {"steps_per_iteration": 300, "gradient_steps": 300, "batch_size": 64}
    return tiny(env, **settings | {"dynamics_kwargs": {"net_arch": [32], "n_members": 2}} | options)


def stored(agent):
    """Every step in the agent's replay buffer."""
    return replay.sample(agent.replay_buffer, Codec(agent.observation_space, agent.action_space), 10**6)


def weights(agent):
    return {
        f"{name}.{key}": value.clone()
        for name, state in agent.get_parameters().items()
        for key, value in state.items()
        if isinstance(value, th.Tensor)
    }


def snapshots(agent):
    """All that the agent's parts hold, apart from tensors and the random mark of its replay buffers."""
    taken = snapshot_parts(vars(agent))
    del taken["experience"]["lineage"]
    return taken


def same_weights(first, second):
    return first.keys() == second.keys() and all(th.equal(first[key], second[key]) for key in first)


class Counter(gym.Env):
    """The observation goes 0, 1, ... ``length``; the last step pays 1 and terminates."""

    def __init__(self, length=5, reuse_array=False):
        self.length, self.reuse_array = length, reuse_array
        self.observation_space = spaces.Box(0, 100, (1,))
        self.action_space = spaces.Box(-1, 1, (1,))
        self.count = np.zeros(1, dtype=np.float32)

    def observe(self):
        return self.count if self.reuse_array else self.count.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:] = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        done = bool(self.count[0] == self.length)
        return self.observe(), float(done), done, False, {}


class Slider(gym.Env):
    """A point that moves by a tenth of its action's share of the range, and pays for being near 0.5, for 20 steps."""

    def __init__(self, low=-1.0, high=1.0, scale=1.0, offset=0.0, reward_scale=1.0, extra=None):
        self.scale, self.offset, self.reward_scale, self.extra = scale, offset, reward_scale, extra
        self.observation_space = spaces.Box(-np.inf, np.inf, (1 if extra is None else 2,), np.float64)
        self.action_space = spaces.Box(low, high, (1,))
        self.n_steps = 0

    def observe(self):
        extra = [] if self.extra is None else [self.extra(self.n_steps)]
        return np.array([self.offset + self.scale * self.position, *extra])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.time = self.np_random.uniform(-1, 1), 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        low, high = float(self.action_space.low[0]), float(self.action_space.high[0])
        self.position += 0.1 * (2 * (float(action[0]) - low) / (high - low) - 1)
        self.time += 1
        self.n_steps += 1
        return self.observe(), -self.reward_scale * abs(self.position - 0.5), False, self.time == 20, {}


class AnySpaces(gym.Env):
    """Random observations from any space. It checks every action that it gets."""

    def __init__(self, observation_space=None, action_space=None):
        self.observation_space = spaces.Box(-1, 1, (2,)) if observation_space is None else observation_space
        self.action_space = spaces.Box(-1, 1, (1,)) if action_space is None else action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        return self.observation_space.sample(), self.np_random.random(), False, self.time == 7, {}


class Reach(gym.Env):
    """A goal env: a point on a line earns 1 within 0.2 of the goal."""

    def __init__(self):
        line = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        self.observation_space = spaces.Dict(observation=line, achieved_goal=line, desired_goal=line)
        self.action_space = spaces.Box(-1, 1, (1,))

    def observe(self):
        return {"observation": self.position.copy(), "achieved_goal": self.position.copy(), "desired_goal": self.goal}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (np.abs(achieved_goal - desired_goal)[..., 0] < 0.2).astype(np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 1))
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.position = np.clip(self.position + 0.2 * action, -1, 1)
        self.time += 1
        reward = float(self.compute_reward(self.position, self.goal, {}))
        return self.observe(), reward, False, self.time == 20, {"success": reward > 0}


def distance_to_half(obs, action, next_obs):
    return -np.abs(next_obs[:, 0] - 0.5)


def logged(env, n_steps, act=None, seed=0):
    """The arguments of ``add_transitions``, from random actions or from a controller that takes a batch."""
    env.action_space.seed(seed)
    obs, steps = env.reset(seed=seed)[0], []
    for _ in range(n_steps):
        action = env.action_space.sample() if act is None else act(obs[None])[0]
        next_obs, reward, terminated, truncated, _ = env.step(action)
        steps.append((obs, action, reward, next_obs, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    return [np.array(column) for column in zip(*steps, strict=True)]


def kinds(agent):
    return {finding.kind for finding in agent.diagnose().findings}


def posed(agent, recent_share=0.0):
    """The ``task`` and the ``exploration`` as the planner would get them now."""
    jobs, job = [], agent._problems.pose(recent_share, 0.0, 1.0, has_bonus=True)
    agent._extensions.around("plan", job._replace(n_updates=0), lambda job: jobs.append(job) or {})
    return jobs[0]


def ignored(agent):
    """The names of the columns that the agent says it ignores."""
    notes = [note for note in agent.diagnose().notes if "ignored" in note]
    return [name for note in notes for name in note.rstrip(".").rpartition(": ")[2].split(", ")]
