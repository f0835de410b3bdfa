"""
Planning on a route map, for envs that take hundreds of steps to cross.

There a network does not learn walls from rare collisions, and a discounted reward is too faint for a critic to carry
far. So imagined steps are kept where real ones have been, and are paid for their progress along the roads.

The task policy's steps stop at the edge of the map, and slide along it. Its destination is the largest sparse reward,
or a goal env's goal. Any other reward is planned for as it is, within the walls. The explorer may leave the map at
landmarks with few visits, and its destination is the least visited ones, and outwards from there. TRPO's episodes start
evenly over the landmarks. In a goal env, the task policy's goals are landmarks too, mostly near ones.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_pcmlp.cover.bonus import BonusSimulator
from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.extensions.routes.map import RouteMap
from sb3_pcmlp.imagination.episodes import Problem
from sb3_pcmlp.interfaces import Simulator
from sb3_pcmlp.world_model.model import WorldModel
from sb3_pcmlp.world_model.shaping import ShapedSimulator

# A reward is sparse if this share of the steps get the same.
_SPARSE_SHARE = 0.75
# In a goal env, the quantile of the rewards that stands for not being there.
_USUAL_WITH_GOALS = 0.1
# A reward belongs to a place if this share of its steps keep it in other contexts.
_PAID_SHARE = 0.75
# The pay for a step of progress at full speed, as a share of the reward range.
_PROGRESS_PAY = 0.3
# With fewer real steps than this near a landmark, the explorer may leave the map there.
_KNOWN_VISITS = 40
# The explorer heads for this share of the landmarks: those with the fewest visits within about this length of road.
_FRONTIER_SHARE = 0.2
_FRONTIER_RADIUS = 12.0
# Keeps one long stay from making a whole region look known.
_MAX_VISITS = 60
# Imagined goals are drawn mostly within about this length of road.
_NEAR_GOAL = 20.0


class Destination(NamedTuple):
    #: From states to the length of the road from each landmark: one row, or one for each state.
    lengths: Callable[[th.Tensor], th.Tensor]
    #: By how much the reward there exceeds the usual one.
    reward_range: float
    #: Whether the way goes on from there, off the map.
    leads_on: bool = False
    #: Whether it is each state's ``desired_goal``.
    is_goal: bool = False
    #: Whether some step on the map costs more than usual, or ends an episode short of the destination.
    has_hazards: bool = False


class RoutedSimulator(ShapedSimulator):
    """
    Confines steps to the map, and pays for progress towards the destination.

    :param is_open: The landmarks at which the map may be left
    """

    def __init__(
        self, simulator: Simulator, routes: RouteMap, is_open: th.Tensor, destination: Destination | None
    ) -> None:
        super().__init__(simulator)
        self.routes, self.is_open, self.destination = routes, is_open, destination

    def moved(self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor) -> th.Tensor:
        return self.simulator.with_derived(state, action, self.routes.confine(state, next_state, self.is_open))

    def shaped(
        self, state: th.Tensor, action: th.Tensor, next_state: th.Tensor, reward: th.Tensor, terminated: th.Tensor
    ) -> th.Tensor:
        if self.destination is None:
            return reward
        lengths, leads_on = self.destination.lengths(state), self.destination.leads_on
        before, after = (self.routes.road_ahead(end, lengths, leads_on=leads_on) for end in (state, next_state))
        # Where no road leads to the destination, both are infinite.
        progress = (before - after).nan_to_num(0.0, 0.0, 0.0)
        return reward + _PROGRESS_PAY * self.destination.reward_range * progress


class Router:
    """Puts an agent's simulators on the map of its cover's steps. There is nothing in it to save."""

    _last: tuple[th.Tensor, RouteMap | None] | None = None

    def __init__(self, world_model: WorldModel, exploring: BonusSimulator, cover: Cover) -> None:
        self.world_model, self.exploring, self.cover = world_model, exploring, cover

    def simulator(self, *, explores: bool) -> RoutedSimulator | None:
        """The task's, or the explorer's, as things stand; None if the steps make no map."""
        if (routes := self.routes()) is None:
            return None
        steps, weights = self.cover.reservoir.view()
        state = self.cover.scaler(steps.obs)
        if not explores:
            is_open = th.zeros(len(routes.states), dtype=th.bool, device=state.device)
            return RoutedSimulator(
                self.world_model, routes, is_open, _task_destination(routes, self.world_model, steps)
            )
        nearest = routes.locate(state)
        visits = state.new_zeros(len(routes.states)).index_add_(0, nearest, th.as_tensor(weights).to(state))
        crowding = (-routes.distances / _FRONTIER_RADIUS).exp() @ visits.clamp(max=_MAX_VISITS)
        lengths = routes.distances[:, crowding <= crowding.quantile(_FRONTIER_SHARE)].amin(dim=1)
        bonuses = _landmark_means(routes, nearest, self.exploring.bonus(state, th.as_tensor(steps.action).to(state)))
        frontier = Destination(lambda _: lengths, max(float(bonuses.max()), 0.0), leads_on=True)
        return RoutedSimulator(self.exploring, routes, visits < _KNOWN_VISITS, frontier)

    def routes(self) -> RouteMap | None:
        """The map that both simulators share, if the steps make one."""
        steps = self.cover.reservoir.view()[0]
        if not (steps.size and self.world_model.is_fitted):
            return None
        state, next_state = self.cover.scaler(steps.obs), self.cover.scaler(steps.next_obs)
        if self._last is None or not th.equal(self._last[0], state):
            is_dynamic = th.as_tensor(self.world_model.codec.obs.is_dynamic, device=state.device)
            self._last = state, RouteMap.of(state, th.where(is_dynamic, next_state, state))
        return self._last[1]

    def problem(self, plain: Problem) -> Problem:
        """``plain`` on the map. Its starts are spread evenly over it, since most real steps are in a few corners."""
        simulator = self.simulator(explores=plain.explores)
        assert simulator is not None
        routes, scaler, codec = simulator.routes, self.cover.scaler, self.world_model.codec.obs
        obs = self.cover.reservoir.view()[0].obs
        nearest = routes.locate(scaler(obs))
        rows = th.multinomial(1 / th.bincount(nearest)[nearest], len(plain.starts), replacement=True)
        starts = obs[rows.cpu().numpy()]
        if simulator.destination and simulator.destination.is_goal:
            # The env's one goal an episode is too few to generalise from, and all far goals begin alike.
            places = th.multinomial((routes.distances[nearest[rows]] + _NEAR_GOAL) ** -2, 1)[:, 0]
            goals = scaler.restore(routes.states[places])[:, codec.fields["achieved_goal"].columns]
        else:
            goals = scaler.restore(plain.starts)[:, codec.is_goal]
        return plain._replace(simulator=simulator, starts=scaler(codec.with_goals(starts, goals)))


def _task_destination(routes: RouteMap, world_model: WorldModel, steps: Transitions) -> Destination | None:
    """Where a sparse reward is paid: in a fixed place, or at a goal env's goal. None for any other reward."""
    rewards = world_model.task_rewards(steps)
    # An agent that has learned to reach its goals spends most steps at one.
    has_goal = world_model.codec.obs.has_goal
    usual = float(np.quantile(rewards, _USUAL_WITH_GOALS if has_goal else 0.5))
    gains = np.nan_to_num(rewards - usual, posinf=0, neginf=0)
    reward_range = float(gains.max())
    if ((rewards == usual) | (has_goal & (gains == reward_range))).mean() < _SPARSE_SHARE or reward_range <= 0:
        return None
    is_paid = gains >= reward_range / 2
    has_hazards = _has_hazards(world_model, steps.kept(~is_paid), usual)
    if _is_paid_in_any_context(world_model, steps, np.flatnonzero(is_paid), usual + reward_range / 2):
        next_state = world_model.scaler(steps.next_obs)
        means = _landmark_means(routes, routes.locate(next_state), th.as_tensor(gains.clip(min=0)).to(next_state))
        lengths = routes.distances[:, means >= means.max() / 2].amin(dim=1)
        return Destination(lambda _: lengths, reward_range, has_hazards=has_hazards)
    codec, scaler = world_model.codec.obs, world_model.scaler
    if not has_goal:
        return None
    achieved, desired = codec.fields["achieved_goal"], codec.fields["desired_goal"]
    if achieved.shape != desired.shape or not routes.is_place[achieved.columns].all():
        return None
    goals = scaler.unscale(routes.states)[:, achieved.columns]

    def lengths_to_goal(state: th.Tensor) -> th.Tensor:
        gaps = th.cdist(scaler.unscale(state)[:, desired.columns], goals)
        return routes.distances[gaps.min(dim=1).indices]

    return Destination(lengths_to_goal, reward_range, is_goal=True, has_hazards=has_hazards)


