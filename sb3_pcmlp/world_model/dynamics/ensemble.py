"""An ensemble of MLPs, fitted with the L-step loss."""

from collections.abc import Sequence

import torch as th

from sb3_pcmlp.core import checks
from sb3_pcmlp.core.nets import StackedMlp, deal, draw_batches, gather, minimize
from sb3_pcmlp.interfaces import Dynamics, FitData


class Ensemble(Dynamics):
    """
    Deterministic networks that differ in their initial weights and batches. Each imagined step uses a random one.

    :param n_members: The number of networks
    :param net_arch: The widths of their hidden layers
    :param loss_steps: L: for how many steps the loss feeds a network its own predictions
    :param weight_decay: AdamW's
    """

    def __init__(
        self,
        state_size: int,
        action_size: int,
        *,
        n_members: int = 4,
        net_arch: Sequence[int] = (96, 96),
        loss_steps: int = 2,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__()
        self.n_members = checks.integer("n_members", n_members, high=64)
        self.loss_steps = checks.integer("loss_steps", loss_steps, high=64)
        self.weight_decay = checks.number("weight_decay", weight_decay)
        widths = [state_size + action_size, *checks.layer_widths("net_arch", net_arch), state_size]
        self.net = StackedMlp(self.n_members, widths)

    def forward(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        return self.net(th.cat([state, action], dim=-1)).mean(dim=0)

    def sample(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        inputs = th.cat([state, action], dim=-1)
        if self.n_members == 1:
            return self.net(inputs)[0], th.zeros_like(state)
        # The rows are dealt out among the members, and a second opinion on each is enough to measure the doubt.
        dealt, order = deal(inputs, self.n_members)
        own, second = self.net(th.cat([dealt, dealt.roll(1, dims=0)], dim=1)).chunk(2, dim=1)
        both = th.cat([own, (own - second.roll(-1, dims=0)) / 2], dim=-1)
        change, doubt = gather(both, order, len(state)).chunk(2, dim=1)
        return change, doubt

    def loss(self, data: FitData, rows: th.Tensor) -> th.Tensor:
        """
        The L-step loss of SLBO: the unsquared distance of predicted from real changes, along the network's own path.

        :param rows: ``(members, B)``: where each window starts. It ends early where its episode does.
        """
        state = data.state[rows]
        in_window = th.ones_like(rows, dtype=th.bool)
        total, n_terms = state.new_zeros(()), state.new_zeros(())
        for step in range(self.loss_steps):
            change = self.net(th.cat([state, data.action[rows]], dim=-1))
            total = total + (th.linalg.vector_norm(change - data.change[rows], dim=-1) * in_window).sum()
            n_terms = n_terms + in_window.sum()
            if step + 1 < self.loss_steps:
                state = state + change * data.change_scale
                in_window = in_window & data.continues[rows]
                rows = rows + in_window
        return total / n_terms

    def fit(self, data: FitData, gradient_steps: int, batch_size: int, learning_rate: float) -> dict[str, float]:
        batches = draw_batches(data.probability, gradient_steps, (self.n_members, -(-batch_size // self.loss_steps)))
        losses = (self.loss(data, rows) for rows in batches)
        return {"dynamics_loss": minimize(self, losses, gradient_steps, learning_rate, self.weight_decay)}
