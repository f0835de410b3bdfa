import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.data import replay

SPACES = spaces.Box(0, 1e6, (1,)), spaces.Box(-1, 1, (1,))
CODEC = Codec(*SPACES)


def filled(n_rows, n_envs, dones):
    """Every observation is 0, so that only the layout can tell what follows what. The reward names the step."""
    buffer = ReplayBuffer(n_rows * n_envs, *SPACES, device="cpu", n_envs=n_envs)
    zeros = np.zeros((n_envs, 1))
    for time, done in enumerate(dones):
        buffer.add(zeros, zeros, zeros, 1000 * np.arange(n_envs) + time, np.array(done[:n_envs]), [{}] * n_envs)
    return buffer


episode_ends = st.lists(
    st.lists(st.sampled_from([False] * 3 + [True]), min_size=3, max_size=3), min_size=1, max_size=30
)


@given(st.integers(1, 12), st.integers(1, 3), episode_ends)
def test_windows_never_cross_an_episode_an_env_or_the_write_pointer(n_rows, n_envs, dones):
    steps = replay.sample(filled(n_rows, n_envs, dones), CODEC, 10**6)
    times = range(max(0, len(dones) - n_rows), len(dones))
    assert steps.reward.tolist() == [1000 * env + time for env in range(n_envs) for time in times]
    assert steps.continues.tolist() == [not dones[t][env] and t != times[-1] for env in range(n_envs) for t in times]


@pytest.mark.parametrize("n_steps", [300, 700])
def test_a_sample_of_a_large_buffer_is_bounded_and_holds_the_newest(n_steps):
    steps = replay.sample(filled(500, 2, [[False] * 2] * n_steps), CODEC, 256)
    assert 200 < steps.size <= 256 and n_steps - 1 in steps.reward
    np.testing.assert_array_equal(steps.continues[:-1], np.diff(steps.reward) == 1)


@given(st.integers(1, 3), st.integers(1, 4), episode_ends)
def test_moving_to_another_number_of_envs_keeps_every_step(n_envs, n_new_envs, dones):
    source = filled(40, n_envs, dones)
    target = replay.moved(source, ReplayBuffer(200, *SPACES, device="cpu", n_envs=n_new_envs))
    before, after = (replay.sample(buffer, CODEC, 10**6) for buffer in (source, target))
    assert set(zip(after.reward, after.terminated, strict=True)) == set(
        zip(before.reward, before.terminated, strict=True)
    )
    assert after.size < before.size + n_new_envs
