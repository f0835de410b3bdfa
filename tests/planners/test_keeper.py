"""What ``predict`` keeps, and how the real steps are shared."""

import numpy as np
import pytest
import torch as th

from sb3_pcmlp import PCMLP
from sb3_pcmlp.data.returns import Progress, Returns, Source
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.exploration.balance import Balance
from tests.envs import TINY_TRPO, Slider, tiny

OBS = np.linspace(-1, 1, 5)[:, None]


def after_an_episode(agent, total):
    """Pretend that the task policy has earned this, unless it is None. Update, and return what ``predict`` does."""
    agent.add_transitions(OBS[0], OBS[0], 0.0, OBS[0], False, False)
    if total is not None:
        agent._experience.returns.ended.append((total, 1000, int(Source.TASK), agent._experience.n_seen))
    return agent.update().predict(OBS, deterministic=True)[0]


@pytest.mark.slow
@pytest.mark.parametrize("keep_best", [True, False], ids=["kept", "control"])
def test_a_policy_that_did_better_is_kept_until_a_newer_one_matches_it(keep_best, tmp_path):
    agent = tiny(Slider(), planner_kwargs=TINY_TRPO | {"keep_best": keep_best}).learn(20)
    good = [after_an_episode(agent, 2.0 * count) for count in range(6)][-1]
    # A record: `good` earned it, and its successor is shown.
    assert not np.array_equal(after_an_episode(agent, 100.0), good)
    # Its scaling has to stay with it.
    agent.add_transitions(10 * OBS, 0 * OBS, np.zeros(5), 10 * OBS, np.zeros(5), np.zeros(5))
    assert np.array_equal(after_an_episode(agent, 20.0), good) == keep_best
    agent.save(tmp_path / "agent")
    agent = PCMLP.load(tmp_path / "agent", device="cpu")
    assert np.array_equal(after_an_episode(agent, 30.0), good) == keep_best
    assert not np.array_equal(after_an_episode(agent, 99.0), good)


def test_only_the_policy_that_finished_the_good_episode_is_kept():
    agent, actions = tiny(Slider()).learn(20), []
    for total in (0.0, 2.0, 4.0, 6.0, 8.0, None, None, None, 100.0, None, None, None, 20.0):
        actions.append(after_an_episode(agent, total))
    # It was planned just before the return of 100 came in. Its three successors led to the 20.
    assert [np.array_equal(actions[-1], other) for other in actions[7:-1]] == [True, False, False, False, False]


def progress_after(untrained, totals, length):
    returns = Returns()
    returns.ended = [(untrained, length, int(Source.UNTRAINED), length)]
    returns.ended += [(total, length, int(Source.TASK), length * count) for count, total in enumerate(totals, 2)]
    return returns.progress()


@pytest.mark.parametrize(("n_successes", "has_gained"), [(2, False), (10, True)], ids=["luck", "skill"])
def test_a_few_lucky_episodes_are_no_gain_that_a_policy_would_be_kept_for(n_successes, has_gained):
    # In a goal env, an episode now and then starts at its goal. All others earn the same.
    totals = [-50.0] * 30 + [0.0] * n_successes + [-50.0] * 30
    assert progress_after(-50.0, totals, 50).has_gained == has_gained


@pytest.mark.parametrize(("recent", "has_setback"), [(0.995, False), (0.9, True)])
def test_with_no_baseline_a_setback_is_a_fall_beyond_the_noise(recent, has_setback):
    assert Progress(recent, 1.0, 0, 0.01, -np.inf, False, 0).has_setback == has_setback


def test_one_outstanding_episode_does_not_undo_a_steady_gain():
    assert progress_after(0.0, [100.0] * 9 + [350.0] + [100.0] * 9, 200).has_gained


def test_planning_goes_on_from_a_policy_that_the_user_has_changed():
    agent = tiny(Slider(), planner_kwargs=TINY_TRPO | {"n_updates": 0}).learn(20)
    with th.no_grad():
        agent.policy.action_net.bias.fill_(0.7)
    assert (agent.learn(20).policy.action_net.bias == 0.7).all()


def followed(reward, time, progress=None, pays_at_endings=False):
    rng, flags = np.random.default_rng(0), np.zeros(time, bool)
    obs, action = rng.uniform(-1, 1, (2, time, 1))
    rewards = reward(obs[:, 0], action[:, 0])
    steps = Transitions(obs, action, rewards, obs, (rewards > 0) & pays_at_endings, flags, flags)
    balance = Balance(500)
    balance.follow(steps, steps.reward, np.ones(time), progress, time)
    return balance.coef, balance.share


def test_the_explorer_has_all_steps_while_reward_is_only_a_cost_of_acting_and_yields_to_a_guide():
    assert followed(lambda x, u: -1e-3 * u**2, 1500) == (15, 1)
    assert followed(lambda x, u: x - u**2, 1500) == (2.25, 0)


@pytest.mark.parametrize(("pays_at_endings", "share"), [(False, 0), (True, 0.75)])
def test_the_explorer_yields_to_a_rare_reward_unless_that_ends_the_episode(pays_at_endings, share):
    assert followed(lambda x, u: (x > 0.99) - 1e-3 * u**2, 1500, pays_at_endings=pays_at_endings) == (15, share)


def test_the_explorer_comes_back_once_the_return_has_stalled():
    def at(rise_time, reward):
        return followed(reward, 1000, Progress(1.0, 1.0, 0, 0.0, 0.0, False, rise_time))

    assert [at(time, lambda x, u: x) for time in (800, 400, 0)] == [(2.25, 0), pytest.approx((7.5, 0.375)), (15, 0.75)]
    rare = [at(time, lambda x, u: 1.0 * (x > 0.99)) for time in (800, 400, 0)]
    assert rare == [(15, 0), pytest.approx((15, 0.375)), (15, 0.75)]


@pytest.mark.parametrize("n_envs", [1, 4])
@pytest.mark.parametrize("share", [0.1, 0.75])
def test_whole_episodes_add_up_to_the_share(share, n_envs):
    balance, is_tasks, history = Balance(100), np.zeros(n_envs, bool), []
    balance.restore({"share": share})
    for time in range(6000):
        history.append(is_tasks := balance.assign(is_tasks, np.full(n_envs, time % 30 == 0)))
    assert 1 - np.mean(history) == pytest.approx(share, abs=0.02)
    assert np.ptp(np.reshape(history, (-1, 30, n_envs)).astype(int), axis=1).max() == 0


def test_the_weight_is_a_number_that_can_be_fixed_and_freed():
    agent = tiny(Slider()).learn(20)
    assert (agent.settings.bonus_coef, agent.bonus_coef) == ("auto", 2.25)
    agent.bonus_coef *= 3
    assert agent.learn(20).bonus_coef == agent._bonus.coef == agent.settings.bonus_coef == 6.75
    agent.bonus_coef = "auto"
    assert agent.learn(20)._bonus.coef == agent._balance.coef != 6.75
