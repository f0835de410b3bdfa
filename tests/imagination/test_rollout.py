import numpy as np
import pytest
import torch as th

from sb3_pcmlp.diagnosis.forecast import return_gap
from sb3_pcmlp.imagination.rollout import after_first, episode_rewards, outcomes, rollout
from sb3_pcmlp.interfaces import Simulator
from tests.envs import Counter, modelling, stored


class Doubling(Simulator):
    def advance(self, state, action):
        return 2 * state + action, state[:, 0]

    def outcome(self, state, action, next_state):
        return next_state[:, 0] - state[:, 0], next_state[:, 0] > 3


def test_a_rollout_is_the_recurrence_and_keeps_what_it_is_given():
    path = rollout(Doubling().advance, lambda time, state: (0 * state + time, -state), th.tensor([[1.0], [0.0]]), 3)
    assert path.states[..., 0].T.tolist() == [[1, 2, 5, 12], [0, 0, 1, 4]]
    assert th.equal(path.choices[0], -path.states[:-1]) and th.equal(path.effects[0], path.states[:-1, :, 0])
    rewards, ends = outcomes(Doubling(), path)
    assert rewards.T.tolist() == [[1, 3, 7], [0, 1, 3]]
    assert after_first(ends).T.tolist() == [[False, False, True, True], [False, False, False, True]]


def test_whole_episodes_are_paid_until_they_end_and_imagined_no_further():
    class Climbing(Doubling):
        def advance(self, state, action):
            return state + action, state[:, 0]

    calls = []

    def act(time, state):
        calls.append(time)
        return (th.ones_like(state),)

    rewards = episode_rewards(Climbing(), act, th.tensor([[0.0], [-46.0], [-120.0]]), 1000)
    assert rewards.shape == (1000, 3) and rewards.sum(dim=0).tolist() == [4, 50, 124] and calls == [*range(150)]


def test_replayed_returns_stop_with_the_real_episode():
    agent = modelling(Counter(), gradient_steps=150).learn(100)
    # Of the stretches from steps 0, 3, 6, 9 and 12 of 14, the last is cut before its reward.
    metrics = return_gap(agent.world_model, stored(agent).take(np.arange(14)), n_envs=1)
    assert metrics == pytest.approx({"model/real_return": 0.8, "model/imagined_return": 0.8}, abs=0.02)
