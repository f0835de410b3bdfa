"""``lookahead``: filtering the readings through the model, and improving each action by planning a few steps ahead."""

from sb3_pcmlp.extensions.lookahead.extension import LookingAhead

__all__ = ["LookingAhead"]