def _has_hazards(world_model: WorldModel, steps: Transitions, usual_reward: float) -> bool:
    """Whether any of these steps terminates, or is paid less than usual once the limits' costs are counted."""
    steps = world_model.completed(steps)
    _, terminated = world_model.outcome_of_rows(steps.obs, steps.action, steps.next_obs)
    return bool(terminated.any() or (world_model.task.net_rewards(steps) < usual_reward).any())


def _is_paid_in_any_context(world_model: WorldModel, steps: Transitions, rows: np.ndarray, least: float) -> bool:
    """Whether the given steps would still earn ``least`` with other episodes' values in the columns that never move."""
    is_context = (steps.obs == steps.next_obs).all(axis=0) | world_model.codec.obs.is_goal
    if not np.ptp(steps.obs[:, is_context], axis=0).any():
        return True
    others = steps.obs[np.linspace(0, steps.size - 1, len(rows) + 2, dtype=int)[1:-1]]
    obs, next_obs = (np.where(is_context, others, end[rows]) for end in (steps.obs, steps.next_obs))
    rewards, _ = world_model.outcome_of_rows(obs, steps.action[rows], next_obs)
    return bool((rewards >= least).float().mean() > _PAID_SHARE)


def _landmark_means(routes: RouteMap, nearest: th.Tensor, values: th.Tensor) -> th.Tensor:
    return values.new_zeros(len(routes.states)).scatter_reduce(0, nearest, values, "mean", include_self=False)
