"""Each finding comes with its cause, and not without it."""

import warnings
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

from sb3_pcmlp import PCMLP, LearningWarning
from sb3_pcmlp.data.returns import Returns, Source
from sb3_pcmlp.diagnosis.findings import _has_gained
from tests.agent.test_numbers import PLANNING, slider_return
from tests.envs import AnySpaces, Slider, kinds, modelling, same_weights, tiny, weights


def warned(agent, n_steps):
    with warnings.catch_warnings(record=True, action="always") as caught:
        agent.learn(n_steps, reset_num_timesteps=False)
    return [str(warning.message).partition(":")[0] for warning in caught if warning.category is LearningWarning]


@pytest.mark.slow
def test_it_works_with_any_planner_at_any_time_and_changes_nothing(variant):
    agent, twin = tiny(Slider(), **variant), tiny(Slider(), **variant)
    report = agent.diagnose()
    assert np.isnan(report.expected_return).all() and report.findings == [] and "No findings" in str(report)
    report = agent.learn(40).diagnose()
    assert report.expected_return.low <= report.expected_return.mean <= report.expected_return.high < 10
    assert list(report.errors) == ["obs[0]"] and "obs[0]" in str(report)
    assert same_weights(weights(agent.learn(20)), weights(twin.learn(40).learn(20)))


@pytest.mark.slow
def test_a_solved_task_gets_no_finding_and_a_true_interval():
    agent = modelling(Slider(scale=100), planner_kwargs=PLANNING, gamma=0.9)
    assert warned(agent, 1200) == [] and kinds(agent) == set()
    report = agent.diagnose()
    low, _, high = report.expected_return
    assert report.real_returns["untrained"] < low < slider_return(agent, scale=100) < high
    # In the env's units: a step moves by up to 10.
    error = report.errors["obs[0]"]
    assert error.one_step < 0.5 and error.several_steps < 3 and 2 < error.one_step_unchanged < 10


@pytest.mark.slow
def test_an_env_that_cannot_be_learned_says_why_once():
    agent = modelling(AnySpaces(), gradient_steps=100)
    assert sorted(warned(agent, 1200)) == ["no_progress", "poor_model"]
    assert warned(agent, 1200) == [] and "poor_model" in kinds(agent)


@pytest.mark.slow
def test_an_agent_that_only_explores_is_not_expected_to_raise_its_return():
    assert warned(modelling(AnySpaces(), gradient_steps=100, reward_free=True), 1200) == ["poor_model"]


def test_a_gain_that_luck_could_explain_is_shown_with_its_standard_error():
    returns = Returns()
    returns.ended = [(0.0, 1000, int(Source.UNTRAINED), 1000)]
    returns.ended += [(4000.0 * (count % 2), 1000, int(Source.TASK), 1000 * count) for count in range(2, 10)]
    has_gained, comparison = _has_gained(SimpleNamespace(returns=returns))
    # The variance of a return is estimated as 4000² / 2, and that of the difference is 1/8 + 1 times as much.
    assert has_gained is False
    assert comparison.endswith("average 2000, against 0, and the difference has a standard error of 3000")


@pytest.mark.slow
def test_a_reward_that_never_varies():
    agent = modelling(gym.make("MountainCar-v0"), gradient_steps=100, bonus_coef=0)
    assert warned(agent, 600) == [] and warned(agent, 1000) == ["constant_reward"]


@pytest.mark.slow
def test_a_model_that_promises_too_much():
    agent = modelling(Slider(), planner_kwargs=PLANNING, gamma=0.9, bonus_coef=0).learn(300)
    # From now on the plant does the opposite, and the model cannot follow.
    agent.set_env(gym.wrappers.TransformAction(Slider(), lambda action: -action, None))
    agent.gradient_steps = 0
    assert "overestimate" in warned(agent, 1200)


@pytest.mark.slow
@pytest.mark.parametrize(("dynamics", "adapts"), [("hybrid", True), ("ensemble", False)])
def test_a_plant_that_changes_between_runs(dynamics, adapts, tmp_path):
    agent = modelling(Slider(), dynamics=dynamics)
    assert "plant_changed" not in warned(agent, 900)
    obs, action = np.zeros((1, 1)), np.ones((1, 1))
    before = agent.uncertainty(obs, action)
    agent.save(tmp_path / "agent")
    agent.save_replay_buffer(tmp_path / "buffer")
    agent = PCMLP.load(tmp_path / "agent", gym.wrappers.TransformAction(Slider(), lambda action: -action, None))
    agent.load_replay_buffer(tmp_path / "buffer")
    assert "plant_changed" in warned(agent, 300)
    assert (agent.imagine(obs, action)[0] == pytest.approx(-0.1, abs=0.02)) == adapts
    assert (agent.uncertainty(obs, action) > before) == adapts


class Ledge(Slider):
    """Every step costs, and every fifth ends the episode: in a fall that costs more, or at a goal."""

    def __init__(self, last_reward, info):
        super().__init__()
        self.last_reward, self.info = last_reward, info

    def step(self, action):
        obs, reward, *_ = super().step(action)
        is_over = self.time == 5
        # The last observation shows why it has ended.
        return obs + 9 * is_over, self.last_reward if is_over else reward - 1, is_over, False, dict(self.info)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("last_reward", "info", "quits"),
    [(-5, {}, True), (0, {}, False), (0, {"is_success": False}, True), (-5, {"success": True}, False), (1, {}, False)],
)
def test_ending_early_is_a_finding_only_if_it_looks_like_a_failure(last_reward, info, quits, monkeypatch):
    monkeypatch.setattr("sb3_pcmlp.diagnosis.findings.FEWEST_STEPS", 100)
    agent = tiny(Ledge(last_reward, info), bonus_coef=0).learn(100)
    report = agent.diagnose()
    assert ("quits_early" in kinds(agent)) == quits
    np.testing.assert_equal(
        (report.episode_length, report.terminated_share, report.success_rate), (5, 1, *(info.values() or [np.nan]))
    )
    assert "5 steps on average, 100% terminate" in str(report) and ("succeed" in str(report)) == bool(info)


def test_a_time_limit_is_no_termination_in_the_report():
    agent = tiny(Slider())
    assert "No real episode has ended" in str(agent.diagnose())
    assert "20 steps on average, 0% terminate" in str(agent.learn(40).diagnose())
