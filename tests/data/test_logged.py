"""Steps that the agent did not take itself."""

import tracemalloc

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env

from sb3_pcmlp.data import replay
from tests.envs import AnySpaces, Counter, Slider, stored, tiny


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": np.zeros((3, 1))}, r"shape \(B,\)"),
        ({"next_obs": np.zeros((2, 2))}, "same number"),
        ({"obs": np.zeros((3, 5))}, "shape"),
        ({"action": np.array([[0], [np.nan], [0]])}, "`action` is NaN or infinite in row 1"),
        ({"action": np.array([[1.0], [-1], [10]])}, "row 2, column 0 of the action is 10, outside .* -1 to 1"),
        ({"obs": np.array([[0, 0], [0, 1e39], [0, 0]])}, r"row 1, the reading 1e\+39 does not fit in float32"),
        ({"rig": ["a", "b"]}, "one for each of the 3 steps"),
        ({"rig": [0, np.nan, 1]}, "`rig` is blank"),
        ({"terminated": np.full(3, 0.5)}, "True and False"),
    ],
)
def test_bad_logged_data_is_refused_whole(change, message):
    agent, zeros = tiny(AnySpaces()), np.zeros(3)
    good = {"obs": np.zeros((3, 2)), "action": np.zeros((3, 1)), "reward": zeros, "next_obs": np.ones((3, 2))}
    with pytest.raises(ValueError, match=message):
        agent.add_transitions(**good | {"terminated": zeros, "truncated": zeros} | change)
    assert stored(agent).size == 0 and agent.cover.reservoir.is_empty


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(replay, "_CHUNK_VALUES", 24)


def test_a_fault_in_a_late_chunk_is_named_by_its_own_row_and_nothing_is_stored(small_chunks):
    agent, zeros = tiny(AnySpaces(spaces.Discrete(3), spaces.Discrete(2))), np.zeros(30)
    for value, message in ((3, "row 21, column 0 of the observation is 3"), (0.5, "row 21")):
        with pytest.raises(ValueError, match=message):
            agent.add_transitions(zeros, zeros, zeros, np.where(np.arange(30) == 21, value, 0), zeros, zeros)
    assert stored(agent).size == 0 and agent.cover.reservoir.is_empty


@pytest.mark.parametrize("n_envs", [1, 5])
def test_chunks_count_every_step_once_and_keep_the_episodes(n_envs, small_chunks, tmp_path):
    obs, zeros = (np.arange(100.0) % 5)[:, None], np.zeros(100)
    agent, heir = (tiny(make_vec_env(Counter, n_envs)) for _ in range(2))
    agent.add_transitions(obs, np.full((100, 1), 1.0001), zeros, obs + 1, obs[:, 0] == 4, zeros)
    agent.save_replay_buffer(tmp_path / "buffer")
    heir.load_replay_buffer(tmp_path / "buffer")
    assert agent.cover.reservoir.read_episode_starts().tolist() == [[0]] * 20
    for model in (agent, heir):
        steps, cover = stored(model), model.cover
        assert (steps.size, steps.terminated.sum()) == (100, 20) and cover.scaler.scale.item() > 1
        features = cover.embed(cover.scaler(steps.obs), th.as_tensor(steps.action)).double()
        th.testing.assert_close(cover.gram, features.T @ features, atol=1e-4, rtol=1e-4)


def test_the_memory_that_a_log_takes_does_not_grow_with_its_flat_size(monkeypatch):
    monkeypatch.setattr(replay, "_CHUNK_VALUES", 2**15)
    agent, zeros = tiny(AnySpaces(spaces.Discrete(500)), buffer_size=4000), np.zeros(4000)
    obs = np.arange(4000) % 500
    tracemalloc.start()
    agent.add_transitions(obs, zeros[:, None], zeros, obs, zeros, zeros)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    # One flat copy of the observations alone would take 16 MB.
    assert stored(agent).size == 4000 and peak < 8e6


def test_a_foreign_buffer_that_hides_time_limits_gets_a_warning_and_unscaled_actions_are_refused(either, tmp_path):
    sac = SAC("MlpPolicy", Slider(), buffer_size=50, replay_buffer_kwargs={"handle_timeout_termination": False})
    sac.learn(30).save_replay_buffer(tmp_path / "buffer")
    with pytest.warns(UserWarning, match="handle_timeout_termination"):
        tiny(Slider(), **either).load_replay_buffer(tmp_path / "buffer")
    sac.replay_buffer.handle_timeout_termination, sac.replay_buffer.actions[7] = True, 10
    sac.save_replay_buffer(tmp_path / "buffer")
    with pytest.raises(ValueError, match=r"scaled to .-1, 1..*step 7"):
        tiny(Slider(), **either).load_replay_buffer(tmp_path / "buffer")


@pytest.mark.parametrize(
    "space", [spaces.Box(0, 1, (100,)), spaces.Dict(a=spaces.Box(0, 1, (100,)), b=spaces.Discrete(3))]
)
def test_a_saved_buffer_is_as_large_as_its_steps_and_sac_goes_on_with_it(space, either, tmp_path):
    agent = tiny(AnySpaces(space), **either | {"buffer_size": 100_000, "learning_starts": 999}).learn(30)
    agent.save_replay_buffer(tmp_path / "buffer")
    assert (tmp_path / "buffer.pkl").stat().st_size < 40_000
    assert b"sb3_pcmlp" not in (tmp_path / "buffer.pkl").read_bytes()
    policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"
    sac = SAC(policy, AnySpaces(space), buffer_size=1, learning_starts=0, policy_kwargs={"net_arch": [8]})
    sac.load_replay_buffer(tmp_path / "buffer")
    np.testing.assert_equal(sac.replay_buffer.observations, agent.replay_buffer.observations)
    assert sac.learn(3).replay_buffer.size() == 33


@pytest.mark.parametrize("n_envs", [1, 2])
def test_a_buffer_with_an_overflowed_reading_opens_without_that_step(n_envs, either, tmp_path):
    agent, heir = (tiny(make_vec_env(Counter, n), **either | {"learning_starts": 99}) for n in (n_envs, 1))
    agent.learn(10).replay_buffer.next_observations[2, 0] = np.inf
    agent.save_replay_buffer(tmp_path / "buffer")
    with pytest.warns(UserWarning, match="1 step.s. of this buffer"):
        heir.load_replay_buffer(tmp_path / "buffer")
    assert sorted(stored(heir).obs[:, 0]) == [0, 0, 1, 1, 2, 3, 3, 4, 4]
    assert not hasattr(heir, "cover") or heir.cover.reservoir.read()[1].sum() == 9


def test_a_loaded_buffer_gets_the_agents_device(either, tmp_path):
    agent = tiny(Slider(), **either).learn(5)
    agent.save_replay_buffer(tmp_path / "buffer")
    agent.device, agent.replay_buffer = th.device("cuda"), None
    agent.load_replay_buffer(tmp_path / "buffer")
    assert agent.replay_buffer.device.type == "cuda"
