"""A features extractor for Dict observations with any keys."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor
from torch import nn


def is_module_name(key: Any) -> bool:
    """SB3 names a module after each key. Torch refuses a dot, and the names of its own attributes, such as "type"."""
    return isinstance(key, str) and key != "" and "." not in key and not hasattr(nn.ModuleDict(), key)


class AnyKeyExtractor(CombinedExtractor):
    """SB3's extractor, with a key's position as the name of its module where torch would refuse the key itself."""

    def __init__(self, observation_space: spaces.Dict, **options: Any) -> None:
        names = {key: key if is_module_name(key) else f"<key {index}>" for index, key in enumerate(observation_space)}
        # Given as pairs, the keys keep their order, and so do the features.
        super().__init__(spaces.Dict([(names[key], space) for key, space in observation_space.items()]), **options)
        self._names = names

    def forward(self, observations: dict[str, th.Tensor]) -> th.Tensor:
        return super().forward({name: observations[key] for key, name in self._names.items()})
