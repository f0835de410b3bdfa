"""Network building blocks."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch as th
from torch import nn

from sb3_pcmlp.core import checks, progress

_WARM_UP_STEPS = 10
# The rate starts to fall after a third of a fit.
_DECAY_SLOPE = 1.5


class StackedMlp(nn.Module):
    """Independent SiLU networks of one shape, run as one batched product: ``(members, B, in) -> (members, B, out)``."""

    def __init__(self, n_members: int, widths: Sequence[int]) -> None:
        super().__init__()
        checks.network_size("net_arch", widths, n_members)
        self.n_members = n_members
        shapes = list(itertools.pairwise(widths))
        # Stored as (out, in), a narrow output layer runs four times faster than as (in, out).
        self.weights = nn.ParameterList(th.randn(n_members, n_out, n_in) / math.sqrt(n_in) for n_in, n_out in shapes)
        self.biases = nn.ParameterList(th.randn(n_members, 1, n_out) * 0.1 for _, n_out in shapes)
        # Indexing a ParameterList is slow enough to show in a rollout.
        self._layers = list(zip(self.weights, self.biases, strict=True))

    def forward(self, inputs: th.Tensor, members: th.Tensor | None = None) -> th.Tensor:
        """The outputs of all members, or of those with the given numbers."""
        layers = self._layers if members is None else [(w[members], b[members]) for w, b in self._layers]
        hidden = inputs.expand(len(layers[0][0]), -1, -1)
        for weight, bias in layers[:-1]:
            hidden = nn.functional.silu(th.baddbmm(bias, hidden, weight.mT), inplace=not th.is_grad_enabled())
        weight, bias = layers[-1]
        return th.baddbmm(bias, hidden, weight.mT)


def deal(rows: th.Tensor, n_members: int) -> tuple[th.Tensor, th.Tensor]:
    """The rows shuffled into equal hands, ``(members, B, width)``, a few twice to fill them; and their order."""
    order = th.randperm(len(rows) + -len(rows) % n_members, device=rows.device)
    return rows.index_select(0, order % len(rows)).view(n_members, -1, rows.shape[1]), order


def gather(hands: th.Tensor, order: th.Tensor, n_rows: int) -> th.Tensor:
    """Undo :func:`deal` on what was computed from its hands."""
    flat = hands.flatten(0, 1)
    return th.empty_like(flat).index_copy_(0, order, flat)[:n_rows]


def draw_batches(probability: th.Tensor, n_batches: int, shape: tuple[int, ...]) -> Iterator[th.Tensor]:
    """Batches of row numbers, drawn with replacement."""
    cumulative = probability.double().cumsum(0)
    for _ in range(n_batches):
        points = th.rand(shape, dtype=th.float64, device=probability.device) * cumulative[-1]
        yield th.searchsorted(cumulative, points)


def rate_share(step: int, n_steps: int) -> float:
    """The rate warms up and then falls to zero, so each fit ends settled and no optimiser state has to be kept."""
    return min((step + 1) / _WARM_UP_STEPS, 1.0, _DECAY_SLOPE * (1 - step / n_steps))


def minimize(
    module: nn.Module,
    losses: Iterator[th.Tensor],
    n_steps: int,
    learning_rate: float,
    weight_decay: float,
    undecayed: Sequence[nn.Parameter] = (),
) -> float:
    """Take AdamW steps on the lazily computed ``losses``, and return the mean loss of the last tenth of them."""
    decayed = [parameter for parameter in module.parameters() if all(parameter is not other for other in undecayed)]
    groups: list[dict[str, Any]] = [{"params": decayed}, {"params": undecayed, "weight_decay": 0.0}]
    optimizer = th.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=weight_decay, fused=True)
    values = []
    with th.enable_grad():
        for step in progress.counted("fitting", range(n_steps), n_steps):
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * rate_share(step, n_steps)
            loss = next(losses)
            values.append(loss.item())
            if math.isfinite(values[-1]):
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    tail = values[-max(1, n_steps // 10) :]
    return sum(tail) / len(tail)
