"""The paper's planner: on-policy TRPO on sampled steps of the model."""

from sb3_contrib import TRPO

from sb3_pcmlp.core import checks
from sb3_pcmlp.imagination.episodes import Episodes
from sb3_pcmlp.planners.base import PlannerContext
from sb3_pcmlp.planners.trpo.fast import FastTRPO
from sb3_pcmlp.planners.trpo.learner import TrpoLearner, checked_batch


class TrpoPlanner(TrpoLearner):
    """
    :param n_updates: TRPO updates in an iteration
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
    :param averaging: The share of its weights that ``predict``'s policy keeps in each iteration
    :param single_policy: Plan on reward plus bonus alone, and let ``predict`` act on that too, as in the paper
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
        min_std: float = 0.3,
        averaging: float = 0.5,
        single_policy: bool = False,
        fast: bool = True,
        follow_routes: bool = True,
    ) -> None:
        action = context.front.codec.action
        n_envs, n_steps = checked_batch(context.front.codec, n_envs, n_steps)
        horizon, max_drift = checks.integer("horizon", horizon), checks.number("max_drift", max_drift, exclusive=True)
        # SB3 averages a Gaussian's KL over the action's dimensions, and `target_kl` is their sum.
        n_dimensions = action.size if action.is_continuous else 1
        super().__init__(
            context,
            Episodes(n_envs, horizon, max_drift),
            FastTRPO if checks.flag("fast", fast) else TRPO,
            n_dimensions,
            n_updates=n_updates,
            target_kl=checks.number("target_kl", target_kl, exclusive=True) / n_dimensions,
            min_std=min_std,
            averaging=0.0 if checks.flag("single_policy", single_policy) else averaging,
            follow_routes=follow_routes,
            n_steps=n_steps,
            gae_lambda=checks.number("gae_lambda", gae_lambda, high=1),
            cg_max_steps=checks.integer("cg_max_steps", cg_max_steps),
            learning_rate=checks.number("the planner's learning_rate", learning_rate),
            batch_size=min(checks.integer("the planner's batch_size", batch_size), n_envs * n_steps),
            n_critic_updates=checks.integer("n_critic_updates", n_critic_updates),
        )
        self.single_policy, self.trpo.entropy_weight = single_policy, checks.number("ent_coef", ent_coef)

    def _train(self) -> bool:
        if not super()._train():
            return False
        if not isinstance(self.trpo, FastTRPO):
            # Upstream's critic predicts returns as they are.
            self.newest.value_scale[1] = 1.0
        return True
