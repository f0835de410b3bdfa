"""The real steps that an agent has, and its count of them."""

import uuid
from typing import TypedDict

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.data import logged, replay, transitions
from sb3_pcmlp.data.reservoir import Reservoir
from sb3_pcmlp.data.returns import Returns
from sb3_pcmlp.data.transitions import Transitions

# These bound what is read at once, so that an iteration costs the same however much is stored.
_MAX_READ_STEPS = 40_000
_MAX_READ_VALUES = 2**24


class Ledger(TypedDict):
    """The part of an :class:`Experience` that is saved in the agent's zip as plain data."""

    #: Marks the replay buffers that this agent saves.
    lineage: str
    #: Unlike ``num_timesteps``, it is never reset, and includes logged data.
    n_seen: int
    #: Counted in the cover, but not yet shown to the world model.
    n_unfitted: int
    #: The fields of the Transitions that the cover has yet to count.
    fresh: list[tuple[np.ndarray, ...]]
    #: For each of those, which steps ended an episode, and who took each.
    fresh_marks: list[tuple[np.ndarray, np.ndarray]]
    #: For each origin of a loaded buffer, how many of its steps have been counted.
    buffers_counted: dict[str, int]


def new_ledger() -> Ledger:
    return Ledger(lineage=uuid.uuid4().hex, n_seen=0, n_unfitted=0, fresh=[], fresh_marks=[], buffers_counted={})


class Experience:
    """Replay holds the latest steps in their order. The reservoir stands for all steps, and outlives the buffer."""

    def __init__(self, codec: Codec, buffer: ReplayBuffer, ledger: Ledger, returns: Returns) -> None:
        self.codec, self.buffer, self.ledger, self.returns = codec, buffer, ledger, returns
        self.reservoir = Reservoir(codec.obs.size, codec.action.size)

    @property
    def n_seen(self) -> int:
        return self.ledger["n_seen"]

    def steps(self) -> Transitions:
        """A bounded sample of the real steps, with ``continues`` set where their order is known."""
        return aged_steps(self.buffer, self.reservoir, self.codec)[0]

    def add_fresh(self, steps: Transitions, done: np.ndarray, sources: np.ndarray) -> None:
        """Hold steps that are already in replay until the cover has counted them."""
        self.ledger["fresh"].append(tuple(steps))
        self.ledger["fresh_marks"].append((done, sources))
        self.ledger["n_seen"] += steps.size

    def settle_fresh(self, rewards: np.ndarray) -> None:
        """The cover has counted the fresh steps. Count the ``rewards`` that the task pays for them, and let them go."""
        ledger = self.ledger
        first = np.concatenate([Transitions(*fields).first for fields in ledger["fresh"]])
        done, sources = (np.concatenate(parts) for parts in zip(*ledger["fresh_marks"], strict=True))
        streams = np.concatenate([np.arange(len(done)) for done, _ in ledger["fresh_marks"]])
        for stream in np.unique(streams).tolist():
            self.returns.add(stream, *(field[streams == stream] for field in (rewards, first, done, sources)), self.n_seen)
        ledger["fresh"], ledger["fresh_marks"] = [], []

    def fresh(self) -> Transitions | None:
        return transitions.concatenate(self.ledger["fresh"]) if self.ledger["fresh"] else None

    def sign_buffer(self) -> None:
        """Mark the buffer, so that loading a copy of it counts no step twice."""
        self.buffer.pcmlp_origin = self.ledger["lineage"], self.n_seen  # type: ignore[attr-defined]

    def n_uncounted(self, buffer: ReplayBuffer) -> int:
        """How many of the newest steps of a loaded buffer are new to this agent."""
        origin, n_steps = logged.origin(buffer)
        n_counted = (self.ledger["buffers_counted"] | {self.ledger["lineage"]: self.n_seen}).get(origin, 0)
        return min(max(n_steps - n_counted, 0), replay.count(buffer))

    def mark_counted(self, buffer: ReplayBuffer) -> None:
        origin, n_steps = logged.origin(buffer)
        self.ledger["buffers_counted"][origin] = n_steps


def aged_steps(buffer: ReplayBuffer, reservoir: Reservoir, codec: Codec) -> tuple[Transitions, np.ndarray]:
    """A bounded sample of the real steps, and for each about how many came after it."""
    steps = replay.sample(buffer, codec, min(_MAX_READ_STEPS, _MAX_READ_VALUES // codec.obs.size))
    ages = np.tile(np.arange(steps.size, 0, -buffer.n_envs), buffer.n_envs)
    held, weights = reservoir.view()
    if weights.sum() <= steps.size + 0.5:
        return steps, ages
    # The reservoir still has the rare steps that were evicted, not sampled, or lost with the buffer.
    return transitions.concatenate([steps, held]), np.append(ages, reservoir_ages(weights))


def reservoir_ages(weights: np.ndarray) -> np.ndarray:
    """How many real steps came after each of the reservoir's."""
    return weights.sum() - np.cumsum(weights)
