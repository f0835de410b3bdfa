"""One policy collects for reward plus bonus, and its average acts for the task."""

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_pcmlp import PCMLP
from sb3_pcmlp.cover.bonus import auto_coef, bonus_scale
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.planners.trpo.bonus_policy import with_flag
from tests.envs import TINY_SLOPE, Reach, Slider, logged, modelling, tiny

OBS = np.linspace(-1, 1, 5)[:, None]


@pytest.mark.slow
@pytest.mark.parametrize("planner", ["trpo-slope", "trpo"])
@pytest.mark.parametrize("bonus_coef", [300, 0], ids=["bonus", "control"])
def test_collection_leaves_the_well_known_best_place_and_predict_goes_there(planner, bonus_coef):
    options = {"planner": planner, "planner_kwargs": {"n_envs": 64, "n_updates": 20}, "gamma": 0.9, "history": 0}
    agent = modelling(Slider(), bonus_coef=bonus_coef, gradient_steps=100, feature_map_kwargs={}, **options)
    agent.add_transitions(*logged(Slider(), 200))
    agent.update()
    obs, action = np.random.default_rng(0).uniform([[[0.3]], [[-1]]], [[[0.7]], [[1]]], (2, 700, 1))
    agent.add_transitions(obs, action, -np.abs(obs + 0.1 * action - 0.5)[:, 0], obs + 0.1 * action, *np.zeros((2, 700)))
    agent.update().update()

    def distances(act):
        position = np.full((32, 1), 0.5)
        for _ in range(15):
            position = position + 0.1 * act(position)[0]
        return np.abs(position - 0.5).mean()

    assert distances(lambda obs: agent.predict(obs, deterministic=True)) < 0.15
    assert (distances(agent.explore) > 0.3) == (bonus_coef > 0)


def test_predict_uses_a_running_average_of_the_weights_which_survives_saving(tmp_path):
    agent, average = tiny(Slider(), planner_kwargs=TINY_SLOPE | {"averaging": 0.6}).learn(20), 0
    for kept in (0, 1 / 2, 0.6, 0.6):
        newest = agent._planner.newest.action_net.bias.item()
        average = kept * average + (1 - kept) * newest
        assert agent.policy.action_net.bias.item() == pytest.approx(average, abs=1e-6)
        assert (average == newest) == (kept == 0)
        agent.save(tmp_path / "agent")
        agent = PCMLP.load(tmp_path / "agent", device="cpu").update()


class Stretch(FlattenExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.gain = th.nn.Parameter(th.ones(1))

    def forward(self, observations):
        return self.gain * observations


def test_a_features_extractor_is_averaged_too():
    agent = tiny(Slider(), policy_kwargs={"features_extractor_class": Stretch}).learn(20)
    first = agent.policy.features_extractor.gain.item()
    second = agent.update()._planner.newest.features_extractor.gain.item()
    assert first != second and agent.policy.features_extractor.gain.item() == pytest.approx((first + second) / 2)


@pytest.mark.parametrize("env", [Slider, Reach])
def test_new_statistics_change_neither_the_actions_nor_the_values(env):
    agent = tiny(env()).learn(40)
    planner, scaler, rows = agent._planner, agent.cover.scaler, agent.cover.reservoir.read()[0].obs
    obs = agent.world_model.codec.obs.decode(rows)

    def answers():
        inputs = with_flag(scaler(rows), 1.0)
        predicted = th.as_tensor(agent.predict(obs, deterministic=True)[0])
        return predicted, planner.learning.outputs(inputs), planner.critic(inputs)

    before, scale, planner.n_updates = answers(), scaler.scale.clone(), 0
    far = agent.world_model.codec.obs.decode(1.5 * rows + 0.2)
    agent.add_transitions(far, np.zeros((40, 1)), np.zeros(40), far, *np.zeros((2, 40)))
    agent.update()
    assert (scaler.scale > 1.2 * scale).all() and th.equal(agent.policy.front.scaler.scale, scaler.scale)
    th.testing.assert_close(answers(), before, atol=1e-4, rtol=1e-3)


def test_a_column_that_had_hardly_moved_does_not_saturate_the_policy_once_it_does():
    agent = tiny(Slider(extra=lambda step: step % 7 * (1e-6 if step <= 40 else 1))).learn(80)
    assert np.abs(agent.predict(np.array([[0.0, 0], [0, 6]]), deterministic=True)[0]).max() < 0.9


def test_planning_goes_on_from_a_policy_that_the_user_has_changed():
    agent = tiny(Slider()).learn(60)
    with th.no_grad():
        agent.policy.action_net.bias.fill_(0.7)
    assert agent.learn(20).policy.action_net.bias.item() == pytest.approx(0.7, abs=0.05)
    assert agent._planner.newest.action_net.bias.item() == pytest.approx(0.7, abs=0.1)


def paid(reward, pays_at_endings=False):
    flags, (obs, action) = np.zeros(1500, bool), np.random.default_rng(0).uniform(-1, 1, (2, 1500, 1))
    rewards = reward(obs[:, 0], action[:, 0])
    return Transitions(obs, action, rewards, obs, (rewards > 0) & pays_at_endings, flags, flags), rewards, np.ones(1500)


@pytest.mark.parametrize(
    ("reward", "coef"),
    [
        (lambda x, u: 0 * u - 1, 15),
        (lambda x, u: -1e-3 * u**2, 60),
        (lambda x, u: (x > 0.99) - 1e-3 * u**2, 1),
        (lambda x, u: x - u**2, 1),
    ],
    ids=["constant", "a cost of acting", "rare", "a guide"],
)
def test_the_bonus_weighs_more_until_a_reward_depends_on_the_state(reward, coef):
    assert auto_coef(*paid(reward)) == coef


def test_a_reward_that_ends_the_episode_does_not_lower_the_bonus():
    assert auto_coef(*paid(lambda x, u: (x > 0.99) - 1e-3 * u**2, pays_at_endings=True)) == 60


def test_a_prize_that_ends_the_episode_sets_the_bonuss_scale_only_if_nothing_else_is_paid():
    assert bonus_scale(*paid(lambda x, u: 100 * (x > 0.9) - u**2, True)) == pytest.approx(np.sqrt(4 / 45), rel=0.05)
    assert bonus_scale(*paid(lambda x, u: 100.0 * (x > 0.9), True)) == pytest.approx(100 * np.sqrt(0.0475), rel=0.15)


def test_the_weight_is_a_number_that_can_be_fixed_and_freed():
    agent = tiny(Slider()).learn(20)
    assert (agent.settings.bonus_coef, agent.bonus_coef) == ("auto", 1)
    agent.bonus_coef *= 3
    assert agent.learn(20).bonus_coef == agent._bonus.coef == agent.settings.bonus_coef == 3
    agent.bonus_coef = "auto"
    assert agent.learn(20)._bonus.coef == agent.bonus_coef == 1
