"""Bad readings and clocks are told from rare events and true terminations."""

import gymnasium as gym
import numpy as np
import pytest

from sb3_pcmlp import LearningWarning
from tests.envs import Counter, Slider, ignored, kinds, logged, posed, tiny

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


@pytest.mark.slow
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
    assert posed(agent).task.reward_scale < 1 and agent.diagnose().real_returns["logged"] < 0


@pytest.mark.slow
@pytest.mark.parametrize("case", ["stays", "repeats", "repeated reward", "sparse goal", "terminal prize"])
def test_what_is_rare_but_real_is_kept(case, log):
    if case == "stays":
        # The very same value twice would be a sensor's error code.
        misread(misread(log, 43), 44, value=1.1e9)
    elif case == "repeats":
        misread(misread(misread(log, 43, value=50.0), 85, value=51.0), 130, value=48.0)
    elif case == "repeated reward":
        log[2][[30, 70]] = 1e6
    elif case == "sparse goal":
        log[2] = -1e-3 * log[1][:, 0] ** 2 + (np.arange(160) == 70)
    else:
        log[2][79], log[4][79] = 1e6, True
    agent = with_log(log)
    assert agent._experience.steps().size == 160 and "outliers" not in kinds(agent)


@pytest.mark.slow
@pytest.mark.parametrize("with_truncated", [False, True])
def test_a_clock_raised_as_terminated_is_a_time_limit(with_truncated, log):
    log[4], log[5] = log[5], log[5] & with_truncated
    agent = with_log(log, 20)
    assert not agent._experience.steps().terminated.any() and not agent.cover.reservoir.view()[0].terminated.any()
    assert "clock" in kinds(agent) and not agent.world_model.heads.has_terminated


@pytest.mark.slow
@pytest.mark.parametrize("env", [Counter(), gym.make("CartPole-v1")], ids=["fixed step", "any step"])
def test_terminations_that_the_state_explains_stay(env):
    log = logged(env, 160)
    agent = with_log(log, env=env)
    assert agent._experience.steps().terminated.sum() == log[4].sum() > 3 and "clock" not in kinds(agent)


@pytest.mark.slow
@pytest.mark.parametrize("n_events", [1, 3])
@pytest.mark.parametrize("is_dense", [False, True])
def test_a_wild_reading_that_comes_with_a_rare_reward_is_kept(n_events, is_dense, log):
    rows = [63, 85, 130][:n_events]
    misread(log, *rows)
    log[2] = log[2] * is_dense + 10.0 * np.isin(np.arange(160), rows)
    agent = with_log(log, 20)
    assert (agent.cover.reservoir.view()[0].reward > 5).sum() == n_events and "outliers" not in kinds(agent)


def test_a_wild_reward_that_follows_from_a_wild_reading_does_not_excuse_it(log):
    misread(log, 63, 85, 130, value=-9999.0)
    log[2] = -np.abs(log[3][:, 0] - 0.5)
    assert with_log(log)._experience.steps().size == 160 - 6


def test_a_penalty_for_an_error_code_does_not_excuse_it(log):
    log[2] = -1.0 * (np.arange(160) == 63)
    assert with_log(misread(log, 63, value=-9999.0))._experience.steps().size == 158


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "n_kept"),
    [([2e6, 3e6, 4e6], 160), ([1e9] * 3, 154), ([1e9, 3e12, 7e15], 154), ([50.0, -50.0, 60.0], 154)],
    ids=["impacts", "a code", "garbage", "either side"],
)
def test_a_wild_reading_is_data_if_it_recurs_and_is_no_error_code(values, n_kept, log):
    for row, value in zip([63, 85, 130], values, strict=True):
        misread(log, row, value=value)
    assert with_log(log)._experience.steps().size == n_kept


def test_a_single_prize_is_kept_however_large(log):
    log[2] = np.where(np.arange(160) == 70, 1e9, -1.0)
    assert with_log(log)._experience.steps().reward.max() == 1e9


@pytest.mark.slow
@pytest.mark.parametrize(("bound", "is_kept"), [(np.inf, True), (1e4, True), (10.0, False)])
def test_the_first_impact_in_a_column_that_rests_at_zero_is_real_within_its_bounds(bound, is_kept):
    forces = dict.fromkeys([20, 21], 0.1) | {107: 5000.0}
    env = Slider(extra=lambda step: forces.get(step, 0.0))
    env.observation_space = gym.spaces.Box(-bound, bound, (2,), np.float64)
    assert ("outliers" not in kinds(with_log(logged(env, 160), 20, env))) == is_kept


@pytest.mark.slow
@pytest.mark.parametrize("size", [10, 500])
def test_episodes_that_often_end_by_chance_are_no_clock(size):
    for seed in range(3):
        env = gym.wrappers.FlattenObservation(gym.make("Blackjack-v1"))
        log, agent = logged(env, 1000, seed=seed), tiny(env)
        for start in range(0, 1000, size):
            agent.add_transitions(*(column[start : start + size] for column in log))
            assert not agent._experience.clock.is_clock


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["Ant-v5", "gymnasium_robotics:FetchPush-v4", "dmc/finger-turn_hard-v0"])
def test_contacts_in_stock_envs_raise_no_alarm(env_id):
    import sb3_pcmlp.tasks.dmc  # noqa: F401

    env = gym.make(env_id)
    agent = tiny(env, steps_per_iteration=250, gradient_steps=0, history=0)
    for _ in range(4):
        assert not kinds(agent.learn(250, reset_num_timesteps=False)) & {"outliers", "clock"}


@pytest.mark.slow
def test_columns_that_decide_the_reward_are_not_hidden():
    """No action moves them and nothing predicts them. Beside a reward that is explained, such columns are hidden."""
    tutor = tiny(gym.make("pcmlp/Tutor-v0"), steps_per_iteration=500).learn(1000)
    assert (tutor.cover.input_weights == 0).any() and not ignored(tutor)
    noise = np.random.default_rng(0).normal(size=2000)
    assert ignored(tiny(Slider(extra=noise.__getitem__), steps_per_iteration=500).learn(1000)) == ["obs[1]"]
