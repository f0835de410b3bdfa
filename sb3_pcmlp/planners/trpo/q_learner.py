"""TRPO's step on advantages from a critic that learns from real steps too."""

from typing import Any

import torch as th
from stable_baselines3.common.type_aliases import RolloutBufferSamples

from sb3_pcmlp.imagination.episodes import Episodes, ImaginedStep, Problem, RealSteps
from sb3_pcmlp.imagination.rollout import Rollout
from sb3_pcmlp.planners.base import PlannerContext
from sb3_pcmlp.planners.trpo.fast import FastTRPO, generalized_advantages, unchecked_distributions
from sb3_pcmlp.planners.trpo.learner import TrpoLearner
from sb3_pcmlp.planners.trpo.q_critic import QCritic
from sb3_pcmlp.planners.two_policy import Learner

N_STATES = 256
N_ACTIONS = 8
CAUTION = 0.0
CAUTION0 = 0.0


class QTRPO(FastTRPO):
    """An action's advantage is its ``Q`` less the mean over several actions at the same state."""

    critic: QCritic
    real: RealSteps
    real_share: float
    critic_steps: int
    critic_batch_size: int

    @th.no_grad()
    def collect_rollouts(self, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        self.policy.set_training_mode(False)
        with unchecked_distributions():
            path = self._roll_out(env.episodes, n_rollout_steps)
            n_imagined = path.actions.shape[0] * path.actions.shape[1]
            real = self.real.draw(round(n_imagined * self.real_share / (1 - self.real_share)))
            caution = CAUTION if self.real.terminated.any() else CAUTION0
            states = th.cat([path.states[:-1].flatten(0, 1), real.state])
            actions = th.cat([path.actions.flatten(0, 1), real.action])
            real_targets = real.reward + self.gamma * self._value(real.next_state, caution) * ~real.terminated
            targets = th.cat([self._returns(path, caution).flatten(), real_targets])
            loss = self.critic.fit(th.cat([states, actions], dim=1), targets, self.critic_steps, self.critic_batch_size)
            self.logger.record("train/critic_loss", loss)
            rollout_buffer.fill(self._codec, self._compare_actions(states[th.randperm(len(states))[:N_STATES]]))
        return True

    def _value(self, state: th.Tensor, caution: float) -> th.Tensor:
        action = self.policy.get_distribution(self._codec.obs.for_policy(state)).sample()
        return self.critic.target(state, self._codec.action.to_vector(action), caution)

    def _returns(self, path: Rollout, caution: float) -> th.Tensor:
        """SARSA(λ)'s targets along imagined episodes."""
        steps = ImaginedStep(*path.effects)
        values = self.critic.target(path.states[:-1].flatten(0, 1), path.actions.flatten(0, 1), caution)
        values = values.view_as(steps.reward)
        next_values, cut = values.roll(-1, dims=0), steps.truncated.clone()
        cut[-1] = True
        next_values[cut] = self._value(steps.next_state[cut], caution)
        return values + generalized_advantages(steps, values, next_values, self.gamma, self.gae_lambda)

    def _compare_actions(self, states: th.Tensor) -> RolloutBufferSamples:
        states = states.repeat(N_ACTIONS, 1)
        distribution = self.policy.get_distribution(self._codec.obs.for_policy(states))
        actions, modes = distribution.sample(), distribution.mode()
        if self._codec.action.is_continuous:
            # In mirrored pairs, what is even in the noise cancels from the mean's gradient.
            half = len(states) // 2
            actions[half:] = 2 * modes[half:] - actions[:half]
        log_probs = distribution.log_prob(actions)
        values = self.critic(states, self._codec.action.to_vector(actions)).view(N_ACTIONS, -1)
        state_values = values.mean(dim=0).expand_as(values)
        advantages = self._regularized((values - state_values).flatten(), actions, modes, log_probs)
        advantages = advantages.view_as(values) - advantages.view_as(values).mean(dim=0)
        # The policy's own value head follows, for `predict_values` and for an explorer that starts from this policy.
        self.policy.value_scale.copy_(self.critic.scale)
        state_values = state_values.flatten()
        return RolloutBufferSamples(states, actions.float(), state_values, log_probs, advantages.flatten(), state_values)


class QLearner(TrpoLearner):
    """:param options: Those of :class:`TrpoLearner`"""

    def __init__(
        self,
        context: PlannerContext,
        episodes: Episodes,
        critic: QCritic,
        *,
        real_share: float,
        critic_steps: int,
        critic_batch_size: int,
        **options: Any,
    ) -> None:
        super().__init__(context, episodes, QTRPO, batch_size=N_STATES * N_ACTIONS, n_critic_updates=1, **options)
        self.critic = self.trpo.critic = critic
        self.trpo.real_share, self.trpo.critic_steps = real_share, critic_steps
        self.trpo.critic_batch_size = critic_batch_size

    def improve(self, problem: Problem, n_updates: int, min_std: float) -> dict[str, float]:
        assert problem.real is not None
        self.trpo.real = real = problem.real()
        self.critic.begin()
        starts = th.cat([problem.starts, real.draw(3 * len(problem.starts)).state])
        return super().improve(problem._replace(starts=starts), n_updates, min_std)

    def restart(self, source: Learner | None) -> None:
        super().restart(source)
        if isinstance(source, QLearner):
            self.critic.load_state_dict(source.critic.state_dict())
        else:
            self.critic.forget()
