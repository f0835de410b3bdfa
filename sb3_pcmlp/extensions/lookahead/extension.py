"""What the agent measures for a lookahead, and the lookahead's share of each action."""

from collections.abc import Callable

import numpy as np
import torch as th

from sb3_pcmlp import legacy
from sb3_pcmlp.agent.extension import Choice, Extension, Fit, Metrics, Parts, Request
from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.data.adapter import Memory
from sb3_pcmlp.data.returns import Source
from sb3_pcmlp.diagnosis.report import Remarks
from sb3_pcmlp.extensions.lookahead.mppi import Carry, Lookahead
from sb3_pcmlp.extensions.lookahead.observer import Observer
from sb3_pcmlp.extensions.lookahead.set_points import find_set_points
from sb3_pcmlp.policies import overridden_method
from sb3_pcmlp.sb3.settings import PcmlpSettings
from sb3_pcmlp.world_model.dynamics import HybridEnsemble

# Between changes of set point, a controller's actions only echo its readings. Networks learn that echo as an effect of
# the actions, and a lookahead then oscillates. This weight decay leaves them the broad curves that large moves show.
_CLOSED_LOOP_DECAY = 5.0


class LookingAhead(Extension):
    """``load`` can turn a lookahead on, so every agent has this."""

    saved = ("borrowed_critic",)
    learned: Observer

    def __init__(self, n_read: int) -> None:
        self.learned = Observer(n_read)
        #: What a loaded agent looks ahead with until its planner has a critic of its own.
        self.borrowed_critic: dict | None = None

    @classmethod
    def for_agent(cls, settings: PcmlpSettings, codec: Codec, policy_class: type) -> Extension:
        if settings.lookahead and (name := overridden_method(policy_class)):
            raise ValueError(
                f"The policy class overrides `{name}`, which `lookahead` would ignore. Remove one of them."
            )
        return cls(codec.obs.n_read)

    def attach(self, parts: Parts) -> None:
        super().attach(parts)
        self.acts_in_predict, self.is_idle = bool(parts.settings.lookahead), not parts.settings.lookahead
        if self.is_idle:
            # The next fit will leave it behind.
            self.learned.is_calibrated.zero_()
        elif parts.planner.task_values() is None:
            raise ValueError(
                f"`lookahead` improves the actions of a policy network, and {type(parts.planner).__name__} has none. "
                "Remove `lookahead`, or use the default `planner`."
            )
        parts.world_model.hide_from_dynamics(self.learned.set_points)
        parts.planner.policy.front.has_memory = self.acts_in_predict
        #: Building takes longer than acting.
        self._built: Lookahead | None = None

    def controller(self) -> Lookahead | None:
        """None if there is no ``lookahead``, or as yet no model or no task to look ahead with."""
        parts, settings, learner = self.parts, self.parts.settings, self.parts.planner.learner
        if self.is_idle or not (learner and parts.schedule.has_task(settings) and parts.world_model.is_fitted):
            return None
        if not self.learned.is_calibrated:
            self._calibrate()
        if self.borrowed_critic and not learner.is_untrained:
            self.borrowed_critic = self._built = None
        if self._built is None:
            critic = learner.task_values()
            self._built = Lookahead(
                parts.world_model,
                self.learned,
                learner.policy,
                critic,
                horizon=settings.lookahead,
                gamma=settings.gamma,
            )
            if self.borrowed_critic:
                self._built.critic = legacy.QCritic(self._built.own_action, **self.borrowed_critic).to(
                    learner.policy.device
                )
        return self._built

    def learn(self, fit: Fit, proceed: Callable[[Fit], Metrics]) -> Metrics:
        """Set points are found before the fit, and the observer is calibrated after it."""
        world_model, steps = self.parts.world_model, self.parts.experience.reservoir.view()[0].with_outcomes()
        if self.parts.settings.hide_noise and fit.gradient_steps and steps.size:
            self.learned.set_points = find_set_points(steps, world_model.codec.obs)
            world_model.hide_from_dynamics(self.learned.set_points)
        dynamics = world_model.dynamics
        if self.learned.set_points and isinstance(dynamics, HybridEnsemble) and dynamics.weight_decay is None:
            dynamics.weight_decay = _CLOSED_LOOP_DECAY
            metrics = proceed(fit)
            dynamics.weight_decay = None
        else:
            metrics = proceed(fit)
        self._calibrate()
        return metrics

    def _calibrate(self) -> None:
        experience = self.parts.experience
        steps = experience.reservoir.view()[0]
        self.learned.calibrate(self.parts.world_model, steps, experience.glitches.possible_range())

    def act(self, request: Request, proceed: Callable[[Request], Choice]) -> Choice:
        if not (lookahead := self.controller()):
            return proceed(request)
        action, (carry, memory) = lookahead.codec.action, _split_carry(lookahead, request)
        lookahead.policy.set_training_mode(False)
        carry = lookahead(request.rows.to(carry.rows), carry)
        best = action.from_vector(carry.action).cpu()
        if request.is_deterministic:
            choice = Choice(best, lambda _: memory, np.full(len(best), Source.TASK), None)
        else:
            choice = proceed(request._replace(memory=memory))
            if choice.best is None:
                return choice
            choice = choice._replace(actions=action.from_vector(_with_noise(lookahead, carry, request, choice)).cpu())

        def remember(taken: th.Tensor) -> Memory:
            return *(choice.remember(taken) or ()), carry._replace(action=taken).packed().cpu().numpy()

        return choice._replace(remember=remember, best=lambda: best)

    def report(self, remarks: Remarks, proceed: Callable[[Remarks], Remarks]) -> Remarks:
        if hidden := [self.parts.experience.labels.obs[column] for column in self.learned.set_points]:
            names = ", ".join(hidden)
            remarks.notes.append(f"Treated as set points, which affect the env only through the actions: {names}.")
        lookahead = self.controller()
        return proceed(remarks._replace(controller=lookahead.resuming) if lookahead else remarks)


def _split_carry(lookahead: Lookahead, request: Request) -> tuple[Carry, Memory]:
    """The carry that is last in the memory, and the rest of that. One of another agent's shape starts anew."""
    memory, n_rows = request.memory, len(request.rows)
    packed = lookahead.observer.gain.new_zeros(n_rows, lookahead.state_size)
    if memory and np.shape(memory[-1])[1:] == packed.shape[1:]:
        goes_on = ~np.asarray(request.episode_start, dtype=bool).reshape(-1, 1)
        if goes_on.any() and len(memory[-1]) != n_rows:
            raise ValueError("`state` is not what the last call returned for these envs. Pass that, or None.")
        if goes_on.any():
            packed = th.as_tensor(memory[-1] * goes_on).to(packed)
        memory = memory[:-1] or None
    return lookahead.unpacked(packed), memory


def _with_noise(lookahead: Lookahead, carry: Carry, request: Request, drawn: Choice) -> th.Tensor:
    """
    The lookahead's action vectors, moved as far as the ``drawn`` actions are from those of the task's policy.

    A discrete draw stands wherever the lookahead agrees with the policy.
    """
    action, own = lookahead.codec.action, lookahead.own_action(lookahead.world_model.scaler(request.rows))
    vectors = action.to_vector(drawn.actions).to(carry.action)
    if action.is_continuous:
        vectors, own = (lookahead.codec.limited(request.rows, each) for each in (vectors, own))
        return action.to_vector(carry.action + vectors - own)
    return th.where((carry.action == own).all(dim=1, keepdim=True), vectors, carry.action)
