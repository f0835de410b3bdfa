"""Acting with ``lookahead``: what the agent measures for it, and its share of ``predict`` and ``explore``."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_pcmlp.agent.task_setup import TaskSetup
from sb3_pcmlp.core.snapshots import Stateful
from sb3_pcmlp.data.adapter import Memory
from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.planners.base import Planner
from sb3_pcmlp.planners.shooting.lookahead import Carry, Lookahead
from sb3_pcmlp.planners.trpo.fast import state_values
from sb3_pcmlp.sb3.former_critic import QCritic
from sb3_pcmlp.sb3.settings import PcmlpSettings
from sb3_pcmlp.world_model.dynamics import HybridEnsemble
from sb3_pcmlp.world_model.model import WorldModel
from sb3_pcmlp.world_model.observer import Calibration, Observer, calibrate
from sb3_pcmlp.world_model.set_points import find_set_points

# Between changes of set point, a controller's actions only echo its readings. Networks learn that echo as an effect of
# the actions, and a lookahead then oscillates. This weight decay leaves them the broad curves that large moves show.
_CLOSED_LOOP_DECAY = 5.0


class LookaheadControl(Stateful):
    """Without ``lookahead`` it does nothing, and measures nothing."""

    saved = "set_points", "calibration_fields", "former_critic", "former_activation"

    def __init__(
        self, world_model: WorldModel, planner: Planner, experience: Experience, task_setup: TaskSetup
    ) -> None:
        self._world_model, self._planner, self._experience = world_model, planner, experience
        self._codec, self._task_setup = world_model.codec, task_setup
        #: The columns that are hidden from the dynamics.
        self.set_points: list[int] = []
        #: Those of the observer's :class:`Calibration`, if the last fit was made for a lookahead.
        self.calibration_fields: tuple | None = None
        #: The weights and the activation of an earlier release's critic, until the planner has one of its own.
        self.former_critic: dict[str, np.ndarray] = {}
        self.former_activation: str | None = None
        #: What :meth:`build` made, by its arguments. Building takes longer than acting.
        self._built: dict[tuple, Lookahead] = {}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        super().restore(snapshot)
        self._world_model.hide_from_dynamics(self.set_points)
        self._built = {}

    @contextmanager
    def fitting(self, settings: PcmlpSettings) -> Iterator[None]:
        """Wraps a fit of the world model: set points are found before it, and the observer is calibrated after it."""
        if not getattr(self._planner, "is_untrained", False):
            self.former_critic = {}
        if settings.lookahead and self._world_model.dynamics.is_stochastic:
            steps = self._experience.reservoir.view()[0].with_outcomes()
            self.restore({"set_points": find_set_points(steps, self._codec.obs) if steps.size else []})
        dynamics = self._world_model.dynamics
        if self.set_points and isinstance(dynamics, HybridEnsemble) and dynamics.weight_decay is None:
            dynamics.weight_decay = _CLOSED_LOOP_DECAY
            try:
                yield
            finally:
                dynamics.weight_decay = None
        else:
            yield
        self.restore({"calibration_fields": tuple(self._calibrate()) if settings.lookahead else None})

    def _calibrate(self) -> Calibration:
        experience = self._experience
        return calibrate(self._world_model, experience.reservoir.view()[0], experience.glitches.plausible_range())

    def build(self, settings: PcmlpSettings) -> Lookahead | None:
        """None if there is no ``lookahead``, or as yet no model or no task to look ahead with."""
        has_task = self._task_setup.is_planned or not settings.reward_free
        if not (settings.lookahead and has_task and self._world_model.is_fitted):
            return None
        planner: Any = self._planner
        has_former = bool(self.former_critic) and planner.is_untrained
        if (key := (settings.lookahead, settings.gamma, has_former)) not in self._built:
            fields = self.calibration_fields
            self._built[key] = Lookahead(
                self._world_model,
                Observer(Calibration(*fields) if fields else self._calibrate()),
                planner.policy,
                QCritic(self.former_critic, self.former_activation) if has_former else _StateValue(planner),
                self._world_model.expected_outcome,
                horizon=settings.lookahead,
                gamma=settings.gamma,
            )
        return self._built[key]


class _StateValue(nn.Module):
    """The planner's critic, or else the newest policy's own value network, for the task."""

    def __init__(self, planner: Any) -> None:
        super().__init__()
        self.critic = getattr(planner, "critic", None)
        self.policy = None if self.critic else planner.newest

    def forward(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        if self.policy:
            return state_values(self.policy, self.policy.front.codec, state)
        assert self.critic is not None
        return self.critic(th.cat([state, th.zeros_like(state[:, :1])], dim=1))


def split_carry(
    lookahead: Lookahead, rows: th.Tensor, memory: Memory, episode_start: np.ndarray | None
) -> tuple[Carry, Memory]:
    """The carry that is last in ``memory``, and the rest of that. One of another agent's shape starts anew."""
    packed = lookahead.observer.gain.new_zeros(len(rows), lookahead.state_size)
    if memory and np.shape(memory[-1])[1:] == packed.shape[1:]:
        goes_on = ~np.asarray(False if episode_start is None else episode_start, dtype=bool).reshape(-1, 1)
        if goes_on.any() and len(memory[-1]) != len(rows):
            raise ValueError("`state` is not what the last call returned for these envs. Pass that, or None.")
        if goes_on.any():
            packed = th.as_tensor(memory[-1] * goes_on).to(packed)
        memory = memory[:-1] or None
    return lookahead.unpacked(packed), memory


@th.no_grad()
def with_noise(lookahead: Lookahead, carry: Carry, rows: th.Tensor, drawn: th.Tensor) -> th.Tensor:
    """
    The lookahead's action vectors, moved as far as these ``drawn`` actions are from those of the task's policy.

    A discrete draw stands wherever the lookahead agrees with the policy.
    """
    action = lookahead.codec.action
    own, drawn = lookahead.own_action(lookahead.world_model.scaler(rows)), action.to_vector(drawn).to(carry.action)
    if action.is_continuous:
        return action.to_vector(carry.action + drawn - own)
    return th.where((carry.action == own).all(dim=1, keepdim=True), drawn, carry.action)


@th.no_grad()
def predict_ahead(
    lookahead: Lookahead, observation: Any, state: Memory, episode_start: np.ndarray | None, deterministic: bool
) -> tuple[np.ndarray, Memory]:
    policy, front = lookahead.policy, lookahead.policy.front
    codec, inputs = front.codec, front.recall(observation, state, episode_start)
    if not codec.obs.history.length:
        front.warn_if_dropped(state, episode_start, "filters its readings over time for `lookahead`")
    policy.set_training_mode(False)
    carry = lookahead(inputs.rows, split_carry(lookahead, inputs.rows, inputs.memory, episode_start)[0])
    vectors = carry.action
    if not deterministic:
        drawn = policy._predict(codec.obs.for_policy(front.scaler(carry.rows)), deterministic=False)
        vectors = with_noise(lookahead, carry, carry.rows, drawn)
    carry = carry._replace(action=codec.limited(inputs.rows, vectors))
    actions = codec.action.from_vector(carry.action).cpu().numpy()
    return front.finish(inputs, actions if inputs.batched else actions[0], (carry.packed().cpu().numpy(),))
