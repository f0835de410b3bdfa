"""Twin action-value networks, which learn from real and imagined steps alike."""

import copy
from collections.abc import Sequence

import torch as th
from torch import nn

from sb3_pcmlp.core.fast_net import Descent, FastMlp, take

# How fast the scale of the output follows that of the targets.
_SCALE_RATE = 0.1
# Adam starts anew in each iteration, and its first steps are blind.
_WARM_UP_STEPS = 10
_WEIGHT_DECAY = 0.01
# How far the slow twins follow after each fit.
_FOLLOWING = 0.5


class QCritic(nn.Module):
    """
    ``Q(s, a)``, in the units of rewards. The networks predict standardised values, so those units do not matter.

    :param net_arch: The widths of the hidden layers
    """

    #: The mean and the standard deviation of the targets. The latter is 0 until the first fit.
    scale: th.Tensor

    def __init__(self, input_size: int, net_arch: Sequence[int], learning_rate: float) -> None:
        super().__init__()
        self.widths, self.learning_rate = [input_size, *net_arch, 1], learning_rate
        self.net = FastMlp(2, self.widths, is_normalized=True)
        self.slow = copy.deepcopy(self.net)
        self.register_buffer("scale", th.zeros(2))

    def forward(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        """The slow twins' mean. Their minimum teaches a body that can fall to stand still."""
        return self.slow(th.cat([state, action], dim=-1)).mean(dim=0)[:, 0] * self.scale[1] + self.scale[0]

    def begin(self) -> None:
        """Start an iteration's fits. No optimiser state is kept between iterations, so none has to be saved."""
        self._descent = Descent(self.net, _WEIGHT_DECAY)
        self._n_steps = 0

    def forget(self) -> None:
        for net in (self.net, self.slow):
            net.load_state_dict(FastMlp(2, self.widths).state_dict())
        self.scale.zero_()

    def fit(self, inputs: th.Tensor, targets: th.Tensor, n_steps: int, batch_size: int) -> float:
        """Regress on ``targets``, let the slow twins follow, and return the last loss."""
        self._follow(targets)
        inputs, targets = inputs.to(self.net.hidden_dtype), (targets[:, None] - self.scale[0]) / self.scale[1]
        for rows in th.randint(len(inputs), (n_steps, 2, batch_size), device=inputs.device):
            self._n_steps += 1
            miss = self._descent.outputs(take(inputs, rows)) - take(targets, rows)
            self._descent.step(miss / batch_size, self.learning_rate * min(self._n_steps / _WARM_UP_STEPS, 1.0))
        self._descent.write_back()
        for slow, fast in zip(self.slow.parameters(), self.net.parameters(), strict=True):
            slow.lerp_(fast, _FOLLOWING)
        return miss.square().mean().item()

    @th.no_grad()
    def _follow(self, targets: th.Tensor) -> None:
        """Move the scale towards that of ``targets`` while keeping the predictions (van Hasselt's PopArt)."""
        old_mean, old_std = self.scale.tolist()
        rate = _SCALE_RATE if old_std > 0 else 1.0
        mean = old_mean + rate * (targets.mean().item() - old_mean)
        std = old_std + rate * ((targets - mean).double().square().mean().sqrt().item() - old_std)
        std = max(std, 1e-4 * abs(mean), 1e-30)
        last_layers = [(net.weights[-1], net.biases[-1]) for net in (self.net, self.slow)]
        for weight, bias in [*last_layers, self._descent.layers[-1]]:
            weight.mul_(old_std / std)
            bias.mul_(old_std / std).add_((old_mean - mean) / std if old_std > 0 else 0.0)
        self.scale.copy_(th.tensor([mean, std]))
