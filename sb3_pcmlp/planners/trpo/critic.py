"""The value of a state, for the task and for the task with the bonus."""

from collections.abc import Sequence

import torch as th
from torch import nn

from sb3_pcmlp.core import popart
from sb3_pcmlp.core.nets import StackedMlp, adamw, descend, rate_share, take

# How fast the scale of the output follows that of the targets.
_SCALE_RATE = 0.1
#: The spread of a first layer's initial biases, which scatters its kinks over the states.
FIRST_BIAS = 0.5


class Critic(nn.Module):
    """
    Takes a state with its flag, and gives a value in the units of rewards.

    Each value of the flag has a standardised output of its own, so a large bonus does not drown the task's values.

    :param net_arch: The widths of the hidden layers
    """

    #: For each output: the mean and the standard deviation of its targets. The latter is 0 until the first fit.
    scale: th.Tensor

    def __init__(
        self, state_size: int, net_arch: Sequence[int], n_steps: int, batch_size: int, learning_rate: float
    ) -> None:
        super().__init__()
        self._widths = [state_size + 1, *net_arch, 2]
        self.n_steps, self.batch_size, self.learning_rate = n_steps, batch_size, learning_rate
        self.net = self._new_net()
        self.register_buffer("scale", th.zeros(2, 2))

    def _new_net(self) -> StackedMlp:
        net = StackedMlp(1, self._widths, is_normalized=True)
        # Values have cliffs, such as between making a swing and missing it. A smooth activation blurs them.
        net.activation = nn.functional.leaky_relu
        net.biases[0].normal_(std=FIRST_BIAS)
        return net

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return _own(th.addcmul(self.scale[:, 0], self.net(inputs)[0], self.scale[:, 1]), inputs)

    def standardised(self, inputs: th.Tensor, values: th.Tensor) -> th.Tensor:
        mean, std = self.scale[inputs[:, -1].long()].T
        return (values - mean) / std

    def begin(self) -> None:
        """Start an iteration's fits. No optimiser state is kept between iterations, so none has to be saved."""
        self._optimizer, self._n_taken = adamw(self.net), 0

    def reset(self) -> None:
        self.net.load_state_dict(self._new_net().state_dict())
        self.scale.zero_()

    def fit(self, inputs: th.Tensor, targets: th.Tensor) -> float:
        """Regress on ``targets``, and return the last loss."""
        for flag in range(2):
            if len(own := targets[inputs[:, -1] == flag]):
                head = self.net.weights[-1][:, flag], self.net.biases[-1][..., flag]
                popart.follow(self.scale[flag], own, _SCALE_RATE, head)
        targets = self.standardised(inputs, targets)

        def loss_on(rows: th.Tensor) -> th.Tensor:
            batch = take(inputs, rows)
            return nn.functional.mse_loss(_own(self.net(batch)[0], batch), take(targets, rows))

        batches = th.randint(len(inputs), (self.n_steps, self.batch_size), device=inputs.device)
        rates = [self.learning_rate * rate_share(step, self.n_steps, self._n_taken) for step in range(self.n_steps)]
        self._n_taken += self.n_steps
        return descend(self._optimizer, map(loss_on, batches), rates)


class TaskValues(nn.Module):
    """A critic's values with the flag off."""

    def __init__(self, critic: Critic) -> None:
        super().__init__()
        self.critic = critic

    def forward(self, state: th.Tensor) -> th.Tensor:
        return self.critic(th.cat([state, th.zeros_like(state[:, :1])], dim=1))


def _own(outputs: th.Tensor, inputs: th.Tensor) -> th.Tensor:
    return th.where(inputs[:, -1] > 0, outputs[:, 1], outputs[:, 0])
