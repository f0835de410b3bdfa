"""The user's own names for readings and actions, as a table gave them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.snapshots import Stateful


class Labels(Stateful):
    """Until a table has been added, columns are named as a user would index them."""

    saved = "obs", "action"

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        #: One for each of the env's columns in a flat observation, and one for each entry of an action.
        self.obs = codec.obs.names()
        self.action = [f"action[{index}]" for index in range(math.prod(codec.action.shape))]

    def adopt(self, obs: Any, action: Any) -> None:
        """Take the ``obs`` and ``action`` arguments of an ``add_table`` that has succeeded."""
        names = []
        for key, field in self._codec.obs.fields.items():
            given = _as_texts(obs[key] if isinstance(obs, Mapping) else obs)
            if field.categories is not None:
                variables = zip(given, *field.categories, strict=True)
                given = [f"{name} == {start + value}" for name, size, start in variables for value in range(size)]
            names += given
        # Reports are keyed by these, and a table's column may fill several places.
        if len(set(names)) == len(self.obs):
            self.obs = names
        self.action = _as_texts(action)


def _as_texts(columns: Any) -> list[str]:
    is_one = isinstance(columns, str) or not np.iterable(columns)
    return [str(name).strip() for name in ([columns] if is_one else columns)]
