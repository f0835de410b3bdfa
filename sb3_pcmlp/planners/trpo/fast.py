"""sb3-contrib's TRPO with faster rollouts and Fisher products. Its ``train()`` is upstream's."""

import threading
from collections.abc import Iterator
from typing import Any

import torch as th
from sb3_contrib import TRPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.type_aliases import RolloutBufferSamples
from torch import nn

from sb3_pcmlp.core import popart
from sb3_pcmlp.core.codec import ActionCodec, Codec
from sb3_pcmlp.imagination.episodes import Episodes, ImaginedStep
from sb3_pcmlp.imagination.rollout import Rollout, lambda_returns, rollout
from sb3_pcmlp.planners.trpo.bonus_policy import with_flag
from sb3_pcmlp.planners.trpo.fisher import MlpFisher, is_plain_mlp

# How fast the scale of the critic's output follows that of the returns.
_VALUE_SCALE_RATE = 0.3
# The weight of the squared distance by which the mean action leaves its bounds, against advantages of unit variance.
# Enough to bring it back inside, and too little to keep it from them.
_SATURATION_WEIGHT = 1.0
# The number of states that the Fisher product is estimated on.
_FISHER_SAMPLES = 256


class _UncheckedDistributions:
    """
    Checking their arguments is half the cost of torch's distributions, and the planner checks its results itself.

    Torch has one switch for the whole process. So the first thread to enter turns it off, and the last puts it back.
    """

    def __init__(self) -> None:
        self._lock, self._n_inside, self._was_checking = threading.Lock(), 0, True

    def __enter__(self) -> None:
        with self._lock:
            if not self._n_inside:
                self._was_checking = th.distributions.Distribution._validate_args
                th.distributions.Distribution.set_default_validate_args(False)
            self._n_inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._n_inside -= 1
            if not self._n_inside:
                th.distributions.Distribution.set_default_validate_args(self._was_checking)


unchecked_distributions = _UncheckedDistributions()


def state_values(policy: Any, codec: Codec, states: th.Tensor) -> th.Tensor:
    """The values, in the units of rewards, that a policy trained by :class:`FastTRPO` gives to flat states."""
    mean, std = policy.value_scale
    return policy.predict_values(codec.obs.for_policy(states)).flatten() * std + mean


class TensorRollouts(RolloutBuffer):
    """Serves ``TRPO.train()`` from flat tensors on the device."""

    def reset(self) -> None:
        """Nothing is allocated ahead."""

    def fill(self, samples: RolloutBufferSamples) -> None:
        self.samples = samples
        self.values, self.advantages, self.returns = (
            field.cpu().numpy() for field in (samples.old_values, samples.advantages, samples.returns)
        )

    def get(self, batch_size: int | None = None) -> Iterator[RolloutBufferSamples]:  # type: ignore[override]
        if batch_size is None or batch_size >= len(self.values):
            yield self.samples
            return
        for rows in th.randperm(len(self.values), device=self.device).split(batch_size):
            yield RolloutBufferSamples(*(field.index_select(0, rows) for field in self.samples))


