"""Observations that are images, or hold some. Each becomes a few numbers, on which all other parts work as usual."""

from sb3_pcmlp.extensions.images.extension import Images

__all__ = ["Images"]
