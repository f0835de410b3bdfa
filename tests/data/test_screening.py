"""Bad readings and clocks are told from rare events and true terminations."""

import gymnasium as gym
import numpy as np
import pytest

from sb3_pcmlp import LearningWarning
from tests.envs import Counter, Slider, kinds, logged, tiny

pytestmark = pytest.mark.filterwarnings("ignore::sb3_pcmlp.LearningWarning")


def with_log(log, size=None, env=None, **options):
    agent = tiny(env or Slider(), **options)
    for start in range(0, len(log[0]), size or len(log[0])):
        agent.add_transitions(*(column[start : start + (size or len(column))] for column in log))
    return agent.plan(n_updates=0)


def misread(log, *rows, value=1e9):
    for row in rows:
        log[3][row] = log[0][row + 1] = value
    return log


@pytest.fixture
def log():
    return logged(Slider(), 160)


@pytest.mark.parametrize(("row", "size"), [(5, 1), (5, None), (107, 20), (110, 37)])
@pytest.mark.parametrize("history", [0, 2])
def test_one_bad_reading_moves_no_scale_and_is_named(row, size, history, log):
    clean = with_log(log, size, history=history)
    agent = with_log(misread(log, row), size, history=history)
    np.testing.assert_allclose(agent.cover.scaler.scale, clean.cover.scaler.scale, rtol=0.25)
    np.testing.assert_allclose(agent.world_model.change_scale, clean.world_model.change_scale, rtol=0.25)
    assert agent._experience.steps().size == 160 - 2 - history
    assert f"obs[0] was 1e+09 at step {row + 1}" in agent.diagnose().findings[0].message


def test_one_absurd_reward_moves_no_spread_and_gives_a_warning(log):
    log[2][70] = 1e4
    with pytest.warns(LearningWarning, match="the reward was 1e.04 at step 71"):
        agent = with_log(log)
    assert agent._planner.reward_scale < 1 and agent.diagnose().real_returns["logged"] < 0


@pytest.mark.parametrize("case", ["stays", "repeats", "repeated reward", "sparse goal", "terminal prize"])
def test_what_is_rare_but_real_is_kept(case, log):
    if case == "stays":
        misread(log, 43, 44)
    elif case == "repeats":
        misread(log, 43, 85, 130, value=50.0)
    elif case == "repeated reward":
        log[2][[30, 70]] = 1e6
    elif case == "sparse goal":
        log[2] = -1e-3 * log[1][:, 0] ** 2 + (np.arange(160) == 70)
    else:
        log[2][79], log[4][79] = 1e6, True
    agent = with_log(log)
    assert agent._experience.steps().size == 160 and "outliers" not in kinds(agent)


@pytest.mark.parametrize("with_truncated", [False, True])
def test_a_clock_raised_as_terminated_is_a_time_limit(with_truncated, log):
    log[4], log[5] = log[5], log[5] & with_truncated
    agent = with_log(log, 20)
    assert not agent._experience.steps().terminated.any() and not agent.cover.reservoir.view()[0].terminated.any()
    assert "clock" in kinds(agent) and not agent.world_model.heads.has_terminated


@pytest.mark.parametrize("env", [Counter(), gym.make("CartPole-v1")], ids=["fixed step", "any step"])
def test_terminations_that_the_state_explains_stay(env):
    log = logged(env, 160)
    agent = with_log(log, env=env)
    assert agent._experience.steps().terminated.sum() == log[4].sum() > 3 and "clock" not in kinds(agent)