class FastTRPO(TRPO):
    """
    Trains a :class:`~sb3_pcmlp.planners.trpo.bonus_policy.BonusPolicy` in a model env, on sampled actions.

    The critic predicts standardised returns, so that the size and offset of rewards do not matter.
    """

    policy: Any
    rollout_buffer: TensorRollouts
    #: The weight of the entropy, against advantages of unit variance.
    entropy_weight = 0.0
    learns_noise = True

    def _setup_model(self) -> None:
        self.rollout_buffer_class = TensorRollouts
        super()._setup_model()
        self._action: ActionCodec = self.policy.network.front.codec.action
        self._fisher: MlpFisher | None = None

    @th.no_grad()
    def collect_rollouts(self, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        self.policy.set_training_mode(False)
        episodes = env.episodes
        path = self._roll_out(episodes, n_rollout_steps)
        (actions, log_probs, modes), steps = path.choices, ImaginedStep(*path.effects)
        self.num_timesteps += steps.reward.numel()

        inputs, next_inputs = (with_flag(states, episodes.flags) for states in (path.states[:-1], steps.next_state))
        values = self.policy.values(inputs.flatten(0, 1)).view_as(steps.reward)
        next_values = values.roll(-1, dims=0)
        cut = steps.truncated.clone()
        cut[-1] = True
        next_values[cut] = self.policy.values(next_inputs[cut])
        returns = lambda_returns(
            steps.reward, steps.terminated, steps.truncated, next_values, self.gamma, self.gae_lambda
        )
        self._follow_returns(returns, episodes.flags)
        mean, std = self.policy.value_scales(episodes.flags)
        # Upstream adds 1e-8 to the standard deviation, which would swamp the advantages of tiny rewards.
        advantages = episodes.by_problem(lambda part: part / part.std(correction=0).clamp(min=1e-30), returns - values)
        advantages = self._regularized(advantages, actions, modes, log_probs)
        fields = (inputs, actions.float(), (values - mean) / std, log_probs, advantages, (returns - mean) / std)
        rollout_buffer.fill(RolloutBufferSamples(*(field.flatten(0, 1) for field in fields)))
        return True

    def _regularized(
        self, advantages: th.Tensor, actions: th.Tensor, modes: th.Tensor, log_probs: th.Tensor
    ) -> th.Tensor:
        """With terms whose policy gradients are those of the entropy, and of the pull back inside the bounds."""
        advantages = advantages - self.entropy_weight * log_probs
        if self._action.is_continuous:
            # Beyond the bounds all samples are clipped alike, and nothing else would ever pull the mean back.
            excess = modes - modes.clamp(-1, 1)
            advantages -= _SATURATION_WEIGHT * (2 * excess * (actions - modes)).sum(dim=-1)
        return advantages

    def _roll_out(self, episodes: Episodes, n_steps: int) -> Rollout:
        def act(_time: int, state: th.Tensor) -> tuple[th.Tensor, ...]:
            distribution = self.policy.get_distribution(with_flag(state, episodes.flags))
            action = distribution.sample()
            return self._action.to_vector(action), action, distribution.log_prob(action), distribution.mode()

        with unchecked_distributions:
            return rollout(episodes.advance, act, episodes.state, n_steps)

    def _follow_returns(self, returns: th.Tensor, flags: th.Tensor) -> None:
        """Bring the scales of the value network's output up to date."""
        scale, layer = self.policy.network.value_scale, self.policy.network.value_net
        head = (layer.weight, layer.bias) if isinstance(layer, nn.Linear) and layer.bias is not None else None
        popart.follow(scale, returns[:, flags == 0], _VALUE_SCALE_RATE, head)
        if flags.any():
            popart.follow(self.policy.bonus_value_scale, returns[:, flags > 0], _VALUE_SCALE_RATE, None)

    def _compute_actor_grad(
        self, kl_div: th.Tensor, policy_objective: th.Tensor
    ) -> tuple[list[nn.Parameter], th.Tensor, th.Tensor, list[tuple[int, ...]]]:
        inputs = next(self.rollout_buffer.get(_FISHER_SAMPLES)).observations
        with th.no_grad():
            distribution = self.policy.get_distribution(inputs)
        if is_plain_mlp(self.policy.network, distribution):
            self._fisher = MlpFisher(self.policy, inputs, distribution, learns_noise=self.learns_noise)
            parameters, kl_gradient = self._fisher.parameters, th.empty(0)
        else:
            # The actor is whatever the KL depends on: upstream goes by name, and fails on frozen parameters.
            self._fisher = None
            trainable = [parameter for parameter in self.policy.parameters() if parameter.requires_grad]
            gradients = th.autograd.grad(kl_div, trainable, create_graph=True, allow_unused=True)
            parameters = [p for p, gradient in zip(trainable, gradients, strict=True) if gradient is not None]
            kl_gradient = th.cat([gradient.ravel() for gradient in gradients if gradient is not None])
        gradients = th.autograd.grad(policy_objective, parameters, retain_graph=self._fisher is None)
        objective_gradient = th.cat([gradient.ravel() for gradient in gradients])
        return parameters, objective_gradient, kl_gradient, [tuple(parameter.shape) for parameter in parameters]

    def hessian_vector_product(
        self, params: list[nn.Parameter], grad_kl: th.Tensor, vector: th.Tensor, retain_graph: bool = True
    ) -> th.Tensor:
        if self._fisher is None:
            return super().hessian_vector_product(params, grad_kl, vector, retain_graph)
        return self._fisher(vector) + self.cg_damping * vector
