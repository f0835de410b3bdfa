"""TRPO's step on advantages from a critic that learns from real steps too."""

from typing import Any

import torch as th
from stable_baselines3.common.type_aliases import RolloutBufferSamples

from sb3_pcmlp.core.randomness import seeded
from sb3_pcmlp.imagination.episodes import Episodes, ImaginedStep, Problem, TransitionBatch
from sb3_pcmlp.imagination.rollout import Rollout, rollout
from sb3_pcmlp.interfaces import Simulator
from sb3_pcmlp.planners.base import Learner, PlannerContext
from sb3_pcmlp.planners.trpo.fast import FastTRPO, generalized_advantages, unchecked_distributions
from sb3_pcmlp.planners.trpo.learner import TrpoLearner
from sb3_pcmlp.planners.trpo.q_critic import QCritic
from sb3_pcmlp.policies import any_possible

# The states that an update tries two actions at.
_N_STATES = 768
# A step near a goal or a fall can matter far more than the rest. Differences are cut at this many standard deviations.
_LARGEST_ADVANTAGE = 3.0
# For each start that the problem offers, this many more come from the real steps, which favour the newest.
_REAL_STARTS = 3
# The model steps that follow each of the two actions.
_MODEL_STEPS = 2
_PREFERENCE_SLOPE = 1.0


class QTRPO(FastTRPO):
    """
    Two actions are tried at each of some states. Each is followed by a few model steps with common random numbers, and
    then by the critic. The critic alone misses what one action does, which is small beside the differences of states.
    """

    critic: QCritic
    real: TransitionBatch
    real_share: float
    critic_steps: int
    critic_batch_size: int

    @th.no_grad()
    def collect_rollouts(self, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        self.policy.set_training_mode(False)
        with unchecked_distributions:
            episodes = env.episodes
            path = rollout(episodes.advance, lambda _, state: (self._sample(state),), episodes.state, n_rollout_steps)
            n_imagined = path.actions.shape[0] * path.actions.shape[1]
            real = self.real.draw(round(n_imagined * self.real_share / (1 - self.real_share)))
            states = th.cat([path.states[:-1].flatten(0, 1), real.state])
            actions = th.cat([path.actions.flatten(0, 1), real.action])
            real_targets = real.reward + self.gamma * self._value(real.next_state) * ~real.terminated
            targets = th.cat([self._returns(path).flatten(), real_targets])
            if targets.isfinite().all():
                inputs = th.cat([states, actions], dim=1)
                self.logger.record(
                    "train/critic_loss", self.critic.fit(inputs, targets, self.critic_steps, self.critic_batch_size)
                )
            states = states[th.randperm(len(states), device=states.device)[:_N_STATES]]
            rollout_buffer.fill(self._codec, self._compare_actions(episodes.problem.simulator, states))
        return True

    def _sample(self, state: th.Tensor) -> th.Tensor:
        return self._codec.action.to_vector(self.policy.get_distribution(self._codec.obs.for_policy(state)).sample())

    def _value(self, state: th.Tensor) -> th.Tensor:
        """That of the policy's likeliest action, which is less noisy than that of a drawn one."""
        mode = self.policy.get_distribution(self._codec.obs.for_policy(state)).mode()
        return self.critic(state, self._codec.action.to_vector(mode))

    def _returns(self, path: Rollout) -> th.Tensor:
        """SARSA(λ)'s targets along imagined episodes."""
        steps = ImaginedStep(*path.effects)
        values = self.critic(path.states[:-1].flatten(0, 1), path.actions.flatten(0, 1)).view_as(steps.reward)
        next_values, cut = values.roll(-1, dims=0), steps.truncated.clone()
        cut[-1] = True
        next_values[cut] = self._value(steps.next_state[cut])
        return values + generalized_advantages(steps, values, next_values, self.gamma, self.gae_lambda)

    def _compare_actions(self, simulator: Simulator, states: th.Tensor) -> RolloutBufferSamples:
        distribution = self.policy.get_distribution(self._codec.obs.for_policy(states))
        first, modes, codec = distribution.sample(), distribution.mode(), self._codec.action
        # In a mirrored pair, what is even in the noise cancels. A softmax would never try what it has ruled out.
        second = 2 * modes - first if codec.is_continuous else any_possible(distribution, codec).view_as(first)
        actions, seed = th.cat([first, second]), int(th.randint(2**31, ()))
        log_probs = th.cat([distribution.log_prob(first), distribution.log_prob(second)])
        one, other = (self._model_return(simulator, states, action, seed) for action in (first, second))
        difference = (one - other) / 2
        limit = _LARGEST_ADVANTAGE * difference.std()
        difference = difference.clamp(-limit, limit).repeat(2)
        difference[len(first) :] *= -1
        if codec.is_continuous:
            # What a mirrored pair has in common is all that tells what the noise costs.
            drawn = self.critic(states.repeat(2, 1), codec.to_vector(actions)).view(2, -1).mean(dim=0)
            advantages, log_odds = difference + (drawn - self._value(states)).repeat(2), log_probs
        else:
            # As in logistic regression, a pair counts for less the more the policy already prefers the better action.
            log_odds = (log_probs - log_probs.roll(len(first))) / 2
            advantages = difference * th.sigmoid(-_PREFERENCE_SLOPE * log_odds * difference.sign())
        advantages = self._regularized(advantages, actions, th.cat([modes, modes]), log_odds)
        # The policy's own value network follows, for `predict_values`.
        mean, std = self.policy.get_buffer("value_scale").copy_(self.critic.scale)
        values = (((one + other) / 2 - mean) / std).repeat(2)
        return RolloutBufferSamples(states.repeat(2, 1), actions.float(), values, log_probs, advantages, values)

    def _model_return(self, simulator: Simulator, start: th.Tensor, first: th.Tensor, seed: int) -> th.Tensor:
        """Of taking the ``first`` actions, and then following the policy."""

        def act(time: int, state: th.Tensor) -> tuple[th.Tensor]:
            return (self._sample(state) if time else self._codec.action.to_vector(first),)

        with seeded(start.device, seed):
            path = rollout(simulator.expected_step, act, start, _MODEL_STEPS)
        value = self._value(path.states[-1])
        for reward, end_probability in zip(path.effects[0].flip(0), path.effects[1].flip(0), strict=True):
            value = reward + self.gamma * value * (1 - end_probability)
        return value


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
        super().__init__(context, episodes, QTRPO, batch_size=2 * _N_STATES, n_critic_updates=1, **options)
        self.critic = self.trpo.critic = critic
        self.trpo.real_share, self.trpo.critic_steps = real_share, critic_steps
        self.trpo.critic_batch_size = critic_batch_size

    def improve(self, problem: Problem, n_updates: int, min_std: float, pace: float = 1.0) -> dict[str, float]:
        assert problem.real is not None
        self.trpo.real = real = problem.real()
        self.critic.begin()
        starts = th.cat([problem.starts, real.draw(_REAL_STARTS * len(problem.starts)).state])
        metrics = super().improve(problem._replace(starts=starts), n_updates, min_std, pace)
        # TRPO is given the same values as predictions and as targets, so this would always be 1.
        metrics.pop("explained_variance", None)
        return metrics

    def restart(self, source: Learner | None) -> None:
        super().restart(source)
        if isinstance(source, QLearner):
            self.critic.load_state_dict(source.critic.state_dict())
        else:
            self.critic.reset()
