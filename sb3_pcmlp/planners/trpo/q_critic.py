"""An action-value network, which learns from real and imagined steps alike."""

from collections.abc import Sequence

import torch as th
from torch import nn

from sb3_pcmlp.core import popart
from sb3_pcmlp.core.nets import StackedMlp, adamw, descend, rate_share, take

# How fast the scale of the output follows that of the targets.
_SCALE_RATE = 0.1


class QCritic(nn.Module):
    """
    ``Q(s, a)``, in the units of rewards. The networks predict standardised values, so those units do not matter.

    :param n_members: The number of networks. Their mean is used: their minimum teaches a body to stand still.
    :param net_arch: The widths of the hidden layers
    :param activation: Its name in ``torch.nn.functional``
    """

    #: The mean and the standard deviation of the targets. The latter is 0 until the first fit.
    scale: th.Tensor

    def __init__(
        self, input_size: int, n_members: int, net_arch: Sequence[int], activation: str, learning_rate: float
    ) -> None:
        super().__init__()
        self._shape, self.learning_rate = (n_members, [input_size, *net_arch, 1]), learning_rate
        self.net = self._new_net()
        self.net.activation = getattr(nn.functional, activation)
        self.register_buffer("scale", th.zeros(2))

    def _new_net(self) -> StackedMlp:
        return StackedMlp(*self._shape, is_normalized=True)

    def forward(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        return self.net(th.cat([state, action], dim=-1)).mean(dim=0)[:, 0] * self.scale[1] + self.scale[0]

    def begin(self) -> None:
        """Start an iteration's fits. No optimiser state is kept between iterations, so none has to be saved."""
        self._optimizer, self._n_steps = adamw(self.net), 0

    def reset(self) -> None:
        self.net.load_state_dict(self._new_net().state_dict())
        self.scale.zero_()

    def fit(self, inputs: th.Tensor, targets: th.Tensor, n_steps: int, batch_size: int) -> float:
        """Regress on ``targets``, and return the last loss."""
        popart.follow(self.scale, targets, _SCALE_RATE, (self.net.weights[-1], self.net.biases[-1]))
        targets = (targets[:, None] - self.scale[0]) / self.scale[1]
        batches = th.randint(len(inputs), (n_steps, self.net.n_members, batch_size), device=inputs.device)
        losses = (nn.functional.mse_loss(self.net(take(inputs, rows)), take(targets, rows)) for rows in batches)
        rates = [self.learning_rate * rate_share(step, n_steps, self._n_steps) for step in range(n_steps)]
        self._n_steps += n_steps
        return descend(self._optimizer, losses, rates)
