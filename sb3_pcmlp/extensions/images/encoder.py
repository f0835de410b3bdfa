"""From a frame to its code."""

import math

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_pcmlp.extensions.images.fitting import Cosines, predictive_directions, unexplained, without_repeats
from sb3_pcmlp.interfaces import FieldEncoder

# Weights are multiples of this. Their sums over whole pixel values are then exact in float64, in any order.
_WEIGHT_STEP = 2.0**-32
# More would leave the processor's cache.
_CHUNK_ROWS = 32
# New networks take a while to catch up, so a code is replaced only if it and the new one differ by this much.
_MISSED_SHARE = 0.3


class FrameEncoder(FieldEncoder):
    """A linear map. The numbers that a task does not need are 0, and so are ignored like any constant column."""

    weight: th.Tensor
    #: Is taken from each frame, which keeps the sums small enough for float32.
    background: th.Tensor
    _gain = 1.0

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self._shape = (1, *space.shape)[-3:]
        #: Pixels times this are whole numbers up to 255.
        self._gain = 255 / float(space.high.max())
        # As in SB3, the channels are the shortest axis.
        self._is_channels_first = self._shape[0] == min(self._shape)
        self.register_buffer("weight", th.zeros(self.size, math.prod(self._shape), dtype=th.float64))
        self.register_buffer("background", th.zeros(math.prod(self._shape), dtype=th.float64))
        # Until the first fit, codes only have to tell frames apart, by which the agent knows the steps it proposed.
        self._set_weight(th.linspace(0, 1, self.weight.shape[1])[None] / self.weight.shape[1])
        self._unfitted = self.weight[0].clone()

    @property
    def is_fitted(self) -> bool:
        return not th.equal(self.weight[0].cpu(), self._unfitted)

    def forward(self, rows: th.Tensor) -> th.Tensor:
        return (self._whole(rows) - self.background.to(rows.dtype)) @ self.weight.to(rows.dtype).T

    def encode(self, rows: np.ndarray) -> np.ndarray:
        used = self.weight[: int(self.weight.any(dim=1).cumsum(0).argmax()) + 1]
        frames = th.as_tensor(np.require(rows, requirements=["C", "W"]), device=used.device)
        sums = (
            th.cat([self._whole(chunk.double()) @ used.T for chunk in frames.split(_CHUNK_ROWS)])
            - used @ self.background
        )
        return np.pad(sums.cpu().numpy(), ((0, 0), (0, self.size - len(used))))

    def fit(self, frames: np.ndarray, next_frames: np.ndarray, rewards: np.ndarray, *, is_first: bool) -> bool:
        """Find the best code for these steps. Adopt it if it differs from the present one, and return whether so."""
        before, after = (self._whole(th.as_tensor(end)).view(-1, *self._shape) for end in (frames, next_frames))
        background = th.as_tensor(before.numpy().mean(axis=0).round()).flatten()
        before, after = map(self._channels_first, (before, after))
        cosines = Cosines(*before.shape[1:])
        before, after = (th.cat([cosines(chunk) for chunk in end.split(_CHUNK_ROWS)]) for end in (before, after))
        directions = predictive_directions(before, after, th.as_tensor(rewards))
        candidates = after.double() @ directions.T
        if not (chosen := without_repeats(candidates, self.size)):
            return False
        present = th.as_tensor(self.encode(next_frames.reshape(len(frames), -1)))
        if not (is_first or _differ(present[:, present.any(dim=0)], candidates[:, chosen])):
            return False
        weight = cosines.on_pixels(directions[chosen] / candidates[:, chosen].std(dim=0)[:, None])
        self._set_weight((weight if self._is_channels_first else weight.movedim(1, -1)).flatten(1))
        self.background.copy_(background)
        return True

    def _whole(self, pixels: th.Tensor) -> th.Tensor:
        return pixels if self._gain == 1 else (pixels * self._gain).round()

    def _channels_first(self, frames: th.Tensor) -> th.Tensor:
        return frames if self._is_channels_first else frames.movedim(-1, 1)

    def _set_weight(self, rows: th.Tensor) -> None:
        self.weight.zero_()
        self.weight[: len(rows)] = ((rows.double() / _WEIGHT_STEP).round() * _WEIGHT_STEP).to(self.weight)


def _differ(present: th.Tensor, best: th.Tensor) -> bool:
    """Whether the present code misses something, or holds a number that is no longer needed."""
    if not present.shape[1] or unexplained(present, best).max() >= _MISSED_SHARE:
        return True
    return best.shape[1] < present.shape[1] and bool(unexplained(best, present).max() >= _MISSED_SHARE)
