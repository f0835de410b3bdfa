"""A network that stands in for the user's NumPy functions in an exported lookahead."""

import copy
import warnings
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_pcmlp.core.nets import minimize
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.extensions.lookahead.mppi import Lookahead

_WIDTH, _GRADIENT_STEPS, _BATCH_SIZE, _LEARNING_RATE = 96, 3000, 256, 5e-3
# The real steps from which plans are imagined, for fitting and for measuring the result.
_FITTED_STEPS, _MEASURED_STEPS, _MOST_VALUES = 1024, 256, 2**24
# No direction of the inputs is magnified by more than one over the root of this.
_LEAST_VARIANCE = 1e-3


class LearnedOutcome(nn.Module):
    """
    Gives the reward less planning's costs, and the probability of termination.

    The agent's own reward network has seen only real steps. This one is fitted on the steps that the lookahead tries.
    """

    centre: th.Tensor
    whitening: th.Tensor

    def __init__(self, lookahead: Lookahead, state: th.Tensor, action: th.Tensor, next_state: th.Tensor) -> None:
        super().__init__()
        world = lookahead.world_model
        limits: Any = world.task.limits
        self._n_read, self._limits = world.codec.obs.n_read, limits and limits._replace(constraint_fn=None)
        self._codec, self.scaler = world.codec, copy.deepcopy(world.scaler).cpu()
        self._ending_cost = world.task.ending_cost
        obs, next_obs = world.scaler.restore(state), world.scaler.restore(next_state)
        reward, terminated = (part.cpu() for part in world.outcome(state, action, next_state, (obs, next_obs)))
        is_forbidden = th.zeros_like(terminated)
        if limits:
            is_forbidden = th.as_tensor(limits.is_forbidden(world.codec, obs, action, next_obs))
        is_known = reward.isfinite()
        inputs = self._inputs(state, action, next_state).cpu()[is_known]
        # A reward often depends on a small difference, such as that of a reading from its set point.
        variances, directions = th.linalg.eigh(inputs.T.cov())
        self.register_buffer("centre", inputs.mean(dim=0))
        self.register_buffer("whitening", directions / (variances.clamp(min=0) + _LEAST_VARIANCE).sqrt())
        self._mean, self._std = reward[is_known].mean().item(), reward[is_known].std().item()
        self._can_end, self._can_violate = bool(terminated.any()), bool(is_forbidden.any())
        hidden = nn.Linear(inputs.shape[1], _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH // 2), nn.ReLU()
        self.net = nn.Sequential(*hidden, nn.Linear(_WIDTH // 2, 3))
        targets = th.stack([(reward - self._mean) / (self._std or 1.0), terminated, is_forbidden], dim=1)
        self._fit((inputs - self.centre) @ self.whitening, targets[is_known])

    def _inputs(self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor) -> th.Tensor:
        return th.cat([state[:, : self._n_read], action, next_state[:, : self._n_read]], dim=1)

    def _fit(self, inputs: th.Tensor, targets: th.Tensor) -> None:
        def loss_on(rows: th.Tensor) -> th.Tensor:
            outputs, wanted = self.net(inputs[rows]), targets[rows]
            miss = outputs[:, 0] - wanted[:, 0]
            flags = nn.functional.binary_cross_entropy_with_logits(outputs[:, 1:], wanted[:, 1:])
            # The absolute error makes it sharp near a set point, and the square keeps rare rewards.
            return (miss.abs() + miss.square()).mean() + flags

        batches = th.randint(len(inputs), (_GRADIENT_STEPS, _BATCH_SIZE))
        minimize(self.net, map(loss_on, batches), _GRADIENT_STEPS, _LEARNING_RATE)

    def forward(self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        outputs = self.net((self._inputs(state, action, next_state) - self.centre) @ self.whitening)
        reward, limits = self._mean + self._std * outputs[:, 0], self._limits
        terminated = (outputs[:, 1] > 0).float() * float(self._can_end)
        if self._ending_cost and self._can_end:
            reward = reward - terminated * self._ending_cost(reward)
        if self._can_violate:
            reward = reward - limits.violation_cost * (outputs[:, 2] > 0)
        if limits and limits.action_change_cost > 0:
            reward = reward - limits.change_costs(self._codec, self.scaler.unscale(state), action).float()
        return reward, terminated


@th.no_grad()
def fit_stand_in(lookahead: Lookahead, steps: Transitions) -> LearnedOutcome | None:
    """None if the task calls no function. Otherwise it warns of how much the actions differ at these real steps."""
    task, codec, device = lookahead.world_model.task, lookahead.codec, lookahead.perturbations.device
    constraint_fn = getattr(task.limits, "constraint_fn", None)
    functions = {"reward": task.reward_fn, "termination": task.termination_fn, "constraint": constraint_fn}
    names = [name for name, function in functions.items() if function is not None]
    if not (names or (task.limits and task.limits.are_set)):
        return None
    tried: list[tuple[th.Tensor, ...]] = []

    def recording(*step: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        tried.append(step)
        return lookahead.outcome(*step)

    def actions(outcome: object, n_steps: int) -> np.ndarray:
        n_steps = min(n_steps, _MOST_VALUES // (len(lookahead.perturbations) * lookahead.horizon * codec.obs.size) + 1)
        rows = th.as_tensor(steps.obs[np.linspace(0, steps.size - 1, n_steps).astype(int)], device=device)
        other = copy.copy(lookahead)
        vars(other)["outcome"] = outcome
        vectors = other.planned(other.resumed(rows)).action
        return codec.action.to_env(codec.action.from_vector(vectors).cpu().numpy()).astype(np.float64)

    actions(recording, _FITTED_STEPS)
    learned = LearnedOutcome(lookahead, *tried[0])
    own, exported = (actions(outcome, _MEASURED_STEPS) for outcome in (lookahead.outcome, learned.to(device)))
    differences = np.abs(own - exported)
    amount = f"in {(differences > 0).mean():.1%} of them"
    if codec.action.is_continuous:
        amount = f"by {differences.mean():.2g} on average and {differences.max():.2g} at most, in the action's units"
    warnings.warn(
        f"An exported lookahead cannot call NumPy, so a network stands in for the {' and '.join(names or ['reward'])}. "
        f"On {len(own)} real observations, its actions differ from those of `predict` {amount}.",
        stacklevel=5,
    )
    return learned.cpu()
