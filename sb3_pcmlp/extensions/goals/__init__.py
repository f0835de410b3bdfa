"""Goal envs, whose observations hold an ``achieved_goal`` and a ``desired_goal``."""

from sb3_pcmlp.extensions.goals.extension import Goals

__all__ = ["Goals"]
