"""Feature maps ``φ`` for the cover, frozen at their random initial values."""

import math
from collections.abc import Sequence

import torch as th
from torch import nn

from sb3_pcmlp.core import checks
from sb3_pcmlp.interfaces import FeatureMap

MAX_FEATURES = 4096


class RandomFourierFeatures(FeatureMap):
    """
    Sines and cosines of random projections: ``φ(x)ᵀφ(y)`` approximates a Gaussian kernel, and ``‖φ‖ = 1``.

    :param n_features: An even number
    :param bandwidth: The kernel's length, as a root mean square over the inputs, in standard deviations
    """

    frequencies: th.Tensor

    def __init__(self, input_size: int, *, n_features: int = 192, bandwidth: float = 1.0) -> None:
        super().__init__()
        self.n_features = checks.integer("n_features", n_features, 2, MAX_FEATURES)
        if self.n_features % 2:
            raise ValueError(f"`n_features` must be even, since sines and cosines come in pairs, got {n_features}.")
        length = checks.number("bandwidth", bandwidth, exclusive=True) * math.sqrt(input_size)
        self.register_buffer("frequencies", th.randn(input_size, self.n_features // 2) / length)

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        angles = inputs @ self.frequencies
        return th.cat([angles.cos(), angles.sin()], dim=-1).mul_(math.sqrt(2 / self.n_features))


class RandomNetworkFeatures(FeatureMap):
    """
    The last layer of a frozen random ReLU network, scaled to norm 1.

    :param n_features: The width of that layer
    :param net_arch: The widths of the layers before it
    """

    def __init__(self, input_size: int, *, n_features: int = 192, net_arch: Sequence[int] = (128,)) -> None:
        super().__init__()
        self.n_features = checks.integer("n_features", n_features, 1, MAX_FEATURES)
        self.net = nn.Sequential()
        for width in [*checks.layer_widths("net_arch", net_arch), self.n_features]:
            layer = nn.Linear(input_size, width)
            nn.init.kaiming_normal_(layer.weight)
            # Without biases the network is homogeneous, and cannot tell a state from one twice as far out.
            nn.init.normal_(layer.bias)
            self.net.extend([layer, nn.ReLU()])
            input_size = width
        self.requires_grad_(False)

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return nn.functional.normalize(self.net(inputs), dim=-1)


FEATURE_MAPS: dict[str, type[FeatureMap]] = {"rff": RandomFourierFeatures, "random_net": RandomNetworkFeatures}
