import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from hypothesis import given
from hypothesis import strategies as st

from sb3_pcmlp.core.codec import ActionCodec, ObservationCodec

shapes = st.lists(st.integers(1, 3), min_size=1, max_size=2).map(tuple)
boxes = st.builds(
    lambda low, width, shape, dtype: spaces.Box(low, low + width, shape, dtype),
    st.integers(-7000, 7000),
    st.integers(0, 7000),
    shapes,
    st.sampled_from([np.float32, np.float64]),
)
categories = st.tuples(st.integers(1, 5), st.integers(-9, 9))
arrays = st.one_of(
    boxes,
    categories.map(lambda c: spaces.Discrete(c[0], start=c[1])),
    st.lists(categories, min_size=1, max_size=3).map(
        lambda c: spaces.MultiDiscrete([n for n, _ in c], start=[s for _, s in c])
    ),
    st.integers(1, 4).map(spaces.MultiBinary),
)
observation_spaces = arrays | st.dictionaries(st.sampled_from("zab"), arrays, min_size=1).map(spaces.Dict)


def sample(space, n=5):
    batch = batch_space(space, n)
    batch.seed(0)
    return batch.sample()


@given(observation_spaces)
def test_observations_survive_the_round_trip(space):
    codec, batch = ObservationCodec(space), sample(space)
    rows = codec.encode(batch)
    assert rows.shape == (5, spaces.flatdim(space))
    np.testing.assert_equal(codec.decode(rows), batch)
    tensors = codec.join({key: th.as_tensor(array) for key, array in codec.split(batch).items()})
    np.testing.assert_array_equal(codec.encode_tensor(tensors), rows)


@given(observation_spaces)
def test_snapping_undoes_small_errors_in_discrete_columns_only(space):
    codec = ObservationCodec(space)
    rows = codec.encode(sample(space))
    snapped = codec.snap(rows + 0.2)
    for field in codec.fields.values():
        np.testing.assert_array_equal(snapped[:, field.columns], rows[:, field.columns] + 0.2 * (not field.is_whole))


@given(arrays)
def test_actions_survive_the_round_trip(space):
    codec, batch = ActionCodec(space), sample(space)
    vectors = codec.to_vector(th.as_tensor(codec.from_env(batch)))
    assert vectors.shape == (5, codec.size) and vectors.abs().max() <= 1
    restored = codec.to_env(codec.from_vector(vectors).numpy())
    assert restored.dtype == space.dtype
    np.testing.assert_allclose(restored, batch, atol=2e-3)


@given(boxes, st.floats(-1e6, 1e6))
def test_any_policy_output_lands_in_the_space(space, value):
    assert space.contains(ActionCodec(space).to_env(np.full((1, space.low.size), value))[0])


def test_the_order_of_a_dict_does_not_matter():
    line = spaces.Box(0, 9, (1,))
    codec = ObservationCodec(spaces.Dict([("b", line), ("a", line)]))
    assert codec.encode({"b": np.array([[2]]), "a": np.array([[1]])}).tolist() == [[1, 2]]


def test_a_category_outside_its_space_is_refused():
    with pytest.raises(ValueError, match="outside its space"):
        ObservationCodec(spaces.Discrete(3, start=1)).encode(np.array([0]))
