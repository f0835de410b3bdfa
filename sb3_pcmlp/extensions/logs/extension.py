"""Starting the policy from the behaviour in a log."""

from collections.abc import Callable
from typing import Any

import torch as th

from sb3_pcmlp.agent.extension import Extension, Job, Metrics
from sb3_pcmlp.agent.imitation import LEAST_SPREAD, PACE_AFTER_IMITATION, imitate
from sb3_pcmlp.diagnosis.report import Remarks
from sb3_pcmlp.extensions.logs.pessimism import NearLog
from sb3_pcmlp.imagination.episodes import Problem
from sb3_pcmlp.imagination.rollout import episode_rewards
from sb3_pcmlp.planners.trpo.bonus_policy import detached_copy

# Actions that vary by this much are about random: uniform ones vary by 0.58, and a tossed coin by 0.5.
_RANDOM_SPREAD = 0.48
# A long log takes longer to imitate.
_STEPS_FOR_A_FIT = 8000
_JUDGED_STARTS, _JUDGED_STEPS = 256, 200


class Logs(Extension):
    """It acts at the first update after a log or a fallback's steps, and in each ``plan`` on logs alone."""

    saved = ("action_spread",)
    #: How much the logged actions vary about what their states predict, as of the last ``plan`` on them.
    action_spread: float | None = None

    def plan(self, job: Job, proceed: Callable[[Job], Metrics]) -> Metrics:
        settings, planner, is_logged = self.parts.settings, self.parts.planner, self.parts.experience.is_all_logged
        has_teacher = (
            is_logged if job.is_final else job.is_first and (is_logged or settings.fallback_policy is not None)
        )
        self.action_spread = None if job.is_final else self.action_spread
        if not (job.task and has_teacher and settings.imitate_logs and planner.learner):
            return proceed(job)
        behaviour, spread = self._imitation(planner.learner.newest)
        if spread < _RANDOM_SPREAD:
            planner.learner.restart(behaviour)
            planner.learner.update(job.task._replace(effort=1.0, pace=0.0, noise=max(spread, LEAST_SPREAD)), None)
        if not job.is_final:
            return proceed(job)
        self.action_spread = spread
        cautious = NearLog(job.task.simulator, behaviour, self.parts.experience.codec, job.task.reward_scale)
        if spread >= _RANDOM_SPREAD:
            return proceed(job._replace(task=job.task._replace(simulator=cautious)))
        if spread < LEAST_SPREAD:
            return proceed(job._replace(n_updates=0, task=job.task._replace(noise=LEAST_SPREAD)))
        return self._plan_near_log(job, job.task._replace(simulator=cautious), behaviour, spread)

    def _imitation(self, network: Any) -> tuple[Any, float]:
        """A copy of the network that acts as in the real steps, and how much those vary about it."""
        experience, behaviour = self.parts.experience, detached_copy(network)
        steps = experience.steps()
        states = self.parts.cover.scaler(steps.obs)
        n_fits = 1 + min(steps.size // _STEPS_FOR_A_FIT, 4)
        spread = imitate(behaviour, experience.codec, states, th.as_tensor(steps.action).to(states), n_fits)
        return behaviour.requires_grad_(False), spread

    def _plan_near_log(self, job: Job, task: Problem, behaviour: Any, spread: float) -> Metrics:
        """Go on from an imitated policy in small steps, and keep the result only if the model approves of it."""
        learner = self.parts.planner.learner

        def imagined_return() -> float:
            act = learner.actor(is_collecting=True)
            return episode_rewards(task.simulator, act, task.starts[:_JUDGED_STARTS], _JUDGED_STEPS).mean().item()

        logged_return = imagined_return()
        # Not by `proceed`, since a route map would put its own simulator in the place of this one.
        gentle = task._replace(noise=min(learner.min_std, spread / 2), pace=PACE_AFTER_IMITATION)
        metrics = self.parts.planner.plan_task(gentle, job.n_updates, is_new=job.is_new)
        if not imagined_return() > logged_return:
            learner.restart(behaviour)
        return metrics

    def report(self, remarks: Remarks, proceed: Callable[[Remarks], Remarks]) -> Remarks:
        lookahead, spread = self.parts.settings.lookahead, self.action_spread
        # Actions that follow a set point which the dynamics do not see still show a lookahead what they do.
        has_set_points = lookahead and not self.parts.world_model.is_physical.all()
        if spread is not None and spread < LEAST_SPREAD and not has_set_points and self.parts.experience.is_all_logged:
            outcome = "`lookahead` may do far worse than the log" if lookahead else "the policy only imitates it"
            remarks.add_finding(
                "narrow_log",
                f"Given the state, the logged actions vary by only {spread / 2:.1%} of their range, so the log does "
                f"not show what other actions would do, and {outcome}. Log steps with a few percent of noise on the "
                "actions, or collect more with `explore`.",
            )
        return proceed(remarks)
