"""Stacked networks that are trained without autograd, and in bfloat16 where the CPU is quicker for it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch as th
from torch import nn
from torch.optim.adamw import adamw

from sb3_pcmlp.core import progress
from sb3_pcmlp.core.nets import StackedMlp, rate_share

# In narrower layers, converting costs more than bfloat16 saves.
_NARROWEST_FOR_BFLOAT16 = 128
# Row numbers are drawn this many at a time.
_BULK = 2**16
_ATEN = th.ops.aten


@functools.cache
def has_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 in hardware. Emulated, it is slower than float32."""
    return th.backends.mkldnn.is_available() and bool(th.cpu.get_capabilities().get("avx512_bf16"))


class FastMlp(StackedMlp):
    """
    Weights are kept in float32, and so is the last layer's sum. It gives no gradients: :class:`Descent` trains it.

    :param is_normalized: LayerNorm and ReLU in place of SiLU. Outputs then stay bounded far from the data.
    :param has_shortcut: The last layer sees the inputs too, so the hidden ones need only learn what is not linear
    """

    def __init__(
        self, n_members: int, widths: Sequence[int], *, is_normalized: bool = False, has_shortcut: bool = False
    ) -> None:
        super().__init__(n_members, widths)
        self.has_shortcut = has_shortcut and len(widths) > 2
        if self.has_shortcut:
            self.weights[-1].data = nn.functional.pad(self.weights[-1].data, (0, widths[0]))
        self.requires_grad_(False)
        self.is_normalized = is_normalized
        self._is_wide = min(widths[1:-1], default=0) >= _NARROWEST_FOR_BFLOAT16

    @property
    def hidden_dtype(self) -> th.dtype:
        return th.bfloat16 if self._is_wide and self._layers[0][0].is_cpu and has_bfloat16() else th.float32

    def forward(self, inputs: th.Tensor, members: th.Tensor | None = None) -> th.Tensor:
        layers = self._layers if members is None else [(w[members], b[members]) for w, b in self._layers]
        dtype = self.hidden_dtype
        hidden = inputs.to(dtype).expand(len(layers[0][0]), -1, -1)
        for weight, bias in layers[:-1]:
            hidden = th.baddbmm(bias.to(dtype), hidden, weight.to(dtype).mT)
            if self.is_normalized:
                hidden = th.layer_norm(hidden, hidden.shape[-1:]).relu_()
            else:
                hidden = nn.functional.silu(hidden, inplace=True)
        weight, bias = layers[-1]
        return th.baddbmm(bias, self.last_inputs(hidden, inputs), weight.mT)

    def last_inputs(self, hidden: th.Tensor, inputs: th.Tensor) -> th.Tensor:
        if not self.has_shortcut:
            return hidden.float()
        return th.cat([hidden.float(), inputs.float().expand(len(hidden), -1, -1)], dim=-1)


