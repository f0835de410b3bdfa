"""Improving a policy's action by MPPI over offsets to its own actions. It stays in tensors, so it can be exported."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch as th
from torch import nn

from sb3_pcmlp.extensions.lookahead.observer import Observer
from sb3_pcmlp.imagination.rollout import rollout
from sb3_pcmlp.planners.shooting.mppi import MppiRule
from sb3_pcmlp.planners.shooting.shooter import Samples, colouring, discounted_returns
from sb3_pcmlp.policies import IMPOSSIBLE, action_outputs
from sb3_pcmlp.world_model.model import WorldModel

# Mirrored pairs of perturbations. Their sizes are spread evenly on a log scale, on the actions' scale of [-1, 1], since
# holding a set point takes fine moves and a change of course takes large ones.
_N_PAIRS, _SMALLEST, _LARGEST = 32, 0.01, 0.5
# The largest pairs lie around the policy itself and not around the last plan, so that a stale plan is soon dropped.
_N_FRESH_PAIRS = 8
_CORRELATION = 0.8
# The softmax's temperature is this share of the distance from the best score to that of this rank.
_TEMPERATURE, _RANK = 0.3, 16
# A discrete action changes only where an offset outweighs the 1 of the policy's choice.
_DISCRETE_STD = 1.0

#: From states, action vectors and next states to rewards and the probabilities of termination.
Outcome = Callable[[th.Tensor, th.Tensor, th.Tensor], tuple[th.Tensor, th.Tensor]]


class Carry(NamedTuple):
    """What passes from one step to the next, with a row for each env. All zeros start an episode."""

    #: The filtered flat observation, with its history.
    rows: th.Tensor
    #: The action vector that was taken there.
    action: th.Tensor
    goes_on: th.Tensor
    #: What the model has lately missed in each step, in the env's units.
    bias: th.Tensor
    #: The offsets of the coming steps, flattened.
    plan: th.Tensor

    def packed(self) -> th.Tensor:
        return th.cat([part.to(self.rows) for part in self], dim=1)


class Lookahead(nn.Module):
    """
    :param policy: Its most likely actions are the ones that are offset
    :param critic: From states to their values, in the units of rewards
    """

    perturbations: th.Tensor
    plan_weights: th.Tensor
    max_change: th.Tensor | None

    def __init__(
        self, world_model: WorldModel, observer: Observer, policy: Any, critic: nn.Module, *, horizon: int, gamma: float
    ) -> None:
        super().__init__()
        self.world_model, self.observer, self.policy = world_model, observer, policy
        self.critic = critic
        self.outcome: Outcome = world_model.expected_outcome
        self.codec, self.horizon, self.gamma = world_model.codec, horizon, gamma
        obs, action = self.codec.obs, self.codec.action
        self.sizes = obs.size, action.size, 1, obs.n_read, horizon * action.size
        # The same perturbations serve every step, so equal readings give equal actions, here and in an exported file.
        white = th.randn(_N_PAIRS, horizon, action.size, generator=th.Generator().manual_seed(0))
        stds = th.logspace(math.log10(_SMALLEST), math.log10(_LARGEST), _N_PAIRS)[:, None, None]
        pairs = stds * (colouring(horizon, _CORRELATION).float() @ white)
        pairs = pairs if action.is_continuous else _DISCRETE_STD * white
        is_fresh = th.arange(_N_PAIRS) >= _N_PAIRS - _N_FRESH_PAIRS
        # The first two samples are the policy alone, and the last plan as it stands. A sample's `plan_weights` is -1
        # where it lies around the policy, which takes the last plan out again, and 0 where it lies around that plan.
        self.register_buffer("perturbations", th.cat([th.zeros_like(pairs[:2]), pairs, -pairs]))
        self.register_buffer("plan_weights", -th.cat([th.tensor([True, False]), is_fresh, is_fresh]).float())
        self.register_buffer("max_change", self.codec.max_change)
        self.to(world_model.change_scale.device)

    @property
    def state_size(self) -> int:
        return sum(self.sizes)

    def unpacked(self, state: th.Tensor) -> Carry:
        # ONNX cannot convert `split` to older opsets.
        edges = [sum(self.sizes[:end]) for end in range(len(self.sizes) + 1)]
        return Carry(*(state[:, edges[i] : edges[i + 1]] for i in range(len(self.sizes))))

    def forward(self, rows: th.Tensor, carry: Carry) -> Carry:
        """From flat observations in the env's units to the next carry, which holds the action to take."""
        return self.planned(self.observed(rows, carry))

    def resumed(self, rows: th.Tensor) -> Carry:
        """The carry in the middle of a real episode, from flat observations with their history."""
        carry, history = self.unpacked(rows.new_zeros(len(rows), self.state_size)), self.codec.obs.history
        if history.length:
            last, has_last = history.last_action(rows)
            carry = carry._replace(action=last, goes_on=has_last[:, None].to(rows))
        return carry._replace(rows=rows)

    def resuming(self) -> Callable[[th.Tensor], th.Tensor]:
        """From flat observations to action vectors, for one run through stretches that begin in mid-episode."""
        carry = None

        def act(rows: th.Tensor) -> th.Tensor:
            nonlocal carry
            carry = self.planned(self.resumed(rows)) if carry is None else self(rows, carry)
            return carry.action

        return act

    def planned(self, carry: Carry) -> Carry:
        """The carry with the action for its estimate, and the plan for the steps after."""
        scaler, size = self.world_model.scaler, self.codec.action.size
        state, plan = scaler(carry.rows), carry.plan.float().reshape(-1, self.horizon, size)
        noise = self.perturbations + self.plan_weights[:, None, None] * plan[:, None]
        plan = self._improved(plan, noise, self._scores(state, carry, plan[:, None] + noise))
        action = self._act(state, plan[:, 0], carry.action.float(), carry.goes_on > 0)
        # The last offset is held, since a plant that differs from the policy's needs one for good.
        shifted = th.cat([plan[:, 1:], plan[:, -1:]], dim=1).flatten(1) * float(self.codec.action.is_continuous)
        return carry._replace(action=action, goes_on=th.ones_like(carry.goes_on), plan=shifted)

    def observed(self, rows: th.Tensor, carry: Carry) -> Carry:
        """The carry with the estimate and the bias that follow from these readings."""
        obs, scaler, goes_on = self.codec.obs, self.world_model.scaler, carry.goes_on > 0
        state, action, reading = scaler(carry.rows), carry.action.float(), rows[:, : obs.n_read]
        change = (self.world_model.biased_next_state(state, action, th.zeros_like(state)) - state) * scaler.scale
        predicted = (carry.rows + change)[:, : obs.n_read] + carry.bias
        estimate, bias = self.observer(reading, predicted, carry.bias)
        first = th.where(self.observer.is_plausible(reading), reading, scaler.mean[: obs.n_read])
        rows = th.where(goes_on, obs.history.pushed(carry.rows, action, obs.widened(estimate)), obs.widened(first))
        return carry._replace(rows=rows, bias=th.where(goes_on, bias, th.zeros_like(bias)))

    def own_action(self, state: th.Tensor, offset: th.Tensor | float = 0.0) -> th.Tensor:
        """The policy's most likely action vector, moved by an offset. It never makes a masked choice."""
        action, state = self.codec.action, self.policy.front.scaler.converted(state, self.world_model.scaler)
        outputs = action_outputs(self.policy, state)
        moved = action.to_vector(action.from_vector(outputs)) + offset
        moved = moved if action.is_continuous else th.where(outputs < IMPOSSIBLE / 2, outputs, moved)
        return action.to_vector(action.from_vector(moved))

    def _act(self, state: th.Tensor, offset: th.Tensor, last: th.Tensor, has_last: th.Tensor) -> th.Tensor:
        action = self.own_action(state, offset)
        if self.max_change is None:
            return action
        return th.where(has_last, action.minimum(last + self.max_change).maximum(last - self.max_change), action)

    def _scores(self, state: th.Tensor, carry: Carry, plans: th.Tensor) -> th.Tensor:
        """The return of each of ``(envs, samples)`` plans in the model's mean, with the critic's value at its end."""
        world, n_samples = self.world_model, len(self.perturbations)

        def for_each_sample(values: th.Tensor) -> th.Tensor:
            return values[:, None].expand(-1, n_samples, -1).reshape(-1, values.shape[1])

        offsets = plans.reshape(-1, self.horizon, self.codec.action.size)
        padding = carry.bias.new_zeros(carry.bias.shape[0], self.codec.obs.size - self.codec.obs.n_read)
        bias = for_each_sample(world.scaler.difference(th.cat([carry.bias, padding], dim=1)))
        last, has_last = for_each_sample(carry.action.float()), for_each_sample(carry.goes_on) > 0

        def act(time: int, state: th.Tensor) -> tuple[th.Tensor]:
            nonlocal last, has_last
            last, has_last = self._act(state, offsets[:, time], last, has_last), th.ones_like(has_last)
            return (last,)

        def advance(state: th.Tensor, action: th.Tensor) -> tuple[th.Tensor]:
            return (world.biased_next_state(state, action, bias),)

        path = rollout(advance, act, for_each_sample(state), self.horizon)
        steps = (part.flatten(0, 1) for part in (path.states[:-1], path.actions, path.states[1:]))
        rewards, ends = (part.reshape(self.horizon, -1) for part in self.outcome(*steps))
        value = self.critic(path.states[-1])
        return discounted_returns(rewards, ends, value, self.gamma, carry.rows.dtype).reshape(-1, n_samples)

    def _improved(self, plan: th.Tensor, noise: th.Tensor, scores: th.Tensor) -> th.Tensor:
        # Where no sample does better, or none has a finite score, the policy acts alone.
        scores = th.where(scores.abs() < 1e30, scores, -1e30)
        ranked = scores.topk(_RANK, dim=1).values
        best, is_better = ranked[:, :1], (ranked[:, :1] > scores[:, :1])[..., None]
        if self.codec.action.is_continuous:
            gaps = (scores - best) / (best - ranked[:, -1:]).clamp(min=1e-20)
            plan = MppiRule(_TEMPERATURE, 0.0, False)(plan, plan, Samples(noise, gaps, th.zeros_like(gaps)))[0]
            plan = plan.clamp(-2, 2)
        else:
            # The mean of two good plans need not be either of them.
            is_best = scores.argmax(dim=1, keepdim=True) == th.arange(len(self.perturbations), device=plan.device)
            plan = plan + (is_best[..., None, None] * noise).sum(dim=1)
        return plan * is_better
