"""From the evidence to findings. ``docs/troubleshooting.md`` lists their kinds."""

import math
from collections.abc import Iterator

import numpy as np

from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.data.glitches import REWARD
from sb3_pcmlp.data.returns import Progress, Source
from sb3_pcmlp.data.transitions import telling_share
from sb3_pcmlp.diagnosis.forecast import Errors
from sb3_pcmlp.diagnosis.monitor import LearningMonitor
from sb3_pcmlp.diagnosis.report import Finding, Interval
from sb3_pcmlp.sb3.settings import PcmlpSettings
from sb3_pcmlp.world_model.model import WorldModel

#: Before this many real steps, not having learned says nothing.
FEWEST_STEPS = 1000
_POOR_RATIO = 0.9
_FEWEST_EPISODES, _ENOUGH_EPISODES, _JUDGED_EPISODES = 2, 8, 20
# A policy is worse than the log if it is behind by this share of the log's return.
_BEHIND_LOG = 0.1
_MOST_NAMED = 3
_MOSTLY = 0.5


def about_the_env(experience: Experience) -> Iterator[Finding]:
    """What is certain as soon as it is seen."""
    names = experience.labels.obs
    if glitches := experience.glitches.found():
        named = ", ".join(
            f"{'the reward' if column == REWARD else names[column]} was {value:.4g} at step {step}"
            for step, column, value in glitches[:_MOST_NAMED]
        )
        yield Finding(
            "outliers",
            f"{len(glitches)} value(s) lay far outside all others: {named}. Those steps are not used "
            "for training. Check the sensor. If such values persist and vary, the agent accepts them as real.",
        )
    if experience.clock.is_clock:
        yield Finding(
            "clock",
            f"Episodes terminate at step {experience.clock.time_limit}, and no observation explains that, so it is "
            "treated as a time limit. Make the env report it as `truncated` instead of `terminated`.",
        )


def about_learning(
    experience: Experience,
    world_model: WorldModel,
    monitor: LearningMonitor,
    settings: PcmlpSettings,
    errors: Errors | None,
    expected: Interval,
) -> Iterator[Finding]:
    """What more steps might still cure."""
    returns = experience.returns
    logged = [episode.total for episode in returns.episodes(Source.LOG) if experience.is_all_logged]
    if logged and expected.high < np.mean(logged) - _BEHIND_LOG * abs(np.mean(logged)):
        yield Finding(
            "worse_than_log",
            f"The model predicts a return of {expected.mean:.4g} for the new policy, but the logged episodes averaged "
            f"{np.mean(logged):.4g}. Keep the old controller until more steps have been added.",
        )
    if experience.n_seen < FEWEST_STEPS:
        return
    steps, weights = experience.reservoir.view()
    is_silent = not steps.terminated.any() and telling_share(steps, world_model.task_rewards(steps), weights) == 0
    # Steps that were kept out of learning may hold other rewards.
    is_silent &= not experience.glitches.found()
    if is_silent and not settings.reward_free:
        remedy = "Leave `bonus_coef` at 'auto'" if settings.bonus_coef != "auto" else "Learn for longer"
        yield Finding(
            "constant_reward",
            f"In {experience.n_seen} steps the reward has never varied, apart from any action cost, and no episode has "
            f"terminated, so the policy has no goal yet. {remedy}, or check that a reward can be reached.",
        )
    if _quits_early(experience, world_model):
        latest = experience.latest_episodes()
        yield Finding(
            "quits_early",
            f"No reward is positive, so ending an episode stops the losses. {latest.terminated_share:.0%} of the "
            f"latest episodes terminate, after {latest.length:.0f} steps on average, and they look like failures. "
            "Add a constant to every reward, so that surviving is rewarded; or make a failure cost more than the rest "
            "of an episode would.",
        )
    has_gained, comparison = _has_gained(experience)
    ratios = monitor.error_ratios or ([errors.ratio] if errors else [])
    if ratios and min(ratios) > _POOR_RATIO and not (has_gained or settings.is_tabular):
        yield Finding(
            "poor_model",
            f"On new steps the model's error is {ratios[-1]:.0%} of that of a naive guess (no change, or the median). "
            "The observation may be mostly noise, or omit variables that drive the dynamics. Add those, or hold each "
            "action for longer so that its effect shows.",
        )
    if is_overestimated := _is_overestimated(experience, monitor):
        _, imagined, real = monitor.return_checks[-1]
        yield Finding(
            "overestimate",
            f"The model predicted a return of {imagined:.4g} for a training episode, but real ones averaged "
            f"{real:.4g}: the policy exploits the model's errors. Learn for longer, give `reward_fn` if you know it, "
            "or raise `gradient_steps`.",
        )
    progress = returns.progress()
    if progress and _has_collapsed(progress, expected) and not settings.reward_free:
        yield Finding(
            "collapse",
            f"The model expects a return of {expected.mean:.4g} of `predict`, though training episodes have earned "
            f"{progress.best:.4g}. Learn for longer, or go back to a checkpoint, such as `EvalCallback`'s best.",
        )
    # The newest policy may have found something that no real episode has tried yet.
    likely = (expected.low + expected.mean) / 2
    is_hopeful = progress and likely > max(progress.baseline, progress.recent) and not is_overestimated
    if has_gained is False and not (is_silent or is_hopeful or settings.reward_free):
        yield Finding(
            "no_progress",
            f"The trained policy is not clearly better than an untrained one: {comparison}. Learn for longer, and "
            "check that actions affect the reward, and that the observation holds what is needed to choose them.",
        )


