"""The default heads: learned reward and termination in a world that may be random."""

import math

import numpy as np
import torch as th
from torch.nn.functional import binary_cross_entropy_with_logits

from sb3_pcmlp.core.nets import draw_batches, minimize, take
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.world_model.dynamics.sparse import SparseNetworks
from sb3_pcmlp.world_model.heads import RELIANCE_COST, Heads

# Where rewards are mostly noise, relying on the state costs this much over the root of the number of steps: about what
# fitting the noise would gain. The cost fades with this power of the share of variance that is unexplained.
_NOISE_COST = 1.0
_NOISE_POWER = 2
# Over this part of a fit, the correction for uneven drawing sets in. With it from the start, a rare reward would be too
# faint to be learned. Where the state decides that reward, correcting takes nothing away later.
_CORRECTION_RAMP = (0.3, 0.5)
_N_CANDIDATES = 64
# Where next states are random, a reward counts as random too if this share of its variance is unexplained. But not if
# it is rare: the sparse network would not learn a goal. A reward in one step of n has a kurtosis of about n.
_LEAST_LUCK, _MOST_KURTOSIS = 0.1, 50
# A limit on a column has to explain this many terminations that no other limit does.
_FEWEST_TRIPS = 2


class ChanceHeads(Heads):
    """
    Rare steps are drawn as often as by :class:`Heads`, and corrected for: rewards are means, and odds are true.

    Most terminations are a column passing a limit, as in a fall or a plant's trip. From a few of them a network learns
    no such rule, and planning then passes the limit wherever none was seen. So limits are also looked for directly.

    A random reward, such as the cost of unmet demand, gets a sparse network, which sees only the state and the action.
    The dense one would fit its noise. It also reads the next state, whose drawn noise can differ from the env's.
    """

    #: The share of the rewards' variance that the last fit left unexplained. Saved files fix its name.
    luck: th.Tensor
    #: By how much the log odds of a termination are higher in a batch than in the world.
    inflation: th.Tensor
    #: For each column of the next state, and then for its negative: the slope and the offset of a ramp from 0 to 1.
    ramps: th.Tensor
    #: Whether the sparse network predicts the reward of the steps that end no episode.
    is_sparse: th.Tensor

    def __init__(self, state_size: int, action_size: int) -> None:
        super().__init__(state_size, action_size)
        self.register_buffer("luck", th.zeros(()))
        self.register_buffer("inflation", th.zeros(()))
        self.register_buffer("ramps", th.zeros(2, 2 * state_size))
        self.register_buffer("is_sparse", th.zeros(()))
        self.sparse = SparseNetworks(state_size + action_size, 1)
        self._mirror_is_sparse()
        self.register_load_state_dict_post_hook(ChanceHeads._mirror_is_sparse)

    def _mirror_is_sparse(self, *_: object) -> None:
        """An ONNX export cannot branch on a tensor."""
        self._is_sparse = bool(self.is_sparse)

    def fit(
        self, inputs: th.Tensor, steps: Transitions, gradient_steps: int, batch_size: int, learning_rate: float
    ) -> dict[str, float]:
        self.ramps.zero_()
        if 0 < steps.terminated.sum() < steps.size:
            values, ends = self._both_signs(inputs), th.as_tensor(steps.terminated, device=inputs.device)
            self.ramps.copy_(find_limits(values[ends], values[~ends]))
        return super().fit(inputs, steps, gradient_steps, batch_size, learning_rate)

    def _predict(self, inputs: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        rewards, probability = super()._predict(inputs)
        tripped = th.addcmul(self.ramps[1], self._both_signs(inputs), self.ramps[0]).amax(dim=1).clamp(0, 1)
        return rewards, probability.maximum(tripped)

    def _outputs(self, inputs: th.Tensor) -> th.Tensor:
        outputs = super()._outputs(inputs)
        if not self._is_sparse:
            return outputs
        return th.cat([self.sparse(*self._sparse_arguments(inputs))[0], outputs[:, 1:]], dim=1)

    def _sparse_arguments(self, inputs: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """The states with their actions, and the index of the only column."""
        return inputs[:, self._state_size : -self._state_size], th.tensor([0], device=inputs.device)

    def _both_signs(self, inputs: th.Tensor) -> th.Tensor:
        return th.cat([inputs[:, : self._state_size], -inputs[:, : self._state_size]], dim=1)

    def _end_probability(self, logits: th.Tensor) -> th.Tensor:
        return logits.sigmoid() * self.has_terminated

    def _draw(self, probability: th.Tensor) -> th.Tensor:
        return th.rand_like(probability) < probability

    def _descend(
        self,
        inputs: th.Tensor,
        steps: Transitions,
        target: th.Tensor,
        probability: np.ndarray,
        gradient_steps: int,
        batch_size: int,
        learning_rate: float,
    ) -> float:
        weights, most_inflated = _corrections(steps.terminated, probability)
        ends = th.as_tensor(steps.terminated).to(target)
        spread = _spread(target, ends)
        costs = self._input_costs(inputs.shape[1], steps.size)
        table = th.stack([target, ends, spread, th.as_tensor(weights).to(target)], dim=1)
        phases = np.interp(np.arange(gradient_steps) / gradient_steps, _CORRECTION_RAMP, (0, 1)).tolist()

        def loss_on(rows: th.Tensor, phase: float) -> th.Tensor:
            reward, end, size, correction = take(table, rows).unbind(1)
            other, terminal, logit = self.net(take(inputs, rows))[0].unbind(1)
            losses = (other.lerp(terminal, end) - reward).square() / size
            losses = losses + binary_cross_entropy_with_logits(logit + self.inflation, end, reduction="none")
            return (losses @ correction**phase) / batch_size + self.net.input_norms()[0] @ costs

        batches = draw_batches(th.as_tensor(probability, device=inputs.device), gradient_steps, (batch_size,))
        minimize(self.net, map(loss_on, batches, phases), gradient_steps, learning_rate)
        other, terminal, logits = self.net(inputs)[0].unbind(1)
        self._deflate(logits + self.inflation, ends, most_inflated)
        self.luck.copy_(((th.where(ends > 0, terminal, other) - target).square() / spread).mean().clamp(max=1))
        squares = target[ends == 0].square()
        is_common = squares.square().mean() < _MOST_KURTOSIS * squares.mean().square()
        self.is_sparse.copy_(is_common & (self.luck > _LEAST_LUCK) & self.has_random_states)
        self._mirror_is_sparse()
        if self._is_sparse:
            own, column = self._sparse_arguments(inputs)
            self.sparse.fit(own, target[:, None], column, 1 - ends, (gradient_steps, batch_size, learning_rate))
        return self.luck.item()

    def _deflate(self, logits: th.Tensor, ends: th.Tensor, most: float) -> None:
        """
        Lower the odds until as many terminations are expected as there were, plus their standard error, which favours a
        goal seen once. Where they are a matter of chance, that undoes their being drawn more often. Where the state
        decides them, it takes next to nothing.
        """
        candidates = th.linspace(0, max(most, 0.0), _N_CANDIDATES, device=logits.device)
        expected = (logits - candidates[:, None]).sigmoid_().sum(dim=1)
        inflation = candidates[(expected - ends.sum() - ends.sum().sqrt()).abs().argmin()]
        self.net.biases[-1][..., 2] += self.inflation - inflation
        self.inflation.copy_(inflation)

    def _input_costs(self, n_inputs: int, n_steps: int) -> th.Tensor:
        size = self._state_size
        costs = self.luck.new_full((n_inputs,), _NOISE_COST * self.luck.item() ** _NOISE_POWER / math.sqrt(n_steps))
        costs[2 * size : -size] = 0.0
        costs[size:] += RELIANCE_COST
        return costs


def find_limits(last: th.Tensor, others: th.Tensor) -> th.Tensor:
    """
    Greedily, the few upper limits that the most terminal states exceed and no other does. Returns :attr:`ramps`.

    A ramp is at a half midway between the two kinds. It gives planning a slope, and reaches as many other states as its
    limit explains terminal ones.
    """
    ramps, is_beyond = last.new_zeros(2, last.shape[1]), last > others.amax(dim=0)
    unexplained = is_beyond
    while (counts := unexplained.sum(dim=0)).max() >= _FEWEST_TRIPS:
        column = int(counts.argmax())
        beyond = last[is_beyond[:, column], column]
        nearest = others[:, column].topk(min(len(beyond), len(others))).values
        limit = (beyond.min() + nearest[0]) / 2
        slope = 0.5 / (limit - nearest[-1]).clamp(min=1e-6)
        ramps[:, column] = th.stack([slope, 0.5 - slope * limit])
        unexplained = unexplained[~unexplained[:, column]]
    return ramps


def _corrections(terminated: np.ndarray, probability: np.ndarray) -> tuple[np.ndarray, float]:
    """Weights that undo uneven drawing among terminal steps and among the others, and the log odds between the two."""
    if terminated.all() or not terminated.any():
        return probability.mean() / probability, 0.0
    ending, other = probability[terminated].mean(), probability[~terminated].mean()
    return np.where(terminated, ending, other) / probability, math.log(ending / other)


def _spread(target: th.Tensor, ends: th.Tensor) -> th.Tensor:
    """For each step, the mean square of the targets of its kind; 1 where they are all 0."""
    ending, other = ((target.square() * kind).sum() / kind.sum().clamp(min=1) for kind in (ends, 1 - ends))
    spread = th.where(ends > 0, ending, other)
    return th.where(spread > 0, spread, 1.0)
