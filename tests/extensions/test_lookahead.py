"""Looking ahead: the observer, the set points, and what ``predict`` and ``explore`` do with them."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_pcmlp import PCMLP
from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.data import transitions
from sb3_pcmlp.extensions.lookahead import observer
from sb3_pcmlp.extensions.lookahead.set_points import find_set_points
from sb3_pcmlp.planners.shooting.shooter import discounted_returns
from tests.envs import TINY, TINY_TRPO, VARIANTS, AnySpaces, Reach, Slider, logged, same_weights, tiny, weights
from tests.plants import Integrating, Lag, lag_agent, mean_error, predicting


@pytest.fixture(scope="module")
def agent():
    return lag_agent(lookahead=3)


def reloaded(agent, tmp_path, **options):
    agent.save(tmp_path / "agent")
    return PCMLP.load(tmp_path / "agent", device="cpu", **options)


def test_returns_are_discounted_and_weighted_by_survival():
    rewards, ends = th.tensor([[1.0, 1.0], [2.0, th.nan]]), th.tensor([[0.5, 1.0], [0.0, 0.0]])
    returns = discounted_returns(rewards, ends, th.tensor([10.0, th.inf]), 0.9)
    assert returns.tolist() == pytest.approx([1 + 0.9 * 0.5 * (2 + 0.9 * 10), 1.0])


@pytest.mark.parametrize("ratio", [0.1, 1.0, 25.0])
def test_the_gain_is_kalmans_for_a_random_walk(ratio):
    """The walk's steps have ``ratio`` times the variance of the readings' noise."""
    prior = (ratio + np.sqrt(ratio**2 + 4 * ratio)) / 2
    assert observer.steady_gain(np.array(-1 / (ratio + 2))) == pytest.approx(prior / (prior + 1))


def test_only_the_noisy_reading_is_filtered(agent):
    gain, largest_miss = (agent.get_parameters()["_learned"][f"lookahead.{name}"] for name in ("gain", "largest_miss"))
    assert gain[0] < 0.9 and largest_miss[0] > 0 and (gain[1], largest_miss[1]) == (1, 0)


@pytest.mark.parametrize(
    ("env", "controller", "expected"),
    [(Lag(), Integrating(), [1]), (Lag(), None, []), (Lag(feedthrough=0.3), Integrating(), [])],
    ids=["set point", "random actions", "it moves the plant"],
)
def test_a_set_point_is_a_held_column_that_only_the_actions_follow(env, controller, expected):
    obs, action, reward, next_obs, terminated, _ = logged(env, 600, controller)
    codec = Codec(env.observation_space, env.action_space)
    steps = transitions.encode(codec, obs, action, reward, next_obs, terminated, terminated)
    assert find_set_points(steps, codec.obs) == expected


def test_a_set_point_far_outside_the_log_stays_where_it_is_and_moves_nothing(agent):
    next_obs = agent.imagine(np.float32([[0.1, 0.2], [0.1, 2.9]]), np.zeros((2, 1)))[0]
    assert next_obs[0, 0] == next_obs[1, 0] and next_obs[1, 1] == np.float32(2.9)


@pytest.mark.slow
def test_it_beats_the_logged_controller_and_the_policy_alone_does_not(agent, tmp_path):
    alone = reloaded(agent, tmp_path, lookahead=0)
    assert mean_error(predicting(agent)) < 0.8 * mean_error(Integrating()) < mean_error(predicting(alone))


@pytest.mark.slow
def test_the_running_bias_removes_the_offset_of_a_changed_plant(agent, monkeypatch):
    offset = mean_error(predicting(agent), load=-0.05, is_settled=True)
    monkeypatch.setattr(observer, "_BIAS_RATE", 0.0)
    assert offset < 0.02 and mean_error(predicting(agent), load=-0.05, is_settled=True) > 0.05


def test_it_obeys_the_constraint_and_the_reward_in_force(agent, tmp_path):
    obs = np.float32([0.0, 0.5])
    limited = reloaded(agent, tmp_path, constraint_fn=lambda obs, action, next_obs: action[:, 0] > 0.3)
    limited.plan(n_updates=0)
    lower = reloaded(agent, tmp_path, reward_fn=lambda obs, action, next_obs: -10 * next_obs[:, 0])
    free, held, down = (model.predict(obs, deterministic=True)[0][0] for model in (agent, limited, lower))
    assert down < free - 0.3 and held <= 0.3 < free


def test_the_state_is_per_env_and_survives_saving(agent, tmp_path):
    first, second = np.float32([[0.4, 0.2], [0.3, 0.2]]), np.float32([[0.2, 0.2], [0.2, 0.2]])
    state = agent.predict(first, deterministic=True)[1]
    both = reloaded(agent, tmp_path).predict(second, state, np.array([False, True]), deterministic=True)[0]
    went_on = agent.predict(second[0], (state[0][:1],), deterministic=True)[0]
    anew = agent.predict(second[1], None, np.array([True]), deterministic=True)[0]
    np.testing.assert_allclose(both, [went_on, anew], atol=1e-4)
    assert abs(went_on - anew) > 1e-3
    with pytest.raises(ValueError, match="not what the last call returned"):
        agent.predict(second[0], state)


def test_a_dropped_state_is_taken_back_if_the_episode_is_said_to_go_on_and_else_warned_of(agent):
    first, second = np.float32([[0.4, 0.2], [0.2, 0.2]])
    state = agent.predict(first, None, np.array([True]), deterministic=True)[1]
    dropped = agent.predict(second, None, np.array([False]), deterministic=True)[0]
    with pytest.warns(UserWarning, match="without `state`"):
        anew = agent.predict(second, deterministic=True)[0]
    assert agent.predict(second, state, deterministic=True)[0] == dropped != anew


@pytest.mark.slow
@pytest.mark.parametrize("target", [30.0, -500.0])
def test_it_follows_a_set_point_far_beyond_those_in_the_log(target):
    rng, level, rows = np.random.default_rng(0), 0.0, []
    for wanted in rng.uniform(-1, 1, 30).repeat(20):
        action = np.clip(0.25 * (wanted - level) + rng.normal(0, 0.05), -20, 20)
        rows.append(([level, wanted], [action], [level := 0.99 * level + action, wanted]))
    obs, actions, next_obs = map(np.array, zip(*rows, strict=True))
    next_obs[:-1] = obs[1:]
    box, options = spaces.Box(-np.inf, np.inf, (2,), np.float64), TINY | {"lookahead": 3, "history": 0}
    agent = PCMLP.from_spaces(
        box, spaces.Box(-20, 20, (1,)), reward_fn=lambda o, a, n: -abs(n[:, 0] - o[:, 1]), **options
    )
    agent.add_transitions(obs, actions, None, next_obs, *np.zeros((2, 600)))
    agent.plan(n_updates=1)
    level, state = 0.0, None
    for _ in range(80):
        action, state = agent.predict(np.array([level, target]), state, deterministic=True)
        level = 0.99 * level + action[0]
    assert level == pytest.approx(target, rel=0.05)


def test_the_prediction_stands_in_for_an_implausible_reading(agent):
    state = agent.predict(np.float32([0.2, 0.2]), None, np.array([True]), deterministic=True)[1]
    usual, wild = (agent.predict(np.float32([level, 0.2]), state, deterministic=True)[0] for level in (0.2, -9999))
    assert abs(wild - usual) < 0.1


def test_explore_looks_ahead_for_the_task_policy(agent, tmp_path):
    obs, means = np.tile(np.float32([0.0, 0.3]), (100, 1)), []
    for lookahead in (3, 0):
        model = reloaded(agent, tmp_path, lookahead=lookahead, bonus_coef=0)
        model._planner.explore = lambda state, *_, model=model: (
            model._planner.actor(is_collecting=True)(0, state)[0],
            None,
        )
        means.append(model.explore(obs)[0].mean())
        assert means[-1] == pytest.approx(model.predict(obs[0], deterministic=True)[0][0], abs=0.05)
    assert means[0] > means[1] + 0.15


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (Reach, {"history": 2}),
        (Slider, {"planner": "trpo", "planner_kwargs": TINY_TRPO}),
        (lambda: AnySpaces(spaces.Discrete(3), spaces.MultiDiscrete([2, 3])), {}),
        (lambda: gym.make("CartPole-v1"), {}),
    ],
)
def test_it_learns_and_acts_in_any_space(make, options):
    env = make()
    agent = tiny(env, lookahead=2, **options).learn(60)
    for deterministic in (True, False):
        action, state = agent.predict(env.reset()[0], deterministic=deterministic)
        action, state = agent.predict(env.step(action)[0], state, deterministic=deterministic)
        assert env.action_space.contains(action) and np.isfinite(state[0]).all()


def test_loading_with_a_lookahead_changes_no_weight(tmp_path):
    agent = tiny(Slider()).learn(40)
    loaded = reloaded(agent, tmp_path, lookahead=2)
    assert same_weights(weights(agent), weights(loaded))
    assert agent.predict(np.zeros(1))[1] is None and loaded.predict(np.zeros(1))[1] is not None


class OwnActions(ActorCriticPolicy):
    def _predict(self, observation, deterministic=False):
        return -super()._predict(observation, deterministic)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lookahead": -1}, "lookahead"),
        ({"lookahead": 2} | VARIANTS["mppi"], "policy network"),
        ({"lookahead": 2, "policy": OwnActions}, "overrides `_predict`"),
    ],
)
def test_what_cannot_look_ahead_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        PCMLP.from_spaces(Slider().observation_space, Slider().action_space, **TINY | options)


def test_among_many_discrete_actions_it_takes_the_best_that_it_has_tried():
    tried = []

    def reward_fn(obs, action, next_obs):
        tried.append(action)
        return -np.abs(action - best)

    best, env = 0, AnySpaces(spaces.Box(-1, 1, (2,)), spaces.Discrete(100))
    agent = tiny(env, lookahead=1, reward_fn=reward_fn, gamma=1e-6, history=0).learn(40)
    for best in range(0, 100, 5):
        tried.clear()
        action, _ = agent.predict(np.zeros(2, np.float32), episode_start=True, deterministic=True)
        assert abs(action - best) == np.abs(np.concatenate(tried) - best).min()
