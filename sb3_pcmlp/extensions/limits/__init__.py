"""Limits on what the agent may do, and the user's own controller to fall back on."""

from sb3_pcmlp.extensions.limits.extension import Limiter

__all__ = ["Limiter"]
