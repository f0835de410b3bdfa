"""Taking in steps that ``learn`` did not take: the user's arrays, and saved replay buffers."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_pcmlp.agent.recorder import StepRecorder
from sb3_pcmlp.data import logged, replay
from sb3_pcmlp.data.experience import Origins
from sb3_pcmlp.data.rigs import checked_names
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.world_model.functions import FunctionTrials


def add_steps(recorder: StepRecorder, trials: FunctionTrials, fields: dict[str, Any], rig: Any) -> None:
    """Count the arguments of ``add_transitions``, and store them in replay. Whatever can refuse them comes first."""
    parts, experience, is_unpaid = recorder.parts, recorder.parts.experience, fields["reward"] is None
    if is_unpaid and parts.settings.reward_fn is None:
        raise ValueError("There is no reward. Give one for each step, or give the agent a `reward_fn`.")
    if is_unpaid:
        fields = fields | {"reward": np.zeros(np.shape(fields["terminated"]))}
    log = logged.Log(experience.codec, experience.buffer.n_envs, **logged.as_batch(experience.codec, fields))
    rig_names, sample = None if rig is None else checked_names(rig, log.size), log.sample()
    if fields["obs"] is fields["next_obs"] and experience.proposals and not experience.has_proposed_for(sample):
        raise ValueError(
            "`obs` has changed since `explore` saw it, and is `next_obs`. The env reuses its array: copy it."
        )
    _try_functions(recorder, trials, sample, (steps for _, steps in log.chunks()))
    if is_unpaid:
        log.pay(parts.world_model.task_rewards)
        if (n_unknown := np.sum(fields.get("lacks_outcome", 0))) and not parts.world_model.is_fitted:
            _warn_of_unknown_rewards(n_unknown)
    if experience.pending:
        recorder.add_collected()
    with recorder.all_or_nothing(log.size):
        parts.cover.begin_with(sample)
        log.rigs = None if rig_names is None else experience.rigs.numbers(rig_names)
        for raw, steps in log.chunks():
            raw = raw._replace(rig=experience.rigs.guess(steps, raw.done) if raw.rig is None else raw.rig)
            recorder.add(steps, experience.continued(steps, raw.done, raw.rig))
            replay.write(experience.buffer, raw)


def add_buffer(recorder: StepRecorder, trials: FunctionTrials, buffer: ReplayBuffer) -> None:
    """Count all the steps of a buffer."""
    codec, n_steps = recorder.parts.experience.codec, replay.count(buffer)
    sample = logged.spread_sample(buffer, codec)
    _try_functions(recorder, trials, sample, replay.newest_chunks(buffer, codec, n_steps))
    recorder.parts.cover.begin_with(sample)
    for ages in replay.newest_ages(buffer, codec, n_steps):
        recorder.add(replay.read(buffer, codec, ages), Origins.of_buffer(buffer, ages))


def _try_functions(
    recorder: StepRecorder, trials: FunctionTrials, sample: Transitions, chunks: Iterable[Transitions]
) -> None:
    """Call the user's functions on steps before those are stored. A function may fail on just one of them."""
    settings, world_model = recorder.parts.settings, recorder.parts.world_model
    known = sample.with_outcomes() if sample.has_outcome.any() else sample
    trials.run(settings, world_model.codec, lambda: known, skips_lost=True)
    if settings.reward_fn is not None or settings.constraint_fn is not None:
        for steps in chunks:
            world_model.task.net_rewards(steps)


def _warn_of_unknown_rewards(n_episodes: int) -> None:
    warnings.warn(
        f"`reward_fn` cannot be computed on the last steps of {n_episodes} episode(s), which have no next observation. "
        "Planning uses the model's guess, but the returns that `diagnose()` reports for the log leave those rewards "
        "out. Name a `reward` column, or add a row with each episode's last observation.",
        stacklevel=5,
    )
