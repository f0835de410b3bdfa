"""Telling the user whether PCMLP is learning."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import Schedule

from sb3_pcmlp.agent.extension import Extension
from sb3_pcmlp.agent.inputs import InputSelector
from sb3_pcmlp.agent.lookahead import LookaheadControl
from sb3_pcmlp.core.snapshots import Stateful
from sb3_pcmlp.diagnosis import findings
from sb3_pcmlp.diagnosis.deployment import reward_per_step
from sb3_pcmlp.diagnosis.monitor import LearningMonitor
from sb3_pcmlp.diagnosis.report import Finding, Report, by_column
from sb3_pcmlp.imagination.rollout import Actor
from sb3_pcmlp.planners.base import Planner
from sb3_pcmlp.sb3.settings import PcmlpSettings
from sb3_pcmlp.world_model.model import WorldModel

# Sparse rewards take some finding. So a warning of what more steps might cure waits for the end of a long `learn`, or
# for this many steps and episodes' lengths. It is looked for again each time that the steps have grown by this factor.
_PATIENCE, _PATIENCE_IN_EPISODES, _RECHECK_GROWTH = 8000, 20, 1.5
# A policy that plans at every step is slow to try.
_FEW_EPISODES = 8


class Reporter(Stateful):
    """Makes reports and warnings of what the other parts hold. It only reads them."""

    saved = "warned", "judged_at"

    def __init__(
        self,
        monitor: LearningMonitor,
        planner: Planner,
        lookahead: LookaheadControl,
        inputs: InputSelector,
        extensions: Extension,
    ) -> None:
        self._monitor, self._planner, self._inputs = monitor, planner, inputs
        self._lookahead, self._extensions = lookahead, extensions
        #: The kinds of finding that have been given as a warning.
        self.warned: list[str] = []
        #: The count of real steps when every kind of finding was last looked for.
        self.judged_at = 0

    def report(self, settings: PcmlpSettings, lr_schedule: Schedule, *, is_thorough: bool = True) -> Report:
        """:param is_thorough: Whether it may take long, to fit a copy of the model or to try a slow policy"""
        monitor, imagined, errors = self._monitor, None, None
        experience, world_model = monitor.experience, monitor.world_model
        if world_model.is_fitted:
            if is_thorough or monitor.error_fields:
                errors = monitor.errors(max(abs(settings.gradient_steps), 1), settings.batch_size, lr_schedule(1))
            if actor := self._planner.actor():
                imagined = monitor.imagined_returns(actor)
            elif is_thorough:
                imagined = monitor.imagined_returns(_predicting_actor(self._planner.policy, world_model), _FEW_EPISODES)
        expected = monitor.expected_return(imagined, errors)
        found = list(findings.about_the_env(experience, monitor, self._inputs, settings))
        if world_model.is_fitted:
            found += findings.about_learning(experience, world_model, monitor, settings, errors, expected)
        notes = [*findings.adaptations(experience, self._inputs, settings), *self._extensions.notes()]
        if hidden := [experience.labels.obs[column] for column in self._lookahead.set_points]:
            notes.append(f"Treated as set points, which affect the env only through the actions: {', '.join(hidden)}.")
        is_replayed = is_thorough and world_model.is_fitted
        controller = (self._lookahead.build(settings) or self._planner.actor()) if is_replayed else None
        per_step = reward_per_step(experience, world_model, controller)
        horizon = f"up to {monitor.episode_length()} steps" + ", without the lookahead" * bool(settings.lookahead)
        return Report(
            *(found, expected, by_column(experience.labels.obs, errors), monitor.real_returns(), notes),
            *experience.latest_episodes(),
            reward_per_step=per_step.rewards,
            _horizons=per_step.horizons | {"expected_return": horizon},
        )

    def findings_to_warn_of(self, settings: PcmlpSettings, lr_schedule: Schedule, *, is_final: bool) -> list[Finding]:
        """
        Those of a kind that the user has not been warned of.

        :param is_final: Whether the user has now had all the learning that was asked for
        """
        experience = self._monitor.experience
        patience = max(_PATIENCE, _PATIENCE_IN_EPISODES * self._monitor.episode_length())
        if is_final or experience.n_seen >= max(patience, _RECHECK_GROWTH * self.judged_at):
            self.judged_at, found = experience.n_seen, self.report(settings, lr_schedule, is_thorough=False).findings
        else:
            found = list(findings.about_the_env(experience, self._monitor, self._inputs, settings))
        if findings.has_found_history(experience, settings):
            found.append(Finding("history", next(findings.adaptations(experience, self._inputs, settings))))
        return [finding for finding in found if finding.kind not in self.warned]

    def mark_warned(self, kind: str) -> None:
        self.warned.append(kind)


def _predicting_actor(policy: Any, world_model: WorldModel) -> Actor:
    """Any planner's policy, by way of its ``predict``."""
    codec, front, memory = world_model.codec, policy.front, None

    def act(_time: int, state: th.Tensor) -> tuple[th.Tensor]:
        nonlocal memory
        rows = (world_model.scaler.unscale(state)[:, : codec.obs.n_read] - front.wrapper_mean) / front.wrapper_std
        actions, memory = policy.predict(codec.obs.decode(rows.cpu().numpy()), memory, deterministic=True)
        return (codec.action.to_vector(th.as_tensor(codec.action.from_env(np.asarray(actions)))).to(state),)

    return act
