"""The real steps that an agent has, and its count of them."""

import uuid
from typing import NamedTuple, TypedDict

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.data import logged, replay, transitions
from sb3_pcmlp.data.clock import Clock, ClockRecord, new_clock_record
from sb3_pcmlp.data.glitches import Glitches, GlitchRecord, new_glitch_record
from sb3_pcmlp.data.plants import PlantRecord, Plants, new_plant_record
from sb3_pcmlp.data.reservoir import Reservoir
from sb3_pcmlp.data.returns import Endings, EpisodeSummary, ReturnRecord, Returns, Source, new_return_record, summarise
from sb3_pcmlp.data.rigs import RigRecord, Rigs, new_rig_record
from sb3_pcmlp.data.transitions import Transitions

# These bound what is read at once, so that an iteration costs the same however much is stored.
_MAX_READ_STEPS = 40_000
_MAX_READ_VALUES = 2**24
_MAX_PROPOSALS = 100_000


class Ledger(TypedDict):
    """The part of an :class:`Experience` that is saved in the agent's zip as plain data."""

    #: Marks the replay buffers that this agent saves.
    lineage: str
    #: Unlike ``num_timesteps``, it is never reset, and includes logged data.
    n_seen: int
    #: Those of them that the agent did not choose, and whether any of those are new to the world model.
    n_logged: int
    has_new_logs: bool
    #: Counted in the cover, but not yet shown to the world model.
    n_unfitted: int
    #: The fields of the Transitions that the cover has yet to count, and for each those of its Origins.
    fresh: list[tuple[np.ndarray, ...]]
    fresh_origins: list[tuple[np.ndarray, ...]]
    #: For each origin of a loaded buffer, how many of its steps have been counted.
    buffers_counted: dict[str, int]
    #: By rig, the whole row that its last added step led to, if its episode goes on. The latest comes last.
    tail: dict[int, np.ndarray]
    rigs: RigRecord
    #: Who chose what ``explore`` returned, by the mark of the observation; and how many calls that was.
    proposals: dict[int, list[int]]
    n_proposals: int
    returns: ReturnRecord
    glitches: GlitchRecord
    clock: ClockRecord
    plants: PlantRecord


def new_ledger() -> Ledger:
    return Ledger(
        lineage=uuid.uuid4().hex,
        n_seen=0,
        n_logged=0,
        has_new_logs=False,
        n_unfitted=0,
        fresh=[],
        fresh_origins=[],
        buffers_counted={},
        tail={},
        rigs=new_rig_record(),
        proposals={},
        n_proposals=0,
        returns=new_return_record(),
        glitches=new_glitch_record(),
        clock=new_clock_record(),
        plants=new_plant_record(),
    )


class Origins(NamedTuple):
    """What a model has no use for, for each of some steps."""

    #: Whether it ends an episode, in either way.
    done: np.ndarray
    source: np.ndarray
    #: Steps of one stream are in order. The agent's envs count up from 0. Below that, added steps take the odd numbers
    #: and loaded buffers the even ones.
    stream: np.ndarray
    #: 1 or 0 where the env has reported a success or a failure, and else NaN.
    success: np.ndarray

    @classmethod
    def of_buffer(cls, buffer: ReplayBuffer, ages: np.ndarray) -> "Origins":
        done, streams = replay.ends(buffer, ages)
        return cls(done, np.full(len(done), Source.LOG), -2 - 2 * streams, np.full(len(done), np.nan))


