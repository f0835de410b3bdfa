"""An ensemble of probabilistic MLPs, as in PETS (Chua et al., 2018) and MBPO (Janner et al., 2019)."""

from collections.abc import Sequence

import torch as th
from torch.nn.functional import softplus

from sb3_pcmlp.core import checks
from sb3_pcmlp.core.nets import StackedMlp, deal, draw_batches, gather, minimize
from sb3_pcmlp.interfaces import Dynamics, FitData

# Soft bounds on the log variance of a normalised change.
_LOG_VARIANCE_BOUNDS = -12.0, 1.0
_VALIDATION_SHARE = 0.1
_MAX_VALIDATION_STEPS = 2000


class GaussianEnsemble(Dynamics):
    """
    Networks that each predict a diagonal Gaussian. Each imagined step is drawn from a random one of the elites.

    :param n_members: The number of networks
    :param n_elites: How many of them are used: the best on validation steps, which each fit draws anew. None for all.
    :param net_arch: The widths of their hidden layers
    :param weight_decay: AdamW's
    """

    validation_errors: th.Tensor

    def __init__(
        self,
        state_size: int,
        action_size: int,
        *,
        n_members: int = 5,
        n_elites: int | None = None,
        net_arch: Sequence[int] = (96, 96),
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__()
        self.n_members = checks.integer("n_members", n_members, high=64)
        self.n_elites = self.n_members if n_elites is None else checks.integer("n_elites", n_elites, high=n_members)
        self.weight_decay = checks.number("weight_decay", weight_decay)
        widths = [state_size + action_size, *checks.layer_widths("net_arch", net_arch), 2 * state_size]
        self.net = StackedMlp(self.n_members, widths)
        self.register_buffer("validation_errors", th.zeros(self.n_members))

    @property
    def elites(self) -> th.Tensor | None:
        """The numbers of the networks in use; None for all."""
        return None if self.n_elites == self.n_members else self.validation_errors.argsort()[: self.n_elites]

    def gaussians(self, inputs: th.Tensor, members: th.Tensor | None = None) -> tuple[th.Tensor, th.Tensor]:
        """Each member's mean and log variance."""
        mean, raw = self.net(inputs, members).chunk(2, dim=-1)
        low, high = _LOG_VARIANCE_BOUNDS
        return mean, low + softplus(high - softplus(high - raw) - low)

    def forward(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        return self.gaussians(th.cat([state, action], dim=-1), self.elites)[0].mean(dim=0)

    def sample(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        dealt, order = deal(th.cat([state, action], dim=-1), self.n_elites)
        both = th.cat(self.gaussians(dealt, self.elites), dim=-1)
        mean, log_variance = gather(both, order, len(state)).chunk(2, dim=1)
        std = (log_variance / 2).exp()
        return th.addcmul(mean, std, th.randn_like(std)), std

    def fit(self, data: FitData, gradient_steps: int, batch_size: int, learning_rate: float) -> dict[str, float]:
        inputs = th.cat([data.state, data.action], dim=-1)
        n_withheld = min(int(_VALIDATION_SHARE * len(inputs)), _MAX_VALIDATION_STEPS)
        withheld = th.randperm(len(inputs), device=inputs.device)[: 0 if self.elites is None else n_withheld]

        def loss_on(rows: th.Tensor) -> th.Tensor:
            mean, log_variance = self.gaussians(inputs[rows])
            negative_log_likelihood = (mean - data.change[rows]).square() / log_variance.exp() + log_variance
            # Seitzer et al.'s β-NLL, with β = 1/2: the plain likelihood gives up on the steps that are hard to predict.
            return (negative_log_likelihood * (log_variance.detach() / 2).exp()).mean()

        probability = data.probability.index_fill(0, withheld, 0.0)
        batches = draw_batches(probability, gradient_steps, (self.n_members, batch_size))
        loss = minimize(self, map(loss_on, batches), gradient_steps, learning_rate, self.weight_decay)
        if len(withheld):
            with th.no_grad():
                errors = self.gaussians(inputs[withheld])[0] - data.change[withheld]
            self.validation_errors.copy_(errors.square().mean(dim=(1, 2)))
        return {"dynamics_loss": loss}
