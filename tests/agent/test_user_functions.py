"""A faulty function of the user's costs no real step, and a call that it stops leaves nothing behind."""

import copy

import numpy as np
import pytest
from gymnasium import spaces

from sb3_pcmlp.data import replay
from tests.envs import TINY_MBPO, VARIANTS, AnySpaces, Slider, logged, same_weights, snapshots, stored, tiny, weights


def by_column(obs, action, next_obs):
    return next_obs > 0


FAULTS = {
    "reward_fn": {"reward_fn": by_column},
    "termination_fn": {"termination_fn": by_column},
    "constraint_fn": {"constraint_fn": by_column},
    "dynamics_fn": VARIANTS["pets"] | {"dynamics_fn": lambda obs, action: obs[0]},
}


def contents(agent):
    return copy.deepcopy((snapshots(agent), stored(agent)))


@pytest.mark.parametrize(
    "options", [*FAULTS.values(), TINY_MBPO | FAULTS["reward_fn"], TINY_MBPO | FAULTS["termination_fn"]]
)
def test_learn_spends_no_step(options):
    env = Slider()
    with pytest.raises(ValueError, match="_fn` must return"):
        tiny(env, **options).learn(20)
    assert env.n_steps == 0


@pytest.mark.parametrize("name", FAULTS)
def test_nothing_is_proposed_or_stored(name, tmp_path):
    tiny(Slider(), learning_starts=99).learn(5).save_replay_buffer(tmp_path / "buffer")
    agent = tiny(Slider(), **FAULTS[name])
    before, weights_before = contents(agent), weights(agent)
    for call in (
        lambda: agent.explore(np.zeros(1)),
        lambda: agent.add_transitions(*logged(Slider(), 1), rig="a"),
        lambda: agent.load_replay_buffer(tmp_path / "buffer"),
    ):
        with pytest.raises(ValueError, match=f"`{name}` must return"):
            call()
    np.testing.assert_equal(contents(agent), before)
    assert same_weights(weights(agent), weights_before)


@pytest.mark.parametrize("name", ["reward_fn", "constraint_fn"])
def test_a_function_that_fails_on_one_late_step_leaves_nothing_behind(name, monkeypatch, tmp_path):
    def picky(obs, action, next_obs):
        if (obs == log[0][-1]).any():
            raise KeyError("no such place")
        return obs[:, 0]

    monkeypatch.setattr(replay, "_CHUNK_VALUES", 24)
    log, other, agent = logged(Slider(), 100), tiny(Slider()), tiny(Slider(), **{name: picky})
    other.add_transitions(*log)
    other.save_replay_buffer(tmp_path / "buffer")
    before, weights_before = contents(agent), weights(agent)
    for call in (lambda: agent.add_transitions(*log), lambda: agent.load_replay_buffer(tmp_path / "buffer")):
        with pytest.raises(KeyError, match="no such place"):
            call()
    np.testing.assert_equal(contents(agent), before)
    assert same_weights(weights(agent), weights_before)


@pytest.mark.parametrize("width", [1, 13, 14])
def test_a_row_is_never_taken_for_a_column(width):
    agent = tiny(AnySpaces(spaces.Box(-1, 1, (width,))), reward_fn=lambda obs, action, next_obs: obs[0])
    with pytest.raises(ValueError, match="one number for each row"):
        agent.explore(np.zeros((width, width)))


def test_a_function_is_tried_once_on_real_readings_and_a_controller_not_at_all():
    def limit(obs, action, next_obs):
        tried.append(obs)
        return obs[:, 0] > 9

    def controller(obs):
        asked.append(obs)
        return np.zeros((len(obs), 1))

    tried, asked = [], []
    agent = tiny(Slider(), constraint_fn=limit, fallback_policy=controller)
    for _ in range(3):
        agent.explore(np.array([0.25]))
    assert [len(obs) for obs in tried[1:]] == [1] * 3 and (tried[0] == 0.25).all() and len(asked) == 3
