"""On frozen steps, imagined changes have the mean and the spread of known distributions."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy.stats import poisson

from sb3_pcmlp import PCMLP
from sb3_pcmlp.tasks.operations import SERVICE_RATES
from sb3_pcmlp.world_model import chance_heads
from sb3_pcmlp.world_model.dynamics.chance import Chance

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
N_STEPS = 4000
NOISES = {
    "skewed": lambda random, n: random.exponential(1, n),
    "rare": lambda random, n: 5.0 * (random.random(n) < 0.05) + 0.01 * random.normal(size=n),
    "two peaks": lambda random, n: random.choice([-1.0, 1.0], n) + 0.1 * random.normal(size=n),
    "Gaussian": lambda random, n: random.normal(size=n),
}


def fitted(env_spaces, obs, action, next_obs, reward=0.0, **options):
    options |= {"planner_kwargs": {"n_updates": 0}, "gradient_steps": 60, "history": 0, "hide_noise": False, "seed": 0}
    agent, never = PCMLP.from_spaces(*env_spaces, **options), np.zeros(len(obs), bool)
    agent.add_transitions(obs, action, reward + 0 * obs[:, 0], next_obs, never, ~never)
    return agent.update()


def imagined_changes(agent, obs, action):
    model, rows = agent.world_model, np.tile(np.asarray(obs, float), (20_000, 1))
    vectors = model.codec.action.to_vector(th.tensor([action] * len(rows)))
    return model.scaler.restore(model.draw(model.scaler(rows), vectors)[0]) - rows


def test_skewed_rare_and_peaked_noise():
    random = np.random.default_rng(0)
    obs, action = random.normal(size=(N_STEPS, 4)), random.uniform(-1, 1, (N_STEPS, 1))
    noise = np.column_stack([draw(random, 100_000) for draw in NOISES.values()])
    env_spaces = spaces.Box(-np.inf, np.inf, (4,)), spaces.Box(-1, 1, (1,))
    changes = imagined_changes(fitted(env_spaces, obs, action, obs + action + noise[:N_STEPS]), np.zeros(4), 0.0)
    np.testing.assert_allclose(changes.mean(axis=0), noise.mean(axis=0), atol=0.12)
    np.testing.assert_allclose(changes.std(axis=0), noise.std(axis=0), rtol=0.4)
    # A Gaussian of the same mean and spread would give 0.16, 0.39 and 0.38.
    assert np.mean(changes[:, 0] < 0) < 0.08 and np.mean(abs(changes[:, 1] - 0.25) > 1) < 0.1
    assert np.mean(abs(changes[:, 2]) < 0.5) < 0.05


def test_a_rare_actions_luck_in_other_columns_is_not_taken_for_its_effect():
    random = np.random.default_rng(0)
    obs, action = random.integers(20, 30, (N_STEPS, 8)).astype(float), (random.random(N_STEPS) < 0.03).astype(int)
    change = random.poisson(1, obs.shape) + 2 * np.outer(action, np.arange(8) == 0)
    agent = fitted((spaces.Box(0, np.inf, (8,)), spaces.Discrete(2)), obs, action, obs + change)
    effect = (agent.imagine(obs, 0 * action + 1)[0] - agent.imagine(obs, 0 * action)[0]).mean(axis=0)
    luck = change[action == 1].mean(axis=0) - change[action == 0].mean(axis=0)
    assert effect[0] == pytest.approx(2, abs=0.4) and np.linalg.norm(effect[1:]) < np.linalg.norm(luck[1:]) / 2


@pytest.mark.parametrize("least_luck", [chance_heads._LEAST_LUCK, 1.0], ids=["default", "control"])
def test_imagined_shortages_cost_what_real_ones_do(least_luck, monkeypatch, tmp_path):
    monkeypatch.setattr(chance_heads, "_LEAST_LUCK", least_luck)
    random = np.random.default_rng(0)
    obs, action = random.integers([3, 2], [14, 9], (N_STEPS, 2)).astype(float), random.integers(2, 9, N_STEPS)
    balance = obs[:, 0] - random.poisson(5, N_STEPS)
    next_obs, reward = np.column_stack([balance.clip(min=0) + obs[:, 1], action]), -np.maximum(balance, -9 * balance)
    fitted((spaces.Box(0, np.inf, (2,)), spaces.Discrete(11)), obs, action, next_obs, reward).save(tmp_path / "agent")
    model, steps = PCMLP.load(tmp_path / "agent").world_model, np.repeat(np.arange(100), 500)
    imagined = model.expected_step(model.scaler(obs[steps]), th.eye(11)[action[steps]])[1].view(100, -1).mean(dim=1)
    balances = obs[:100, :1] - np.arange(40)
    real = -np.maximum(balances, -9 * balances) @ poisson.pmf(np.arange(40), 5)
    assert (np.abs(imagined.numpy() - real).mean() < 1.2) == (least_luck < 1)


def test_a_rare_goal_is_learned_beside_a_random_column():
    random = np.random.default_rng(0)
    obs, action = random.uniform(-1, 1, (N_STEPS, 3)), random.uniform(-1, 1, (N_STEPS, 2))
    next_obs = obs + np.column_stack([0.1 * action, random.exponential(1, N_STEPS)])
    is_goal = np.linalg.norm(next_obs[:, :2] - 0.5, axis=1) < 0.06
    agent = fitted((spaces.Box(-np.inf, np.inf, (3,)), spaces.Box(-1, 1, (2,))), obs, action, next_obs, 1.0 * is_goal)
    assert agent.world_model.dynamics.has_random_columns and agent.world_model.heads.luck > chance_heads._LEAST_LUCK
    assert agent.imagine(obs[is_goal], action[is_goal])[1].mean() > 0.2


def test_rare_events_keep_their_rate():
    random = np.random.default_rng(1)
    obs, action = random.integers(20, 30, (1000, 12)).astype(float), random.integers(2, size=1000)
    events = random.random(obs.shape) < 0.005
    agent = fitted((spaces.Box(0, np.inf, (12,)), spaces.Discrete(2)), obs, action, obs + events)
    np.testing.assert_allclose((agent.imagine(obs, action)[0] - obs).sum(axis=0), events.sum(axis=0), atol=0.5)
    drawn = np.mean([imagined_changes(agent, row, 0).mean() for row in obs[:20]])
    assert drawn == pytest.approx(events.mean(), rel=0.4)


def test_a_rare_event_is_expected_where_it_occurs():
    random = np.random.default_rng(0)
    obs = np.column_stack([np.zeros(N_STEPS), random.normal(size=(N_STEPS, 4))])
    is_near = obs[:, 1] > 1
    change = np.column_stack([is_near & (random.random(N_STEPS) < 0.06), np.zeros((N_STEPS, 4))])
    agent = fitted((spaces.Box(-9, 9, (5,)), spaces.Discrete(2)), obs, np.zeros(N_STEPS, int), obs + change)
    assert agent.imagine(obs, np.zeros(N_STEPS, int))[0][is_near, 0].sum() == pytest.approx(change.sum(), rel=0.3)


def test_a_column_stops_counting_as_random_once_it_is_fitted_well():
    misses, chance = th.as_tensor(np.random.default_rng(0).exponential(1, (1000, 1)) ** 2).float(), Chance(1)
    assert chance.review(misses, th.ones(1000, 1)) and chance.is_random.all()
    assert chance.review(misses / 50, th.ones(1000, 1) / 50) and not chance.is_random.any()


def test_a_deterministic_double_pendulum_is_not_taken_for_random():
    pytest.importorskip("sb3_pcmlp.tasks.dmc")
    agent = PCMLP("MlpPolicy", "dmc/acrobot-swingup-v0", planner_kwargs={"n_updates": 0}, seed=0).learn(1500)
    assert not agent.world_model.dynamics.chance.is_random.any()


def test_counts_stay_within_bounds_that_are_not_whole():
    obs, next_obs = np.random.default_rng(0).integers(6, size=(2, 500, 1)).astype(float)
    agent = fitted((spaces.Box(-0.5, 5.5, (1,)), spaces.Discrete(2)), obs, np.zeros(500, int), next_obs)
    assert np.unique(imagined_changes(agent, [0], 0)).tolist() == [0, 1, 2, 3, 4, 5]


def test_a_users_functions_see_counts_that_are_exactly_whole():
    seen = []

    def rule(obs):
        seen.append(np.ravel(obs))
        return 0

    def reward_fn(obs, action, next_obs):
        return rule(next_obs) - next_obs.sum(axis=1)

    agent = PCMLP("MlpPolicy", "pcmlp/Queues-v0", planner_kwargs={"n_updates": 1}, history=0, seed=0).learn(300)
    agent.diagnose(baseline=rule)
    agent.reward_fn = reward_fn
    env = agent.make_model_env(50)
    seen.extend([env.reset().ravel(), env.step(np.zeros(50, int))[0].ravel()])
    assert len(values := np.concatenate(seen)) > 10_000 and (values == values.round()).all()


@pytest.mark.parametrize("dynamics", ["hybrid", "ensemble"], ids=["default", "control"])
def test_queues_keep_their_rates_and_stay_counts(dynamics):
    env, steps = gym.make("pcmlp/Queues-v0", max_episode_steps=25), []
    obs = env.reset(seed=0)[0]
    for action in np.random.default_rng(0).choice(4, N_STEPS, p=SERVICE_RATES / SERVICE_RATES.sum()):
        next_obs, _, _, is_over, _ = env.step(action)
        steps.append((obs, action, next_obs))
        obs = env.reset()[0] if is_over else next_obs
    agent = fitted(
        (env.observation_space, env.action_space), *map(np.array, zip(*steps, strict=True)), dynamics=dynamics
    )
    jobs, waiting = np.array([1, 2, 0, 1]), np.array([2, 2, 0, 1])
    # A server finishes at least k jobs with probability p to the k.
    p = SERVICE_RATES / (1 + SERVICE_RATES)
    mean, changes = waiting - jobs - p * (1 - p**waiting) / (1 - p), imagined_changes(agent, jobs, 0)
    assert np.allclose(changes.mean(axis=0), mean, atol=0.1) == (dynamics == "hybrid")
    if dynamics == "hybrid":
        np.testing.assert_allclose(agent.imagine(jobs[None], np.array([0]))[0][0] - jobs, mean, atol=0.1)
        assert np.allclose(changes, changes.round(), atol=1e-4) and (jobs + changes).min() > -1e-4
        np.testing.assert_allclose(changes.std(axis=0), [0.72, 0.59, 0, 0.29], atol=0.17)
