"""Which actions are legal in an imagined state."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.encoder import Scaler
from sb3_pcmlp.core.nets import StackedMlp, minimize, take
from sb3_pcmlp.core.randomness import seeded
from sb3_pcmlp.extensions.masks import checks

_HIDDEN_WIDTHS = (96, 96)
# The classifier's threshold is lowered until it forbids only this share of the actions that were legal. Where chance
# decides what is legal, the policy would otherwise never learn to choose among the less likely actions.
_MISSED_SHARE = 0.005


class Legality:
    """The user's function if there is one, and else a classifier of the real masks."""

    def __init__(self, codec: Codec, scaler: Scaler, function: Callable[[Any], np.ndarray] | None) -> None:
        self.codec, self.scaler = codec, scaler
        # A copy of this object then shares the function, which may be a method of the env.
        self.function = function and (lambda obs: function(obs))
        #: None until it has been fitted.
        self.net: StackedMlp | None = None

    @property
    def is_known(self) -> bool:
        return self.function is not None or self.net is not None

    @th.no_grad()
    def __call__(self, rows: th.Tensor) -> th.Tensor:
        """The masks of flat observations. Each leaves a choice, even where the model has made up a dead end."""
        if self.function is not None:
            masks = self.function(self.codec.obs.decode(rows.cpu().numpy()))
            masks = checks.shaped("The result of `action_mask_fn`", masks, len(rows), self.codec.action)
            scores = th.as_tensor(masks, device=rows.device).float() - 0.5
        else:
            assert self.net is not None
            scores = self.net(self.scaler(rows)[:, : self.codec.obs.n_read])[0]
        parts = (scores[:, block] for block in checks.blocks(self.codec.action))
        return th.cat([part >= part.amax(dim=1, keepdim=True).clamp(max=0) for part in parts], dim=1)

    def allows(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        """Whether each action vector is legal in its state."""
        if not self.is_known:
            return th.ones(len(state), dtype=th.bool, device=state.device)
        return (self(self.scaler.unscale(state)) | (action == 0)).all(dim=1)

    def fit(self, rows: np.ndarray, masks: np.ndarray, n_steps: int, batch_size: int, learning_rate: float) -> None:
        """:param rows: The env's own columns of the observations that had these masks"""
        net = self.net = self.net or self._new_net()
        inputs = self.scaler(self.codec.obs.widened(th.as_tensor(rows)))[:, : self.codec.obs.n_read]
        wanted = th.as_tensor(masks).to(inputs)

        def cross_entropy(batch: th.Tensor) -> th.Tensor:
            return nn.functional.binary_cross_entropy_with_logits(net(take(inputs, batch))[0], take(wanted, batch))

        batches = th.randint(len(inputs), (n_steps, batch_size), device=inputs.device)
        minimize(net, map(cross_entropy, batches), n_steps, learning_rate)
        net.biases[-1] -= net(inputs)[0][wanted > 0].quantile(_MISSED_SHARE).clamp(max=0)

    def weights(self) -> dict[str, np.ndarray]:
        return {key: tensor.cpu().numpy() for key, tensor in self.net.state_dict().items()} if self.net else {}

    def set_weights(self, weights: dict[str, np.ndarray]) -> None:
        self.net = self._new_net() if weights else None
        if self.net:
            self.net.load_state_dict({key: th.as_tensor(array) for key, array in weights.items()})

    def _new_net(self) -> StackedMlp:
        device = self.scaler.mean.device
        # Loading an agent must not move the global generator.
        with seeded(device, 0):
            return StackedMlp(1, [self.codec.obs.n_read, *_HIDDEN_WIDTHS, self.codec.action.size]).to(device)
