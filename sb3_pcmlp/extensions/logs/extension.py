"""Starting the task policy from the behaviour in a log."""

from sb3_pcmlp.agent.extension import Extension
from sb3_pcmlp.extensions.logs.pessimism import NearLog
from sb3_pcmlp.imagination.episodes import Problem
from sb3_pcmlp.imagination.rollout import episode_rewards
from sb3_pcmlp.planners.base import Improve, Improvement
from sb3_pcmlp.planners.imitation import LEAST_SPREAD, PACE_AFTER_IMITATION, imitate

# Actions that vary by this much are about random: uniform ones vary by 0.58, and a tossed coin by 0.5.
_RANDOM_SPREAD = 0.48
# A long log takes longer to imitate.
_STEPS_FOR_A_FIT = 8000
_JUDGED_STARTS, _JUDGED_STEPS = 256, 200


class Logs(Extension):
    """A log may be added at any time, so every agent has this. It acts only on a task that ``follows_log``."""

    def improve(self, job: Improvement, proceed: Improve) -> dict[str, float]:
        if not (job.task and job.task.follows_log and job.learner is job.planner.task_learner):
            return proceed(job)
        spread = self._start_from_log(job, job.task, proceed)
        if not job.is_final:
            return proceed(job)
        can_plan = spread >= LEAST_SPREAD and job.n_updates > 0
        return {"log/action_spread": spread} | (self._plan_near_log(job, spread, proceed) if can_plan else {})

    def _start_from_log(self, job: Improvement, task: Problem, proceed: Improve) -> float:
        """
        Start the task policy from the behaviour in the real steps, unless that is about random.

        :return: How much it varies. The explorer, which has nothing to do yet, is left holding it.
        """
        assert task.real is not None
        real, planner = task.real(), job.planner
        n_fits = 1 + min(len(real.state) // _STEPS_FOR_A_FIT, 4)
        spread = imitate(planner.explorer, self.parts.experience.codec, real, n_fits)
        if spread < _RANDOM_SPREAD:
            job.learner.restart(planner.explore_learner)
            critic_alone = job._replace(problem=task, n_updates=planner.n_updates, explores=False, pace=0.0)
            proceed(_off_the_map(critic_alone)._replace(min_std=LEAST_SPREAD))
        return spread

    def _plan_near_log(self, job: Improvement, spread: float, proceed: Improve) -> dict[str, float]:
        """Go on from an imitated policy in small steps, and keep the result only if the model approves of it."""
        task, planner = job.problem, job.planner
        cautious = NearLog(task.simulator, planner.explorer, self.parts.experience.codec, task.reward_scale)
        job = job._replace(problem=task._replace(simulator=cautious))
        if spread >= _RANDOM_SPREAD:
            return proceed(job)

        def imagined_return() -> float:
            act = planner.actor(is_collecting=True)
            return episode_rewards(cautious, act, task.starts[:_JUDGED_STARTS], _JUDGED_STEPS).mean().item()

        logged_return = imagined_return()
        metrics = proceed(_off_the_map(job)._replace(min_std=min(job.min_std, spread / 2), pace=PACE_AFTER_IMITATION))
        if not imagined_return() > logged_return:
            job.learner.restart(planner.explore_learner)
        return metrics


def _off_the_map(job: Improvement) -> Improvement:
    """A router would put its own simulator in the place of the problem's."""
    return job._replace(context=job.context._replace(router=None))
