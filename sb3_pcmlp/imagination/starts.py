"""The problems that an iteration plans for, and the real states that their imagined episodes start from."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch as th

from sb3_pcmlp.cover.bonus import BonusSimulator, reward_scale
from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.cover.sampling import favouring_recent
from sb3_pcmlp.data.experience import reservoir_ages
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.imagination.episodes import Problem, TransitionBatch
from sb3_pcmlp.world_model.model import WorldModel

# Enough that the episodes of an update seldom share one.
_N_START_STATES = 8192
# The share of the explorer's start states that favours the least visited places.
_FRONTIER_SHARE = 0.7
# Larger temporaries would cost page faults.
_CHUNK_ROWS = 2048

#: Changes the flat observations that have been drawn to start from.
Vary = Callable[[np.ndarray], np.ndarray]


def task_problem(world_model: WorldModel, cover: Cover, recent_share: float = 0.0, vary: Vary | None = None) -> Problem:
    steps, weights = cover.reservoir.view()
    starts = _start_states(cover, weights, recent_share, vary)
    return Problem(world_model, starts, reward_scale(world_model.task_rewards(steps), weights))


def real_steps(world_model: WorldModel, steps: Transitions, probability: np.ndarray) -> TransitionBatch:
    """:param steps: With what the task pays for them"""
    state, next_state = world_model.scaler(steps.obs), world_model.scaler(steps.next_obs)
    action, reward = (th.as_tensor(array).to(state) for array in (steps.action, steps.reward))
    terminated = th.as_tensor(steps.terminated, device=state.device)
    cumulative, reward_range = (
        th.as_tensor(probability).cumsum(0).to(state.device),
        np.ptp(np.quantile(steps.reward, [0.1, 1])),
    )
    return TransitionBatch(state, action, reward, next_state, terminated, cumulative, float(reward_range))


def bonus_scale(simulator: BonusSimulator, world_model: WorldModel, cover: Cover) -> float:
    """The size of reward that the bonus is measured against."""
    steps, weights = cover.reservoir.view()
    return 1.0 if simulator.reward_free else reward_scale(world_model.task_rewards(steps), weights)


def exploration_problem(
    task: Problem,
    simulator: BonusSimulator,
    cover: Cover,
    recent_share: float = 0.0,
    vary: Vary | None = None,
) -> tuple[Problem, dict[str, float]]:
    """The task with the bonus brought up to date, starting mostly at the frontier; and the bonus's metrics."""
    scale = 1.0 if simulator.reward_free else task.reward_scale
    metrics = simulator.bonus.calibrate(scale)
    steps, weights = cover.reservoir.view()
    frontier = weights * cover.uncertainty(steps.obs, steps.action, th.float32) ** 2
    claims = (1 - _FRONTIER_SHARE) * weights / weights.sum() + _FRONTIER_SHARE * frontier / max(frontier.sum(), 1e-300)
    starts = _start_states(cover, claims, recent_share, vary)
    real = task.real and partial(_with_bonus, task.real, simulator)
    problem = Problem(simulator, starts, scale)._replace(real=real, effort=task.effort, explores=True)
    return problem, {f"cover/{name}": value for name, value in metrics.items()}


def _with_bonus(plain: Callable[[], TransitionBatch], simulator: BonusSimulator) -> TransitionBatch:
    real = plain()
    bonus = th.cat(list(map(simulator.bonus, real.state.split(_CHUNK_ROWS), real.action.split(_CHUNK_ROWS))))
    return real._replace(reward=bonus if simulator.reward_free else real.reward + bonus)


def _start_states(cover: Cover, claims: np.ndarray, recent_share: float, vary: Vary | None) -> th.Tensor:
    """Real states to imagine from: those of the reservoir's steps, in proportion to their ``claims``."""
    steps, weights = cover.reservoir.view()
    ages = reservoir_ages(weights) / cover.steps_per_policy
    probability = favouring_recent(claims / claims.sum(), weights, ages, recent_share)
    obs = steps.obs[th.multinomial(th.as_tensor(probability), _N_START_STATES, replacement=True).numpy()]
    return cover.scaler(vary(obs) if vary else obs)
