"""Choosing what the networks see: how many past steps, and which columns of the observation."""

from sb3_pcmlp.extensions.inputs.extension import Inputs

__all__ = ["Inputs"]
