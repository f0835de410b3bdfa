"""Which actions are legal in an imagined state."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_pcmlp.core.codec import ActionCodec, Codec
from sb3_pcmlp.core.nets import StackedMlp, minimize, take
from sb3_pcmlp.core.randomness import seeded
from sb3_pcmlp.core.scaler import Scaler
from sb3_pcmlp.extensions.masks import checks

_HIDDEN_WIDTHS = (96, 96)
# The classifier's threshold is lowered until it forbids only this share of the actions that were legal. Where chance
# decides what is legal, the policy would otherwise never learn to choose among the less likely actions.
_MISSED_SHARE = 0.005


def legal_by_scores(scores: th.Tensor, codec: ActionCodec) -> th.Tensor:
    """The choices that score at least 0, or else the best. Each variable keeps one, even in a made-up dead end."""
    parts = (scores[:, block] for block in checks.blocks(codec))
    return th.cat([part >= part.amax(dim=1, keepdim=True).clamp(max=0) for part in parts], dim=1)


class Legality(nn.Module):
    """The user's function if there is one, and else a classifier of the real masks."""

    is_fitted: th.Tensor
    scaler: Scaler

    def __init__(self, codec: Codec, function: Callable[[Any], np.ndarray] | None) -> None:
        super().__init__()
        # A copy of this object then shares the function, which may be a method of the env.
        self.codec, self.function = codec, function and (lambda obs: function(obs))
        # An agent that never meets a mask must draw the same random numbers as without this.
        with seeded(th.device("cpu"), 0):
            self.net = StackedMlp(1, [codec.obs.n_read, *_HIDDEN_WIDTHS, codec.action.size])
        self.register_buffer("is_fitted", th.zeros(()))

    def use(self, codec: Codec, scaler: Scaler) -> None:
        """Take the agent's. The scaler is not a submodule, since the policy saves it."""
        vars(self).update(codec=codec, scaler=scaler)

    @property
    def is_known(self) -> bool:
        return self.function is not None or bool(self.is_fitted == 1)

    @th.no_grad()
    def forward(self, rows: th.Tensor) -> th.Tensor:
        """The masks of flat observations."""
        if self.function is not None:
            masks = self.function(self.codec.obs.decode(rows.cpu().numpy()))
            masks = checks.shaped("The result of `action_mask_fn`", masks, len(rows), self.codec.action)
            scores = th.as_tensor(masks, device=rows.device).float() - 0.5
        else:
            scores = self.net(self.scaler(rows)[:, : self.codec.obs.n_read])[0]
        return legal_by_scores(scores, self.codec.action)

    def allows(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        """Whether each action vector is legal in its state."""
        return (self(self.scaler.unscale(state)) | (action == 0)).all(dim=1)

    def fit(self, rows: np.ndarray, masks: np.ndarray, n_steps: int, batch_size: int, learning_rate: float) -> None:
        """:param rows: The env's own columns of the observations that had these masks"""
        net = self.net
        inputs = self.scaler(self.codec.obs.widened(th.as_tensor(rows)))[:, : self.codec.obs.n_read]
        wanted = th.as_tensor(masks).to(inputs)

        def cross_entropy(batch: th.Tensor) -> th.Tensor:
            return nn.functional.binary_cross_entropy_with_logits(net(take(inputs, batch))[0], take(wanted, batch))

        batches = th.randint(len(inputs), (n_steps, batch_size), device=inputs.device)
        minimize(net, map(cross_entropy, batches), n_steps, learning_rate)
        net.biases[-1] -= net(inputs)[0][wanted > 0].quantile(_MISSED_SHARE).clamp(max=0)
        self.is_fitted.fill_(1.0)
