"""The real steps that an agent has, and its count of them."""

import uuid
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.snapshots import Stateful
from sb3_pcmlp.data import logged, replay, transitions
from sb3_pcmlp.data.clock import Clock
from sb3_pcmlp.data.glitches import FEWEST_STEPS, Glitches
from sb3_pcmlp.data.labels import Labels
from sb3_pcmlp.data.reservoir import Reservoir
from sb3_pcmlp.data.returns import Endings, EpisodeSummary, Returns, Source, summarise
from sb3_pcmlp.data.rigs import Rigs
from sb3_pcmlp.data.transitions import Transitions

# These bound what is read from replay at once, so that an iteration costs the same however much is stored. A fit makes
# about ten copies of what is read, so wide observations get fewer steps, though never fewer than the minimum.
_MIN_READ_STEPS, _MAX_READ_STEPS = 4096, 40_000
_MAX_READ_VALUES = 2**21
_MAX_PROPOSALS = 100_000
# A step's claim to be recent falls by a factor of e in this many iterations.
_RECENT_ITERATIONS = 3.0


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
        *("buffers_counted", "proposals", "n_proposals", "rigs", "returns", "glitches", "clock", "labels"),
        *("set_aside", "ignored", "inert"),
    )
    of_columns = "glitches", "ignored", "inert"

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
        #: The real steps that no longer hold, each stretch as the counts before and after it.
        self.set_aside: list[tuple[int, int]] = []
        #: The columns that are hidden from every network, and those that no action moves, which earn no bonus.
        self.ignored: list[int] = []
        self.inert: list[int] = []
        self.rigs, self.returns = Rigs(codec), Returns()
        self.glitches, self.clock = Glitches(codec), Clock(codec.obs.n_read)
        self.labels = Labels(codec)

    @property
    def is_all_logged(self) -> bool:
        return self.n_logged == self.n_seen

    @property
    def lacks_steps(self) -> bool:
        """Whether replay has room for steps that the agent has seen, and does not hold them."""
        return not self.buffer.full and replay.count(self.buffer) < self.n_seen

    def steps(self) -> Transitions:
        """A bounded sample of the sound real steps, with ``continues`` set where their order is known."""
        return self._aged_steps()[0]

    def weighted_steps(self, recent_share: float, steps_per_iteration: int) -> tuple[Transitions, np.ndarray]:
        """:meth:`steps`, and how often to draw each. The newest get ``recent_share`` of the probability on top."""
        steps, ages = self._aged_steps()
        recent = np.exp(-ages / steps_per_iteration / _RECENT_ITERATIONS)
        return steps, (1 - recent_share) / steps.size + recent_share * recent / recent.sum()

    def _aged_steps(self) -> tuple[Transitions, np.ndarray]:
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
        if is_current.any() and not is_kept.any():
            column = int(self.glitches.is_error_code(held.obs[:, : self.codec.obs.n_read]).sum(axis=0).argmax())
            raise ValueError(
                f"Every step holds an error code, such as {held.obs[0, column]:g} in {self.labels.obs[column]}. Repair "
                "that sensor, or take it out of the observation."
            )
        if weights.sum() <= is_current.sum() + 0.5:
            return steps, ages
        # The reservoir still has the rare steps that were evicted, not sampled, or lost with the buffer.
        return transitions.concatenate([steps, held]), np.append(ages, reservoir_ages(weights))

    def is_current(self, buffer_ages: np.ndarray) -> np.ndarray:
        """For the steps that ``replay.read`` gives for these ages, whether each has not been set aside."""
        times = self.n_seen - replay.n_later(self.buffer, replay.places(self.buffer, buffer_ages).age)
        return np.searchsorted(np.ravel(self.set_aside), times) % 2 == 0

    def newest(self, n_steps: int, codec: Codec | None = None) -> Transitions:
        """The sound ones among the newest steps in replay, one env after another, in the form of any ``codec``."""
        codec = codec or self.codec
        n_since = self.n_seen - (self.set_aside[-1][1] if self.set_aside else 0)
        steps = replay.newest(self.buffer, codec, min(n_steps, n_since))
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
        if self.glitches.n_steps < FEWEST_STEPS:
            # Error codes have to be known before the first batch is complete.
            self.glitches.follow(steps)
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
        self.rigs.renew_tails(self.buffer)
        self.returns.forget(keeps_baseline=True)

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

    def has_proposed_for(self, steps: Transitions) -> bool:
        return any(mark in self.proposals for mark in transitions.marks(steps.obs[:, : self.codec.obs.n_read]))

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

    def uncounted(self, buffer: ReplayBuffer) -> np.ndarray:
        """By age and env, the steps of a loaded buffer that are new to this agent."""
        is_lacking, (origin, n_steps) = logged.lacked_by(self.buffer, buffer), logged.origin(buffer)
        # Replay may have lost steps that were counted, as in a save. Those are the oldest of the lacking ones.
        n_since_counted = n_steps - (self.buffers_counted | {self.lineage: self.n_seen}).get(origin, 0)
        n_lost = min(is_lacking.sum() - max(n_since_counted, 0), self.n_seen - replay.count(self.buffer))
        return is_lacking & (is_lacking.cumsum().reshape(is_lacking.shape) > n_lost)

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
