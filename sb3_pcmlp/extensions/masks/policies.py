"""Taking the illegal actions out of a policy's distribution."""

from contextvars import ContextVar
from typing import Any

import torch as th
from torch import nn

from sb3_pcmlp.extensions.masks.legality import Legality
from sb3_pcmlp.policies import IMPOSSIBLE

#: The true masks of the observations that actions are being chosen for, while that is so.
REAL_MASKS: ContextVar[th.Tensor | None] = ContextVar("real_masks", default=None)


class LogitMask:
    """
    Lowers the logits of an ``ActorCriticPolicy``, by hooks on its modules.

    The first mask may come long after the policy was built, and whoever uses the policy then gets masked actions, be it
    TRPO's ``train``, a Fisher product or ``predict``.
    """

    def __init__(self, policy: Any, legality: Legality) -> None:
        self._scaler, self._legality = policy.front.scaler, legality
        self._observation: Any = None
        self._handles = (
            policy.pi_features_extractor.register_forward_pre_hook(self._note_observation),
            policy.action_net.register_forward_hook(self._lower),
        )

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    @staticmethod
    def remove_from(policy: Any) -> None:
        """For a deep copy of a policy, which has copies of the hooks."""
        for hook in list(policy.action_net._forward_hooks.values()):
            if isinstance(mask := getattr(hook, "__self__", None), LogitMask):
                mask.remove()

    def _note_observation(self, _extractor: nn.Module, inputs: tuple[Any, ...]) -> None:
        (self._observation,) = inputs

    def _lower(self, _layer: nn.Module, _inputs: Any, logits: th.Tensor) -> th.Tensor:
        masks = REAL_MASKS.get()
        # Imagined steps may be taken in the course of choosing real ones, but in larger batches.
        if masks is None or len(masks) != len(logits):
            if not self._legality.is_known:
                return logits
            seen = self._observation
            parts = [seen[key] for key in sorted(seen)] if isinstance(seen, dict) else [seen]
            masks = self._legality(self._scaler.unscale(th.cat([part.flatten(1) for part in parts], dim=1)))
        return logits + IMPOSSIBLE * ~masks.to(logits.device)
