"""Starting the policy from the behaviour in a log."""

from typing import Any

import torch as th

from sb3_pcmlp.agent.extension import Extension
from sb3_pcmlp.extensions.logs.pessimism import NearLog
from sb3_pcmlp.imagination.episodes import Problem
from sb3_pcmlp.imagination.rollout import episode_rewards
from sb3_pcmlp.planners.imitation import LEAST_SPREAD, PACE_AFTER_IMITATION, imitate
from sb3_pcmlp.planners.trpo.bonus_policy import detached_copy
from sb3_pcmlp.planners.trpo.learner import Improve, Improvement

# Actions that vary by this much are about random: uniform ones vary by 0.58, and a tossed coin by 0.5.
_RANDOM_SPREAD = 0.48
# A long log takes longer to imitate.
_STEPS_FOR_A_FIT = 8000
_JUDGED_STARTS, _JUDGED_STEPS = 256, 200


class Logs(Extension):
    """A log may be added at any time, so every agent has this. It acts only on a task that ``follows_log``."""

    def improve(self, job: Improvement, proceed: Improve) -> dict[str, float]:
        if not (job.task and job.task.follows_log):
            return proceed(job)
        behaviour, spread = self._imitation(job.planner.newest)
        if spread < _RANDOM_SPREAD:
            job.planner.restart(behaviour)
            # A router would put its own simulator in the place of the problem's.
            critic_alone = job._replace(exploration=None, n_updates=job.planner.n_updates, router=None, pace=0.0)
            proceed(critic_alone._replace(min_std=max(spread, LEAST_SPREAD)))
        if not job.is_final:
            return proceed(job)
        can_plan = spread >= LEAST_SPREAD and job.n_updates > 0
        metrics = self._plan_near_log(job, job.task, behaviour, spread, proceed) if can_plan else {}
        return {"log/action_spread": spread} | metrics

    def _imitation(self, network: Any) -> tuple[Any, float]:
        """A copy of the network that acts as in the real steps, and how much those vary about it."""
        experience, behaviour = self.parts.experience, detached_copy(network)
        steps = experience.steps()
        states = self.parts.cover.scaler(steps.obs)
        n_fits = 1 + min(steps.size // _STEPS_FOR_A_FIT, 4)
        spread = imitate(behaviour, experience.codec, states, th.as_tensor(steps.action).to(states), n_fits)
        return behaviour.requires_grad_(False), spread

    def _plan_near_log(
        self, job: Improvement, task: Problem, behaviour: Any, spread: float, proceed: Improve
    ) -> dict[str, float]:
        """Go on from an imitated policy in small steps, and keep the result only if the model approves of it."""
        cautious = NearLog(task.simulator, behaviour, self.parts.experience.codec, task.reward_scale)
        job = job._replace(task=task._replace(simulator=cautious))
        if spread >= _RANDOM_SPREAD:
            return proceed(job)

        def imagined_return() -> float:
            act = job.planner.actor(is_collecting=True)
            return episode_rewards(cautious, act, task.starts[:_JUDGED_STARTS], _JUDGED_STEPS).mean().item()

        logged_return = imagined_return()
        metrics = proceed(job._replace(router=None, min_std=min(job.min_std, spread / 2), pace=PACE_AFTER_IMITATION))
        if not imagined_return() > logged_return:
            job.planner.restart(behaviour)
        return metrics
