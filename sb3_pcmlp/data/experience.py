"""The real steps that an agent has, and its count of them."""

import uuid
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.snapshots import Snapshot, Stateful
from sb3_pcmlp.data import logged, replay, transitions
from sb3_pcmlp.data.clock import Clock
from sb3_pcmlp.data.glitches import Glitches
from sb3_pcmlp.data.labels import Labels
from sb3_pcmlp.data.plants import Plants
from sb3_pcmlp.data.reservoir import Reservoir
from sb3_pcmlp.data.returns import Endings, EpisodeSummary, Returns, Source, summarise
from sb3_pcmlp.data.rigs import Rigs
from sb3_pcmlp.data.transitions import Transitions

# These bound what is read from replay at once, so that an iteration costs the same however much is stored. A fit makes
# about ten copies of what is read, so wide observations get fewer steps, though never fewer than the minimum.
_MIN_READ_STEPS, _MAX_READ_STEPS = 4096, 40_000
_MAX_READ_VALUES = 2**21
_MAX_PROPOSALS = 100_000


class Origins(NamedTuple):
    """For each of some steps, what the record of episodes needs and the world model does not."""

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


class Experience(Stateful):
    """Replay holds the latest steps in their order. The reservoir stands for all steps, and outlives the buffer."""

    saved = (
        *("lineage", "n_seen", "n_logged", "has_new_logs", "n_unfitted", "pending", "pending_origins"),
        *("buffers_counted", "proposals", "n_proposals", "rigs", "returns", "glitches", "clock", "plants", "labels"),
    )

    def __init__(self, codec: Codec, buffer: ReplayBuffer) -> None:
        self.codec, self.buffer = codec, buffer
        self.reservoir = Reservoir(codec.obs.size, codec.action.size)
        #: Marks the replay buffers that this agent saves.
        self.lineage = uuid.uuid4().hex
        #: The real steps. Unlike ``num_timesteps``, this count is never reset, and includes logged data.
        self.n_seen = 0
        #: Those of them that the agent did not choose, and whether any of those are new to the world model.
        self.n_logged = 0
        self.has_new_logs = False
        #: Those that are counted in the cover, but that the world model has not been fitted on.
        self.n_unfitted = 0
        #: The fields of the Transitions that the cover has yet to count, and for each those of its Origins.
        self.pending: list[tuple[np.ndarray, ...]] = []
        self.pending_origins: list[tuple[np.ndarray, ...]] = []
        #: For each origin of a loaded buffer, how many of its steps have been counted.
        self.buffers_counted: dict[str, int] = {}
        #: Who chose what ``explore`` returned, by the hash of the observation; and how many calls that was.
        self.proposals: dict[int, list[int]] = {}
        self.n_proposals = 0
        self.rigs, self.returns, self.plants = Rigs(codec), Returns(), Plants()
        self.glitches, self.clock = Glitches(codec), Clock(codec.obs.n_read)
        self.labels = Labels(codec)

    @property
    def ledger(self) -> Snapshot:
        """A copy of the counts, under the name by which a user's planner could read them in 0.2.0."""
        return self.snapshot()

    @property
    def is_all_logged(self) -> bool:
        return self.n_logged == self.n_seen

    def steps(self) -> Transitions:
        """A bounded sample of the sound real steps, with ``continues`` set where their order is known."""
        return self.aged_steps()[0]

    def aged_steps(self) -> tuple[Transitions, np.ndarray]:
        """:meth:`steps`, and for each about how many came after it."""
        buffer = self.buffer
        n_steps = min(max(_MAX_READ_VALUES // self.codec.obs.size, _MIN_READ_STEPS), _MAX_READ_STEPS)
        sampled = replay.sample_ages(buffer, n_steps)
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
        # Bad readings are looked for in the history too, whose length is the codec's.
        glitches = Glitches(codec)
        glitches.restore(self.glitches.snapshot())
        steps = self.clock.relabelled(steps).kept(glitches.is_sound(steps))
        return _with_borrowed_changes(steps)

    def latest_episodes(self) -> EpisodeSummary:
        return summarise(self.returns.latest(), self.clock.time_limit if self.clock.is_clock else None)

    def has_new_return(self) -> bool:
        """Whether the trained policy has finished an episode since the last update."""
        episodes = self.returns.episodes(Source.TASK)
        return bool(episodes) and episodes[-1].time > self.n_seen - self.n_unfitted

    def add_pending(self, steps: Transitions, origins: Origins) -> None:
        """Hold steps that are already in replay until the cover has counted them."""
        self.pending.append(steps.arrays())
        self.pending_origins.append(tuple(origins))
        self.n_seen += steps.size

    def pending_steps(self) -> tuple[Transitions, Origins]:
        origins = Origins(*map(np.concatenate, zip(*self.pending_origins, strict=True)))
        return transitions.concatenate(self.pending), origins

    def clear_pending(self) -> None:
        self.pending, self.pending_origins = [], []

    def count_added(self, origins: Origins) -> None:
        """Count steps that came from outside ``learn``."""
        n_logged = int((origins.source == Source.LOG).sum())
        self.n_seen += len(origins.source)
        self.n_logged += n_logged
        self.has_new_logs |= n_logged > 0

    def mark_unfitted(self, n_steps: int) -> None:
        self.n_unfitted += n_steps

    def mark_fitted(self) -> None:
        """The world model has seen every step that is counted."""
        self.n_unfitted, self.has_new_logs = 0, False

    def start_over(self, n_unfitted: int) -> None:
        """The networks are new, and may have another history. Drop what belonged to the old ones."""
        self.n_unfitted = n_unfitted
        self.plants.forget_former()
        self.rigs.renew_tails(self.buffer)
        self.returns.forget(keeps_baseline=True)

    def forget_columns(self) -> None:
        """Observations are flattened in another way now. Drop what was known of their columns."""
        self.glitches.restore(Glitches(self.codec).snapshot())
        self.clock.restore(Clock(self.codec.obs.n_read).snapshot())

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
        self.n_proposals += 1
        self.rigs.expect(len(rows))
        if self.n_proposals % (_MAX_PROPOSALS // len(rows) + 1) == 0:
            self.proposals = {}
        for mark, source in zip(transitions.marks(rows[:, : self.codec.obs.n_read]), sources.tolist(), strict=True):
            self.proposals.setdefault(mark, []).append(source)

    def continued(self, steps: Transitions, done: np.ndarray, rigs: np.ndarray | None = None) -> Origins:
        """Join added steps to their rigs' last ones, which sets ``first`` and their history, and say who took them."""
        obs = self.codec.obs
        rigs = np.zeros(steps.size, dtype=int) if rigs is None else rigs
        self.rigs.join(steps, done, rigs)
        sources = np.full(steps.size, Source.LOG)
        for row, mark in enumerate(transitions.marks(steps.obs[:, : obs.n_read]) if self.proposals else ()):
            if waiting := self.proposals.get(mark):
                sources[row] = waiting.pop(0)
                if not waiting:
                    del self.proposals[mark]
        return Origins(done, sources, -1 - 2 * rigs, np.full(steps.size, np.nan))

    def sign_buffer(self) -> None:
        """Mark the buffer, so that loading a copy of it counts no step twice."""
        self.buffer.pcmlp_origin = self.lineage, self.n_seen  # type: ignore[attr-defined]

    def n_uncounted(self, buffer: ReplayBuffer) -> int:
        """How many of the newest steps of a loaded buffer are new to this agent."""
        origin, n_steps = logged.origin(buffer)
        n_counted = (self.buffers_counted | {self.lineage: self.n_seen}).get(origin, 0)
        return min(max(n_steps - n_counted, 0), replay.count(buffer))

    def mark_counted(self, buffer: ReplayBuffer) -> None:
        origin, n_steps = logged.origin(buffer)
        self.buffers_counted[origin] = n_steps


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
