"""The policy that shoots at every step."""

from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy

from sb3_pcmlp.core.codec import is_reset_result
from sb3_pcmlp.core.randomness import seeded
from sb3_pcmlp.data.adapter import PolicyInput
from sb3_pcmlp.interfaces import Simulator
from sb3_pcmlp.planners.base import Memory, PlannerContext
from sb3_pcmlp.planners.shooting.shooter import Shooter, Values
from sb3_pcmlp.planners.trpo.fast import state_values
from sb3_pcmlp.policies import Owner, load_policy


class ShootingPolicy(BasePolicy):
    """Plans in the world model at every ``predict``. The plan travels in ``state``."""

    acts_on_bonus: th.Tensor
    owner = Owner()

    def __init__(self, context: PlannerContext, shooter: Shooter, critic: Any) -> None:
        super().__init__(context.front.codec.obs.space, context.front.codec.action.space)
        self.front, self.shooter, self.critic = context.front, shooter, critic
        # In a tuple, the simulators stay out of the state dict: the agent saves them itself.
        self.simulators = context.task_simulator, context.exploration_simulator
        self._router: Any = None
        self._routed: dict[bool, Any] = {}
        self.register_load_state_dict_post_hook(ShootingPolicy.forget_routes)
        self.register_buffer("acts_on_bonus", th.zeros(()))
        self.optimizer = th.optim.SGD([th.zeros(1)]) if critic is None else critic.optimizer

    def forget_routes(self, *_: Any) -> None:
        """Have the map made anew when it is next needed."""
        self._routed.clear()

    def guidance(self, explores: bool, critic: Values | None) -> tuple[Simulator, Values | None]:
        """What to plan in, and the critic, unless pay for progress on a route map takes its place."""
        if explores not in self._routed:
            self._routed[explores] = self._router.simulator(explores=explores) if self._router else None
        routed = self._routed[explores]
        return routed or self.simulators[explores], None if routed and routed.destination else critic

    def _predict(self, observation: Any, deterministic: bool = False) -> th.Tensor:
        raise NotImplementedError("An MPPI or CEM policy has no network to call. Use `predict`.")

    def predict(
        self,
        observation: Any,
        state: Memory = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, Memory]:
        if is_reset_result(observation):
            super().predict(observation)  # Raises SB3's own error.
        if self.owner.changes_actions and not isinstance(observation, PolicyInput):
            return self.owner.agent.predict(observation, state, episode_start, deterministic)
        states, batched, _, state = inputs = self.front.recall(observation, state, episode_start)
        values = self.critic and partial(state_values, self.critic, self.front.codec)
        simulator, critic = self.guidance(bool(self.acts_on_bonus), values)
        with seeded(states.device, 0 if deterministic else int(th.randint(2**31, ()))):
            actions, state = self.shooter.act(simulator, critic, states, state, episode_start, deterministic)
        return self.front.finish(inputs, (actions if batched else actions[0]).cpu().numpy(), state)

    def save(self, path: str) -> None:
        """Save the policy together with its agent, whose world model it plans in."""
        self.owner.save(path)

    load = staticmethod(load_policy)
