"""
What the parts expect of each other. Tensors are float32 and batch first.

A *state* is a standardised flat observation. An *action* is a vector: scaled to [-1, 1] if continuous, and one-hot if
discrete. Everything that a part learns or draws at random belongs in its state dict, as floating-point tensors of fixed
shape.
"""

from collections.abc import Callable
from typing import Final, NamedTuple

import numpy as np
import torch as th
from torch import nn


class FeatureMap(nn.Module):
    """``φ``: built as ``cls(input_size, **feature_map_kwargs)``, it maps inputs to rows of norm at most 1."""

    n_features: int

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        raise NotImplementedError


class FieldEncoder(nn.Module):
    """Turns an array of the observation that is too large to flatten into a code of ``size`` numbers."""

    #: The same for every encoder, so that the columns of an observation are known before there is one.
    size: Final = 8

    def forward(self, rows: th.Tensor) -> th.Tensor:
        """Encode flattened floating-point arrays, keeping their dtype. This must be traceable for export."""
        raise NotImplementedError

    def encode(self, rows: np.ndarray) -> np.ndarray:
        """Encode arrays of the env's dtype to float64. An array must get exactly the same code in any batch."""
        raise NotImplementedError


class FitData(NamedTuple):
    """Real steps for a dynamics model. The next state is ``state + change * change_scale``."""

    state: th.Tensor
    action: th.Tensor
    change: th.Tensor
    change_scale: th.Tensor
    #: Whether the next row is the next step of the same episode.
    continues: th.Tensor
    #: How often each row should be drawn.
    probability: th.Tensor
    #: A random whole number for each step, shared by a few steps in a row and the same in every fit. A model that holds
    #: steps out by this number is tested on neither a step that it was fitted on before, nor on that one's neighbour.
    groups: th.Tensor | None = None
    #: Two float64 rows: the mean and the scale that standardised the observations. They change between fits.
    scaling: th.Tensor | None = None
    #: For each column that has held only whole numbers, the size of 1 as a ``change``; 0 for the others.
    unit: th.Tensor | None = None
    #: The lowest state that each column can have.
    lowest: th.Tensor | None = None


class Dynamics(nn.Module):
    """Predicts the normalised change of state. Built as ``cls(state_size, action_size, **dynamics_kwargs)``."""

    #: Whether the env is modelled as random, so that categories and terminations are drawn from distributions too.
    is_stochastic = False

    @property
    def has_random_columns(self) -> bool:
        """Whether it predicts some columns as mostly noise. A noisy reward then gets a simpler network too."""
        return False

    def forward(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        """The mean change."""
        raise NotImplementedError

    def sample(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """A sampled change, and the model's uncertainty about each of its entries, in the same units."""
        change = self(state, action)
        return change, th.zeros_like(change)

    def draw(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        """The change of :meth:`sample`, for a model that is quicker without its uncertainty."""
        return self.sample(state, action)[0]

    def fit(self, data: FitData, gradient_steps: int, batch_size: int, learning_rate: float) -> dict[str, float]:
        """Train on ``data`` and return metrics."""
        raise NotImplementedError


class Step(NamedTuple):
    next_state: th.Tensor
    reward: th.Tensor
    terminated: th.Tensor
    #: How far ``next_state`` may be off, in the units of states; infinite where it has diverged, NaN if the model is.
    drift: th.Tensor


class Simulator:
    """A world to plan in. It holds no episode state. Shooting planners advance first, and score in one batch."""

    def advance(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """A sampled next state, and how far off it may be (see :attr:`Step.drift`)."""
        raise NotImplementedError

    def draw(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """As :meth:`advance`, but the drift need only tell whether the state has diverged."""
        return self.advance(state, action)

    def outcome(self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """The reward and the termination of a step."""
        raise NotImplementedError

    def expected_outcome(
        self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor
    ) -> tuple[th.Tensor, th.Tensor]:
        """The mean reward of a step, and the probability that it terminates."""
        reward, terminated = self.outcome(state, action, next_state)
        return reward, terminated.float()

    def with_derived(self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor) -> th.Tensor:
        """Return an edited ``next_state`` with its derived columns, such as the history, recomputed."""
        return next_state

    @th.no_grad()
    def step(self, state: th.Tensor, action: th.Tensor) -> Step:
        return self._step(state, action, self.advance, self.outcome)

    def expected_step(self, state: th.Tensor, action: th.Tensor) -> Step:
        """A :meth:`draw` with its :meth:`expected_outcome`. It is differentiable in the state and the action."""
        return self._step(state, action, self.draw, self.expected_outcome)

    def _step(self, state: th.Tensor, action: th.Tensor, advance: Callable, outcome: Callable) -> Step:
        next_state, drift = advance(state, action)
        reward, terminated = outcome(state, action, next_state)
        # Planners discard what they are paid NaN for, which keeps a broken model out of their weights.
        return Step(next_state, reward.masked_fill(drift.isnan(), th.nan), terminated, drift)
