"""The returns of real episodes, and what they say of the policy's progress."""

import math
from enum import IntEnum
from itertools import starmap
from typing import NamedTuple

import numpy as np

from sb3_pcmlp.core.snapshots import Stateful

# Of the episodes that have ended, the first and the latest are kept.
_FIRST_KEPT, _LATEST_KEPT = 100, 2000
# A policy is judged on episodes of about this many steps in all.
_WINDOW_STEPS = 600
_LONGEST_WINDOW = 20
_LATEST_SUMMARISED = 10
# For Gaussian returns.
_STD_PER_USUAL_STEP = 1.37
# A record by less than this share of what has been gained is no progress.
_SAME_SHARE = 0.03
# However noisy the returns, losing this share of what has been gained is a setback.
_SETBACK_SHARE = 0.15
# Among many windows of episodes, luck alone can raise one's mean return by this many standard errors.
_LUCKY_ERRORS = 3.0
#: Successive rewards are alike, so their uncertainty is judged from the means of blocks of this many.
BLOCK_STEPS = 100
_MOST_BLOCKS = 1000


class Source(IntEnum):
    """Who chose the action of a step, or all those of an episode."""

    UNTRAINED, TASK, OTHER, LOG, FALLBACK = range(5)


class Episode(NamedTuple):
    total: float
    length: int
    source: int
    #: The agent's count of real steps at its last one.
    time: int
    #: 1 or 0. NaN where it is not known.
    terminated: float = math.nan
    success: float = math.nan


class Endings(NamedTuple):
    """For each of some steps: whether it ends an episode, whether by termination, and the env's report of success."""

    done: np.ndarray
    terminated: np.ndarray
    success: np.ndarray


class EpisodeSummary(NamedTuple):
    """Means over some episodes. What is not known is NaN."""

    length: float
    terminated_share: float
    success_rate: float


class Progress(NamedTuple):
    """Mean returns of the trained policy's real episodes, over windows of a few."""

    recent: float
    best: float
    #: The standard error of a difference between two windows.
    noise: float
    #: What untrained actions earned; minus infinity if that is not known.
    baseline: float
    #: When about the best was first reached; after a deep fall, the best since.
    rise_time: int
    #: The highest lower confidence bound of any window's mean. It discounts rare lucky episodes, which ``noise`` omits.
    best_lower_bound: float = math.inf

    @property
    def has_gained(self) -> bool:
        return self.best - self.baseline > self.noise and self.best_lower_bound > self.baseline

    @property
    def has_setback(self) -> bool:
        """Whether a good part of the gain is lost. A smaller fall is often chance, as the best window was lucky."""
        gain = self.best - self.baseline
        return self.best - self.recent > (_SETBACK_SHARE * gain if math.isfinite(gain) else self.noise)


class StepRewards(Stateful):
    """The reward per real step, by who chose the action. Unlike returns, it needs no episode to end."""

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


