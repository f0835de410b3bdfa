"""The default dynamics, and the maths of its parts."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_pcmlp.core.waves import Waves
from sb3_pcmlp.data.transitions import concatenate, stretch_marks
from sb3_pcmlp.interfaces import FitData
from sb3_pcmlp.world_model.dynamics.hybrid import HybridEnsemble, least_sufficient_blend
from sb3_pcmlp.world_model.dynamics.linear import LeastSquares
from tests.envs import AnySpaces, Slider, logged, stored, tiny


@pytest.fixture(autouse=True)
def seed():
    th.manual_seed(0)


def fitted(state, action, change, n_steps=300, speed=0.05, **options):
    model = HybridEnsemble(state.shape[1], action.shape[1], net_arch=[32, 32], **options)
    data = FitData(state, action, change, th.full(state.shape[1:], speed), None, th.ones(len(state)))
    model.fit(data, n_steps, 128, 1e-2)
    return model


def test_leave_one_out_predictions_equal_fits_without_that_row():
    inputs = th.randn(12, 3)
    targets = inputs @ th.randn(3, 2) + 0.3 * th.randn(12, 2)
    predicted = LeastSquares(3, 2).fit(inputs, targets, th.arange(12))
    table = np.c_[inputs, np.ones(12)]
    for row in range(12):
        weights = np.linalg.lstsq(np.delete(table, row, 0), np.delete(targets.numpy(), row, 0), rcond=None)[0]
        np.testing.assert_allclose(predicted[row], table[row] @ weights, atol=5e-3)


def test_a_column_that_mostly_rests_is_predicted_to_rest():
    inputs, linear = th.randn(500, 1), LeastSquares(1, 2)
    linear.fit(inputs, th.cat([inputs, inputs * (th.rand(500, 1) < 0.05)], dim=1), th.arange(2))
    assert linear(th.ones(1, 1)).tolist() == [[pytest.approx(1, abs=1e-4), 0]]


def test_the_simple_model_gets_what_the_steps_cannot_tell_apart():
    noise = th.randn(400, 1)
    simple, other = th.cat([noise] * 3, dim=1), th.cat([noise + 0.02 * th.randn(400, 1), 0 * noise, -noise], dim=1)
    assert least_sufficient_blend(simple, other).tolist() == [0, 1, 0.5]


def test_a_linear_column_gets_least_squares_and_a_curved_one_the_networks():
    state, action = th.randn(1000, 2), th.randn(1000, 1)
    model = fitted(state, action, th.cat([action - state[:, :1], state[:, :1].abs()], dim=1))
    assert model.blend.tolist() == [0, 1]
    # Far outside the data, where no network would be right.
    assert model(th.tensor([[50.0, 0.0]]), th.zeros(1, 1))[0, 0].item() == pytest.approx(-50, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("n_waves", "generalises"), [(16, True), (0, False)], ids=["waves", "control"])
def test_an_angle_is_understood_on_a_turn_that_was_never_seen(n_waves, generalises):
    angle, later = 6 * th.rand(2000, 1) - 3, 3 + 2.5 * th.rand(200, 1)
    model = fitted(angle, th.zeros(2000, 1), (2.5 * angle).sin(), 600, n_waves=n_waves)
    assert ((model(later, th.zeros(200, 1)) - (2.5 * later).sin()).abs().mean() < 0.25) == generalises


def test_waves_go_to_slow_columns_and_stay_as_they_are_when_the_scaling_moves():
    waves, obs = Waves(3, 12), th.randn(5, 3).double()
    waves.place(th.tensor([0.1, 0.5, 0.0]))
    assert waves.columns.sum(dim=1).tolist() == [10, 2, 0]
    values = []
    for scaling in (th.tensor([[0.0, 1, 2], [1, 2, 3]]), th.tensor([[7.0, -3, 0], [20, 0.5, 3]])):
        waves.follow(scaling.double())
        values.append(th.cat(waves(((obs - scaling[0]) / scaling[1]).float())))
    th.testing.assert_close(*values, atol=1e-4, rtol=0)


def test_waves_are_placed_anew_once_a_column_that_only_crept_has_moved():
    waves = Waves(2, 12)
    for scale, speeds in ((1e-6, [0.01, 0.5]), (0.1, [0.5, 0.1])):
        waves.follow(th.tensor([[0.0, 0.0], [scale, 1.0]]).double())
        waves.place(th.tensor(speeds))
    assert waves.columns.sum(dim=1).tolist() == [2, 10] and waves.log_frequencies.exp().max() < 4


def test_doubt_has_the_size_of_the_real_error_where_the_fit_is_poor():
    def change(state):
        return state + (state > 0.5) * 0.5 * (200 * state).sin()

    state, later = (th.rand(size, 1) * 2 - 1 for size in (2000, 1000))
    model, action = fitted(state, th.zeros(2000, 1), change(state), n_waves=0), th.zeros(1000, 1)
    doubt, miss = model.sample(later, action)[1], (model(later, action) - change(later)).abs()
    assert 0.5 < doubt[later > 0.6].mean() / miss[later > 0.6].mean() < 2
    assert doubt[later < 0.3].mean() < 0.2 * doubt[later > 0.6].mean()


def test_steps_keep_their_stretches_as_more_are_added():
    agent, log = tiny(Slider()), logged(Slider(), 400)
    agent.add_transitions(*(column[:190] for column in log))
    early = stretch_marks(stored(agent))
    agent.add_transitions(*(column[190:] for column in log))
    marks = stretch_marks(stored(agent))
    assert marks[:190].tolist() == early.tolist() and 25 < len(set(marks)) < 70
    with_twins = concatenate([stored(agent), stored(agent).take(np.arange(0, 400, 7))])
    assert stretch_marks(with_twins)[400:].tolist() == marks[::7].tolist()


@pytest.mark.parametrize("options", [{"n_members": 1}, {"n_members": 20}, {"net_arch": []}, {"net_arch": [4, 8]}])
@pytest.mark.parametrize("n_steps", [1, 40])
def test_any_shape_and_any_number_of_steps_give_finite_predictions(options, n_steps):
    agent = tiny(AnySpaces(spaces.Box(-1, 1, (3,))), dynamics_kwargs=options, steps_per_iteration=40).learn(n_steps)
    next_state, drift = agent.world_model.advance(th.zeros(4, 3), th.zeros(4, 1))
    assert agent.settings.dynamics == "hybrid" and next_state.isfinite().all() and not drift.isnan().any()


@pytest.mark.slow
def test_the_expected_error_of_rare_huge_jumps_is_about_their_size():
    """As at a hard landing. They are beyond the cap on the noise that is drawn."""
    state, action = th.rand(2000, 1) * 2 - 1, th.randn(2000, 1)
    is_rough = state[:, 0] > 0.9
    change = state.abs() + 15 * is_rough[:, None] * th.randn(2000, 1).sign()
    log_errors = fitted(state, action, change, 600).net.changes_and_errors(th.cat([state, action], dim=1))[1]
    assert 5 < log_errors[:, is_rough].median().exp() < 45
