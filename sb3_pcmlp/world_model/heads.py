"""Learned reward and termination."""

import numpy as np
import torch as th
from torch import nn

from sb3_pcmlp.core.nets import StackedMlp, draw_batches, minimize
from sb3_pcmlp.data.transitions import Transitions, rare_outcome_weights

# Rewards are far simpler than dynamics, and these run at every imagined step.
_HIDDEN_WIDTHS = (64, 64)
# The share of each batch that goes to terminations and unusual rewards, so that one visit to a goal is learned.
_RARE_SHARE = 0.15
# Predicted rewards may leave the range seen by this share of it.
_REWARD_ROOM = 0.1
# Most goals are places. Relying on anything but the next state costs this much, or a few visits would tie a goal to
# the actions that happened to reach it.
RELIANCE_COST = 1e-3


class Heads(nn.Module):
    """
    One network for the termination and the reward of a step, from its next state, state, action and change.

    Terminal and other steps have a reward output each, on its own scale: the reward at a goal then does not blur into
    the small rewards around it.

    This class takes the world to be deterministic, as the paper's models and the baselines' do. The default model has
    :class:`~sb3_pcmlp.world_model.chance_heads.ChanceHeads`.
    """

    #: Rows: centre, scale, lowest, highest. Columns: other steps, terminal steps.
    reward_stats: th.Tensor
    has_terminated: th.Tensor
    #: Whether the next states are partly a matter of chance. The world model sets it before each fit.
    has_random_states = False

    def __init__(self, state_size: int, action_size: int) -> None:
        super().__init__()
        self._state_size = state_size
        self.net = StackedMlp(1, [3 * state_size + action_size, *_HIDDEN_WIDTHS, 3])
        self.register_buffer("reward_stats", th.zeros(4, 2))
        self.register_buffer("has_terminated", th.zeros(()))

    @property
    def predicts_rewards(self) -> bool:
        """Whether it can give any reward but 0."""
        return bool(self.reward_stats.any())

    def forward(
        self, inputs: th.Tensor, terminated: th.Tensor | None = None, *, draws: bool = False
    ) -> tuple[th.Tensor, th.Tensor]:
        """
        Reward and termination.

        :param terminated: If known, it replaces the prediction
        :param draws: Whether a plausible termination is wanted, and not the likeliest
        """
        rewards, probability = self._predict(inputs)
        if terminated is None:
            terminated = self._draw(probability) if draws else probability > 0.5
        return th.where(terminated, rewards[:, 1], rewards[:, 0]), terminated

    def expected(self, inputs: th.Tensor, terminated: th.Tensor | None = None) -> tuple[th.Tensor, th.Tensor]:
        """The mean reward, and the probability of termination."""
        rewards, probability = self._predict(inputs)
        probability = probability if terminated is None else terminated.float()
        return rewards[:, 0].lerp(rewards[:, 1], probability), probability

    def _predict(self, inputs: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """The rewards if the step goes on and if it terminates, and the probability that it does."""
        outputs = self._outputs(inputs)
        centre, scale, lowest, highest = self.reward_stats.unbind()
        return th.addcmul(centre, outputs[:, :2], scale).clamp(lowest, highest), self._end_probability(outputs[:, 2])

    def _outputs(self, inputs: th.Tensor) -> th.Tensor:
        return self.net(inputs)[0]

    def _end_probability(self, logits: th.Tensor) -> th.Tensor:
        return (logits * self.has_terminated > 0).float()

    def _draw(self, probability: th.Tensor) -> th.Tensor:
        return probability > 0.5

    def fit(
        self, inputs: th.Tensor, steps: Transitions, gradient_steps: int, batch_size: int, learning_rate: float
    ) -> dict[str, float]:
        probability = (1 - _RARE_SHARE) / steps.size + _RARE_SHARE * rare_outcome_weights(steps)
        self._measure(steps, probability)
        terminated = th.as_tensor(steps.terminated, device=inputs.device)
        centre, scale = self.reward_stats[:2, terminated.long()]
        target = (th.as_tensor(steps.reward).to(centre) - centre) / th.where(scale > 0, scale, 1.0)
        if not (target.any() or terminated.any()):
            return {"heads_loss": 0.0}
        loss = self._descend(inputs, steps, target, probability, gradient_steps, batch_size, learning_rate)
        return {"heads_loss": loss}

    def _descend(
        self,
        inputs: th.Tensor,
        steps: Transitions,
        target: th.Tensor,
        probability: np.ndarray,
        gradient_steps: int,
        batch_size: int,
        learning_rate: float,
    ) -> float:
        """Train on standardised rewards, drawing each step with its ``probability``, and return the loss."""
        terminated = th.as_tensor(steps.terminated, device=inputs.device)

        def loss_on(rows: th.Tensor) -> th.Tensor:
            other, terminal, logit = self.net(inputs[rows])[0].unbind(1)
            ends = terminated[rows]
            reward_loss = nn.functional.mse_loss(th.where(ends, terminal, other), target[rows])
            termination_loss = nn.functional.binary_cross_entropy_with_logits(logit, ends.float())
            reliance = self.net.input_norms()[0, self._state_size :].sum()
            return reward_loss + termination_loss + RELIANCE_COST * reliance

        batches = draw_batches(th.as_tensor(probability, device=inputs.device), gradient_steps, (batch_size,))
        return minimize(self, map(loss_on, batches), gradient_steps, learning_rate)

    def _measure(self, steps: Transitions, probability: np.ndarray) -> None:
        self.has_terminated.fill_(float(steps.terminated.any()))
        for column, rows in enumerate([~steps.terminated, steps.terminated]):
            rows = rows if rows.any() else ~rows
            rewards, room = steps.reward[rows], _REWARD_ROOM * np.ptp(steps.reward[rows])
            centre = np.median(rewards)
            scale = np.sqrt(np.average((rewards - centre) ** 2, weights=probability[rows]))
            self.reward_stats[:, column] = th.tensor([centre, scale, rewards.min() - room, rewards.max() + room])
