"""The paper's planner: on-policy TRPO in the model, for the task policy and the explorer."""

from sb3_contrib import TRPO

from sb3_pcmlp.core import checks
from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.imagination.episodes import Episodes
from sb3_pcmlp.imagination.rollout import MAX_VALUES
from sb3_pcmlp.planners.base import PlannerContext
from sb3_pcmlp.planners.trpo.fast import FastTRPO
from sb3_pcmlp.planners.trpo.learner import TrpoLearner
from sb3_pcmlp.planners.two_policy import TwoPolicyPlanner


def checked_batch(codec: Codec, n_envs: int, n_steps: int) -> tuple[int, int]:
    n_envs, n_steps = checks.integer("n_envs", n_envs, 2, 65536), checks.integer("n_steps", n_steps, 1, 4096)
    checks.integer("n_envs * n_steps * observation size", n_envs * n_steps * codec.obs.size, high=MAX_VALUES)
    return n_envs, n_steps


class TrpoPlanner(TwoPolicyPlanner):
    """
    Each iteration improves the task policy, and then plans a new explorer.

    :param n_updates: TRPO updates of each policy in an iteration
    :param n_envs: Imagined episodes in parallel
    :param n_steps: Steps of each of them in an update
    :param horizon: The most steps in an imagined episode
    :param max_drift: An imagined episode is cut once the model's doubts add up to this many standard deviations
    :param target_kl: The trust region, summed over the action's dimensions
    :param gae_lambda: As in TRPO
    :param cg_max_steps: As in TRPO
    :param learning_rate: The critic's
    :param batch_size: The critic's
    :param n_critic_updates: The critic's passes over each update's steps
    :param ent_coef: The weight of the entropy, against advantages of unit variance
    :param min_std: The floor on the noise of continuous actions, whose range counts as [-1, 1]
    :param explorer_start: What each explorer is planned from: ``"fresh"`` weights, which escape the task policy's
        habits; a copy of the ``"task"`` policy, which keeps its skills; ``"alternate"`` between the two; or the
        ``"last"`` explorer
    :param task_share: The most of an iteration's real steps that the task policy takes, so that the model errors
        which it exploits get corrected. With None, its share follows the evidence, in whole episodes.
    :param keep_best: Whether ``predict`` keeps a policy that did well in real episodes, over a newer one
    :param single_policy: Plan one policy on reward plus bonus, which also acts in ``predict``, as in the paper
    :param fast: False plans with sb3-contrib's unmodified TRPO, which has no ``ent_coef``
    :param follow_routes: In an env that is slow to cross, plan on a map of where real steps have led
    """

    def __init__(
        self,
        context: PlannerContext,
        *,
        n_updates: int = 20,
        n_envs: int = 256,
        n_steps: int = 16,
        horizon: int = 32,
        max_drift: float = 1.0,
        target_kl: float = 0.05,
        gae_lambda: float = 0.95,
        cg_max_steps: int = 10,
        learning_rate: float = 5e-3,
        batch_size: int = 256,
        n_critic_updates: int = 2,
        ent_coef: float = 0.05,
        min_std: float = 0.2,
        explorer_start: str = "alternate",
        task_share: float | None = None,
        keep_best: bool = True,
        single_policy: bool = False,
        fast: bool = True,
        follow_routes: bool = True,
    ) -> None:
        n_envs, n_steps = checked_batch(context.front.codec, n_envs, n_steps)
        horizon, max_drift = checks.integer("horizon", horizon), checks.number("max_drift", max_drift, exclusive=True)

        def new_learner() -> TrpoLearner:
            return TrpoLearner(
                context,
                Episodes(n_envs, horizon, max_drift),
                FastTRPO if checks.flag("fast", fast) else TRPO,
                target_kl=checks.number("target_kl", target_kl, exclusive=True),
                ent_coef=checks.number("ent_coef", ent_coef),
                n_steps=n_steps,
                gae_lambda=checks.number("gae_lambda", gae_lambda, high=1),
                cg_max_steps=checks.integer("cg_max_steps", cg_max_steps),
                learning_rate=checks.number("the planner's learning_rate", learning_rate),
                batch_size=min(checks.integer("the planner's batch_size", batch_size), n_envs * n_steps),
                n_critic_updates=checks.integer("n_critic_updates", n_critic_updates),
            )

        super().__init__(
            context,
            (new_learner(), new_learner()),
            n_updates=n_updates,
            min_std=min_std,
            explorer_start=explorer_start,
            task_share=task_share,
            keep_best=keep_best,
            single_policy=single_policy,
            follow_routes=follow_routes,
        )
