"""``predict`` keeps a policy that did well in real episodes, over a newer one that did worse."""

import copy
from typing import Any

import torch as th
from torch import nn

from sb3_pcmlp.data.returns import Progress


def _detached_copy(policy: Any) -> Any:
    """With a scaling of its own, so that it goes on acting as it did. It shares the copy of ``VecNormalize``."""
    front = policy.front
    shared = (front.codec, *front.codec.obs.encoders.values(), *front.buffers(recurse=False))
    return copy.deepcopy(policy, {id(part): part for part in shared})


class Keeper(nn.Module):
    """
    Shows the newest policy while returns are climbing, and else the last one that did about as well as the best.

    :param learning: The task policy that is being planned
    """

    is_vouched: th.Tensor
    shows_newest: th.Tensor
    #: Of ``policy`` as it was last set here.
    checksum: th.Tensor

    def __init__(self, learning: Any) -> None:
        super().__init__()
        # Not a submodule: the planner saves it.
        self._learning = (learning,)
        self.policy, self.vouched = _detached_copy(learning), _detached_copy(learning)
        self.register_buffer("is_vouched", th.zeros(()))
        self.register_buffer("shows_newest", th.ones(()))
        self.register_buffer("checksum", self._checksum())

    def review(self, progress: Progress | None, *, has_new_return: bool) -> bool:
        """
        Judge the policy that took the last real steps, before it or its scaling changes.

        :param has_new_return: Whether it has finished an episode. If not, ``progress`` is about earlier policies.
        :return: Whether the user has changed ``policy``. Planning then goes on from there.
        """
        (learning,) = self._learning
        if was_edited := not th.isclose(self.checksum, self._checksum(), rtol=1e-9):
            for own, edited in zip(learning.parameters(), self.policy.parameters(), strict=True):
                own.data.copy_(edited.data)
        if was_edited or progress is None or not progress.has_gained:
            self.forget()
            return was_edited
        if not has_new_return:
            return False
        if not (self.is_vouched and progress.has_fallen):
            self.vouched.load_state_dict(learning.state_dict())
        self.is_vouched.fill_(1.0)
        self.shows_newest.fill_(progress.is_climbing)
        return False

    def forget(self) -> None:
        self.is_vouched.zero_()
        self.shows_newest.fill_(1.0)

    def publish(self) -> None:
        """Bring ``policy`` up to date, after planning."""
        self.policy.load_state_dict((self._learning[0] if self.shows_newest else self.vouched).state_dict())
        self.checksum.copy_(self._checksum())

    @th.no_grad()
    def _checksum(self) -> th.Tensor:
        return nn.utils.parameters_to_vector(self.policy.parameters()).double().add(1).square().sum()
