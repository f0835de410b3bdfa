"""Columns of a wide observation that are not needed to predict the rest are hidden, and only those."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th

from sb3_pcmlp import PCMLP
from sb3_pcmlp.diagnosis import counterfactual
from sb3_pcmlp.extensions.inputs.probe import _standardized
from sb3_pcmlp.extensions.inputs.redundancy import fit_readout, redundant_columns
from tests.envs import logged, modelling

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::sb3_pcmlp.LearningWarning")]

N_EXTRA = 80
POSITION, SPEED = 37, 5


class Cart(gym.Env):
    """A position and a speed, among readings that are curved functions of them, or prices that are drawn anew."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (N_EXTRA + 2,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, pay=lambda obs, action: -abs(obs[POSITION]), n_prices=0):
        self.pay, self.n_prices = pay, n_prices
        self.mixing = np.random.default_rng(0).normal(0, 0.7, (N_EXTRA + 2, 2))

    def observe(self):
        self.obs = np.tanh(self.mixing @ self.state)
        self.obs[len(self.obs) - self.n_prices :] = self.np_random.normal(size=self.n_prices)
        self.obs[[POSITION, SPEED]] = self.state
        return self.obs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = self.np_random.uniform(-1, 1, 2), 0
        return self.observe(), {}

    def step(self, action):
        reward, self.time = self.pay(self.obs, action[0]), self.time + 1
        self.state = self.state + np.array([0.1 * self.state[1], 0.5 * action[0] - 0.2 * self.state[1]])
        return self.observe(), reward, False, self.time == 25, {}


class Flipped(Cart):
    def step(self, action):
        return super().step(action * np.sign(self.obs[-1]))


class Crashing(Cart):
    def step(self, action):
        crashes = bool(self.obs[-1] * action[0] > 1)
        obs, reward, _, *rest = super().step(action)
        return obs, reward - 100 * crashes, crashes, *rest


class Bandit(Cart):
    def step(self, action):
        return *super().step(action)[:2], True, False, {}


def fitted(env, n_steps=1200, act=None, **options):
    agent = modelling(env, history=0, **options)
    agent.add_transitions(*logged(env, n_steps, act))
    return agent.plan(n_updates=0)


def seen(agent):
    return set(agent.cover.scaler.scale.nonzero()[:, 0].tolist())


@pytest.fixture(scope="module")
def agent():
    return fitted(Cart())


def test_readings_that_follow_from_the_state_are_hidden_wherever_they_stand(agent):
    (stand_in,) = seen(agent) - {POSITION}
    obs = logged(Cart(), 200)[0]
    assert np.linalg.lstsq(obs[:, [POSITION, stand_in]], obs[:, SPEED], rcond=None)[1] < 0.1 * 200 * obs[:, SPEED].var()
    assert any("not needed" in note for note in agent.diagnose().notes)


def test_hidden_readings_are_still_predicted_also_after_loading(agent, tmp_path):
    obs, action, _, next_obs, *_ = logged(Cart(), 200, seed=1)
    predicted = agent.imagine(obs, action)[0]
    assert np.abs(predicted - next_obs).mean() < 0.4 * np.abs(obs - next_obs).mean()
    agent.save(tmp_path / "agent")
    np.testing.assert_array_equal(PCMLP.load(tmp_path / "agent").imagine(obs, action)[0], predicted)


def test_a_model_env_shows_hidden_readings_that_fit_its_state(agent):
    obs = agent.make_model_env(100).reset()
    real = np.tanh(obs[:, [POSITION, SPEED]] @ Cart().mixing.T)
    assert np.abs(obs - real)[:, -30:].mean() < 0.25 * np.abs(real).mean()
    assert np.abs(obs[:, -30:]).max() <= 1


READS_THE_LAST = {
    "a term of the reward": Cart(lambda obs, _: obs[-1] - obs[POSITION], 30),
    "a price": Cart(lambda obs, action: obs[-1] * action - abs(obs[POSITION]), 30),
    "it flips the action": Flipped(n_prices=30),
    "it decides on a crash": Crashing(n_prices=30),
}
UNCLEAR = {
    "the reward has many small parts": Cart(lambda obs, _: obs[-30:].sum() - 5 * obs[POSITION], 30),
    "no reward yet": Cart(lambda *_: 0.0),
    "just a cost of acting": Cart(lambda _, action: -(action**2)),
}


@pytest.mark.parametrize("name", READS_THE_LAST)
def test_a_passing_reading_that_matters_is_kept_alone_among_its_like(name):
    assert seen(fitted(READS_THE_LAST[name], gradient_steps=1)) & set(range(N_EXTRA - 28, N_EXTRA + 2)) == {N_EXTRA + 1}


@pytest.mark.parametrize("name", UNCLEAR)
def test_no_column_is_redundant_unless_the_kept_ones_explain_the_reward(name):
    assert not fitted(UNCLEAR[name], gradient_steps=1)._extensions.by_name["inputs"].redundant


def test_an_env_whose_every_step_ends_keeps_the_column_that_pays():
    assert POSITION in seen(fitted(Bandit(), gradient_steps=1))


