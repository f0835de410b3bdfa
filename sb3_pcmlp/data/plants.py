"""Which plant each real step came from, for a plant that changes and may change back."""

from typing import NamedTuple, TypedDict

import numpy as np

from sb3_pcmlp.core.snapshots import Stateful

# Each takes as much room in the agent's zip as the cover and the model do. Earlier plants are forgotten.
_MOST_REMEMBERED = 3


class FormerPlant(TypedDict):
    """What it takes to recognise a plant again, and to count its steps in the cover again."""

    #: The fields of its ``Transitions``, and how many real steps each stands for.
    steps: tuple[np.ndarray, ...]
    weights: np.ndarray
    #: The world model's state dict from before the change.
    model: dict[str, np.ndarray]
    #: The plant cannot be back while that model's typical error on new steps is above this.
    most_error: float


class PlantChange(NamedTuple):
    n_steps_since: int
    #: The present model's typical error has to fall below this again, if the plant that it knows is to count as back.
    most_error: float
    #: The number of the former plant that is back; None for a new one.
    former_plant: int | None = None


class Plants(Stateful):
    """The plant is the real system. Its versions are numbered from 0."""

    saved = "timeline", "former"

    def __init__(self) -> None:
        #: For each change, the count of real steps before it, and the number of the plant after it.
        self.timeline = [(0, 0)]
        self.former: dict[int, FormerPlant] = {}

    @property
    def changed_at(self) -> int:
        """The count of real steps before the latest change."""
        return self.timeline[-1][0]

    def is_current(self, times: np.ndarray) -> np.ndarray:
        """For real steps that are counted from 1, whether each came from the plant as it is now."""
        starts, numbers = np.array(self.timeline).T
        return numbers[(np.searchsorted(starts, times) - 1).clip(min=0)] == numbers[-1]

    def forget_former(self) -> None:
        """For when the world model has changed shape, so that the former plants' models no longer fit it."""
        self.former.clear()

    def switch(self, time: int, left: FormerPlant, number: int | None) -> None:
        """
        Note a change after ``time`` real steps.

        :param number: That of the former plant that is back; None for a new one
        """
        self.former[self.timeline[-1][1]] = left
        self.timeline.append((time, len(self.timeline) if number is None else number))
        self.former.pop(self.timeline[-1][1], None)
        for oldest in list(self.former)[:-_MOST_REMEMBERED]:
            del self.former[oldest]
