"""``predict`` acts by a running average of the policy's weights, which is far steadier than the newest ones."""

from typing import Any

import torch as th
from torch import nn

from sb3_pcmlp.planners.trpo.bonus_policy import detached_copy
from sb3_pcmlp.policies import fold_scaling


class AveragedPolicy(nn.Module):
    """:param decay: The share of itself that the average keeps in a usual iteration"""

    #: How many iterations have been averaged.
    count: th.Tensor
    #: Of the weights as this class last left them, by which it notices a user's edit.
    checksum: th.Tensor

    def __init__(self, newest: Any, decay: float) -> None:
        super().__init__()
        self.policy, self.decay = detached_copy(newest), decay
        self.register_buffer("count", th.zeros((), device=newest.device))
        self.register_buffer("checksum", self._checksum())

    @th.no_grad()
    def prepare(self, newest: Any) -> None:
        """Take the newest policy's scaling. If the user has changed ``policy``, planning goes on from that."""
        was_edited, scaler = not th.isclose(self.checksum, self._checksum(), rtol=1e-9), self.policy.front.scaler
        fold_scaling(self.policy, scaler.statistics(), newest.front.scaler.statistics())
        scaler.load_state_dict(newest.front.scaler.state_dict())
        if was_edited:
            for own, edited in zip(newest.parameters(), self.policy.parameters(), strict=True):
                own.copy_(edited)
        self.checksum.copy_(self._checksum())

    @th.no_grad()
    def add(self, newest: Any, n_iterations: float) -> None:
        """At first all iterations weigh the same, or the earliest policy would linger."""
        count = self.count.item()
        kept = min(self.decay**n_iterations, max(count, 0.0) / (abs(count) + n_iterations))
        # A shared features extractor is listed under three names.
        old = dict(self.policy.named_parameters(remove_duplicate=False))
        self.policy.load_state_dict(
            {key: new.lerp(old[key], kept) if key in old else new for key, new in newest.state_dict().items()}
        )
        self.count += min(n_iterations, 1.0)
        self.checksum.copy_(self._checksum())

    def reset(self, newest: Any, count: float = 1.0) -> None:
        """:param count: How many iterations the newest weights then stand for"""
        self.count.zero_()
        self.add(newest, 1.0)
        self.count.fill_(count)

    @th.no_grad()
    def _checksum(self) -> th.Tensor:
        return nn.utils.parameters_to_vector(self.policy.parameters()).double().add(1).square().sum()
