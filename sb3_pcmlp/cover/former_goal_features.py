"""
Only for old files. In 0.2.0, ``φ`` had a second half in goal envs, which saw ``achieved_goal`` alone.

An agent that takes such a covariance goes on with that ``φ``, so that its uncertainty is the same as before.
"""

import math

import torch as th

from sb3_pcmlp.core.codec import Codec

_SHARPNESS = 2.0


def goal_weights(codec: Codec) -> th.Tensor:
    """The weight of each input in the second half of ``φ``."""
    weights = th.zeros(codec.obs.size + codec.action.size)
    weights[codec.obs.fields["achieved_goal"].columns] = 1.0
    return weights * _SHARPNESS * math.sqrt(len(weights) / weights.sum())