class Experience:
    """Replay holds the latest steps in their order. The reservoir stands for all steps, and outlives the buffer."""

    def __init__(self, codec: Codec, buffer: ReplayBuffer, ledger: Ledger) -> None:
        self.codec, self.buffer, self.ledger = codec, buffer, ledger
        self.reservoir = Reservoir(codec.obs.size, codec.action.size)
        self.returns = Returns(ledger["returns"])
        self.glitches = Glitches(ledger["glitches"], codec)
        self.clock = Clock(ledger["clock"], codec.obs.n_read)
        self.plants = Plants(ledger["plants"])

    @property
    def rigs(self) -> Rigs:
        return Rigs(self.ledger["rigs"], self.ledger["tail"], self.codec)

    @property
    def n_seen(self) -> int:
        return self.ledger["n_seen"]

    @property
    def is_all_logged(self) -> bool:
        return self.ledger["n_logged"] == self.n_seen

    def steps(self) -> Transitions:
        """A bounded sample of the sound real steps, with ``continues`` set where their order is known."""
        return self.aged_steps()[0]

    def aged_steps(self) -> tuple[Transitions, np.ndarray]:
        """:meth:`steps`, and for each about how many came after it."""
        buffer = self.buffer
        sampled = replay.sample_ages(buffer, min(_MAX_READ_STEPS, _MAX_READ_VALUES // self.codec.obs.size))
        steps = replay.read(buffer, self.codec, sampled)
        ages = buffer.n_envs * (len(sampled) - np.searchsorted(sampled, replay.places(buffer, sampled).age))
        is_current = self.is_current(sampled)
        is_kept = is_current & self.glitches.is_sound(steps)
        steps, ages = self.clock.relabelled(steps).kept(is_kept), ages[is_kept]
        held, weights = self.reservoir.view()
        if weights.sum() <= is_current.sum() + 0.5:
            return steps, ages
        # The reservoir still has the rare steps that were evicted, not sampled, or lost with the buffer.
        return transitions.concatenate([steps, held]), np.append(ages, reservoir_ages(weights))

    def is_current(self, buffer_ages: np.ndarray) -> np.ndarray:
        """For the steps that ``replay.read`` gives for these ages, whether each came from the plant as it is now."""
        n_later_rows = self.buffer.size() - 1 - replay.places(self.buffer, buffer_ages).age
        return self.plants.is_current(self.n_seen - self.buffer.n_envs * n_later_rows)

    def newest(self, n_steps: int, codec: Codec | None = None) -> Transitions:
        """The sound ones among the newest steps in replay, one env after another, in the form of any ``codec``."""
        codec = codec or self.codec
        steps = replay.newest(self.buffer, codec, min(n_steps, self.n_seen - self.plants.changed_at))
        steps = self.clock.relabelled(steps).kept(Glitches(self.ledger["glitches"], codec).is_sound(steps))
        return _with_borrowed_changes(steps)

    def latest_episodes(self) -> EpisodeSummary:
        return summarise(self.returns.latest(), self.clock.time_limit if self.clock.record["is_clock"] else None)

    def has_new_return(self) -> bool:
        """Whether the task policy has finished an episode since the last update."""
        episodes = self.returns.episodes(Source.TASK)
        return bool(episodes) and episodes[-1].time > self.n_seen - self.ledger["n_unfitted"]

    def add_fresh(self, steps: Transitions, origins: Origins) -> None:
        """Hold steps that are already in replay until the cover has counted them."""
        self.ledger["fresh"].append(steps.arrays())
        self.ledger["fresh_origins"].append(tuple(origins))
        self.ledger["n_seen"] += steps.size

    def fresh(self) -> tuple[Transitions, Origins] | None:
        if not self.ledger["fresh"]:
            return None
        origins = Origins(*map(np.concatenate, zip(*self.ledger["fresh_origins"], strict=True)))
        return transitions.concatenate(self.ledger["fresh"]), origins

    def clear_fresh(self) -> None:
        self.ledger["fresh"], self.ledger["fresh_origins"] = [], []

    def count_episodes(self, steps: Transitions, rewards: np.ndarray, origins: Origins, time: int) -> None:
        """:param rewards: What the task pays for the steps"""
        for rows in transitions.groups(origins.stream):
            stream = int(origins.stream[rows[0]])
            endings = Endings(origins.done[rows], steps.terminated[rows], origins.success[rows])
            ended = self.returns.add(stream, rewards[rows], steps.first[rows], endings, origins.source[rows], time)
            for last, episode in ended.items():
                self.clock.observe(episode.length, steps.next_obs[rows[last]], steps.terminated[rows[last]])

    def note_proposals(self, rows: np.ndarray, sources: np.ndarray) -> None:
        """Remember who chose the actions for these flat observations, for when the user adds the steps."""
        ledger = self.ledger
        ledger["n_proposals"] += 1
        self.rigs.expect(len(rows))
        if ledger["n_proposals"] % (_MAX_PROPOSALS // len(rows) + 1) == 0:
            ledger["proposals"] = {}
        for mark, source in zip(transitions.marks(rows[:, : self.codec.obs.n_read]), sources.tolist(), strict=True):
            ledger["proposals"].setdefault(mark, []).append(source)

    def continued(self, steps: Transitions, done: np.ndarray, rigs: np.ndarray | None = None) -> Origins:
        """Join added steps to their rigs' last ones, which sets ``first`` and their history, and say who took them."""
        ledger, obs = self.ledger, self.codec.obs
        rigs = np.zeros(steps.size, dtype=int) if rigs is None else rigs
        self.rigs.join(steps, done, rigs)
        sources = np.full(steps.size, Source.LOG)
        for row, mark in enumerate(transitions.marks(steps.obs[:, : obs.n_read]) if ledger["proposals"] else ()):
            if waiting := ledger["proposals"].get(mark):
                sources[row] = waiting.pop(0)
                if not waiting:
                    del ledger["proposals"][mark]
        return Origins(done, sources, -1 - 2 * rigs, np.full(steps.size, np.nan))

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


def _with_borrowed_changes(steps: Transitions) -> Transitions:
    """
    Give each step that lacks an outcome the change of some other step.

    The search for inputs that matter needs its reward, and would take "nothing moves at an ending" for a pattern.
    """
    known = steps.with_outcomes()
    if known.size in (0, steps.size):
        return steps
    rows = np.random.default_rng(0).integers(known.size, size=steps.size - known.size)
    return steps.with_stand_ins(steps.obs[~steps.has_outcome] + known.next_obs[rows] - known.obs[rows])


def reservoir_ages(weights: np.ndarray) -> np.ndarray:
    """How many real steps came after each of the reservoir's."""
    return weights.sum() - np.cumsum(weights)
