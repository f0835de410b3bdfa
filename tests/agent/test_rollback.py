"""An interrupt at any point leaves the agent as it was, or with the work wholly done."""

import functools
import inspect
import io
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from sb3_pcmlp import PCMLP
from sb3_pcmlp.agent.rollback import undone_on_failure
from tests.agent.test_plant_change import gain_of, steps_with_gain, with_plant
from tests.envs import VARIANTS, Slider, logged, same_weights, stored, tiny, weights

pytestmark = pytest.mark.filterwarnings("ignore")


def interrupted(work, at=None):
    """Run ``work`` with a Ctrl-C as it calls our code for the ``at``-th time. Returns the number of those calls."""
    n_calls = 0

    def trace(frame, event, _):
        nonlocal n_calls
        name = frame.f_globals.get("__name__", "")
        # Python ignores an exception in a generator that is being collected.
        if name.startswith("sb3_pcmlp.") and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            n_calls += 1
            if n_calls == at:
                raise KeyboardInterrupt

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
        assert at is None
    except KeyboardInterrupt:
        assert at is not None
    finally:
        sys.settrace(earlier)
    return n_calls


def saved(agent):
    files = io.BytesIO(), io.BytesIO()
    agent.save(files[0])
    agent.save_replay_buffer(files[1])

    def restored():
        copy = PCMLP.load(io.BytesIO(files[0].getvalue()), device="cpu")
        copy.load_replay_buffer(io.BytesIO(files[1].getvalue()))
        return copy

    return restored


def records(agent):
    return repr((agent._ledger | {"lineage": None}, agent._notes, agent._balance_record))


@functools.cache
def before_an_update(case):
    """Makes the agent again; and what a plain update gives, in so many calls."""
    if case == "plant flips":
        agent = with_plant()
        agent.add_transitions(*steps_with_gain(-1, 200))
    elif case == "adds history":
        agent = tiny(gym.make("pcmlp/Kiln-v0"))
        agent.add_transitions(*logged(gym.make("pcmlp/Kiln-v0"), 400))
    else:
        agent = tiny(Slider(), **VARIANTS[case]).learn(20)
        # Stopped in the middle of a batch, it has steps that the cover has yet to count.
        agent.learn(20, lambda variables, _: variables["self"].num_timesteps < 15)
    make = saved(agent)
    plain = make()
    return make, plain, interrupted(plain.update)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["plant flips", "adds history", "trpo-q", "mppi", "stock-trpo"])
@settings(max_examples=6)
@given(seed=st.integers(0, 2**32))
def test_an_interrupt_and_an_update_equal_one_plain_update(case, seed):
    make, plain, n_calls = before_an_update(case)
    agent = make()
    interrupted(agent.update, at=np.random.default_rng(seed).integers(1, n_calls + 1))
    if agent._n_updates < plain._n_updates:
        agent.update()
        assert records(agent) == records(plain)
    assert same_weights(weights(agent), weights(plain))
    assert case != "plant flips" or gain_of(agent) == pytest.approx(-1, abs=0.1)
    assert case != "adds history" or agent.settings.history > 0


@settings(max_examples=15)
@given(seed=st.integers(0, 2**32))
def test_an_interrupt_while_steps_are_added_leaves_none_of_them(seed):
    log = logged(Slider(), 60)
    agent, plain = tiny(Slider()), tiny(Slider())
    n_calls = interrupted(lambda: plain.add_transitions(*log))
    interrupted(lambda: agent.add_transitions(*log), at=np.random.default_rng(seed).integers(1, n_calls + 1))
    assert agent.cover.reservoir.is_empty and not agent.replay_buffer.size()
    agent.add_transitions(*log)
    assert records(agent) == records(plain) and th.equal(agent.cover.gram, plain.cover.gram)
    np.testing.assert_array_equal(stored(agent).obs, stored(plain).obs)


def test_what_was_changed_in_place_is_put_back():
    part = nn.Linear(1, 1)
    part.record, weight = {"seen": [1], "range": np.zeros(2)}, part.weight.item()
    inner = part.record["seen"]
    with pytest.raises(KeyboardInterrupt), undone_on_failure(part):
        inner.append(2)
        part.record["range"][0], part.added = 5, True
        part(th.ones(1)).backward()
        part.weight.data += 1
        raise KeyboardInterrupt
    assert part.record["seen"] is inner and inner == [1] and not part.record["range"].any()
    assert (part.weight.item(), part.weight.grad, hasattr(part, "added")) == (weight, None, False)
