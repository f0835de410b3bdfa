"""A slope for the user's NumPy functions, from a network that imitates them on imagined steps."""

import torch as th
from torch import nn

from sb3_pcmlp.core.nets import StackedMlp, adamw, descend, rate_share, take, with_slope_of

#: What functions may say of a step.
GIVEN = "reward", "terminated", "violation_cost", "change_cost"
_HIDDEN_WIDTHS = (96, 96)
_GRADIENT_STEPS, _BATCH_SIZE, _LEARNING_RATE = 10, 256, 5e-3
# An output's scale rises at once to that of its targets, and falls by this factor a fit. So rare events keep theirs.
_SCALE_DECAY = 0.95


class StandIn(nn.Module):
    """The values stay the functions' own. Where a function jumps, as at a goal, the network's slope is smooth."""

    #: Rows: the centre and the scale of each output.
    scale: th.Tensor

    def __init__(self, state_size: int, action_size: int) -> None:
        super().__init__()
        self.net = StackedMlp(1, [3 * state_size + action_size, *_HIDDEN_WIDTHS, len(GIVEN)])
        self.net.weights[-1].zero_()
        self.register_buffer("scale", th.zeros(2, len(GIVEN)))
        self.begin()

    def forward(self, inputs: th.Tensor, given: dict[str, th.Tensor]) -> dict[str, th.Tensor]:
        """The ``given`` values, with a slope in the heads' ``inputs``. They join the :attr:`examples`."""
        values = th.stack([given.get(name, inputs.new_zeros(len(inputs))).float() for name in GIVEN], dim=1)
        self.examples.append((inputs.detach(), values))
        sloped = with_slope_of(self.net(inputs)[0] * self.scale[1], values)
        return {name: sloped[:, GIVEN.index(name)] for name in given}

    def begin(self) -> None:
        """Start an iteration's fits."""
        self._optimizer, self._n_taken = adamw(self.net), 0
        self.examples: list[tuple[th.Tensor, th.Tensor]] = []

    def fit(self) -> None:
        """Learn from the :attr:`examples`."""
        if not self.examples:
            return
        inputs, values = map(th.cat, zip(*self.examples, strict=True))
        centre, scale = values.mean(dim=0), values.std(dim=0).maximum(_SCALE_DECAY * self.scale[1])
        self.scale.copy_(th.stack([self.scale[0].lerp(centre, 1 - _SCALE_DECAY * self.scale.any().float()), scale]))
        targets = (values - self.scale[0]) / scale.where(scale > 0, th.inf)
        batches = th.randint(len(inputs), (_GRADIENT_STEPS, _BATCH_SIZE), device=inputs.device)
        losses = (nn.functional.mse_loss(self.net(take(inputs, rows))[0], take(targets, rows)) for rows in batches)
        rates = [_LEARNING_RATE * rate_share(step, _GRADIENT_STEPS, self._n_taken) for step in range(_GRADIENT_STEPS)]
        self._n_taken += _GRADIENT_STEPS
        descend(self._optimizer, losses, rates)
