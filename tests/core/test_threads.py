import os
import sys
import time
import warnings

import pytest
import torch as th
from torch import nn

from sb3_pcmlp.core import threads
from tests.envs import VARIANTS, Reach, Slider, distance_to_half, same_weights, tiny, weights

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks.")
CPU = th.device("cpu")


@pytest.fixture
def forks(monkeypatch):
    """Allows two threads, and lists the processes that are started."""
    pids, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: pids.append(fork()) or pids[-1])
    th.set_num_threads(2)
    yield pids
    th.set_num_threads(1)
    for pid in pids:
        with pytest.raises(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)


def beside(second, first=dict):
    net = nn.Linear(1, 1)
    with threads.fitting_threads(net, is_own_code=True):
        return threads.side_by_side(first, lambda: second(net), [net], CPU), net


@pytest.mark.parametrize("planner", ["trpo", "trpo-q"])
@pytest.mark.parametrize("env", [Slider, Reach])
def test_a_second_core_changes_no_weight(forks, env, planner):
    on_two = tiny(env(), bonus_coef=1, **VARIANTS[planner]).learn(60)
    # Three fits, and some plans.
    assert (n_forks := len(forks)) > 4
    th.set_num_threads(1)
    on_one = tiny(env(), bonus_coef=1, **VARIANTS[planner]).learn(60)
    assert len(forks) == n_forks
    assert same_weights(weights(on_one), weights(on_two))


def test_the_users_code_stays_in_the_users_process(forks):
    tiny(Slider(), reward_fn=distance_to_half).learn(20)
    assert not forks


def test_what_the_other_process_learned_comes_back(forks):
    def learn(net):
        net.bias.data.fill_(7.0)
        return {"pid": os.getpid()}

    metrics, net = beside(learn)
    assert (metrics, net.bias.item()) == ({"pid": forks[0]}, 7.0)


def test_its_errors_and_warnings_reach_the_user(forks):
    with pytest.raises(ZeroDivisionError):
        beside(lambda _: 1 / 0)
    with pytest.warns(UserWarning, match="look"):
        beside(lambda _: warnings.warn("look", stacklevel=1) or {})
    assert len(forks) == 2


def test_a_process_that_hangs_is_not_waited_for(forks, monkeypatch):
    monkeypatch.setattr(threads, "_PATIENCE", 0.01)
    own = os.getpid()
    metrics, _ = beside(lambda _: time.sleep(0 if os.getpid() == own else 600) or {"pid": os.getpid()})
    assert (metrics, len(forks)) == ({"pid": own}, 1)


def test_ctrl_c_leaves_no_process(forks):
    def interrupted():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        beside(lambda _: time.sleep(600), interrupted)
    assert len(forks) == 1
