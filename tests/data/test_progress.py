"""What real episodes say of a policy's progress."""

import numpy as np
import pytest

from sb3_pcmlp.data.returns import Progress, Returns, Source


def progress_after(untrained, totals, length):
    returns = Returns()
    returns.ended = [(untrained, length, int(Source.UNTRAINED), length)]
    returns.ended += [(total, length, int(Source.TASK), length * count) for count, total in enumerate(totals, 2)]
    return returns.progress()


@pytest.mark.parametrize(("n_successes", "has_gained"), [(2, False), (10, True)], ids=["luck", "skill"])
def test_a_few_lucky_episodes_are_no_gain(n_successes, has_gained):
    # In a goal env, an episode now and then starts at its goal. All others earn the same.
    totals = [-50.0] * 30 + [0.0] * n_successes + [-50.0] * 30
    assert progress_after(-50.0, totals, 50).has_gained == has_gained


@pytest.mark.parametrize(("recent", "has_setback"), [(0.995, False), (0.9, True)])
def test_with_no_baseline_a_setback_is_a_fall_beyond_the_noise(recent, has_setback):
    assert Progress(recent, 1.0, 0.01, -np.inf, 0).has_setback == has_setback


def test_one_outstanding_episode_does_not_undo_a_steady_gain():
    assert progress_after(0.0, [100.0] * 9 + [350.0] + [100.0] * 9, 200).has_gained