def _has_collapsed(progress: Progress, expected: Interval) -> bool:
    """Whether ``predict`` has lost over half of what real episodes had surely gained."""
    halfway = (progress.baseline + min(progress.best, progress.best_lower_bound)) / 2
    return progress.has_gained and expected.mean + progress.noise < halfway


def _has_gained(experience: Experience) -> tuple[bool | None, str]:
    """Whether the trained policy's latest episodes clearly beat untrained ones; None if there are too few to tell."""
    returns = experience.returns
    latest, progress = returns.episodes(Source.TASK)[-_JUDGED_EPISODES:], returns.progress()
    if len(latest) < _FEWEST_EPISODES or not (progress and math.isfinite(progress.baseline)):
        return None, ""
    totals, untrained = ([e.total for e in group] for group in (latest, returns.episodes(Source.UNTRAINED)))
    # A few episodes do not show how much they vary. If nothing has been gained, that is as much as the others do.
    groups = [g if len(g) >= _ENOUGH_EPISODES else max(totals, untrained, key=len) for g in (totals, untrained)]
    # From one episode to the next, which leaves out the progress itself.
    variances = [np.mean(np.diff(group) ** 2) / 2 for group in groups]
    totals = totals[-max(len(totals) // 2, _ENOUGH_EPISODES) :]
    error = math.sqrt(variances[0] / len(totals) + variances[1] / max(len(untrained), 1))
    has_gained = np.mean(totals) - progress.baseline > 1.8 * error or progress.recent - progress.baseline > 3 * error
    comparison = (
        f"its last {len(totals)} returns average {np.mean(totals):.4g}, against {progress.baseline:.4g}, "
        f"and the difference has a standard error of {error:.4g}"
    )
    return bool(has_gained), comparison


def _quits_early(experience: Experience, world_model: WorldModel) -> bool:
    """Where each step costs until a goal is reached, ending early is the task. So the endings must look bad."""
    steps, latest = experience.reservoir.view()[0], experience.latest_episodes()
    rewards, ends = world_model.task_rewards(steps), steps.terminated
    has_enough = len(experience.returns.episodes(Source.TASK)) >= _FEWEST_EPISODES and 0 < ends.sum() < steps.size
    if not (has_enough and latest.terminated_share >= _MOSTLY and rewards.max() <= 0):
        return False
    if not math.isnan(latest.success_rate):
        return latest.terminated_share - latest.success_rate >= _MOSTLY
    return bool(np.median(rewards[ends][-_ENOUGH_EPISODES:]) < np.median(rewards[~ends]))


def _is_overestimated(experience: Experience, monitor: LearningMonitor) -> bool:
    """Whether, twice running, the real return fell short by most of what the model expected to gain."""
    progress = experience.returns.progress()
    if not progress or len(monitor.return_checks) < 2 or not math.isfinite(progress.baseline):
        return False
    earlier, (_, last_imagined, last_real) = monitor.return_checks[-2:]
    checks = [earlier[1:], (last_imagined, max(last_real, progress.recent))]
    return all(
        imagined - real > max(0.6 * abs(imagined - progress.baseline), 2 * progress.noise, 0.1 * abs(real))
        for imagined, real in checks
    )
