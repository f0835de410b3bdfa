"""Telling the user whether PCMLP is learning."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_pcmlp.core.rules import Rule
from sb3_pcmlp.core.snapshots import Stateful
from sb3_pcmlp.data import collector
from sb3_pcmlp.diagnosis import comparison, findings
from sb3_pcmlp.diagnosis.counterfactual import Controller
from sb3_pcmlp.diagnosis.deployment import reward_per_step
from sb3_pcmlp.diagnosis.monitor import LearningMonitor
from sb3_pcmlp.diagnosis.report import UNKNOWN, Finding, Remarks, Report, by_column
from sb3_pcmlp.planners.base import Planner
from sb3_pcmlp.sb3.settings import PcmlpSettings

# Sparse rewards take some finding. So a warning of what more steps might cure waits for the end of a long `learn`, or
# for this many steps and episodes' lengths. It is looked for again each time that the steps have grown by this factor.
_PATIENCE, _PATIENCE_IN_EPISODES, _RECHECK_GROWTH = 8000, 20, 1.5
# A policy that plans at every step is slow to try.
_FEW_EPISODES = 8
# In an env with no `TimeLimit`, a real episode is stopped after this many steps, or after as many as any has taken.
_LONGEST_UNLIMITED = 1000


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
                act = self._controller()
                imagined = monitor.imagined_returns(lambda _, s: (act(world_model.scaler.unscale(s)),), _FEW_EPISODES)
        expected = monitor.expected_return(imagined, errors)
        remarks, controller = self.remarks(), None
        if world_model.is_fitted:
            remarks.findings.extend(
                findings.about_learning(experience, world_model, monitor, settings, errors, expected)
            )
        if is_thorough and world_model.is_fitted and self._planner.actor():
            controller = self._controller()
        per_step = reward_per_step(experience, world_model, controller)
        horizon = f"up to {monitor.episode_length()} steps" + ", without the lookahead" * bool(settings.lookahead)
        return Report(
            *(remarks.findings, expected, by_column(experience.labels.obs, errors), monitor.real_returns()),
            remarks.notes,
            *experience.latest_episodes(),
            reward_per_step=per_step.rewards,
            gain=per_step.gain,
            _horizons=per_step.horizons | {"expected_return": horizon},
        )

    def compared(self, report: Report, agent: Any, baseline: Rule, env: VecEnv | None, n_episodes: int) -> Report:
        """With the gain of the ``agent`` over a baseline: on real episodes, or with no ``env`` in the model."""
        monitor, gain, where = self._monitor, UNKNOWN, "in the model"
        if env is not None:
            own, where = comparison.OnRawReadings(agent, agent.policy.front), "on real episodes"
            longest = collector.time_limit(env) or max(_LONGEST_UNLIMITED, monitor.experience.clock.longest)
            gain = comparison.on_real_episodes(own, baseline, env, n_episodes, longest)
        elif monitor.world_model.is_fitted:
            gain = comparison.in_the_model(monitor, self._controller, baseline)
        return replace(report, gain=gain, _horizons=report._horizons | {"gain": f"the baseline, {where}"})

    def _controller(self) -> Controller:
        """What ``predict`` does, for one run in the model."""
        act, codec = self._unlimited_controller(), self._planner.policy.front.codec
        return lambda obs: codec.limited(obs, act(obs))

    def _unlimited_controller(self) -> Controller:
        policy, scaler = self._planner.policy, self._monitor.world_model.scaler
        if make := self.remarks().controller:
            return make()
        if actor := self._planner.actor():
            return lambda obs: actor(0, scaler(obs))[0]
        return comparison.acting(comparison.OnRawReadings(policy, policy.front), policy.front.codec)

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
