"""The learned world: dynamics, reward and termination."""

import copy

import numpy as np
import torch as th
from torch import nn

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.nets import Effort, with_slope_of
from sb3_pcmlp.core.scaler import STATE_LIMIT, Scaler
from sb3_pcmlp.data.transitions import Transitions, stretch_marks
from sb3_pcmlp.interfaces import Dynamics, FitData, Simulator
from sb3_pcmlp.world_model.categories import Categories, variables
from sb3_pcmlp.world_model.chance_heads import ChanceHeads
from sb3_pcmlp.world_model.functions import TaskFunction
from sb3_pcmlp.world_model.heads import Heads
from sb3_pcmlp.world_model.task import PLANNING_MODES, Mode, Task

# An imagined state has diverged once it leaves the range seen by this many times that range.
_STATE_ROOM = 1.0
# In the units of states: by this much, rounding may put a real state outside its space.
_BOUND_ROUNDING = 1e-3
# The same in the env's units, for a count.
_COUNT_ROUNDING = 0.05
# Bounds the temporaries, which would otherwise cost page faults.
_CHUNK_ROWS = 512
#: A fit on much new data at once, such as a log or a warm-up, gets the gradient steps of at most this many fits.
MAX_FITS_AT_ONCE = 10


class WorldModel(nn.Module, Simulator):
    """A simulator of the env: learned dynamics, held near the states seen, and the :class:`Task` on top of them."""

    change_scale: th.Tensor
    #: Lowest and highest state: those that the env can reach, and those that the model is trusted with.
    space_bounds: th.Tensor
    trusted_bounds: th.Tensor
    #: The columns that the dynamics see, and those whose change they predict.
    is_physical: th.Tensor
    is_regressed: th.Tensor
    is_fitted: th.Tensor
    #: The columns that have held only whole numbers. A model of a random env keeps them whole.
    is_whole: th.Tensor

    def __init__(self, codec: Codec, scaler: Scaler, dynamics: Dynamics) -> None:
        super().__init__()
        self.codec = codec
        self.scaler = scaler
        self.dynamics = dynamics
        heads_class = ChanceHeads if dynamics.is_stochastic else Heads
        self.heads = heads_class(codec.obs.size, codec.action.size)
        #: Learns what a goal env pays on top of its ``compute_reward``, such as the cost of a crash.
        self.residual_heads = heads_class(codec.obs.size, codec.action.size) if codec.obs.has_goal else None
        self.task = Task(codec, self.heads, self.residual_heads)
        self.register_buffer("change_scale", th.zeros(codec.obs.size))
        self.register_buffer("space_bounds", th.zeros(2, codec.obs.size))
        self.register_buffer("trusted_bounds", th.zeros(2, codec.obs.size))
        self.register_buffer("is_fitted", th.zeros(()))
        self.register_buffer("is_whole", th.zeros(codec.obs.size))
        # The goal is hidden from the dynamics, which would only overfit to it.
        self.register_buffer("is_physical", _is_physical(codec), persistent=False)
        found = variables(codec.obs) if dynamics.is_stochastic else []
        self.categories = Categories(found, codec.obs.size + codec.action.size) if found else None
        self.register_buffer("is_regressed", self._regressable(), persistent=False)

    @property
    def reward_fn(self) -> TaskFunction | None:
        return self.task.reward_fn

    @property
    def termination_fn(self) -> TaskFunction | None:
        return self.task.termination_fn

    def copied(self) -> "WorldModel":
        """It shares the user's functions, which may not be copyable."""
        task = self.task
        return copy.deepcopy(
            self, {id(f): f for f in (task.reward_fn, task.termination_fn, task.limits, task.env_reward)}
        )

    def fit(
        self, steps: Transitions, probability: np.ndarray, gradient_steps: int, batch_size: int, learning_rate: float
    ) -> dict[str, float]:
        """
        Train on real steps, which the dynamics draw with the given probabilities.

        Those that lack an outcome teach only the reward and the termination.
        """
        known, effort = steps.with_outcomes(), (gradient_steps, batch_size, learning_rate)
        state, action, next_state, difference = self._tensors(steps)
        has_outcome = th.as_tensor(steps.has_outcome, device=state.device)
        rows = has_outcome if 0 < known.size < steps.size else slice(None)
        self._measure(th.cat([state, next_state]), difference[rows])
        self._find_counts(np.concatenate([steps.obs, steps.next_obs]))
        self.is_fitted.fill_(1.0)
        if gradient_steps == 0:
            return {}
        metrics: dict[str, float] = {}
        if known.size:
            weights = th.as_tensor(probability, device=state.device)[rows]
            metrics = self._fit_dynamics(known, state[rows], action[rows], difference[rows], weights, effort)
        if known.size < steps.size:
            # Drawn as planning draws them, or the heads could tell an ending by its lack of noise.
            steps = self.completed(steps, draws=True)
            state, action, next_state, difference = self._tensors(steps)
        inputs = th.cat([next_state, state, action, self._as_change(difference)], dim=1)
        self.heads.has_random_states = self.dynamics.has_random_columns
        return metrics | self.task.fit(inputs, steps, *effort)

    def _tensors(self, steps: Transitions) -> tuple[th.Tensor, th.Tensor, th.Tensor, th.Tensor]:
        """The state, the action, the next state, and the difference in the columns that the dynamics predict."""
        state, next_state = self.scaler(steps.obs), self.scaler(steps.next_obs)
        difference = self.scaler.difference((steps.next_obs - steps.obs) * self.codec.obs.is_dynamic)
        return state, th.as_tensor(steps.action, device=state.device), next_state, difference

    def _fit_dynamics(
        self,
        steps: Transitions,
        state: th.Tensor,
        action: th.Tensor,
        difference: th.Tensor,
        weights: th.Tensor,
        effort: Effort,
    ) -> dict[str, float]:
        # A loss over several steps would not move the history along.
        continues = th.as_tensor(steps.continues, device=state.device) & (not self.codec.obs.history.length)
        scale = self.change_scale * self.is_regressed
        groups, change = th.as_tensor(stretch_marks(steps), device=state.device), self._as_change(difference)
        statistics, unit = self.scaler.statistics(), self._as_change(self.scaler.difference(self.is_whole))
        data = FitData(state * self.is_physical, action, change, scale, continues, weights, groups, statistics)
        data = data._replace(unit=unit, lowest=self.space_bounds[0])
        metrics = self.dynamics.fit(data, *effort) if self.is_regressed.any() else {}
        if self.categories:
            self.categories.fit(th.cat([data.state, action], dim=1), steps.next_obs, weights, *effort)
        return metrics

    @th.no_grad()
    def completed(self, steps: Transitions, *, draws: bool = False) -> Transitions:
        """With the model's prediction for each outcome that was not recorded. Before the first fit, as they are."""
        if not (steps.lacks_outcome.any() and self.is_fitted):
            return steps
        codec, obs = self.codec.obs, steps.obs[~steps.has_outcome]
        # Steps that were read with another length of history count as having none.
        own = obs if obs.shape[1] == codec.size else codec.widened(th.as_tensor(obs)).numpy()
        state = self.scaler(own)
        action = th.as_tensor(steps.action[~steps.has_outcome], device=state.device)
        next_state = self.advance(state, action)[0] if draws else self.mean_next_state(state, action)
        n_shared = codec.size if own is obs else codec.n_read
        obs[:, :n_shared] = self.moved(own, state, next_state)[:, :n_shared]
        return steps.with_stand_ins(obs)._replace(lacks_outcome=np.False_)

    def advance(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        action = self.limited(state, action)
        change, doubt = self.dynamics.sample(state * self.is_physical, action)
        next_state, escape = self._apply_change(state, action, change, draws=True)
        drift = th.linalg.vector_norm(doubt * (self.change_scale * self.is_regressed), dim=1)
        return next_state, drift + escape.masked_fill(escape > 0, th.inf)

    def draw(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return self.draw_unlimited(state, self.limited(state, action))

    def draw_unlimited(self, state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        change = self.dynamics.draw(state * self.is_physical, action)
        next_state, escape = self._apply_change(state, action, change, draws=True)
        return next_state, escape.masked_fill(escape > 0, th.inf)

    def doubt(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        """The model's uncertainty about each column, in units of ``change_scale``."""
        return self.dynamics.sample(state * self.is_physical, action)[1] * self.is_regressed

    def limited(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        """What becomes of a planned action under ``max_action_change``."""
        if self.codec.obs.layout.max_change is None:
            return action
        # Most noisy actions exceed the limit, and would have no slope.
        return with_slope_of(action, self.codec.limited(self.scaler.unscale(state), action))

    def mean_next_state(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        return self._apply_change(state, action, self.dynamics(state * self.is_physical, action), draws=False)[0]

    def biased_next_state(self, state: th.Tensor, action: th.Tensor, bias: th.Tensor) -> th.Tensor:
        """:meth:`mean_next_state`, with a correction in the units of states, and not held near the states seen."""
        change = self.dynamics(state * self.is_physical, action) + self._as_change(bias)
        return self._apply_change(state, action, change, draws=False, is_held=False)[0]

    def hide_from_dynamics(self, columns: list[int]) -> None:
        """Treat just these of the env's columns as they do a goal: they neither see them nor move them."""
        is_physical, is_regressed = _is_physical(self.codec), self._regressable()
        is_physical[self.codec.obs.copies(columns)], is_regressed[columns] = 0.0, 0.0
        self.is_physical, self.is_regressed = is_physical.to(self.is_physical), is_regressed.to(self.is_regressed)

    def _regressable(self) -> th.Tensor:
        is_regressed = th.as_tensor(self.codec.obs.is_dynamic).float()
        if self.categories:
            is_regressed[self.categories.columns] = 0.0
        return is_regressed

    def with_derived(self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor) -> th.Tensor:
        """``next_state``, with the gap and the history that follow from its other columns."""
        obs, scaler = self.codec.obs, self.scaler
        if obs.size == obs.n_read:
            return next_state
        return scaler(obs.history.pushed(scaler.unscale(state), action, obs.with_gap(scaler.unscale(next_state))))

    def moved(self, obs: np.ndarray, state: th.Tensor, next_state: th.Tensor) -> np.ndarray:
        """``obs`` after a step. Adding the difference keeps what the scaler cannot represent, such as a new goal."""
        difference = self.scaler.unscale_difference(next_state - state)
        return self.scaler.exact(th.as_tensor(obs, device=state.device) + difference, next_state)

    @th.no_grad()
    def predict(self, obs: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The mean next observation, the reward and the termination, for flat observations and action vectors."""
        state = self.scaler(obs)
        actions = th.as_tensor(action, device=state.device)
        next_state = th.cat(list(map(self.mean_next_state, state.split(_CHUNK_ROWS), actions.split(_CHUNK_ROWS))))
        next_obs = self.moved(obs, state, next_state)
        reward, terminated = self.outcome(state, actions, next_state, (obs, next_obs))
        return next_obs, reward.cpu().numpy(), terminated.cpu().numpy()

    def outcome(
        self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor, ends: tuple[np.ndarray, ...] | None = None
    ) -> tuple[th.Tensor, th.Tensor]:
        """
        The reward and the termination of a step.

        :param ends: The flat observations before and after it, where they are known exactly. The outcome is then
            the likeliest one.
        """
        return self._outcome(state, action, next_state, "drawn" if ends is None else "likeliest", ends)

    @th.no_grad()
    def outcome_of_rows(
        self, obs: np.ndarray, action: np.ndarray | th.Tensor, next_obs: np.ndarray, mode: Mode = "likeliest"
    ) -> tuple[th.Tensor, th.Tensor]:
        """:meth:`outcome` of steps that are given as flat observations."""
        state = self.scaler(obs)
        return self._outcome(state, th.as_tensor(action).to(state), self.scaler(next_obs), mode, (obs, next_obs))

    def expected_outcome(
        self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor
    ) -> tuple[th.Tensor, th.Tensor]:
        reward, terminated = self._outcome(state, action, next_state, "expected")
        return reward, terminated.float()

    def _outcome(
        self,
        state: th.Tensor,
        action: th.Tensor,
        next_state: th.Tensor,
        mode: Mode,
        ends: tuple[np.ndarray, ...] | None = None,
    ) -> tuple[th.Tensor, th.Tensor]:
        action = self.limited(state, action) if mode in PLANNING_MODES else action
        return self.task.outcome(
            action,
            ends=lambda: ends or (self.scaler.restore(state), self.scaler.restore(next_state)),
            inputs=lambda: th.cat([next_state, state, action, self._as_change(next_state - state)], dim=1),
            mode=mode,
        )

    def task_rewards(self, steps: Transitions) -> np.ndarray:
        """What the current task pays for real steps."""
        return self.task.rewards(self.completed(steps) if self.task.has_own_reward else steps)

    def errors(self, steps: Transitions) -> dict[str, float]:
        """How well real steps are predicted. A dynamics error of 1 is no better than predicting no change."""
        next_obs, reward, terminated = self.predict(steps.obs, steps.action)
        error, change = (
            self._as_change(self.scaler.difference(steps.next_obs - other)).norm(dim=1).mean().item()
            for other in (next_obs, steps.obs)
        )
        return {
            "dynamics_error": error / change if change > 0 else error,
            "reward_error": float(np.abs(reward - steps.reward).mean()),
            "termination_error": float((terminated != steps.terminated).mean()),
        }

    def _as_change(self, difference: th.Tensor) -> th.Tensor:
        return difference * th.where(self.change_scale > 0, 1 / self.change_scale, 0.0)

    def _apply_change(
        self, state: th.Tensor, action: th.Tensor, change: th.Tensor, *, draws: bool, is_held: bool = True
    ) -> tuple[th.Tensor, th.Tensor]:
        """The next state within the bounds, and by how much it would have left the trusted ones."""
        scale = self.change_scale * self.is_regressed
        possible = th.addcmul(state, change, scale).clamp(self.space_bounds[0], self.space_bounds[1])
        next_state = possible.nan_to_num().clamp(*(self.trusted_bounds if is_held else self.space_bounds))
        escape = th.linalg.vector_norm((next_state - possible).detach(), dim=1)
        next_state = th.where(scale > 0, next_state, state)
        if draws and self.is_whole.any():
            rounded = self.scaler(self.scaler.unscale(next_state.detach()).round())
            next_state = with_slope_of(next_state, th.where(self.is_whole > 0, rounded, next_state.detach()))
        if self.codec.obs.has_discrete:
            rows = self.scaler.unscale(next_state)
            if self.categories:
                rows[:, self.categories.columns] = self.categories(th.cat([state * self.is_physical, action], 1), draws)
            snapped = self.scaler(self.codec.obs.snap(rows.detach().cpu().numpy()))
            next_state = with_slope_of(self.scaler(rows), snapped)
        return self.with_derived(state, action, next_state), escape

    def _measure(self, states: th.Tensor, difference: th.Tensor) -> None:
        self.change_scale.copy_(difference.square().mean(dim=0).sqrt())
        lowest, highest = states.aminmax(dim=0)
        low, high = self.scaler(np.stack([self.codec.obs.low, self.codec.obs.high]).clip(-1e300, 1e300))
        # SB3 ignores declared bounds, so they are often wrong. Those of a Box that the env has left say nothing.
        is_outside = (lowest < low - _BOUND_ROUNDING) | (highest > high + _BOUND_ROUNDING)
        for field in self.codec.obs.fields.values():
            if is_outside[field.columns].any():
                low[field.columns], high[field.columns] = -STATE_LIMIT, STATE_LIMIT
        self.space_bounds.copy_(th.stack([low.minimum(lowest), high.maximum(highest)]))
        room = _STATE_ROOM * (highest - lowest)
        self.trusted_bounds.copy_(th.stack([lowest - room, highest + room]))
        self.trusted_bounds[:, self.codec.obs.n_read :] = self.space_bounds[:, self.codec.obs.n_read :]

    def _find_counts(self, obs: np.ndarray) -> None:
        is_whole = th.as_tensor((obs == obs.round()).all(axis=0) & self.dynamics.is_stochastic).to(self.is_whole)
        self.is_whole.copy_(is_whole * self.is_regressed * (self.change_scale > 0))
        # A count stops at the last whole number within its bounds; and at 0, if it has been there and never below.
        low, high = self.scaler.restore(self.space_bounds)
        low = np.where(obs.min(axis=0) == 0, 0, np.ceil(low - _COUNT_ROUNDING))
        bounds = self.scaler(np.stack([low, np.floor(high + _COUNT_ROUNDING)]))
        self.space_bounds.copy_(th.where(self.is_whole > 0, bounds, self.space_bounds))


def _is_physical(codec: Codec) -> th.Tensor:
    is_physical = th.as_tensor(~codec.obs.is_goal).float()
    is_physical[codec.obs.gap] = 0.0
    return is_physical