class Descent:
    """AdamW on one flat copy of a network's weights. The network itself changes only in :meth:`write_back`."""

    def __init__(self, net: FastMlp, weight_decay: float) -> None:
        self.net, self.weight_decay = net, weight_decay
        self._parameters = [parameter for layer in net._layers for parameter in layer]
        self._flat = nn.utils.parameters_to_vector(self._parameters)
        self._gradient, self._mean, self._square = (th.zeros_like(self._flat) for _ in range(3))
        self._count = self._flat.new_zeros(())
        self._dtype = net.hidden_dtype
        # In float32 these are the same tensors.
        self._rounded, self._rounded_gradient = self._flat.to(self._dtype), self._gradient.to(self._dtype)
        #: Views of the flat weights, as ``(weight, bias)`` for each layer.
        self.layers, self._gradients = self._by_layer(self._flat), self._by_layer(self._gradient)
        self._hidden_layers = self._by_layer(self._rounded)[:-1]
        self._hidden_gradients = self._by_layer(self._rounded_gradient)[:-1]
        self._n_hidden = len(self._flat) - sum(parameter.numel() for parameter in self.layers[-1])

    def _by_layer(self, flat: th.Tensor) -> list[tuple[th.Tensor, th.Tensor]]:
        pieces = flat.split([parameter.numel() for parameter in self._parameters])
        views = [piece.view_as(parameter) for piece, parameter in zip(pieces, self._parameters, strict=True)]
        return list(zip(views[::2], views[1::2], strict=True))

    def outputs(self, inputs: th.Tensor) -> th.Tensor:
        """For inputs of shape ``(members, B, in)``. What :meth:`step` needs of them is kept."""
        self._rounded.copy_(self._flat)
        hidden = inputs.to(self._dtype)
        self._inputs, self._sums, self._moments = [hidden], [], []
        for weight, bias in self._hidden_layers:
            sums = th.baddbmm(bias, hidden, weight.mT)
            if self.net.is_normalized:
                hidden, *moments = th.native_layer_norm(sums, sums.shape[-1:], None, None, 1e-5)
                hidden.relu_()
                self._moments.append(moments)
            else:
                hidden = nn.functional.silu(sums)
            self._sums.append(sums)
            self._inputs.append(hidden)
        self._last = self.net.last_inputs(hidden, inputs)
        weight, bias = self.layers[-1]
        return th.baddbmm(bias, self._last, weight.mT)

    def gradient(self, slopes: th.Tensor) -> th.Tensor:
        """The flat gradient of a loss that has these ``slopes`` at the last :meth:`outputs`."""
        _accumulate(slopes, self._last, *self._gradients[-1])
        weight = self.layers[-1][0][..., : self._inputs[-1].shape[-1]].to(self._dtype)
        slopes = slopes.to(self._dtype)
        for index in reversed(range(len(self._hidden_layers))):
            slopes, sums = slopes * weight if slopes.shape[-1] == 1 else th.bmm(slopes, weight), self._sums[index]
            if self.net.is_normalized:
                slopes = _ATEN.threshold_backward(slopes, self._inputs[index + 1], 0)
                slopes = _ATEN.native_layer_norm_backward(
                    slopes, sums, sums.shape[-1:], *self._moments[index], None, None, (True, False, False)
                )[0]
            else:
                slopes = _ATEN.silu_backward(slopes, sums)
            _accumulate(slopes, self._inputs[index], *self._hidden_gradients[index])
            weight = self._hidden_layers[index][0]
        if self._dtype != th.float32:
            self._gradient[: self._n_hidden] = self._rounded_gradient[: self._n_hidden]
        return self._gradient

    def step(self, slopes: th.Tensor, learning_rate: float, input_costs: th.Tensor | None = None) -> None:
        """:param input_costs: For each input, what the norm of its weights adds to the loss"""
        gradient = self.gradient(slopes)
        if input_costs is not None:
            self._gradients[0][0].addcmul_(nn.functional.normalize(self.layers[0][0], dim=1), input_costs)
        state: Any = [self._flat], [gradient], [self._mean], [self._square], [], [self._count]
        options: Any = {"fused": True, "amsgrad": False, "maximize": False, "beta1": 0.9, "beta2": 0.99, "eps": 1e-8}
        adamw(*state, lr=learning_rate, weight_decay=self.weight_decay, **options)

    def write_back(self) -> None:
        """Give the network the new weights, unless they have diverged."""
        if self._flat.isfinite().all():
            for parameter, weights in zip(self._parameters, (w for layer in self.layers for w in layer), strict=True):
                parameter.copy_(weights)


def fit(
    net: FastMlp,
    inputs: th.Tensor,
    slopes_at: Callable[[th.Tensor, th.Tensor], th.Tensor],
    batches: Iterator[th.Tensor],
    n_steps: int,
    learning_rate: float,
    *,
    weight_decay: float = 0.01,
    input_costs: th.Tensor | None = None,
    masks: th.Tensor | None = None,
) -> None:
    """
    :param slopes_at: From a batch's outputs and row numbers to the derivatives of each row's loss
    :param masks: Of shape ``(members, 1, in)``: 0 for the inputs that a member does not see
    """
    descent = Descent(net, weight_decay)
    inputs = inputs.to(net.hidden_dtype)
    for step, rows in enumerate(progress.counted("fitting", batches, n_steps)):
        batch = take(inputs, rows) if masks is None else take(inputs, rows) * masks
        slopes = slopes_at(descent.outputs(batch), rows) / rows.shape[1]
        descent.step(slopes, learning_rate * rate_share(step, n_steps), input_costs)
    descent.write_back()


def take(table: th.Tensor, rows: th.Tensor) -> th.Tensor:
    """``table[rows]``, several times faster."""
    return table.index_select(0, rows.view(-1)).view(*rows.shape, *table.shape[1:])


def draw_in_bulk(probability: th.Tensor, n_batches: int, n_members: int, size: int) -> Iterator[th.Tensor]:
    """Batches of row numbers, of shape ``(members, size)``, drawn with replacement."""
    at_once = max(_BULK // (n_members * size), 1)
    for start in range(0, n_batches, at_once):
        n_rows = min(at_once, n_batches - start) * n_members * size
        yield from th.multinomial(probability, n_rows, replacement=True).view(-1, n_members, size)


def _accumulate(slopes: th.Tensor, inputs: th.Tensor, weight_gradient: th.Tensor, bias_gradient: th.Tensor) -> None:
    th.bmm(slopes.mT, inputs, out=weight_gradient)
    th.sum(slopes, dim=1, keepdim=True, out=bias_gradient)
