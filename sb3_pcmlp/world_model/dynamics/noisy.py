"""An ensemble of MLPs that learn the noise of a step as well as its mean. It was the default of 0.2.0."""

from collections.abc import Sequence

import torch as th

from sb3_pcmlp.core import checks
from sb3_pcmlp.core.nets import StackedMlp, deal, draw_batches, gather, minimize, take
from sb3_pcmlp.interfaces import Dynamics, FitData

# A Gaussian's standard deviation over its mean absolute value.
_STD_PER_ERROR = 1.2533
# The mean must not pay for the noise's fit.
_NOISE_WEIGHT = 0.25
# A new network expects an error of about an eighth of a typical change.
_ERROR_OFFSET = 2.0
# A column whose errors are below this share of a typical change has no noise, and just an imperfect fit.
_LEAST_NOISE = 0.04
_MEASURED_ROWS = 2048
# Decay works as a prior, whose weight falls with the number of steps. Without it, a large model learns them by heart.
_DECAY_TIMES_STEPS, _MOST_DECAY = 1000.0, 0.3


class NoisyEnsemble(Dynamics):
    """
    Each network predicts the change and the size of its own error, which is drawn as noise. Only their disagreement
    counts as doubt.

    :param n_members: The number of networks
    :param net_arch: The widths of their hidden layers
    :param weight_decay: AdamW's. With None, it falls as the steps grow in number.
    :param has_shortcut: Whether a linear map of the inputs is added to the outputs
    """

    is_stochastic = True
    #: For each column, the largest error that is drawn as noise.
    most_noise: th.Tensor

    def __init__(
        self,
        state_size: int,
        action_size: int,
        *,
        n_members: int = 2,
        net_arch: Sequence[int] = (96, 96),
        weight_decay: float | None = 0.01,
        has_shortcut: bool = False,
    ) -> None:
        super().__init__()
        self.n_members = checks.integer("n_members", n_members, high=64)
        self.weight_decay = None if weight_decay is None else checks.number("weight_decay", weight_decay)
        widths = [state_size + action_size, *checks.layer_widths("net_arch", net_arch), 2 * state_size]
        self.net = StackedMlp(self.n_members, widths, has_shortcut=checks.flag("has_shortcut", has_shortcut))
        self.register_buffer("most_noise", th.zeros(state_size))

    def forward(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        return self.net(th.cat([state, action], dim=-1)).mean(dim=0).chunk(2, dim=-1)[0]

    def sample(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        own, second = self._two_opinions(th.cat([state, action], dim=-1))
        change, error = own.chunk(2, dim=1)
        doubt = (change - second[:, : state.shape[1]]) / 2
        noise = _error_size(error).minimum(self.most_noise)
        return th.addcmul(change, noise, th.randn_like(change), value=_STD_PER_ERROR), doubt

    def _two_opinions(self, inputs: th.Tensor) -> Sequence[th.Tensor]:
        """For each row, the outputs of a random member and of the next."""
        if self.n_members == 2:
            first, second = self.net(inputs)
            is_first = th.rand(len(inputs), 1, device=inputs.device) < 0.5
            return th.where(is_first, first, second), th.where(is_first, second, first)
        dealt, order = deal(inputs, self.n_members)
        own, second = self.net(th.cat([dealt, dealt.roll(1, dims=0)], dim=1)).chunk(2, dim=1)
        return gather(th.cat([own, second.roll(-1, dims=0)], dim=-1), order, len(inputs)).chunk(2, dim=1)

    def fit(self, data: FitData, gradient_steps: int, batch_size: int, learning_rate: float) -> dict[str, float]:
        inputs = th.cat([data.state, data.action], dim=-1)
        # Columns that never change, or that the world model works out by itself, are left out of the loss.
        is_learned = (data.change_scale > 0).float()
        weights, distances = is_learned / is_learned.sum().clamp(min=1).sqrt(), []

        def loss_on(rows: th.Tensor) -> th.Tensor:
            change, error = self.net(take(inputs, rows)).chunk(2, dim=-1)
            distance = (change - take(data.change, rows)).abs() * is_learned
            distances.append(th.linalg.vector_norm(distance.detach(), dim=-1))
            # This term's slope is the capped difference between the expected and the real error.
            size_loss = (error - error.detach()) * (_error_size(error) - distance).detach().clamp(-1, 1)
            return (distance @ weights + _NOISE_WEIGHT * size_loss @ is_learned).mean(dim=1).sum()

        batches = draw_batches(data.probability, gradient_steps, (self.n_members, -(-batch_size // 2)))
        decay = min(_DECAY_TIMES_STEPS / len(inputs), _MOST_DECAY) if self.weight_decay is None else self.weight_decay
        minimize(self.net, map(loss_on, batches), gradient_steps, learning_rate, decay)
        # Far from the data the predicted error means nothing, and an explorer would count on it to get somewhere new.
        errors = _error_size(self.net(inputs[:: -(-len(inputs) // _MEASURED_ROWS)]).chunk(2, dim=-1)[1]).flatten(0, 1)
        self.most_noise.copy_(errors.amax(dim=0) * (errors.square().mean(dim=0).sqrt() > _LEAST_NOISE))
        return {"dynamics_loss": th.stack(distances[-max(gradient_steps // 10, 1) :]).mean().item()}


def _error_size(output: th.Tensor) -> th.Tensor:
    return th.nn.functional.softplus(output - _ERROR_OFFSET)
