import numpy as np
import pytest
import torch as th

from sb3_pcmlp.core import popart
from sb3_pcmlp.core.nets import StackedMlp, draw_batches, minimize


def test_a_linear_network_finds_the_least_squares_line_and_then_carries_no_gradients():
    th.manual_seed(0)
    net, inputs = StackedMlp(1, [1, 1]), th.randn(64, 1)
    targets = 2 * inputs + 1 + th.randn(64, 1)
    minimize(net, iter(lambda: (net(inputs) - targets).square().mean(), None), 300, 0.1, weight_decay=0.0)
    line = np.polyfit(inputs[:, 0], targets[:, 0], 1)
    np.testing.assert_allclose([net.weights[0].item(), net.biases[0].item()], line, atol=0.01)
    assert not net(inputs).requires_grad


def test_a_loss_that_is_not_finite_changes_no_weight():
    net = StackedMlp(1, [1, 4, 1])
    before = [weight.clone() for weight in net.parameters()]
    minimize(net, iter(lambda: net(th.ones(3, 1)).sum() * th.nan, None), 2, 0.1)
    assert all(map(th.equal, before, net.parameters()))


def test_rows_are_drawn_with_their_probability():
    th.manual_seed(0)
    rows = th.cat(list(draw_batches(th.tensor([1.0, 0.0, 3.0]), 10, (1000,))))
    assert th.bincount(rows).tolist() == pytest.approx([2500, 0, 7500], rel=0.05)


def test_popart_moves_the_scale_and_keeps_the_predictions():
    scale, weight, bias = th.tensor([1.0, 2.0]), th.tensor([3.0]), th.tensor([0.5])
    popart.follow(scale, th.tensor([10.0, 30.0]), 1.0, (weight, bias))
    assert scale.tolist() == [20, 10]
    assert ((weight * 7 + bias) * scale[1] + scale[0]).item() == pytest.approx((3 * 7 + 0.5) * 2 + 1)
