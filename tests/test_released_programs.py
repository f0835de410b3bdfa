"""Parts of a user's own keep working. Adapt the classes here only by a step that the changelog gives."""

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from sb3_pcmlp import PCMLP
from sb3_pcmlp.imagination.episodes import Episodes, Problem
from sb3_pcmlp.interfaces import Dynamics, FeatureMap, FitData
from sb3_pcmlp.planners import Planner, TrpoPlanner
from sb3_pcmlp.planners.base import PlannerContext
from tests.envs import TINY_TRPO, Slider


class Linear(Dynamics):
    def __init__(self, state_size, action_size, reg=1e-3):
        super().__init__()
        self.reg = reg
        self.register_buffer("matrix", th.zeros(state_size + action_size, state_size))

    def forward(self, state, action):
        return th.cat([state, action], dim=1) @ self.matrix

    def fit(self, data: FitData, gradient_steps, batch_size, learning_rate):
        state, action, change = data.state, data.action, data.change
        inputs = th.cat([state, action], dim=1)
        self.matrix.copy_(th.linalg.solve(inputs.T @ inputs + self.reg * th.eye(inputs.shape[1]), inputs.T @ change))
        return {"dynamics_loss": 0.0}


class Bumps(FeatureMap):
    def __init__(self, input_size, n_features=8):
        super().__init__()
        self.n_features = n_features
        self.register_buffer("centres", th.randn(n_features, input_size))

    def forward(self, inputs):
        return nn.functional.normalize((-th.cdist(inputs, self.centres)).exp(), dim=1)


class GreedyPolicy(BasePolicy):
    def __init__(self, context, n_choices):
        super().__init__(context.front.codec.obs.space, context.front.codec.action.space)
        self.front, self.simulators = context.front, (context.task_simulator, context.exploration_simulator)
        self.register_buffer("choices", th.linspace(-1, 1, n_choices)[:, None])
        self.optimizer = th.optim.SGD([th.zeros(1)])

    def best(self, state, explores):
        steps = [self.simulators[explores].step(state, choice.expand(len(state), 1)) for choice in self.choices]
        return self.choices[th.stack([reward for _, reward, _, _ in steps]).argmax(dim=0)]

    def _predict(self, observation, deterministic=False):
        raise NotImplementedError

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        states, batched = self.front.observe(observation)
        actions = self.best(states, explores=False).numpy()
        return self.front.env_action(actions if batched else actions[0], batched), None


class Greedy(Planner):
    def __init__(self, context: PlannerContext, n_choices=3):
        super().__init__()
        self.policy = GreedyPolicy(context, n_choices)

    def update(self, task: Problem, exploration):
        starts = task.starts
        episodes = Episodes(8, 5)
        episodes.begin(task)
        reward = episodes.step(self.policy.best(episodes.state, explores=False)).reward
        return {"greedy/reward": float(reward.mean()), "greedy/starts": len(starts)}

    def plan_task(self, task, n_updates, *, is_new):
        return {}

    def explore(self, state, memory, episode_start):
        return self.policy.best(state, explores=True) + th.randn(len(state), 1), None


@pytest.mark.slow
def test_a_users_own_planner_dynamics_and_features_learn_save_and_resume(tmp_path):
    parts = {"dynamics": Linear, "feature_map": Bumps, "planner": Greedy, "planner_kwargs": {"n_choices": 5}}
    agent = PCMLP("MlpPolicy", Slider(), steps_per_iteration=100, gradient_steps=100, seed=0, device="cpu", **parts)
    obs = np.array([[-0.3], [0.9]])
    assert np.sign(agent.predict(obs)[0]).ravel().tolist() != [1, -1]
    agent.learn(200, log_interval=None).save(tmp_path / "agent")
    assert agent.logger.name_to_value["greedy/reward"] < 0
    for model in (agent, PCMLP.load(tmp_path / "agent", Slider(), device="cpu")):
        assert np.sign(model.predict(obs)[0]).ravel().tolist() == [1, -1]
        np.testing.assert_allclose(model.imagine(obs, np.ones((2, 1)))[0], obs + 0.1, atol=1e-3)
    with pytest.warns(UserWarning, match="load_replay_buffer"):
        assert model.learn(10, reset_num_timesteps=False).plan().num_timesteps == 210


def test_a_subclass_of_the_trpo_planner():
    class Counting(TrpoPlanner):
        def update(self, task, exploration):
            return super().update(task, exploration) | {"mine/updates": self.n_updates}

    agent = PCMLP("MlpPolicy", Slider(), planner=Counting, planner_kwargs=TINY_TRPO, gradient_steps=2, device="cpu")
    assert {"mine/updates", "explore/std"} <= agent.learn(20, log_interval=None).logger.name_to_value.keys()
