"""The default model learns distributions. The paper's is the control."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_pcmlp.world_model import chance_heads
from sb3_pcmlp.world_model.chance_heads import find_limits
from tests.envs import AnySpaces, modelling

pytestmark = pytest.mark.filterwarnings("ignore::sb3_pcmlp.LearningWarning")
N = 3000
BOTH = pytest.mark.parametrize(("dynamics", "works"), [("hybrid", True), ("noisy", True), ("ensemble", False)])


def fitted(env, dynamics, obs, action, reward, next_obs, terminated=None):
    options = {"steps_per_iteration": N, "buffer_size": N, "batch_size": 256, "history": 0}
    agent = modelling(env, dynamics=dynamics, **options)
    agent.add_transitions(obs, action, reward, next_obs, np.zeros(N) if terminated is None else terminated, np.zeros(N))
    th.manual_seed(0)
    return agent.update().world_model


@th.no_grad()
def draws(model, obs, action):
    state = model.scaler(model.codec.obs.encode(np.repeat([obs], 4000, axis=0)))
    step = model.step(state, th.tensor([action]).repeat(4000, 1))
    return step._replace(next_state=model.scaler.restore(step.next_state))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.slow
@BOTH
def test_noise_is_drawn_where_it_is(dynamics, works, rng):
    obs, action = rng.uniform(-1, 1, (2, N, 1))
    next_obs = obs + 0.1 * action + 0.2 * (obs > 0) * rng.normal(size=(N, 1))
    model = fitted(AnySpaces(spaces.Box(-9, 9, (1,))), dynamics, obs, action, obs[:, 0], next_obs)
    calm, rough = (draws(model, [x], [0.0]) for x in (-0.6, 0.6))
    assert (abs(rough.next_state.std() - 0.2) < 0.04) == works
    assert calm.next_state.std() < 0.03 and calm.drift.mean() < 0.05
    # The default model cannot tell noise that is only in places from a poor fit there.
    assert (rough.drift.mean() < 0.05) == (dynamics != "hybrid")


@pytest.mark.slow
def test_noise_that_is_everywhere_is_little_doubt(rng):
    obs, action = rng.uniform(-1, 1, (2, N, 1))
    next_obs = obs + 0.1 * action + 0.2 * rng.normal(size=(N, 1))
    model = fitted(AnySpaces(spaces.Box(-9, 9, (1,))), "hybrid", obs, action, obs[:, 0], next_obs)
    steps = draws(model, [0.3], [0.0])
    assert steps.next_state.std() == pytest.approx(0.2, abs=0.04) and steps.drift.mean() < 0.05


@pytest.mark.slow
@BOTH
def test_a_rare_reward_and_a_rare_termination_have_their_true_means(dynamics, works, rng):
    obs, action = rng.uniform(-1, 1, (2, N, 1))
    reward, terminated = 20.0 * (rng.random(N) < 0.03), rng.random(N) < 0.04
    model = fitted(AnySpaces(spaces.Box(-9, 9, (1,))), dynamics, obs, action, reward, obs + 0.1 * action, terminated)
    steps = [draws(model, [x], [0.0]) for x in np.linspace(-0.9, 0.9, 10)]
    imagined = np.mean([(step.reward.mean(), step.terminated.float().mean()) for step in steps], axis=0)
    for mean, real in zip(imagined, (reward, terminated), strict=True):
        assert (abs(mean - real.mean()) < 2.5 * real.std() / N**0.5) == works


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize("action_space", [spaces.Discrete(2), spaces.Box(-1, 1, (2,))], ids=["discrete", "continuous"])
def test_categories_are_drawn_with_their_chances(dynamics, works, action_space, rng):
    obs, moves = rng.integers(4, size=N), rng.choice(3, N, p=[0.6, 0.3, 0.1])
    action = np.zeros(N, int) if action_space.shape == () else np.tile([1.0, 0.0], (N, 1))
    model = fitted(AnySpaces(spaces.Discrete(5), action_space), dynamics, obs, action, np.zeros(N), (obs + moves) % 4)
    chances = draws(model, 1, [1.0, 0.0]).next_state.mean(axis=0)
    assert np.allclose(chances, [0, 0.6, 0.3, 0.1, 0], atol=0.06) == works


@pytest.mark.slow
@BOTH
def test_bits_are_drawn_with_their_chances(dynamics, works, rng):
    obs, next_obs = rng.integers(2, size=(N, 2)), (rng.random((N, 2)) < [0.2, 0.7]).astype(int)
    model = fitted(AnySpaces(spaces.MultiBinary(2)), dynamics, obs, np.zeros((N, 1)), np.zeros(N), next_obs)
    assert np.allclose(draws(model, [0, 1], [0.0]).next_state.mean(axis=0), [0.2, 0.7], atol=0.06) == works


@pytest.mark.slow
@pytest.mark.parametrize("dynamics", ["hybrid", "noisy"])
def test_a_world_without_noise_gets_none_even_far_from_the_data(dynamics, rng):
    obs, action = rng.uniform(-1, 1, (2, N, 1))
    model = fitted(AnySpaces(spaces.Box(-9, 9, (1,))), dynamics, obs, action, obs[:, 0], obs + 0.1 * action)
    # One outcome for each member.
    assert len(np.unique(draws(model, [2.5], [1.0]).next_state.round(5))) <= 2


def test_a_limit_is_found_in_the_column_that_explains_the_terminations():
    """Column 1 is high at two of the falls as well, and column 2 at a single ending."""
    others = th.tensor([[0.0, 0, 0], [0.5, 1, 0], [0.7, 0, 0], [0.9, 0, 1]])
    last = th.tensor([[1.1, 2, 0], [1.2, 3, 0], [1.3, 0, 0], [0.0, 0, 5]])
    slopes, offsets = find_limits(last, others)
    assert slopes.nonzero().tolist() == [[0]]
    assert (slopes[0] * th.tensor([0.5, 1.0, 1.5]) + offsets[0]).tolist() == pytest.approx([0, 0.5, 1], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("has_limits", [True, False], ids=["limits", "control"])
def test_a_fall_is_foreseen_in_states_unlike_the_few_falls_seen(has_limits, monkeypatch):
    if not has_limits:
        monkeypatch.setattr(chance_heads, "_FEWEST_TRIPS", 99)
    rng, box = np.random.default_rng(0), spaces.Box(-9, 9, (12,), np.float64)
    obs = rng.uniform(-1, 1, (600, 12))
    obs[::100, 0], obs[::100, 1:4] = 1.02, 0.9
    agent = modelling(AnySpaces(box), history=0, hide_noise=False)
    agent.add_transitions(obs, np.zeros((600, 1)), np.ones(600), obs * 1.001, obs[:, 0] > 1.01, np.zeros(600))
    tried = np.column_stack([np.full(50, 1.1), rng.uniform(-1, 0, (50, 11))])
    assert agent.plan(n_updates=0).imagine(tried, np.zeros((50, 1)))[2].all() == has_limits
