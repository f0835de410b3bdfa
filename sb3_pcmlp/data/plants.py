"""Which plant each real step came from, for a plant that changes and may change back."""

from typing import TypedDict

import numpy as np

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


class PlantRecord(TypedDict):
    """Saved in the agent's zip as plain data. Plants are numbered from 0."""

    #: For each change, the count of real steps before it, and the number of the plant after it.
    timeline: list[tuple[int, int]]
    former: dict[int, FormerPlant]


def new_plant_record() -> PlantRecord:
    return PlantRecord(timeline=[(0, 0)], former={})


class Plants:
    def __init__(self, record: PlantRecord) -> None:
        self.timeline, self.former = record["timeline"], record["former"]

    @property
    def changed_at(self) -> int:
        """The count of real steps before the latest change."""
        return self.timeline[-1][0]

    def is_current(self, times: np.ndarray) -> np.ndarray:
        """For real steps that are counted from 1, whether each came from the plant as it is now."""
        starts, numbers = np.array(self.timeline).T
        return numbers[(np.searchsorted(starts, times) - 1).clip(min=0)] == numbers[-1]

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
