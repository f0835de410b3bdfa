"""An interrupt at any point leaves the agent as it was, or with the work wholly done."""

import copy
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
from stable_baselines3.common.env_util import make_vec_env
from torch import nn

from sb3_pcmlp import PCMLP
from sb3_pcmlp.core.snapshots import Stateful, undone_on_failure
from sb3_pcmlp.data import replay
from tests.agent.test_plant_change import gain_of, steps_with_gain, with_plant
from tests.envs import VARIANTS, Reach, Slider, logged, same_weights, snapshots, stored, tiny, weights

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
        twin = PCMLP.load(io.BytesIO(files[0].getvalue()), device="cpu")
        twin.load_replay_buffer(io.BytesIO(files[1].getvalue()))
        return twin

    return restored


def records(agent):
    return repr(sorted(snapshots(agent).items()))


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
@pytest.mark.parametrize("case", ["plant flips", "adds history", "trpo-slope", "mppi", "stock-trpo"])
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
    assert case != "plant flips" or gain_of(agent) < -0.8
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


@pytest.mark.parametrize(("env", "n_envs"), [(Slider, 1), (Reach, 3)])
@pytest.mark.parametrize(("n_held", "n_added", "rig"), [(24, 14, None), (42, 7, None), (42, 7, "ab"), (42, 80, "ab")])
def test_an_interrupt_brings_back_the_steps_that_were_overwritten(env, n_envs, n_held, n_added, rig, monkeypatch):
    def add(n_steps, seed, rig):
        fields = logged(env(), n_steps, seed=seed)
        for i in (0, 3) if env is Reach else ():
            fields[i] = {key: np.array([obs[key] for obs in fields[i]]) for key in fields[i][0]}
        agent.add_transitions(*fields, rig=rig)

    def held():
        arrays = replay._arrays(agent.replay_buffer).map(lambda array: array[: agent.replay_buffer.size()])
        return copy.deepcopy((agent.replay_buffer.pos, agent.replay_buffer.full, tuple(arrays)))

    def write_and_stop(*arguments, write=replay.write):
        write(*arguments)
        raise KeyboardInterrupt

    agent = tiny(make_vec_env(env, n_envs), buffer_size=30)
    add(n_held, 0, list(rig) * (n_held // 2) if rig else "a")
    before = held()
    monkeypatch.setattr(replay, "write", write_and_stop)
    with pytest.raises(KeyboardInterrupt):
        add(n_added, 1, "c")
    np.testing.assert_equal(held(), before)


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


def test_a_part_goes_back_to_its_snapshot():
    class Tally(Stateful):
        saved = ("counts",)

    part = Tally()
    part.counts, part.newest = {"a": [1]}, None
    with pytest.raises(KeyboardInterrupt), undone_on_failure(part):
        part.counts["a"].append(2)
        part.newest = 2
        raise KeyboardInterrupt
    assert vars(part) == {"counts": {"a": [1]}, "newest": None}
