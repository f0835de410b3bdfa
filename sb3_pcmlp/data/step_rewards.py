"""The reward per real step, by who chose the action. Unlike returns, it needs no episode to end."""

import numpy as np

from sb3_pcmlp.core.snapshots import Stateful

#: Successive rewards are alike, so their uncertainty is judged from the means of blocks of this many.
BLOCK_STEPS = 100
_MOST_BLOCKS = 1000


class StepRewards(Stateful):
    saved = ("blocks",)

    def __init__(self) -> None:
        #: By source, oldest first: the sum of each block's rewards, and their number.
        self.blocks: dict[int, list[tuple[float, int]]] = {}

    def add(self, rewards: np.ndarray, sources: np.ndarray) -> None:
        for source in np.unique(sources).tolist():
            blocks, own = self.blocks.setdefault(source, []), rewards[sources == source]
            total, count = blocks.pop() if blocks and blocks[-1][1] < BLOCK_STEPS else (0.0, 0)
            first, *others = np.split(own, range(BLOCK_STEPS - count, len(own), BLOCK_STEPS))
            blocks += [(total + float(first.sum()), count + len(first)), *((float(b.sum()), len(b)) for b in others)]
            del blocks[:-_MOST_BLOCKS]

    def forget(self) -> None:
        self.blocks = {}
