"""
TRPO's step on the *slope*: the gradient of a short imagined return in the policy's outputs.

``TRPO.train()`` wants actions and advantages. For outputs ``μ`` with noise ``σ`` and a slope ``g``, it is given the
action ``μ ± σ·g/|g|`` and the advantage ``±|g|``. The gradient of its surrogate in ``μ`` is then exactly ``g/σ``.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch as th
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.type_aliases import RolloutBufferSamples

from sb3_pcmlp.core.randomness import seeded
from sb3_pcmlp.imagination.episodes import Episodes, ImaginedStep
from sb3_pcmlp.imagination.rollout import lambda_returns, rollout
from sb3_pcmlp.planners.trpo.bonus_policy import BonusPolicy, with_flag
from sb3_pcmlp.planners.trpo.critic import Critic
from sb3_pcmlp.planners.trpo.fast import FastTRPO, unchecked_distributions
from sb3_pcmlp.policies import IMPOSSIBLE

# After each update, this share of the imagined episodes goes on from where it stopped. The rest start anew.
_CARRIED_SHARE = 0.75
# `predict` acts with no noise. So beside an explorer, the task's episodes are imagined with only this share of it.
_TASK_NOISE = 0.4
# A step near a goal or a fall can matter far more than the rest. Slopes are cut at this multiple of their mean length.
_LONGEST_SLOPE = 3.0
# What a mean action's excess over its bounds costs, against slopes of unit size.
_PULL = 2.0
# A soft floor: all other discrete choices together stay about this likely, relative to the best one.
_LEAST_ODDS = 0.15
# For TRPO's trust region, logits count as having this noise. Twice this counts as 1 of a mean action's excess.
_LOGIT_NOISE = 0.75
# At each state, at most this many other discrete choices are tried. The trials share this many model steps,
# with at most this many each. By then the policy has made up for a choice, so the critic's errors cancel.
_MOST_TRIED, _TRIED_STEPS, _LONGEST_TRIAL = 7, 24, 6


class SlopePolicy(BonusPolicy):
    """To TRPO it is a Gaussian of fixed width around the network's outputs, also where those are logits."""

    def get_distribution(self, inputs: th.Tensor) -> DiagGaussianDistribution:
        outputs = self.outputs(inputs)
        # Masked logits are so large that rounding would swamp their changes.
        return self.around(outputs.masked_fill(outputs < IMPOSSIBLE / 2, 0.0))

    def around(self, outputs: th.Tensor) -> DiagGaussianDistribution:
        return DiagGaussianDistribution(outputs.shape[-1]).proba_distribution(outputs, self.noise.log())

    @property
    def noise(self) -> th.Tensor:
        if self.network.front.codec.action.is_continuous:
            return self.network.log_std.detach().exp()
        return th.tensor(_LOGIT_NOISE, device=self.network.device)


class Imagined(NamedTuple):
    """Tensors of shape ``(time, envs, ...)``."""

    inputs: th.Tensor
    outputs: th.Tensor
    #: As vectors.
    actions: th.Tensor
    returns: th.Tensor
    #: None if no gradient was taken.
    slopes: th.Tensor | None


