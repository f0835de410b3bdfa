"""Stacked networks, and the one way in which they are trained."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch as th
from torch import nn

from sb3_pcmlp.core import checks, progress

#: A fit's gradient steps, batch size and learning rate.
Effort = tuple[int, int, float]

_WARM_UP_STEPS = 10
# The rate starts to fall after a third of a fit.
_DECAY_SLOPE = 1.5
_ROWS_DRAWN_AT_ONCE = 2**16


class StackedMlp(nn.Module):
    """
    Independent SiLU networks of one shape, run as one batched product: ``(members, B, in) -> (members, B, out)``.

    Its outputs carry no gradients, except while it is being trained.

    :param is_normalized: Whether each hidden layer has LayerNorm. Outputs then stay bounded far from the data.
    :param has_shortcut: Whether the last layer sees the inputs too, so the hidden ones learn only what is not linear
    """

    #: Of the hidden layers.
    activation: Callable[..., th.Tensor] = staticmethod(nn.functional.silu)

    def __init__(
        self, n_members: int, widths: Sequence[int], *, is_normalized: bool = False, has_shortcut: bool = False
    ) -> None:
        super().__init__()
        checks.network_size("net_arch", widths, n_members)
        self.n_members, self.is_normalized = n_members, is_normalized
        self.has_shortcut = has_shortcut and len(widths) > 2
        shapes = list(itertools.pairwise(widths))
        # Stored as (out, in), a narrow output layer runs four times faster than as (in, out).
        self.weights = nn.ParameterList(th.randn(n_members, n_out, n_in) / math.sqrt(n_in) for n_in, n_out in shapes)
        self.biases = nn.ParameterList(th.randn(n_members, 1, n_out) * 0.1 for _, n_out in shapes)
        if self.has_shortcut:
            self.weights[-1].data = nn.functional.pad(self.weights[-1].data, (0, widths[0]))
        # Indexing a ParameterList is slow enough to show in a rollout.
        self._layers = list(zip(self.weights, self.biases, strict=True))
        self.requires_grad_(False)

    def forward(self, inputs: th.Tensor, members: th.Tensor | None = None) -> th.Tensor:
        """The outputs of all members, or of those with the given numbers."""
        layers = self._layers if members is None else [(w[members], b[members]) for w, b in self._layers]
        hidden = inputs = inputs.expand(len(layers[0][0]), -1, -1)
        for weight, bias in layers[:-1]:
            hidden = th.baddbmm(bias, hidden, weight.mT)
            if self.is_normalized:
                hidden = th.layer_norm(hidden, hidden.shape[-1:])
            hidden = self.activation(hidden, inplace=not hidden.requires_grad)
        weight, bias = layers[-1]
        return th.baddbmm(bias, th.cat([hidden, inputs], dim=-1) if self.has_shortcut else hidden, weight.mT)

    def input_norms(self) -> th.Tensor:
        """For each member and input, the norm of its weights. In a loss, it drives useless inputs' weights to 0."""
        return self._layers[0][0].norm(dim=1)


def deal(rows: th.Tensor, n_members: int) -> tuple[th.Tensor, th.Tensor]:
    """The rows shuffled into equal hands, ``(members, B, width)``, a few twice to fill them; and their order."""
    order = th.randperm(len(rows) + -len(rows) % n_members, device=rows.device)
    return rows.index_select(0, order % len(rows)).view(n_members, -1, rows.shape[1]), order


def gather(hands: th.Tensor, order: th.Tensor, n_rows: int) -> th.Tensor:
    """Undo :func:`deal` on what was computed from its hands."""
    flat = hands.flatten(0, 1)
    return th.empty_like(flat).index_copy_(0, order, flat)[:n_rows]


def with_slope_of(smooth: th.Tensor, values: th.Tensor) -> th.Tensor:
    """``values``, with the gradient of ``smooth``: the straight-through estimator."""
    return values.detach() + (smooth - smooth.detach()) if smooth.requires_grad else values


def take(table: th.Tensor, rows: th.Tensor) -> th.Tensor:
    """``table[rows]``, several times faster."""
    return table.index_select(0, rows.view(-1)).view(*rows.shape, *table.shape[1:])


def draw_batches(probability: th.Tensor, n_batches: int, shape: tuple[int, ...]) -> Iterator[th.Tensor]:
    """Batches of row numbers, drawn with replacement."""
    size, probability = math.prod(shape), probability.double()
    n_at_once = max(_ROWS_DRAWN_AT_ONCE // size, 1)
    for first in range(0, n_batches, n_at_once):
        n_rows = min(n_at_once, n_batches - first) * size
        yield from th.multinomial(probability, n_rows, replacement=True).view(-1, *shape)


def fastest_dtype(device: th.device) -> th.dtype:
    """For large matrix products: bfloat16 where the CPU has instructions for it, which take a quarter of the time."""
    has_bfloat16 = device.type == "cpu" and th.cpu.get_capabilities().get("avx512_bf16")
    return th.bfloat16 if has_bfloat16 else th.float32


def rate_share(step: int, n_steps: int, n_earlier: int = 0) -> float:
    """
    The rate warms up and then falls to zero, so each fit ends settled and no optimiser state has to be saved.

    :param n_earlier: The steps that the optimiser has taken before this fit
    """
    return min((n_earlier + step + 1) / _WARM_UP_STEPS, 1.0, _DECAY_SLOPE * (1 - step / n_steps))


def minimize(
    module: nn.Module,
    losses: Iterator[th.Tensor],
    n_steps: int,
    learning_rate: float,
    weight_decay: float = 0.01,
    undecayed: Sequence[nn.Parameter] = (),
) -> float:
    """Take AdamW steps on the lazily computed ``losses``, and return the mean loss of the last tenth of them."""
    optimizer = adamw(module, weight_decay, undecayed)
    rates = (learning_rate * rate_share(step, n_steps) for step in progress.counted("fitting", range(n_steps), n_steps))
    return descend(optimizer, losses, rates)


def adamw(module: nn.Module, weight_decay: float = 0.01, undecayed: Sequence[nn.Parameter] = ()) -> th.optim.AdamW:
    decayed = [parameter for parameter in module.parameters() if all(parameter is not other for other in undecayed)]
    groups: list[dict[str, Any]] = [{"params": decayed}]
    if undecayed:
        groups.append({"params": undecayed, "weight_decay": 0.0})
    return th.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=weight_decay, fused=True)


def descend(optimizer: th.optim.Optimizer, losses: Iterator[th.Tensor], rates: Iterable[float]) -> float:
    """:func:`minimize` with any optimiser, and a step for each rate. A step whose loss is not finite is left out."""
    frozen = [weight for group in optimizer.param_groups for weight in group["params"] if not weight.requires_grad]
    values = []
    try:
        for weight in frozen:
            weight.requires_grad_(True)
        with th.enable_grad():
            for rate, loss in zip(rates, losses, strict=False):
                for group in optimizer.param_groups:
                    group["lr"] = rate
                values.append(loss.item())
                if math.isfinite(values[-1]):
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
    finally:
        optimizer.zero_grad()
        for weight in frozen:
            weight.requires_grad_(False)
    tail = values[-max(1, len(values) // 10) :]
    return sum(tail) / len(tail)
