"""The default dynamics: least squares, and an ensemble of networks as far as they predict held-out steps better."""

import math
from collections.abc import Sequence

import torch as th
from torch import nn

from sb3_pcmlp.core import checks
from sb3_pcmlp.core.nets import Effort, StackedMlp, draw_batches, fastest_dtype, minimize, take
from sb3_pcmlp.core.waves import Waves
from sb3_pcmlp.interfaces import Dynamics, FitData
from sb3_pcmlp.world_model.dynamics.chance import Chance
from sb3_pcmlp.world_model.dynamics.linear import LeastSquares
from sb3_pcmlp.world_model.dynamics.sparse import SparseNetworks

# Each network never trains on one step in this many. At most this many of those steps test the networks.
_N_FOLDS, _MOST_TESTED = 16, 1024
# Random columns are found, and their noise is drawn, by the misses on at most this many of them.
_MOST_MISSES = 4096
# The networks' weight against least squares is chosen among this many values from 0 to 1.
_N_BLENDS = 3
# Decay works as a prior, whose weight falls with the number of steps. Without it, networks learn the steps by heart.
_DECAY_TIMES_STEPS, _MOST_DECAY = 300.0, 0.3
# What relying on an input adds to the loss. It keeps the networks off those that explain nothing.
_INPUT_COST = 1e-3
# These costs are slow to compute, so they are charged for this many gradient steps at once.
_COST_PERIOD = 4
# Waves extrapolate badly. So their weights start small, and cost this much over the root of the number of steps.
_FIRST_WAVE_WEIGHT, _WAVE_COST = 0.1, 0.15
# The weight of the loss on the size of the error. It is small, so that it does not worsen the predicted change.
_SIZE_WEIGHT = 0.03
# In typical changes: the error that a new network expects, and the least that any network learns to expect.
_FIRST_ERROR, _LEAST_ERROR = 0.125, 1e-3
# A column whose errors are smaller than this has no noise, and just an imperfect fit.
_LEAST_NOISE = 0.04
# Noise is everywhere, and a poor fit only in places. So this quantile of a column's errors is put down to noise.
_NOISE_QUANTILE = 0.1
_STD_PER_MEAN_ERROR = math.sqrt(math.pi / 2)


class _Networks(StackedMlp):
    """Residual networks that each give a change, and the logarithm of the size of its error."""

    def __init__(self, n_members: int, state_size: int, action_size: int, widths: list[int], n_waves: int) -> None:
        input_size = state_size + action_size
        super().__init__(n_members, [input_size + 2 * n_waves, *widths, 2 * state_size])
        # Shared, so that a period which one member finds serves them all.
        self.waves = Waves(state_size, n_waves)
        #: Lets a network turn an input up or down with one number, and not with a whole column of weights.
        self.gains = nn.Parameter(th.ones(n_members, 1, input_size))
        self.shortcut = nn.Parameter(th.zeros(n_members, input_size, state_size))
        first = self.weights[0].data
        first[..., :input_size] *= math.sqrt(first.shape[2] / input_size)
        first[..., input_size:] *= _FIRST_WAVE_WEIGHT
        for parameter in self._layers[-1]:
            nn.init.zeros_(parameter)
        for weight in self.weights:
            # This is how its gradient lies in memory, which would otherwise be transposed in every step.
            weight.data = weight.data.mT.contiguous().mT

    def changes_and_errors(self, inputs: th.Tensor, dtype: th.dtype = th.float32) -> tuple[th.Tensor, th.Tensor]:
        """
        For inputs of shape ``(B, in)``, which all members see, or ``(members, B, in)``.

        :param dtype: What the layers compute in. The waves, the shortcut and the results are always float32.
        """
        waves = self.waves(inputs[..., : self.shortcut.shape[2]])
        parts = inputs * self.gains, *(part.expand(self.n_members, -1, -1) for part in waves)
        hidden = th.cat(parts, dim=-1).to(dtype)
        *layers, (last_weight, last_bias) = ((weight.mT.to(dtype), bias.to(dtype)) for weight, bias in self._layers)
        for depth, (weight, bias) in enumerate(layers):
            outputs = nn.functional.silu(th.baddbmm(bias, hidden, weight))
            hidden = hidden + outputs if depth and outputs.shape == hidden.shape else outputs
        change, log_error = th.baddbmm(last_bias, hidden, last_weight).float().chunk(2, dim=-1)
        change = th.baddbmm(change, inputs.expand(self.n_members, -1, -1), self.shortcut)
        return change, log_error + math.log(_FIRST_ERROR)


