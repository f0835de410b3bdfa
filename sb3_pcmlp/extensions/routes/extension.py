"""Putting each policy's problem on the route map."""

import math

from sb3_pcmlp.agent.extension import Extension
from sb3_pcmlp.extensions.routes.router import Router
from sb3_pcmlp.extensions.routes.sharpening import sharpen
from sb3_pcmlp.extensions.routes.steering import can_steer, steer
from sb3_pcmlp.planners.base import Improve, Improvement, PlannerContext
from sb3_pcmlp.planners.imitation import PACE_AFTER_IMITATION
from sb3_pcmlp.planners.trpo.q_learner import QLearner

# The share of its updates that a policy gets after it has been shown the way.
_EFFORT_AFTER_STEERING = 0.25


class Routes(Extension):
    """Only the real steps tell whether there is a map, so every agent has this. Without a map it changes nothing."""

    def extend_context(self, context: PlannerContext) -> PlannerContext:
        return context._replace(router=Router(self.parts.world_model, self.parts.exploring, self.parts.cover))

    def improve(self, job: Improvement, proceed: Improve) -> dict[str, float]:
        router, codec = job.context.router, self.parts.experience.codec
        routed = router.simulator(explores=job.explores) if router and job.n_updates else None
        if routed is None:
            return proceed(job) | {"follows_routes": 0}
        job = job._replace(problem=router.problem(job.problem, routed))
        # The default planner gains nothing by it. On-policy TRPO does not find its way round a wall without it.
        if job.learner.is_untrained and not isinstance(job.learner, QLearner):
            sharpen(job.learner.policy, routed.routes)
        if can_steer(job.problem, codec):
            steer(job.learner.policy, job.planner.actor(is_collecting=True), job.problem, codec)
            job = job._replace(n_updates=math.ceil(_EFFORT_AFTER_STEERING * job.n_updates), pace=PACE_AFTER_IMITATION)
        return proceed(job) | {"follows_routes": 1}