class Returns(Stateful):
    """The real episodes, each held as the fields of an :class:`Episode`."""

    saved = "ended", "running", "untrained", "valid_after", "baseline_after", "step_rewards"

    def __init__(self) -> None:
        self.ended: list[tuple] = []
        #: By stream: the number of an env, or a negative one for steps that the agent was given.
        self.running: dict[int, tuple] = {}
        #: The sum and the number of the rewards before any training.
        self.untrained: tuple[float, int] = 0.0, 0
        #: Episodes up to this time were taken by an earlier policy.
        self.valid_after = 0
        #: Episodes up to this time were for another task, or on another plant.
        self.baseline_after = 0
        self.step_rewards = StepRewards()

    def add(
        self, stream: int, rewards: np.ndarray, first: np.ndarray, endings: Endings, sources: np.ndarray, time: int
    ) -> dict[int, Episode]:
        """Count one stream's steps, in order, and return the episodes that they end, by their last rows."""
        ended, done, sources = {}, endings.done, np.where(sources == Source.FALLBACK, Source.OTHER, sources)
        untrained = rewards[sources == Source.UNTRAINED]
        self.untrained = self.untrained[0] + float(untrained.sum()), self.untrained[1] + len(untrained)
        starts = np.flatnonzero(np.append(True, first[1:] | done[:-1]))
        for start, stop in zip(starts, [*starts[1:], len(rewards)], strict=True):
            running = self.running.pop(stream, None)
            if first[start] or running is None:
                # An episode whose start was missed is not credited to any policy.
                running = 0.0, 0, int(sources[start] if first[start] else Source.OTHER), time
            total, length, source, *_ = running
            source = source if (sources[start:stop] == source).all() else int(Source.OTHER)
            episode = Episode(total + float(rewards[start:stop].sum()), length + int(stop - start), source, time)
            if done[stop - 1]:
                terminated, success = float(endings.terminated[stop - 1]), float(endings.success[stop - 1])
                ended[stop - 1] = episode._replace(terminated=terminated, success=success)
            else:
                self.running[stream] = tuple(episode)
        self.ended += map(tuple, ended.values())
        del self.ended[_FIRST_KEPT:-_LATEST_KEPT]
        return ended

    def episodes(self, source: Source) -> list[Episode]:
        """Those that still count, oldest first."""
        start = self.valid_after if source == Source.TASK else self.baseline_after
        return [e for e in starmap(Episode, self.ended) if e.time > start and e.source == source]

    def latest(self) -> list[Episode]:
        """The trained policy's last few episodes; until it has one, those of any policy."""
        episodes = self.episodes(Source.TASK) or list(starmap(Episode, self.ended))
        return episodes[-_LATEST_SUMMARISED:]

    def forget(self, *, keeps_baseline: bool = False) -> None:
        """The episodes so far no longer say how good a policy is."""
        times = [episode.time for episode in starmap(Episode, self.ended)]
        self.valid_after = max(times, default=0)
        if not keeps_baseline:
            self.baseline_after, self.untrained = self.valid_after, (0.0, 0)
            self.step_rewards.forget()

    def baseline(self, length: float) -> float:
        """The mean return before any training. If no episode ended by then, that of ``length`` such steps."""
        if episodes := self.episodes(Source.UNTRAINED):
            return float(np.mean([episode.total for episode in episodes]))
        total, n_steps = self.untrained
        return total / n_steps * length if n_steps else -math.inf

    def progress(self) -> Progress | None:
        """None until the trained policy has finished an episode."""
        if not (episodes := self.episodes(Source.TASK)):
            return None
        totals, lengths, _, times, *_ = np.array(episodes).T
        size = min(math.ceil(_WINDOW_STEPS / lengths[-_LONGEST_WINDOW:].mean()), _LONGEST_WINDOW, len(totals))
        windows = np.lib.stride_tricks.sliding_window_view(totals, size)
        means = windows.mean(axis=1)
        # From one episode to the next, which leaves out slow progress; and without the largest quarter, for leaps.
        steps = np.sort(np.abs(np.diff(totals[-2 * _LONGEST_WINDOW :])))
        usual = steps[: 3 * len(steps) // 4]
        noise = _STD_PER_USUAL_STEP * math.sqrt(2 / size) * float(usual.mean()) if len(usual) else 0.0
        baseline, best = self.baseline(float(lengths.mean())), float(means.max())
        slack = _SAME_SHARE * (best - (baseline if -math.inf < baseline < best else means.min()))

        def first_near_best(start: int) -> int:
            return int(times[size - 1 + start + (means[start:] >= means[start:].max() - slack).argmax()])

        # Where each step costs, the first short episodes set a record that a policy which lasts takes long to beat.
        has_trough = means.min() < min(best, baseline) - noise
        rise_time = first_near_best(int(means.argmin()) * has_trough)
        lower_bound = float((means - _LUCKY_ERRORS * windows.std(axis=1) / math.sqrt(size)).max())
        return Progress(float(means[-1]), best, noise, baseline, rise_time, lower_bound)


def summarise(episodes: list[Episode], clock_length: int | None) -> EpisodeSummary:
    """:param clock_length: A time limit that the env raises as a termination, which then does not count as one"""
    if not episodes:
        return EpisodeSummary(math.nan, math.nan, math.nan)
    _, lengths, _, _, terminated, success = np.array(episodes).T
    known = (terminated * (lengths != clock_length))[~np.isnan(terminated)]
    # Some envs report success only once it happens.
    success_rate = math.nan if np.isnan(success).all() else float(np.mean(success == 1))
    return EpisodeSummary(float(lengths.mean()), float(known.mean()) if len(known) else math.nan, success_rate)
