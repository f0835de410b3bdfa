"""A failed sensor repeats its error code. That must never make the code plausible."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.data.glitches import Glitches
from sb3_pcmlp.data.transitions import Transitions
from tests.envs import Slider, tiny


def observed(bad_rows, value, batch_size, space=None):
    """A level that swings over most of its declared range, and shows ``value`` in some rows."""
    levels = 10 + 8 * np.sin(np.arange(401.0))[:, None]
    levels[bad_rows] = value
    flags = np.zeros(400, dtype=bool)
    steps = Transitions(levels[:-1], np.zeros((400, 1)), np.zeros(400), levels[1:], flags, flags, flags)
    glitches = Glitches(Codec(space or spaces.Box(0, 20, (1,)), spaces.Box(-1, 1, (1,))))
    for start in range(0, 400, batch_size):
        batch, seen = (steps.take(np.arange(first, start + batch_size)) for first in (start, 0))
        glitches.observe(batch, start, seen)
    return glitches


@pytest.mark.parametrize("batch_size", [1, 400], ids=["live", "log"])
@pytest.mark.parametrize("bad_rows", [[200, 201], list(range(200, 230)), [200, 250, 300]], ids=["2", "30", "apart"])
def test_a_repeated_error_code_stays_implausible(bad_rows, batch_size):
    glitches = observed(bad_rows, -9999, batch_size)
    assert glitches.is_plausible(np.array([[-9999.0], [10.0]])).tolist() == [False, True]


@pytest.mark.parametrize("batch_size", [1, 400], ids=["live", "log"])
def test_a_far_reading_that_lasts_and_varies_is_real(batch_size):
    assert observed([200, 201], [[-500], [-510]], batch_size).is_plausible(np.array([[-500.0]])).all()


class Faulty(Slider):
    """Its sensor gives ``code`` at the steps in ``times``."""

    def __init__(self, code, times, bound=np.inf, dtype=np.float64):
        super().__init__(scale=100.0, offset=500.0)
        self.code, self.times, self.observation_space = code, times, spaces.Box(-bound, bound, (1,), dtype)

    def observe(self):
        return (np.array([self.code]) if self.n_steps in self.times else super().observe()).astype(
            self.observation_space.dtype
        )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sb3_pcmlp.LearningWarning")
@pytest.mark.parametrize("history", [0, 2])
@pytest.mark.parametrize(
    "env",
    [
        lambda: Faulty(-9999, range(0, 200, 5)),
        lambda: Faulty(-9999, range(70)),
        lambda: Faulty(65535, [3, 4, 5, 90, 91, 150], 1e5, np.int32),
        lambda: Faulty(-7777, range(2, 200, 7), 1000),
        lambda: Faulty(3.4e38, [0, 1, 60], dtype=np.float32),
    ],
    ids=["often", "at first", "whole numbers", "out of bounds", "largest float"],
)
def test_an_error_code_reaches_neither_the_model_nor_the_fallback(env, history):
    def fallback(obs):
        shown.append(obs[0, 0])
        return np.zeros((len(obs), 1))

    shown, env = [], env()
    agent = tiny(env, fallback_policy=fallback, max_deviation=1, history=history, steps_per_iteration=100).learn(200)
    assert len(shown) == 200 and 0 <= min(shown) < max(shown) < 1000
    assert np.abs(agent.cover.scaler.restore(agent.world_model.trusted_bounds)[:, 0]).max() < 2000


def test_a_value_that_keeps_coming_back_exactly_is_a_code_even_within_the_bounds():
    rows = [60, 100, 140, 200, 201, 202]
    assert not observed(rows, 300, 20, spaces.Box(0, 1000, (1,))).is_plausible(np.array([[300.0]])).any()
