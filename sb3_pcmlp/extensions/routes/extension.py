"""Putting the planner's problems on the route map."""

import math
from collections.abc import Callable

from sb3_pcmlp.agent.extension import Extension, Job, Metrics, Parts
from sb3_pcmlp.agent.imitation import PACE_AFTER_IMITATION
from sb3_pcmlp.extensions.routes.router import Router
from sb3_pcmlp.extensions.routes.steering import can_steer, steer

# The share of its updates that a policy gets after it has been shown the way.
_EFFORT_AFTER_STEERING = 0.25


class Routes(Extension):
    """Only the real steps tell whether there is a map, so every agent has this. Without a map it changes nothing."""

    def attach(self, parts: Parts) -> None:
        super().attach(parts)
        self._router = Router(parts.world_model, parts.exploring, parts.cover)
        if parts.planner.follows_routes:
            parts.planner.use_router(self._router)

    def plan(self, job: Job, proceed: Callable[[Job], Metrics]) -> Metrics:
        learner, codec = self.parts.planner.learner, self.parts.experience.codec
        if not learner:
            return proceed(job)
        will_plan = learner.n_updates if job.n_updates is None else job.n_updates
        if has_map := bool(will_plan and learner.follows_routes and self._router.routes()):
            job = job.with_problems(self._router.problem)
        if has_map and job.task and not learner.single_policy and can_steer(job.task, codec):
            steer(learner.newest, job.task, codec)
            job = job.with_problems(
                lambda problem: problem._replace(
                    effort=_EFFORT_AFTER_STEERING * problem.effort, pace=PACE_AFTER_IMITATION
                )
            )
            job = job._replace(n_updates=job.n_updates and math.ceil(_EFFORT_AFTER_STEERING * job.n_updates))
        return proceed(job) | {"task/follows_routes": int(has_map)}