class SlopeTRPO(FastTRPO):
    policy: Any
    critic: Critic
    learns_noise = False
    #: If False, as for discrete actions, slopes come from trying other actions.
    takes_gradients = True

    def collect_rollouts(self, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        episodes: Episodes = env.episodes
        n_invalid = episodes.n_invalid_rewards
        self.policy.set_training_mode(False)
        with unchecked_distributions:
            imagined = self.imagine(episodes, n_rollout_steps)
            episodes.restart(th.rand(episodes.n_envs, device=self.device) >= _CARRIED_SHARE)
            slopes = imagined.slopes
            is_finite = imagined.returns.isfinite().all() and (slopes is None or slopes.isfinite().all())
            if is_finite and episodes.n_invalid_rewards == n_invalid:
                loss = self.critic.fit(imagined.inputs.flatten(0, 1), imagined.returns.flatten())
                self.logger.record("train/critic_loss", loss)
            if slopes is None:
                imagined = self.try_other_actions(episodes, imagined)
            rollout_buffer.fill(self._as_samples(episodes, imagined))
        return True

    def imagine(self, episodes: Episodes, n_steps: int) -> Imagined:
        """Take steps in the model. One backward pass gives the slopes of all of them."""
        action, nudges = self._action, []
        shares = _noise_shares(episodes, episodes.flags)

        def act(_time: int, state: th.Tensor) -> tuple[th.Tensor, ...]:
            outputs = self.policy.outputs(with_flag(state, episodes.flags))
            drawn = self._drawn(outputs, shares)
            # The return's gradient in this zero is its slope in the executed action, even where that was clipped.
            nudges.append(th.zeros_like(outputs, requires_grad=self.takes_gradients))
            return action.to_vector(drawn) + nudges[-1], outputs, drawn

        with th.set_grad_enabled(self.takes_gradients):
            path = rollout(episodes.advance, act, episodes.state, n_steps)
            episodes.detach()
            steps = ImaginedStep(*path.effects)
            is_valued, values = steps.truncated | (self.gae_lambda < 1), th.zeros_like(steps.reward)
            is_valued[-1] = True
            values[is_valued] = self.critic(with_flag(steps.next_state, episodes.flags)[is_valued])
            returns = lambda_returns(
                steps.reward, steps.terminated, steps.truncated, values, self.gamma, self.gae_lambda
            )
            # Each episode's return counts once, from its first step in this rollout.
            total = returns[0].sum() + (returns[1:] * steps.truncated[:-1]).sum()
        outputs, drawn = (choice.detach() for choice in path.choices)
        slopes = None
        if self.takes_gradients:
            slopes = th.stack(th.autograd.grad(total, nudges, materialize_grads=True))
            # Beyond a bound, only the way back counts.
            slopes = slopes * ((drawn.abs() < 1) | (drawn * slopes < 0))
        inputs = with_flag(path.states[:-1].detach(), episodes.flags)
        return Imagined(inputs, outputs, path.actions.detach(), returns.detach(), slopes)

    def _drawn(self, outputs: th.Tensor, noise_share: th.Tensor) -> th.Tensor:
        """Actions in policy form, before any clipping."""
        if self._action.is_continuous:
            return th.addcmul(outputs, self.policy.noise * noise_share, th.randn_like(outputs))
        # The largest logit plus Gumbel noise is a draw from the softmax.
        return self._action.from_vector(outputs - noise_share * th.empty_like(outputs).exponential_().log())

    @th.no_grad()
    def try_other_actions(self, episodes: Episodes, imagined: Imagined) -> Imagined:
        """One step of each episode, with slopes from the returns of other first actions on the same random numbers."""
        sizes = [] if self._action.categories is None else self._action.categories[0].tolist()
        n_others = min(sum(sizes) - len(sizes), _MOST_TRIED) if sizes else 1
        time, n_steps = th.randint(len(imagined.inputs), (1,)), min(_TRIED_STEPS // (n_others + 1), _LONGEST_TRIAL)
        imagined = Imagined._make(part if part is None else part[time] for part in imagined)
        inputs, outputs, drawn = (part[0] for part in imagined[:3])
        score = partial(self._trial_return, episodes, inputs, n_steps, int(th.randint(2**31, ())))
        if sizes:
            slopes = choice_advantages(score, outputs, drawn, sizes, n_others)
        else:
            nudge = self.policy.noise * th.randn_like(outputs)
            forth, back = (score(self._action.to_vector(outputs + sign * nudge)) for sign in (1, -1))
            slopes = (forth - back)[:, None] * nudge
        return imagined._replace(slopes=slopes[None])

    def _trial_return(
        self, episodes: Episodes, inputs: th.Tensor, n_steps: int, seed: int, first: th.Tensor
    ) -> th.Tensor:
        """Of taking the ``first`` action vectors, and then following the policy."""
        flags = inputs[:, -1]

        def act(time: int, state: th.Tensor) -> tuple[th.Tensor]:
            if not time:
                return (first,)
            outputs = self.policy.outputs(with_flag(state, flags))
            return (self._action.to_vector(self._drawn(outputs, _noise_shares(episodes, flags))),)

        with seeded(self.device, seed):
            path = rollout(episodes.simulate, act, inputs[:, :-1], n_steps)
        value = self.critic(with_flag(path.states[-1], flags))
        for reward, end_probability in zip(path.effects[0].flip(0), path.effects[1].flip(0), strict=True):
            value = reward + self.gamma * value * (1 - end_probability)
        return value

    @th.no_grad()
    def _as_samples(self, episodes: Episodes, imagined: Imagined) -> RolloutBufferSamples:
        assert imagined.slopes is not None
        slopes = episodes.by_problem(_evened, imagined.slopes).flatten(0, 1)
        inputs, outputs = imagined.inputs.flatten(0, 1), imagined.outputs.flatten(0, 1)
        is_legal = outputs > IMPOSSIBLE / 2
        if self._action.categories is None:
            slopes = slopes - _PULL * (outputs - outputs.clamp(-1, 1))
        else:
            parts = (part.split(self._action.categories[0].tolist(), dim=1) for part in (slopes, outputs, is_legal))
            slopes = th.cat(list(map(_within_reach, *parts)), dim=1)
        outputs = outputs.where(is_legal, 0.0)
        # With random signs, the surrogate's terms of second order cancel, and do not mislead the line search.
        advantages = slopes.norm(dim=1) * th.randn(len(slopes), device=self.device).sign()
        directions = slopes / advantages.where(advantages != 0, 1.0)[:, None]
        actions = th.addcmul(outputs, self.policy.noise, directions)
        log_probs = self.policy.around(outputs).log_prob(actions)
        # The policy's own value network follows the critic, for `predict_values`.
        self.policy.network.value_scale.copy_(self.critic.scale[0])
        values = self.critic.standardised(inputs, imagined.returns.flatten())
        return RolloutBufferSamples(inputs, actions, values, log_probs, advantages * self.policy.noise.mean(), values)


def choice_advantages(
    score: Callable[[th.Tensor], th.Tensor], logits: th.Tensor, drawn: th.Tensor, sizes: list[int], n_others: int
) -> th.Tensor:
    """
    The slope of discrete actions. A model has seen nothing between two choices, so its gradient would say little.

    :param score: Gives the returns of action vectors
    :param sizes: The number of choices in each of the action's variables
    :param n_others: How many other choices take the place of a ``drawn`` one, one at a time. The rest get 0.
    """
    variables = th.arange(len(sizes)).repeat_interleave(th.tensor(sizes)).to(logits.device)
    is_other, is_known = (logits > IMPOSSIBLE / 2) & (drawn == 0), drawn > 0
    gains, own = th.zeros_like(logits), score(drawn)
    for choice in (th.rand_like(logits) + is_other).topk(n_others).indices.T[..., None]:
        swapped = (drawn * (variables != variables[choice])).scatter(1, choice, 1.0)
        # A row may have fewer legal choices than are tried.
        swapped = th.where(is_other.gather(1, choice), swapped, drawn)
        gains.scatter_(1, choice, (score(swapped) - own)[:, None])
        is_known |= swapped > 0
    parts = zip(gains.split(sizes, dim=1), logits.split(sizes, dim=1), strict=True)
    return th.cat([gain - (gain * logit.softmax(1)).sum(1, keepdim=True) for gain, logit in parts], dim=1) * is_known


def _within_reach(slopes: th.Tensor, logits: th.Tensor, is_legal: th.Tensor) -> th.Tensor:
    """Pull up one variable's logits that lag too far, and centre its slopes, since softmax ignores a common shift."""
    n_legal = is_legal.sum(dim=1, keepdim=True)
    excess = logits.amax(dim=1, keepdim=True) - logits - ((n_legal - 1).clamp(min=1) / _LEAST_ODDS).log()
    slopes = (slopes + _PULL * excess.relu() / (2 * _LOGIT_NOISE)).where(is_legal, 0.0)
    return (slopes - slopes.sum(dim=1, keepdim=True) / n_legal.clamp(min=1)) * is_legal


def _noise_shares(episodes: Episodes, flags: th.Tensor) -> th.Tensor:
    return th.where(flags > 0, 1.0, _TASK_NOISE if len(episodes.problems) > 1 else 1.0)[:, None]


def _evened(slopes: th.Tensor) -> th.Tensor:
    """With the longest ones cut, and a mean square of 1. In float64, since rewards may be of any size."""
    lengths = slopes.double().norm(dim=-1, keepdim=True) + 1e-100
    cut = slopes * lengths.clamp(max=_LONGEST_SLOPE * lengths.mean()) / lengths
    return (cut / (cut.square().mean().sqrt() + 1e-100)).float()
