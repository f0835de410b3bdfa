"""Reward per step, real and expected, for a plant that is never reset."""

import math
from typing import NamedTuple

import numpy as np
import scipy

from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.data.returns import Source, StepRewards
from sb3_pcmlp.diagnosis.counterfactual import Controller, expected_gain
from sb3_pcmlp.diagnosis.report import UNKNOWN, Interval
from sb3_pcmlp.world_model.model import WorldModel

_SOURCES = {"log": Source.LOG, "fallback": Source.FALLBACK, "policy": Source.TASK}
# The policy changes, so only its latest blocks of steps count.
_POLICY_BLOCKS = 10


class PerStep(NamedTuple):
    rewards: dict[str, Interval]
    #: For each of them, what it was measured over.
    horizons: dict[str, str]
    #: Of ``predict`` over the log, if all real steps are a log's.
    gain: Interval = UNKNOWN


def mean_of_blocks(blocks: list[tuple[float, int]]) -> Interval:
    """A 95% interval by the method of batch means, from each block's sum and size. One block gives no bounds."""
    totals, counts = np.array(blocks).T
    mean, n_blocks = float(totals.sum() / counts.sum()), len(blocks)
    if n_blocks < 2:
        return Interval(-math.inf, mean, math.inf)
    error = math.sqrt(((totals - mean * counts) ** 2).sum() * n_blocks / (n_blocks - 1)) / float(counts.sum())
    doubt = float(scipy.stats.t.ppf(0.975, n_blocks - 1)) * error
    return Interval(mean - doubt, mean, mean + doubt)


def reward_per_step(experience: Experience, world_model: WorldModel, controller: Controller | None) -> PerStep:
    """:param controller: What ``predict`` acts by; None if it is not to be replayed"""
    found, (held, weights) = PerStep({}, {}), experience.reservoir.view()
    if not held.size:
        return found
    # The task may have changed since the steps came, so those that are held are paid anew.
    paid = world_model.task_rewards(held)
    paid, weights = paid[np.isfinite(paid)], weights[np.isfinite(paid)]
    record = experience.returns.step_rewards
    if experience.is_all_logged and (weights == 1).all():
        record = StepRewards()
        record.add(paid, np.full(len(paid), Source.LOG))
    for name, source in _SOURCES.items():
        if blocks := record.blocks.get(source):
            blocks = blocks[-_POLICY_BLOCKS:] if source == Source.TASK else blocks
            found.rewards[name] = mean_of_blocks(blocks)
            found.horizons[name] = f"{sum(count for _, count in blocks)} real steps"
    if controller and len(paid) and (gain := expected_gain(world_model, experience.steps(), controller)):
        is_of_log = experience.is_all_logged and "log" in found.rewards
        real = found.rewards["log"].mean if is_of_log else float(np.average(paid, weights=weights))
        found.rewards["expected"] = Interval(*(real + bound for bound in gain.interval))
        found.horizons["expected"] = f"imagined stretches of {gain.horizon} steps"
        if is_of_log:
            return PerStep(found.rewards, found.horizons | {"gain": "the log"}, gain.interval)
    return found
