"""The default planner: TRPO on a critic that learns from real steps too, for the task policy and the explorer."""

from collections.abc import Sequence

from torch import nn

from sb3_pcmlp.core import checks
from sb3_pcmlp.imagination.episodes import Episodes
from sb3_pcmlp.planners.base import PlannerContext
from sb3_pcmlp.planners.trpo.planner import checked_batch
from sb3_pcmlp.planners.trpo.q_critic import QCritic
from sb3_pcmlp.planners.trpo.q_learner import QLearner
from sb3_pcmlp.planners.two_policy import TwoPolicyPlanner


class QTrpoPlanner(TwoPolicyPlanner):
    """
    :param target_kl: The trust region, for each dimension of a continuous action
    :param critic_steps: The critic's gradient steps for each TRPO update
    :param n_critics: The networks that it is the mean of
    :param critic_arch: The widths of their hidden layers
    :param critic_activation: ``"silu"``, or ``"relu"`` as in agents that 0.2.0 saved
    :param real_share: The share of its steps that are real
    :param ent_coef: None stands for 0

    The other options are as for :class:`~sb3_pcmlp.planners.trpo.planner.TrpoPlanner`.
    """

    def __init__(
        self,
        context: PlannerContext,
        *,
        n_updates: int = 14,
        n_envs: int = 192,
        n_steps: int = 8,
        horizon: int = 32,
        max_drift: float = 4.0,
        target_kl: float = 0.03,
        gae_lambda: float = 0.95,
        cg_max_steps: int = 6,
        learning_rate: float = 4e-3,
        batch_size: int = 256,
        critic_steps: int = 16,
        n_critics: int = 1,
        critic_arch: Sequence[int] = (128, 128),
        critic_activation: str = "silu",
        real_share: float = 0.25,
        ent_coef: float | None = None,
        min_std: float = 0.25,
        explorer_start: str = "last",
        task_share: float | None = None,
        keep_best: bool = True,
        follow_routes: bool = True,
    ) -> None:
        codec = context.front.codec
        n_envs, n_steps = checked_batch(codec, n_envs, n_steps)
        horizon, max_drift = checks.integer("horizon", horizon), checks.number("max_drift", max_drift, exclusive=True)
        learning_rate = checks.number("the planner's learning_rate", learning_rate)
        n_dimensions = codec.action.size if codec.action.is_continuous else 1

        def new_learner() -> QLearner:
            n_members = checks.integer("n_critics", n_critics, high=64)
            widths = checks.layer_widths("critic_arch", critic_arch)
            activation = checks.choice("critic_activation", critic_activation, ["silu", "relu"])
            return QLearner(
                context,
                Episodes(n_envs, horizon, max_drift, expects_endings=True),
                QCritic(codec.obs.size + codec.action.size, n_members, widths, activation, learning_rate).to(
                    context.device
                ),
                real_share=checks.number("real_share", real_share, high=0.99),
                critic_steps=checks.integer("critic_steps", critic_steps),
                critic_batch_size=checks.integer("the planner's batch_size", batch_size, high=2**16),
                target_kl=checks.number("target_kl", target_kl, exclusive=True) * n_dimensions,
                ent_coef=0.0 if ent_coef is None else checks.number("ent_coef", ent_coef),
                n_steps=n_steps,
                gae_lambda=checks.number("gae_lambda", gae_lambda, high=1),
                cg_max_steps=checks.integer("cg_max_steps", cg_max_steps),
                learning_rate=learning_rate,
            )

        learners = new_learner(), new_learner()
        super().__init__(
            context,
            learners,
            n_updates=n_updates,
            min_std=min_std,
            explorer_start=explorer_start,
            task_share=task_share,
            keep_best=keep_best,
            single_policy=False,
            follow_routes=follow_routes,
        )
        self.critics = nn.ModuleList(learner.critic for learner in learners)
