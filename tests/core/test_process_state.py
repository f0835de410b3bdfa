"""What is switched for the whole process, when agents run in threads."""

import threading

import pytest
import torch as th

from sb3_pcmlp.core.randomness import seeded
from sb3_pcmlp.planners.trpo.fast import unchecked_distributions

CPU = th.device("cpu")


def test_distributions_are_checked_again_when_the_last_thread_has_left():
    entered, may_leave = threading.Event(), threading.Event()

    def plan():
        with unchecked_distributions:
            entered.set()
            may_leave.wait(10)

    other = threading.Thread(target=plan)
    with unchecked_distributions:
        other.start()
        entered.wait(10)
    th.distributions.Normal(th.nan, 1.0)
    may_leave.set()
    other.join()
    with pytest.raises(ValueError, match="loc"):
        th.distributions.Normal(th.nan, 1.0)


def test_sharing_the_generators_with_another_thread_gets_a_warning(recwarn):
    def draw():
        with seeded(CPU, 1):
            pass

    with seeded(CPU, 0):
        draw()
        assert not recwarn
        other = threading.Thread(target=draw)
        other.start()
        other.join()
    assert "a process of its own" in str(recwarn.pop(RuntimeWarning).message)
