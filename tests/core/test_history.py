"""Every way of building a history gives the same one."""

import numpy as np
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_pcmlp.core.codec import Codec, Layout
from sb3_pcmlp.data import replay
from sb3_pcmlp.data.experience import Experience

SPACES = spaces.Box(-np.inf, np.inf, (2,), np.float64), spaces.Box(-1, 1, (1,))
ENDS = st.lists(st.sampled_from([False, False, False, True]), min_size=2, max_size=25)


def walk(ends, length):
    """Raw steps, and their whole rows as stepping one at a time makes them."""
    rng, codec = np.random.default_rng(0), Codec(*SPACES, Layout(length))
    action, next_obs = rng.uniform(-1, 1, (len(ends), 1)).astype(np.float32), rng.normal(size=(len(ends), 2))
    rows, next_rows = [codec.obs.encode(rng.normal(size=(1, 2)))], []
    for time, done in enumerate(ends):
        step = rows[-1], action[[time]], codec.obs.encode(next_obs[[time]])
        next_rows.append(codec.obs.history.pushed(*map(th.as_tensor, step)).numpy())
        rows.append(codec.obs.encode(rng.normal(size=(1, 2))) if done else next_rows[-1])
    rows, next_rows, zeros = np.concatenate(rows[:-1]), np.concatenate(next_rows), np.zeros(len(ends))
    return codec, replay.ReplayRows(rows[:, :2], action, zeros, next_obs, np.array(ends), zeros), rows, next_rows


def test_a_block_holds_the_change_the_action_and_a_one():
    _, raw, rows, _ = walk([False, False, True, False], 2)
    blocks = np.column_stack([raw.next_obs - raw.obs, raw.action, np.ones(4)])
    np.testing.assert_array_equal(rows[2, 2:], np.append(blocks[1], blocks[0]))
    assert rows[1, 2:6].all() and not rows[1, 6:].any() and not rows[3, 2:].any()


@given(ENDS, st.integers(1, 5), st.data())
def test_any_steps_read_from_replay(ends, length, data):
    codec, raw, rows, next_rows = walk(ends, length)
    ages = np.array(sorted(data.draw(st.sets(st.integers(0, len(ends) - 1), min_size=1))))
    steps = replay.read(replay.holding(raw, codec, th.device("cpu")), codec, ages)
    np.testing.assert_array_equal(np.stack([steps.obs, steps.next_obs]), np.stack([rows[ages], next_rows[ages]]))
    np.testing.assert_array_equal(steps.continues[:-1], (np.diff(ages) == 1) & ~raw.done[ages[:-1]])


@given(ENDS, st.integers(1, 5), st.integers(1, 6))
def test_steps_added_a_few_at_a_time(ends, length, size):
    codec, raw, rows, next_rows = walk(ends, length)
    experience = Experience(codec, ReplayBuffer(1, *SPACES))
    for start in range(0, len(ends), size):
        part = slice(start, start + size)
        steps = raw.map(lambda array, part=part: array[part]).encode(codec)
        experience.continued(steps, raw.done[part])
        np.testing.assert_array_equal(np.stack([steps.obs, steps.next_obs]), np.stack([rows[part], next_rows[part]]))
        np.testing.assert_array_equal(steps.first, np.append(True, raw.done)[:-1][part])
