from dataclasses import replace

import pytest

from sb3_pcmlp.compare.run import Run
from sb3_pcmlp.compare.time_left import TimeLeft

QUICK = Run("env", "ppo", 0, "env", {}, [], "ppo", {}, "", 1000, 500, 1, None, False)
SLOW = replace(QUICK, label="mbpo")


def test_a_slow_algorithm_counts_by_its_pace_after_the_warm_up():
    left = TimeLeft([QUICK, SLOW, QUICK, SLOW], jobs=1)
    left.report(1, 2.0, 0)
    assert left.seconds() is None
    left.finish(0, 5.0)
    left.report(1, 4.0, 500)
    left.report(1, 14.0, 600)
    # A tenth of a second a step leaves it 40 of its 54 seconds.
    assert left.seconds() == pytest.approx(40 + 5 + 54)


def test_more_jobs_do_not_shorten_the_longest_run():
    left = TimeLeft([SLOW] * 3, jobs=8)
    left.finish(0, 60.0)
    assert left.seconds() == 60
    left.finish(1, 60.0)
    left.finish(2, 60.0)
    assert left.seconds() == 0
