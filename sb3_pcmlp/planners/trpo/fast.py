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
from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.imagination.episodes import Episodes, ImaginedStep
from sb3_pcmlp.imagination.rollout import Rollout, rollout
from sb3_pcmlp.planners.trpo.fisher import MlpFisher, is_plain_mlp

# How fast the scale of the critic's output follows that of the returns.
_VALUE_SCALE_RATE = 0.3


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


def generalized_advantages(
    steps: ImaginedStep, values: th.Tensor, next_values: th.Tensor, gamma: float, gae_lambda: float
) -> th.Tensor:
    """GAE over ``(time, env)`` tensors. A truncated step is bootstrapped, and a terminated one is not."""
    discounts = gamma * (1 - steps.terminated.float())
    advantages = steps.reward + discounts * next_values - values
    carried = discounts * gae_lambda * ~steps.truncated
    for time in reversed(range(len(values) - 1)):
        advantages[time].addcmul_(carried[time], advantages[time + 1])
    return advantages


def state_values(policy: Any, codec: Codec, states: th.Tensor) -> th.Tensor:
    """The values, in the units of rewards, that a policy trained by :class:`FastTRPO` gives to flat states."""
    mean, std = policy.value_scale
    return policy.predict_values(codec.obs.for_policy(states)).flatten() * std + mean


class TensorRollouts(RolloutBuffer):
    """Serves ``TRPO.train()`` from flat tensors on the device."""

    def reset(self) -> None:
        """Nothing is allocated ahead."""

    def fill(self, codec: Codec, samples: RolloutBufferSamples) -> None:
        self._codec, self.samples = codec, samples
        self.values, self.returns = samples.old_values.cpu().numpy(), samples.returns.cpu().numpy()

    def get(self, batch_size: int | None = None) -> Iterator[RolloutBufferSamples]:  # type: ignore[override]
        fields: Any = self.samples
        if batch_size is not None:
            order = th.randperm(len(self.values), device=self.device)
            fields = [field.index_select(0, order) for field in fields]
        for states, *others in zip(*(field.split(batch_size or len(field)) for field in fields), strict=True):
            yield RolloutBufferSamples(self._codec.obs.for_policy(states), *others)


class FastTRPO(TRPO):
    """
    TRPO in a :class:`~sb3_pcmlp.imagination.vec_env.ModelEnv` that shows states as they are.

    The critic predicts standardised returns, so that the size and offset of rewards do not matter.
    """

    rollout_buffer: TensorRollouts
    #: The number of states that the Fisher product is estimated on.
    fisher_samples = 320
    #: The weight of the entropy, against advantages of unit variance.
    entropy_weight = 0.0
    #: The weight of the squared distance by which the mean action leaves its bounds, likewise.
    saturation_weight = 0.0

    def _setup_model(self) -> None:
        self.rollout_buffer_class = TensorRollouts
        super()._setup_model()
        self._codec = Codec(self.observation_space, self.action_space)
        self._fisher: MlpFisher | None = None

    @th.no_grad()
    def collect_rollouts(self, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        self.policy.set_training_mode(False)
        path = self._roll_out(env.episodes, n_rollout_steps)
        states, (actions, log_probs, modes), steps = path.states[:-1], path.choices, ImaginedStep(*path.effects)
        self.num_timesteps += steps.reward.numel()

        values = state_values(self.policy, self._codec, states.flatten(0, 1)).view_as(steps.reward)
        next_values = values.roll(-1, dims=0)
        cut = steps.truncated.clone()
        cut[-1] = True
        next_values[cut] = state_values(self.policy, self._codec, steps.next_state[cut])
        advantages = generalized_advantages(steps, values, next_values, self.gamma, self.gae_lambda)
        returns = advantages + values
        mean, std = self._follow_returns(returns)
        advantages = self._regularized(advantages, actions, modes, log_probs)
        fields = (states, actions.float(), (values - mean) / std, log_probs, advantages, (returns - mean) / std)
        rollout_buffer.fill(self._codec, RolloutBufferSamples(*(field.flatten(0, 1) for field in fields)))
        return True

    def _regularized(
        self, advantages: th.Tensor, actions: th.Tensor, modes: th.Tensor, log_probs: th.Tensor
    ) -> th.Tensor:
        """Advantages of unit variance, plus terms whose policy gradients are those of the entropy and of the pull."""
        # Upstream adds 1e-8 to the standard deviation, which would swamp the advantages of tiny rewards.
        advantages = advantages / advantages.std().clamp(min=1e-30) - self.entropy_weight * log_probs
        if self._codec.action.is_continuous:
            # Beyond the bounds all samples are clipped alike, and nothing else would ever pull the mean back.
            excess = modes - modes.clamp(-1, 1)
            advantages -= self.saturation_weight * (2 * excess * (actions - modes)).sum(dim=-1)
        return advantages

    def _roll_out(self, episodes: Episodes, n_steps: int) -> Rollout:
        def act(_time: int, state: th.Tensor) -> tuple[th.Tensor, ...]:
            distribution = self.policy.get_distribution(self._codec.obs.for_policy(state))
            action = distribution.sample()
            return self._codec.action.to_vector(action), action, distribution.log_prob(action), distribution.mode()

        # Only the steps are in inference mode: the stacked results have to be fit for training on.
        fast = th.inference_mode()
        with unchecked_distributions:
            return rollout(fast(episodes.advance), fast(act), episodes.state, n_steps)

    def _follow_returns(self, returns: th.Tensor) -> th.Tensor:
        """Bring the mean and the standard deviation of the value network's output up to date, and return them."""
        scale, layer = self.policy.get_buffer("value_scale"), self.policy.value_net
        is_linear = isinstance(layer, nn.Linear) and layer.bias is not None
        popart.follow(scale, returns, _VALUE_SCALE_RATE, (layer.weight, layer.bias) if is_linear else None)
        return scale

    def _compute_actor_grad(
        self, kl_div: th.Tensor, policy_objective: th.Tensor
    ) -> tuple[list[nn.Parameter], th.Tensor, th.Tensor, list[tuple[int, ...]]]:
        if is_plain_mlp(self.policy):
            self._fisher = MlpFisher(self.policy, next(self.rollout_buffer.get(self.fisher_samples)).observations)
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
