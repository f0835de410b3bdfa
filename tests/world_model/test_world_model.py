import numpy as np
import pytest
import torch as th

from sb3_pcmlp.interfaces import FitData
from sb3_pcmlp.world_model.dynamics.ensemble import Ensemble
from sb3_pcmlp.world_model.dynamics.gaussian import GaussianEnsemble
from sb3_pcmlp.world_model.dynamics.knr import Knr
from tests.envs import Slider, modelling


def fit_data(state, action, change, continues=None):
    continues = th.zeros(len(state), dtype=th.bool) if continues is None else continues
    return FitData(state, action, change, th.full((state.shape[1],), 0.5), continues, th.ones(len(state)))


def test_the_l_step_loss_feeds_the_model_its_own_predictions_within_an_episode():
    model = Ensemble(1, 1, n_members=1, net_arch=[], loss_steps=3)
    with th.no_grad():
        model.net.weights[0].copy_(th.tensor([[[2.0, 0.0]]]))
        model.net.biases[0].zero_()
    state, change = th.tensor([[1.0], [50.0], [60.0]]), th.tensor([[0.5], [1.0], [1.0]])
    data = fit_data(state, th.zeros(3, 1), change, th.tensor([True, False, False]))
    # It predicts 2, moves to 1 + 2 × 0.5 = 2, and predicts 4. Then the episode is over.
    assert model.loss(data, th.tensor([[0]])).item() == pytest.approx((abs(2 - 0.5) + abs(4 - 1)) / 2)


@pytest.mark.parametrize("n_rows", [1, 7, 64])
def test_each_sampled_row_is_one_members_prediction_for_that_row(n_rows):
    model, (state, action) = Ensemble(2, 2, n_members=3), th.randn(2, n_rows, 2)
    members = model.net(th.cat([state, action], dim=1))
    change, doubt = model.sample(state, action)
    distances = [(members - opinion).norm(dim=-1).min(dim=0) for opinion in (change, change - 2 * doubt)]
    assert all(distance.values.max() < 1e-5 for distance in distances)
    assert (distances[0].indices != distances[1].indices).all()


def test_a_gaussian_ensemble_learns_the_mean_and_a_noise_that_depends_on_the_state():
    th.manual_seed(0)
    state, action = 2 * th.rand(2, 4000, 1) - 1
    noise = th.where(state > 0, 0.5, 0.1)
    model = GaussianEnsemble(1, 1, n_members=2, net_arch=[32])
    model.fit(fit_data(state, action, action + noise * th.randn_like(noise)), 600, 128, 2e-2)
    for position, std in ((-0.6, 0.1), (0.6, 0.5)):
        at = th.full((4001, 1), position), th.full((4001, 1), 0.3)
        changes, doubts = model.sample(*at)
        assert (model(*at).mean().item(), changes.mean().item()) == pytest.approx((0.3, 0.3), abs=0.06)
        assert (changes.std().item(), doubts.mean().item()) == pytest.approx((std, std), rel=0.25)


def test_only_the_elites_are_used_and_they_are_the_best_on_withheld_steps():
    th.manual_seed(0)
    model, (state, action) = GaussianEnsemble(1, 1, n_members=4, n_elites=2, net_arch=[]), th.randn(2, 200, 1)
    with th.no_grad():
        model.net.weights[0].zero_()
        model.net.biases[0][:, 0] = th.tensor([[9.0, -30], [1.5, -30], [-4.0, -30], [0.7, -30]])
    model.fit(fit_data(state, action, th.ones(200, 1)), 1, 8, 0.0)
    assert set(model.sample(state, action)[0].round(decimals=1).flatten().tolist()) == set(
        th.tensor([0.7, 1.5]).tolist()
    )
    assert model(state, action).mean().item() == pytest.approx(1.1)


@pytest.mark.parametrize(("options", "tolerance"), [({}, 0.02), ({"solver": "sgd", "step_size": 1.0}, 0.15)])
def test_a_knr_recovers_its_own_kind_of_system(options, tolerance):
    th.manual_seed(0)
    model = Knr(2, 1, feature_map_kwargs={"n_features": 8}, **options)
    state, action = th.randn(4000, 2), th.rand(4000, 1)
    truth = model.features(th.cat([state, action], dim=1)) @ th.randn(8, 2)
    assert (model(state, action) - truth).abs().mean() > 0.3
    model.fit(fit_data(state, action, truth + 0.1 * th.randn_like(truth)), 40, 100, 0.0)
    assert (model(state, action) - truth).abs().mean() < tolerance
    assert (model.sample(state, action)[0] - model(state, action)).std().item() == pytest.approx(0.1, abs=tolerance)


@pytest.mark.slow
def test_a_goal_seen_once_in_two_thousand_steps_is_learned():
    rng = np.random.default_rng(0)
    obs, action = rng.uniform(-1, 0.8, (2000, 1)), rng.uniform(-1, 1, (2000, 1))
    obs[700], action[700] = 0.95, 0.5
    goal = np.arange(2000) == 700
    agent = modelling(Slider(), steps_per_iteration=2000, batch_size=256)
    agent.add_transitions(obs, action, 100 * goal - 0.1 * action[:, 0] ** 2, obs + 0.1 * action, goal, np.zeros(2000))
    _, reward, terminated = agent.plan(n_updates=0).imagine(
        np.array([[1.0], [1.1], [0.5]]), np.array([[1], [0.2], [1]])
    )
    assert terminated.tolist() == [True, True, False]
    np.testing.assert_allclose(reward, [100, 100, -0.1], atol=0.05)