def test_what_a_logged_controller_reads_is_kept():
    agent = fitted(Cart(), act=lambda obs: np.float32(obs[:, [POSITION, SPEED]] @ [[-0.5], [-0.4]]), gradient_steps=1)
    assert len(seen(agent)) >= 2


def test_a_column_that_comes_to_matter_is_seen_again():
    agent = fitted(Cart(n_prices=30), gradient_steps=1)
    assert N_EXTRA + 1 not in seen(agent)
    agent.add_transitions(*logged(READS_THE_LAST["a term of the reward"], 2800, seed=1))
    assert N_EXTRA + 1 in seen(agent.plan(n_updates=0)) and len(seen(agent)) < 5


class Aimed(Cart):
    def __init__(self, target):
        super().__init__(lambda obs, _: -abs(obs[POSITION] - target))
        self.target = target

    def observe(self):
        super().observe()[0] = self.target
        return self.obs


def test_a_set_point_is_seen_as_soon_as_it_has_moved():
    agent = fitted(Aimed(0.0), gradient_steps=1)
    agent.add_transitions(*logged(Aimed(1.0), 50, seed=1))
    assert 0 in seen(agent.plan(n_updates=0)) and len(seen(agent)) < 5


def test_columns_that_start_to_move_later_bring_no_hidden_one_back():
    obs, action, reward, next_obs, *_ = logged(Cart(), 1200)

    def hidden(extra, before):
        now, after = np.column_stack([obs, extra[:-1]]), np.column_stack([next_obs, extra[1:]])
        return redundant_columns(*map(_standardized, (action, now, after, after - now, reward[:, None])), before)

    first = hidden(np.zeros((1201, 100)), [])
    assert len(first) > 70 and max(first) < N_EXTRA + 2
    assert hidden(np.random.default_rng(0).normal(size=(1201, 100)), first) == first


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_policy_that_was_trained_elsewhere_loses_no_column(is_whole):
    parameters = fitted(Cart(), hide_noise=False, gradient_steps=1).plan().get_parameters()
    agent = fitted(Cart(), gradient_steps=1) if is_whole else modelling(Cart(), history=0, gradient_steps=1)
    agent.set_parameters(parameters if is_whole else {"policy": parameters["policy"]}, exact_match=is_whole)
    agent.add_transitions(*logged(Cart(), 100 if is_whole else 1200, seed=1))
    assert len(seen(agent.plan(n_updates=0))) == N_EXTRA + 2


def test_columns_that_a_function_brought_back_stay():
    agent = fitted(Cart(), gradient_steps=1)
    agent.constraint_fn = lambda obs, action, next_obs: next_obs[:, 0] > 2
    agent.plan(n_updates=0).constraint_fn = None
    assert len(seen(agent.plan(n_updates=0))) == N_EXTRA + 2


def test_a_probe_on_few_steps_changes_nothing(agent, tmp_path):
    agent.save(tmp_path / "agent")
    loaded = PCMLP.load(tmp_path / "agent")
    loaded._extensions.by_name["inputs"].probed_at = 0
    loaded.add_transitions(*logged(Cart(), 250, seed=1))
    assert seen(loaded.plan(n_updates=0)) == seen(agent)


def test_trained_networks_lose_no_column():
    agent = fitted(Cart(), 900, gradient_steps=1)
    agent.add_transitions(*logged(Cart(), 1000, seed=1))
    assert len(seen(agent.plan(n_updates=0))) == N_EXTRA + 2


def test_hiding_can_be_turned_off_in_a_saved_agent(agent, tmp_path):
    agent.save(tmp_path / "agent")
    assert len(seen(PCMLP.load(tmp_path / "agent", hide_noise=False).plan(n_updates=0))) == N_EXTRA + 2


def test_a_rule_that_is_replayed_in_the_model_gets_sound_hidden_readings(agent):
    readings = []

    def rule(obs):
        readings.append(obs[-30:])
        return np.float32([-0.5 * obs[POSITION] - 0.4 * obs[SPEED]]).clip(-1, 1)

    steps, codec = agent._experience.steps(), agent._codec
    act = lambda rows: th.as_tensor(np.array([rule(obs) for obs in codec.obs.decode(rows.numpy())]))  # noqa: E731
    assert counterfactual.expected_gain(agent.world_model, steps, act)
    assert np.quantile(np.abs(readings), 0.99) < 2


@pytest.mark.parametrize("options", [{"hide_noise": False}, {"reward_fn": lambda obs, action, next_obs: -obs[:, 0]}])
def test_nothing_is_hidden_against_the_users_wish_or_from_their_function(options):
    assert len(seen(fitted(Cart(), **options))) == N_EXTRA + 2


def test_the_readout_is_least_squares_on_the_columns_that_move():
    first, second = np.random.default_rng(0).normal(size=(2, 50))
    obs = np.column_stack([first, np.full(50, 0.1), 3 * first - 2e-3 * second + 7, 1e3 * second])
    sources, slopes, _ = fit_readout(obs, [2])
    assert sources.tolist() == [0, 3]
    np.testing.assert_allclose(slopes, [[0, 0, 3, 0], [0, 0, -2e-6, 0]])
