import os

import pytest
import torch as th
from torch import nn

from sb3_pcmlp.core.threads import fitting_threads
from tests.envs import VARIANTS, Slider, same_weights, tiny, weights


@pytest.fixture
def two_threads():
    th.set_num_threads(2)
    yield
    th.set_num_threads(1)


@pytest.mark.parametrize(("width", "n_threads"), [(256, 1), (257, 2)])
def test_only_wide_layers_get_more_than_one_thread(two_threads, width, n_threads):
    with pytest.raises(KeyboardInterrupt), fitting_threads(nn.Linear(width, width)):
        assert th.get_num_threads() == n_threads
        raise KeyboardInterrupt
    assert th.get_num_threads() == 2


@pytest.mark.slow
@pytest.mark.parametrize("planner", ["trpo", "trpo-slope"])
def test_a_second_thread_starts_no_process_and_changes_no_weight(two_threads, planner, monkeypatch):
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("A process was forked."), raising=False)
    on_two = tiny(Slider(), bonus_coef=1, **VARIANTS[planner]).learn(60)
    th.set_num_threads(1)
    on_one = tiny(Slider(), bonus_coef=1, **VARIANTS[planner]).learn(60)
    assert same_weights(weights(on_one), weights(on_two))
