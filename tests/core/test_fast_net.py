"""The hand-written gradients, against autograd."""

import pytest
import torch as th
from torch import nn

from sb3_pcmlp.core import fast_net
from sb3_pcmlp.core.fast_net import Descent, FastMlp


def by_autograd(net, inputs, slopes):
    parameters = [tensor.clone().requires_grad_() for layer in net._layers for tensor in layer]
    hidden = inputs
    for weight, bias in zip(parameters[:-2:2], parameters[1:-2:2], strict=True):
        hidden = hidden @ weight.mT + bias
        hidden = th.layer_norm(hidden, hidden.shape[-1:]).relu() if net.is_normalized else nn.functional.silu(hidden)
    hidden = th.cat([hidden, inputs], dim=-1) if net.has_shortcut else hidden
    outputs = hidden @ parameters[-2].mT + parameters[-1]
    return outputs.detach(), th.cat([part.ravel() for part in th.autograd.grad((outputs * slopes).sum(), parameters)])


@pytest.mark.parametrize(("has_bfloat16", "tolerance"), [(False, 1e-5), (True, 0.1)])
@pytest.mark.parametrize("options", [{}, {"is_normalized": True}, {"has_shortcut": True}])
@pytest.mark.parametrize("widths", [(5, 128, 128, 1), (5, 128, 3), (5, 2)])
def test_outputs_and_gradients_agree_with_autograd(widths, options, has_bfloat16, tolerance, monkeypatch):
    monkeypatch.setattr(fast_net, "has_bfloat16", lambda: has_bfloat16)
    th.manual_seed(0)
    net = FastMlp(2, widths, **options)
    net.weights[-1].normal_(0, 0.1)
    assert (net.hidden_dtype == th.bfloat16) == (has_bfloat16 and len(widths) > 2)
    inputs, slopes = th.randn(2, 32, 5), th.randn(2, 32, widths[-1])
    outputs, gradient = by_autograd(net, inputs, slopes)
    descent = Descent(net, 0.0)
    for own, exact in (
        (net(inputs), outputs),
        (descent.outputs(inputs), outputs),
        (descent.gradient(slopes), gradient),
    ):
        assert (own - exact).norm() < tolerance * exact.norm()


def test_a_fit_that_diverges_leaves_the_weights_alone():
    net = FastMlp(1, (1, 4, 1))
    before = nn.utils.parameters_to_vector(net.parameters()).clone()
    batches = fast_net.draw_in_bulk(th.ones(3), 2, 1, 4)
    fast_net.fit(net, th.ones(3, 1), lambda outputs, rows: outputs * th.nan, batches, 2, 0.1)
    assert th.equal(nn.utils.parameters_to_vector(net.parameters()), before)
