"""Planning with no real step to correct it: from the logged behaviour, and near it."""

from sb3_pcmlp.extensions.logs.extension import Logs

__all__ = ["Logs"]
