"""Telling the user whether PCMLP is learning."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import Schedule

from sb3_pcmlp.core.snapshots import Stateful
from sb3_pcmlp.diagnosis import findings
from sb3_pcmlp.diagnosis.deployment import reward_per_step
from sb3_pcmlp.diagnosis.monitor import LearningMonitor
from sb3_pcmlp.diagnosis.report import Finding, Remarks, Report, by_column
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

    def __init__(self, monitor: LearningMonitor, planner: Planner, add_remarks: Callable[..., Remarks]) -> None:
        """:param add_remarks: Calls a function on the remarks, inside the extensions"""
        self._monitor, self._planner, self._add_remarks = monitor, planner, add_remarks
        #: The kinds of finding that have been given as a warning.
        self.warned: list[str] = []
        #: The count of real steps when every kind of finding was last looked for.
        self.judged_at = 0

    def remarks(self) -> Remarks:
        """What is certain as soon as it is seen."""
        found = list(findings.about_the_env(self._monitor.experience))
        return self._add_remarks(Remarks(found, [], [], {}), lambda remarks: remarks)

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
        remarks, controller = self.remarks(), None
        if world_model.is_fitted:
            remarks.findings.extend(
                findings.about_learning(experience, world_model, monitor, settings, errors, expected)
            )
        if is_thorough and world_model.is_fitted and (actor := self._planner.actor()):
            controller = (
                remarks.controller() if remarks.controller else lambda obs: actor(0, world_model.scaler(obs))[0]
            )
        per_step = reward_per_step(experience, world_model, controller)
        horizon = f"up to {monitor.episode_length()} steps" + ", without the lookahead" * bool(settings.lookahead)
        return Report(
            *(remarks.findings, expected, by_column(experience.labels.obs, errors), monitor.real_returns()),
            remarks.notes,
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
        remarks = self.remarks()
        found = remarks.findings
        if is_final or experience.n_seen >= max(patience, _RECHECK_GROWTH * self.judged_at):
            self.judged_at, found = experience.n_seen, self.report(settings, lr_schedule, is_thorough=False).findings
        return [finding for finding in found + remarks.news if finding.kind not in self.warned]

    def mark_warned(self, kind: str) -> None:
        self.warned.append(kind)


def _predicting_actor(policy: Any, world_model: WorldModel) -> Actor:
    """Any planner's policy, by way of its ``predict``."""
    codec, front, memory = world_model.codec, policy.front, None

    def act(time: int, state: th.Tensor) -> tuple[th.Tensor]:
        nonlocal memory
        rows = (world_model.scaler.unscale(state)[:, : codec.obs.n_read] - front.wrapper_mean) / front.wrapper_std
        obs, is_first = codec.obs.decode(rows.cpu().numpy()), np.full(len(rows), time == 0)
        actions, memory = policy.predict(obs, memory, is_first, deterministic=True)
        return (codec.action.to_vector(th.as_tensor(codec.action.from_env(np.asarray(actions)))).to(state),)

    return act
