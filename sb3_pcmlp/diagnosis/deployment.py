"""Reward per step, real and expected: the answer to "can I deploy this?" for a plant that is never reset."""

import math
from typing import NamedTuple

import numpy as np

from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.data.returns import Source, StepRewards
from sb3_pcmlp.diagnosis.counterfactual import Controller, expected_gain
from sb3_pcmlp.diagnosis.report import Interval
from sb3_pcmlp.world_model.model import WorldModel

_SOURCES = {"log": Source.LOG, "fallback": Source.FALLBACK, "policy": Source.TASK}
# The policy changes, so only its latest blocks of steps count.
_POLICY_BLOCKS = 10
# Student's t at 97.5%, by degrees of freedom. Beyond these it is about 2.
_T_VALUES = {1: 12.7, 2: 4.3, 3: 3.2, 4: 2.8, 5: 2.6, 6: 2.4, 7: 2.4, 8: 2.3, 9: 2.3}


class PerStep(NamedTuple):
    rewards: dict[str, Interval]
    #: For each of them, what it was measured over.
    horizons: dict[str, str]


def mean_of_blocks(blocks: list[tuple[float, int]]) -> Interval:
    """A 95% interval by the method of batch means, from each block's sum and size. One block gives no bounds."""
    totals, counts = np.array(blocks).T
    mean, n_blocks = float(totals.sum() / counts.sum()), len(blocks)
    if n_blocks < 2:
        return Interval(-math.inf, mean, math.inf)
    error = math.sqrt(((totals - mean * counts) ** 2).sum() * n_blocks / (n_blocks - 1)) / float(counts.sum())
    doubt = _T_VALUES.get(n_blocks - 1, 2.0) * error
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
        low, mean, high = gain.interval
        verdict = "better" if low > 0 else "worse" if high < 0 else "no gain is shown"
        found.horizons["expected"] = (
            f"imagined stretches of {gain.horizon} steps\n"
            f"Gain over {'the log' if is_of_log else 'all real steps'}: {mean:.3g} ({low:.3g} to {high:.3g}): {verdict}"
        )
    return found
