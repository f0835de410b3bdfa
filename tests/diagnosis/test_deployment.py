"""Can I deploy this? Reward per step, the gain over the log, and step responses."""

import numpy as np
import pytest
import torch as th
from matplotlib import pyplot as plt
from scipy import stats

from sb3_pcmlp import plotting
from sb3_pcmlp.data.returns import StepRewards
from sb3_pcmlp.diagnosis import counterfactual
from sb3_pcmlp.diagnosis.deployment import mean_of_blocks
from tests.envs import Slider, logged, stored, tiny
from tests.plants import Integrating, Lag, lag_agent, predicting


@pytest.fixture(scope="module")
def agent():
    yield lag_agent(lookahead=3)
    plt.close("all")


def test_equal_blocks_give_students_interval_however_the_steps_arrive():
    rewards, record = np.random.default_rng(0).normal(size=500), StepRewards()
    for part in np.split(rewards, [1, 30, 100, 350]):
        record.add(part, np.zeros(len(part), dtype=int))
    means = rewards.reshape(5, 100).mean(axis=1)
    low, high = stats.t.interval(0.95, 4, means.mean(), stats.sem(means))
    assert mean_of_blocks(record.blocks[0]) == pytest.approx((low, rewards.mean(), high), rel=0.02)


@pytest.mark.slow
def test_the_interval_holds_the_true_gain_over_the_log(agent):
    report = agent.diagnose()
    own, old = (logged(Lag(), 900, controller)[2].mean() for controller in (predicting(agent), Integrating()))
    low, _, high = np.array(report.reward_per_step["expected"]) - report.reward_per_step["log"].mean
    assert 0 < low < own - old < high and (report.verdict, report.gain.low) == ("better", pytest.approx(low))
    assert "over 899 real steps" in str(report) and "stretches of 120 steps" in str(report)
    assert list(report.errors) == ["level", "target"] and "narrow_log" not in dict(report.findings)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_no_gain_is_claimed_from_a_log_of_pure_feedback(monkeypatch):
    monkeypatch.setattr(counterfactual, "_LONGEST", 40)
    report = lag_agent(period=10**6, lookahead=3).diagnose()
    assert report.reward_per_step["expected"].low < report.reward_per_step["log"].mean
    assert "far worse than the log" in dict(report.findings)["narrow_log"]


@pytest.mark.slow
def test_the_replay_keeps_the_limit_on_changes_of_action():
    agent = tiny(Lag(), max_action_change=1e-3, reward_fn=lambda obs, action, next_obs: action[:, 0]).learn(40)
    steps = agent._experience.steps()
    # Full throttle from the second step on can only creep away from the first action.
    rows, errors = np.arange(1, 6)[:, None], th.zeros(1, 1, 2)
    agent.policy.action_net.bias.data += 100
    with th.no_grad():
        paid, length = counterfactual._replay(agent.world_model, steps, rows, agent._reporter._controller(), errors)
    assert paid[0] / length[0] == pytest.approx(steps.action[0, 0] + 3e-3, abs=1e-4)
    # A rule is not held to the agent's limit.
    assert agent.diagnose(lambda obs: -1.0).gain.mean > 1 + steps.action.min()
    assert "which the cost or limit on changes of action needs" in str(agent.diagnose())


def test_real_steps_are_credited_to_who_took_them():
    agent = tiny(Slider(), fallback_policy=lambda obs: -obs.clip(-1, 1), bonus_coef=0).learn(20)
    agent.learn(20)
    agent.add_transitions(*logged(Slider(), 20))
    found, rewards = agent.diagnose().reward_per_step, stored(agent).reward.reshape(3, 20).mean(axis=1)
    assert [found[name].mean for name in ("fallback", "policy", "log")] == pytest.approx(rewards)


def test_plots_of_a_plane_use_the_tables_names(agent):
    ax = plotting.plot_rollouts(agent, (1, 0))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("target", "level")


def test_a_step_response_is_the_plants_own(agent):
    (ax,) = plotting.plot_step_responses(agent, np.float32([0, 0]), length=10).axes
    np.testing.assert_allclose(ax.lines[0].get_ydata(), 0.1 * (1 - 0.8 ** np.arange(11)), atol=0.012)
    assert (ax.get_title(), ax.get_ylabel()) == ("valve +0.1", "level")
    band = ax.collections[0].get_paths()[0].vertices
    assert 0 < np.ptp(band[band[:, 0] == 10, 1]) < 0.1
    with pytest.raises(ValueError, match="one observation"):
        plotting.plot_step_responses(agent, np.zeros((2, 2)))
    for dims in (0, []):
        with pytest.raises(ValueError, match="`dims` must list"):
            plotting.plot_step_responses(agent, np.zeros(2), dims)
