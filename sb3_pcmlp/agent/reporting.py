"""Telling the user whether PCMLP is learning."""

import warnings

import numpy as np
import torch as th

from sb3_pcmlp.agent.assembly import Purpose
from sb3_pcmlp.agent.gathering import GatheringAlgorithm
from sb3_pcmlp.diagnosis import findings
from sb3_pcmlp.diagnosis.report import Finding, LearningWarning, Report, by_column
from sb3_pcmlp.imagination.rollout import Actor

# Sparse rewards take some finding. So a warning of what more steps might cure waits for the end of a long `learn`, or
# for this many steps and episodes' lengths. It is looked for again each time that the steps have grown by this factor.
_PATIENCE, _PATIENCE_IN_EPISODES, _RECHECK_GROWTH = 8000, 20, 1.5
# A policy that plans at every step is slow to try.
_FEW_EPISODES = 8


class ReportingAlgorithm(GatheringAlgorithm):
    def diagnose(self) -> Report:
        """Whether learning works, and if not, why. It takes no real step, and does not change what is learned."""
        return self._report(is_thorough=True)

    def _report(self, *, is_thorough: bool) -> Report:
        experience, notes, settings, watch = self._experience, self._notes, self.settings, self._monitor
        imagined = errors = None
        if self.world_model.is_fitted:
            self._bind_task()
            with self._seeded(Purpose.DIAGNOSE), self._threads():
                if is_thorough or notes["errors"]:
                    errors = watch.errors(
                        max(abs(settings.gradient_steps), 1), settings.batch_size, self.lr_schedule(1)
                    )
                if actor := self._planner.actor():
                    imagined = watch.imagined_returns(actor)
                elif is_thorough:
                    imagined = watch.imagined_returns(self._predicting_actor(), _FEW_EPISODES)
        expected = watch.expected_return(imagined, errors)
        found = list(findings.about_the_env(experience, notes, settings))
        if self.world_model.is_fitted:
            found += findings.about_learning(experience, self.world_model, notes, settings, errors, expected)
        adaptations = list(findings.adaptations(experience, notes, settings))
        column_errors = by_column(self._codec.obs.names(), errors)
        return Report(found, expected, column_errors, watch.real_returns(), adaptations, *experience.latest_episodes())

    def _predicting_actor(self) -> Actor:
        """Any planner's policy, by way of its ``predict``."""
        codec, front, memory = self._codec, self.policy.front, None

        def act(_time: int, state: th.Tensor) -> tuple[th.Tensor]:
            nonlocal memory
            rows = (self._encoder.unscale(state)[:, : codec.obs.n_read] - front.wrapper_mean) / front.wrapper_std
            actions, memory = self.policy.predict(codec.obs.decode(rows.cpu().numpy()), memory, deterministic=True)
            return (codec.action.to_vector(th.as_tensor(codec.action.from_env(np.asarray(actions)))).to(state),)

        return act

    def _warn_of_findings(self, *, is_final: bool = False) -> None:
        """:param is_final: Whether the user has now had all the learning that was asked for"""
        time, notes = self._experience.n_seen, self._notes
        patience = max(_PATIENCE, _PATIENCE_IN_EPISODES * self._monitor.episode_length())
        if is_final or time >= max(patience, _RECHECK_GROWTH * notes["judged_at"]):
            notes["judged_at"], found = time, self._report(is_thorough=False).findings
        else:
            found = list(findings.about_the_env(self._experience, notes, self.settings))
        if self.settings.history > (self.settings.action_change_cost > 0) and "history" not in self.settings.given:
            found.append(Finding("history", next(findings.adaptations(self._experience, notes, self.settings))))
        for kind, message in found:
            if kind not in notes["warned"]:
                notes["warned"].append(kind)
                warnings.warn(f"{kind}: {message}", LearningWarning, stacklevel=3)
