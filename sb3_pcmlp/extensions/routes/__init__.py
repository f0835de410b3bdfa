"""Planning on a map of where real steps have led, for envs that are slow to cross."""

from sb3_pcmlp.extensions.routes.extension import Routes

__all__ = ["Routes"]