class HybridEnsemble(Dynamics):
    """
    Blends least squares with the networks' mean, column by column. Held-out steps decide the blend, so a linear plant
    gets a linear model, and a walking body gets the networks. They also set the size of the noise and of the doubt.

    Each imagined step follows a single network, so planning cannot count on what only one of them predicts. A network's
    expected error is drawn as Gaussian noise, unless it is tiny. The *doubt* is that error less its 10th percentile,
    which is put down to noise, plus the networks' disagreement. So noise that occurs only in places counts as doubt.
    Noise that is far from Gaussian is left to :class:`~sb3_pcmlp.world_model.dynamics.chance.Chance`. In such a column
    the networks' absolute loss learns the median, by which a server that finishes a job in one step of three never
    finishes any. So one sparse network predicts its mean for all members, unless that does clearly worse on their
    held-out steps. It is too small to learn steps by heart, so it leaves out only those of the first member.

    The sines and cosines have learned frequencies, which lets the networks find the period of an unbounded angle.

    :param n_members: The number of networks
    :param net_arch: The widths of their hidden layers. Neighbours of equal width have a residual connection.
    :param n_waves: How many pairs of a sine and a cosine of the state they see, beside the state itself
    :param weight_decay: AdamW's, for the members. With None, it falls as the steps grow in number.
    """

    is_stochastic = True
    #: For each column: the networks' weight against least squares, and the real errors over those that they expect.
    blend: th.Tensor
    error_factor: th.Tensor
    #: For each column: whether its sparse network is used; and, if it is random, what shifts its mean error to zero.
    is_sparse: th.Tensor
    offset: th.Tensor
    #: For each column: the part of every error that is noise, and the largest error that is drawn as noise.
    least_noise: th.Tensor
    most_noise: th.Tensor

    def __init__(
        self,
        state_size: int,
        action_size: int,
        *,
        n_members: int = 4,
        net_arch: Sequence[int] = (128, 128, 128),
        n_waves: int = 32,
        weight_decay: float | None = None,
    ) -> None:
        super().__init__()
        self.weight_decay = None if weight_decay is None else checks.number("weight_decay", weight_decay)
        n_members, widths = checks.integer("n_members", n_members, high=64), checks.layer_widths("net_arch", net_arch)
        self.net = _Networks(n_members, state_size, action_size, widths, checks.integer("n_waves", n_waves, 0, 1024))
        self.linear = LeastSquares(state_size + action_size, state_size)
        self.chance = Chance(state_size)
        self.sparse = SparseNetworks(state_size + action_size, state_size)
        for name in ("blend", "error_factor", "is_sparse", "offset", "least_noise", "most_noise"):
            self.register_buffer(name, th.zeros(state_size))
        self._list_sparse_columns()
        self.register_load_state_dict_post_hook(HybridEnsemble._list_sparse_columns)
        # Only `fit` needs gradients.
        self.requires_grad_(False)

    @property
    def has_random_columns(self) -> bool:
        return bool(self._sparse_columns)

    def forward(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        inputs = th.cat([state, action], dim=-1)
        return self._blended(inputs, *(part.mean(dim=0) for part in self.net.changes_and_errors(inputs)))[0]

    def sample(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        inputs = th.cat([state, action], dim=-1)
        changes, log_errors = self.net.changes_and_errors(inputs)
        # Each step follows a random member, so that a planner cannot count on what only one of them predicts.
        own = changes.take_along_dim(th.randint(len(changes), (1, len(state), 1), device=state.device), dim=0)[0]
        change, size = self._blended(inputs, own, log_errors.mean(dim=0))
        error = size * self.error_factor
        # Far from the data the expected error means little, but there the networks disagree.
        doubt = th.hypot((error - self.least_noise).relu(), 2 * (own - changes.mean(dim=0)))
        gaussian = error.minimum(self.most_noise) * th.randn_like(change)
        return change + self.chance(state, change, size.detach(), gaussian), doubt

    def draw(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        """Each row follows the same network in every call. Errors that changed from step to step would cancel."""
        if type(self).sample is not HybridEnsemble.sample:
            return super().draw(state, action)
        inputs, n_members = th.cat([state, action], dim=-1), self.net.n_members
        hands = nn.functional.pad(inputs, (0, 0, 0, -len(inputs) % n_members)).view(-1, n_members, inputs.shape[1])
        outputs = self.net.changes_and_errors(hands.transpose(0, 1), fastest_dtype(inputs.device))
        own, log_error = (part.transpose(0, 1).flatten(0, 1)[: len(inputs)] for part in outputs)
        # What held-out steps add to the expected error is ignorance, for which the networks' differences stand.
        factor = self.error_factor.clamp(max=_STD_PER_MEAN_ERROR)
        change, size = self._blended(inputs, own, log_error)
        size = size.detach()
        return change + self.chance(state, change, size, (size * factor).minimum(self.most_noise) * th.randn_like(size))

    def _blended(self, inputs: th.Tensor, change: th.Tensor, log_error: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """The model's change and expected error, given the networks'."""
        change, size = self.linear(inputs).lerp(change, self.blend), _error_size(log_error)
        if self._sparse_columns:
            columns = th.tensor(self._sparse_columns, device=inputs.device)
            mean, std = self.sparse(inputs, columns)
            change, size = change.index_copy(1, columns, mean), size.index_copy(1, columns, std / _STD_PER_MEAN_ERROR)
        return change + self.offset, size

    def _list_sparse_columns(self, *_: object) -> None:
        """Mirror ``is_sparse`` in a list, since an ONNX export cannot branch on a tensor."""
        self._sparse_columns = self.is_sparse.nonzero()[:, 0].tolist()

    def fit(self, data: FitData, gradient_steps: int, batch_size: int, learning_rate: float) -> dict[str, float]:
        inputs, net = th.cat([data.state, data.action], dim=-1), self.net
        if data.scaling is not None:
            net.waves.follow(data.scaling)
        net.waves.place(data.change_scale)
        ids = th.arange(len(inputs), device=inputs.device) if data.groups is None else data.groups
        is_held_out = (ids - th.arange(net.n_members, device=ids.device)[:, None]) % _N_FOLDS == 0
        tested, members = _tested(is_held_out & (data.probability > 0), ids)
        effort, real = (gradient_steps, batch_size, learning_rate), data.change[tested]
        # Not quite 0, so that a network has steps to draw even if they are all in its fold.
        probabilities = data.probability * th.where(is_held_out, 1e-12, 1.0)
        loss = self._train(inputs, data, probabilities, effort)
        change, log_error = self._held_out(inputs, tested, members)
        linear = self.linear.fit(inputs, data.change, tested)
        self.blend.copy_(least_sufficient_blend(*((part - real)[-_MOST_TESTED:] for part in (linear, change))))
        dense_misses = real - linear.lerp(change, self.blend)
        self.chance.note_counts(data)
        # If the review changes which columns are random, their sparse networks are fitted once more.
        for is_refit in (False, True):
            self._fit_sparse(inputs, data, probabilities[0], tested, dense_misses, effort)
            predicted, size = self._blended(inputs[tested], change, log_error)
            misses = th.where(self.is_sparse > 0, real - predicted, dense_misses - self.offset)
            if is_refit or not self.chance.review(misses * (data.change_scale > 0), size):
                break
        self._calibrate(misses[-_MOST_TESTED:], size[-_MOST_TESTED:])
        if self.chance.is_random.any():
            self.chance.fit(predicted, size, real)
        return {"dynamics_loss": loss}

    def _fit_sparse(
        self,
        inputs: th.Tensor,
        data: FitData,
        weights: th.Tensor,
        tested: th.Tensor,
        dense_misses: th.Tensor,
        effort: Effort,
    ) -> None:
        """Fit the random columns' sparse networks, and set ``is_sparse`` and ``offset``."""
        self.is_sparse.zero_()
        self.offset.zero_()
        self._list_sparse_columns()
        if not len(columns := self.chance.is_random.nonzero()[:, 0]):
            return
        self.sparse.fit(inputs, data.change, columns, weights, effort)
        misses = self.sparse(inputs[tested], columns)[0] - data.change[tested][:, columns]
        self.is_sparse[columns] = _is_sufficient(misses.square() - dense_misses[:, columns].square()).float()
        self._list_sparse_columns()
        # Both kinds of network can get the rate of rare events wrong.
        chunks = zip(data.state.split(_MOST_MISSES), data.action.split(_MOST_MISSES), strict=True)
        predicted = th.cat([HybridEnsemble.forward(self, *chunk) for chunk in chunks])
        self.offset[columns] = (data.change - predicted)[data.probability > 0].mean(dim=0)[columns]

    def _train(self, inputs: th.Tensor, data: FitData, probabilities: th.Tensor, effort: Effort) -> float:
        net, dtype, (n_steps, batch_size, rate) = self.net, fastest_dtype(inputs.device), effort
        # Columns that never change, or that the world model works out by itself, are left out of the loss.
        is_learned = (data.change_scale > 0).float()
        column_weights = is_learned / is_learned.sum().clamp(min=1).sqrt()
        input_costs = inputs.new_full(net.weights[0].shape[2:], _WAVE_COST / math.sqrt(len(inputs)))
        input_costs[: inputs.shape[1]] = _INPUT_COST

        def loss_on(step: int, rows: th.Tensor) -> th.Tensor:
            change, log_error = net.changes_and_errors(take(inputs, rows), dtype)
            miss = (change - take(data.change, rows)) * is_learned
            distance = miss.abs()
            # Absolute errors keep a column at rest if it mostly is. The norm favours the columns that are furthest off.
            loss = ((distance @ column_weights).sum() + th.linalg.vector_norm(miss, dim=-1).sum()) / 2
            # The slope of the Laplace likelihood, capped so that one wild step does not upset the networks.
            # The size has no cap here: a miss beyond that cap would raise it without end.
            slope = (1 - (distance.detach() + _LEAST_ERROR) / log_error.detach().exp()).clamp(min=-10)
            size_loss = ((log_error - log_error.detach()) * slope @ column_weights).sum()
            loss = (loss + _SIZE_WEIGHT * size_loss) / batch_size
            return loss if step % _COST_PERIOD else loss + _COST_PERIOD * (net.input_norms() @ input_costs).sum()

        batches = map(th.stack, zip(*(draw_batches(row, n_steps, (batch_size,)) for row in probabilities), strict=True))
        decay = min(_DECAY_TIMES_STEPS / len(inputs), _MOST_DECAY) if self.weight_decay is None else self.weight_decay
        losses = map(loss_on, range(n_steps), batches)
        loss = minimize(net, losses, n_steps, rate, decay, undecayed=[net.waves.log_frequencies, net.gains])
        return loss / net.n_members

    def _calibrate(self, misses: th.Tensor, size: th.Tensor) -> None:
        """From the real and the expected errors on held-out steps."""
        self.error_factor.copy_(_STD_PER_MEAN_ERROR * misses.abs().mean(dim=0) / size.mean(dim=0))
        error = size * self.error_factor
        self.least_noise.copy_(error.quantile(_NOISE_QUANTILE, dim=0))
        # Noise is capped, since far from the data an explorer would count on it to get somewhere new.
        self.most_noise.copy_(error.amax(dim=0) * (error.square().mean(dim=0).sqrt() > _LEAST_NOISE))

    def _held_out(self, inputs: th.Tensor, rows: th.Tensor, members: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """The change and the logarithm of the error that each row's network predicts."""
        own = members, th.arange(len(rows), device=rows.device)
        change, log_error = (outputs[own] for outputs in self.net.changes_and_errors(inputs[rows]))
        return change, log_error


def _tested(is_held_out: th.Tensor, groups: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """The rows to test on, and for each a member that holds it out."""
    # A lone step may be from the reservoir, and have been fitted in an earlier iteration as part of another group.
    is_in_stretch = groups == groups.roll(1)
    for candidates in (is_held_out & is_in_stretch, is_held_out):
        rows, members = candidates.T.nonzero()[-_MOST_MISSES:].unbind(1)
        if len(rows) > 1:
            return rows, members
    # With very few steps none is held out, and those that were fitted have to do.
    rows = th.arange(max(len(groups), 2), device=groups.device)[-_MOST_TESTED:] % len(groups)
    return rows, th.zeros_like(rows)


def least_sufficient_blend(simple_misses: th.Tensor, other_misses: th.Tensor) -> th.Tensor:
    """For each column, the least weight of the other model whose error is within one standard error of the best."""
    blends = th.linspace(0, 1, _N_BLENDS, device=simple_misses.device)
    errors = simple_misses.lerp(other_misses, blends[:, None, None]).abs()
    excess = errors - errors.take_along_dim(errors.mean(dim=1, keepdim=True).argmin(dim=0, keepdim=True), dim=0)
    return blends[_is_sufficient(excess).int().argmax(dim=0)]


def _is_sufficient(excess: th.Tensor) -> th.Tensor:
    """The one-standard-error rule, for a simpler model's excess errors of shape ``(..., steps, columns)``."""
    return excess.mean(dim=-2) <= excess.std(dim=-2) / math.sqrt(excess.shape[-2])


def _error_size(log_error: th.Tensor) -> th.Tensor:
    # Far from the data, the exponential could overflow.
    return log_error.clamp(-20, 2).exp()
