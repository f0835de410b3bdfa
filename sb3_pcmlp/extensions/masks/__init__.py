"""Envs in which some discrete actions are illegal, as sb3-contrib's ``action_masks()`` tells."""

from sb3_pcmlp.extensions.masks.extension import Masks

__all__ = ["Masks"]
