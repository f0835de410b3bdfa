"""Putting the planner's problems on the route map."""

import math

from sb3_pcmlp.agent.extension import Extension
from sb3_pcmlp.extensions.routes.router import Router
from sb3_pcmlp.extensions.routes.sharpening import sharpen
from sb3_pcmlp.extensions.routes.steering import can_steer, steer
from sb3_pcmlp.planners.base import PlannerContext
from sb3_pcmlp.planners.imitation import PACE_AFTER_IMITATION
from sb3_pcmlp.planners.trpo.learner import Improve, Improvement
from sb3_pcmlp.planners.trpo.planner import TrpoPlanner

# The share of its updates that a policy gets after it has been shown the way.
_EFFORT_AFTER_STEERING = 0.25


class Routes(Extension):
    """Only the real steps tell whether there is a map, so every agent has this. Without a map it changes nothing."""

    def extend_context(self, context: PlannerContext) -> PlannerContext:
        return context._replace(router=Router(self.parts.world_model, self.parts.exploring, self.parts.cover))

    def improve(self, job: Improvement, proceed: Improve) -> dict[str, float]:
        router, planner, codec = job.router, job.planner, self.parts.experience.codec
        if (routes := router.routes() if router and job.n_updates else None) is None:
            return proceed(job) | {"follows_routes": 0}
        task, exploration = (problem and router.problem(problem) for problem in (job.task, job.exploration))
        job = job._replace(task=task, exploration=exploration)
        # On-policy TRPO does not find its way round a wall without it.
        if planner.is_untrained and isinstance(planner, TrpoPlanner):
            sharpen(planner.newest, routes)
        if task and not planner.single_policy and can_steer(task, codec):
            steer(planner.newest, task, codec)
            job = job._replace(n_updates=math.ceil(_EFFORT_AFTER_STEERING * job.n_updates), pace=PACE_AFTER_IMITATION)
        return proceed(job) | {"follows_routes": 1}
