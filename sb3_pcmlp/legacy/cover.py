"""In 0.2.0, ``φ`` had a second half in goal envs. An agent that takes such a covariance goes on with that ``φ``."""

import math
from typing import Any

import torch as th

from sb3_pcmlp.core import linalg
from sb3_pcmlp.cover.covariance import Cover

_SHARPNESS = 2.0


class _WideCover(Cover):
    def embed(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        """The second half sees ``achieved_goal`` alone."""
        weights = th.zeros_like(self.input_weights)
        weights[self._codec.obs.fields["achieved_goal"].columns] = 1.0
        inputs = th.cat([state, action], dim=-1) * weights * (_SHARPNESS * math.sqrt(len(weights) / weights.sum()))
        return th.cat([super().embed(state, action), self.features(inputs)], dim=-1) * math.sqrt(0.5)


def is_possible_width(agent: Any, width: int) -> bool:
    return width / agent.cover.features.n_features in (1, 1 + agent.settings.shows_gap)


def resize(agent: Any, width: int) -> None:
    """Make room for a saved covariance. The present one is lost."""
    cover, bonus = agent.cover, agent._bonus
    cover.__class__ = Cover if width == cover.features.n_features else _WideCover
    cover.gram = cover.gram.new_zeros(width, width)
    cover.whitener = linalg.whitener(cover.covariance)
    bonus.scaled_whitener = th.zeros_like(cover.whitener, dtype=th.float32)
    bonus.offset.zero_()
