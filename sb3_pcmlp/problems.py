"""What an iteration works on, drawn from the data so far: the steps to fit, and the problems to plan for."""

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_pcmlp import replay
from sb3_pcmlp.bonus import BonusSimulator, reward_scale
from sb3_pcmlp.codec import Codec
from sb3_pcmlp.cover import Cover
from sb3_pcmlp.imagination import Problem
from sb3_pcmlp.transitions import Transitions, concatenate, surprise
from sb3_pcmlp.world_model import WorldModel

# These bound a fit, so that an iteration costs the same however much is stored.
_MAX_FITTED_STEPS = 40_000
_MAX_FITTED_VALUES = 2**24
_REPLAYED_STEPS = 16
_N_START_STATES = 8192
_EPISODE_START_SHARE = 0.2
# Of the other start states, for the task policy and for the explorer.
_RARE_REWARD_SHARE = 0.1
_FRONTIER_SHARE = 0.7
# A step's claim to be recent falls by a factor of e in this many iterations.
_RECENT_ITERATIONS = 3.0


def fitting_set(
    buffer: ReplayBuffer, cover: Cover, codec: Codec, recent_share: float = 0.0
) -> tuple[Transitions, np.ndarray]:
    """Real steps from the whole cover, and how often to draw each. Thinly covered and recent ones are favoured."""
    steps = replay.sample(buffer, codec, min(_MAX_FITTED_STEPS, _MAX_FITTED_VALUES // codec.obs.size))
    ages = np.tile(np.arange(steps.size, 0, -buffer.n_envs), buffer.n_envs)
    held, weights = cover.reservoir.read()
    if weights.sum() > steps.size + 0.5:
        # The reservoir still has the rare steps that were evicted, not sampled, or lost with the buffer.
        steps, ages = concatenate([steps, held]), np.append(ages, _ages(weights))
    leverage = cover.uncertainty(steps.obs, steps.action, th.float32) ** 2 + 1e-30
    probability = (1 / steps.size + leverage / leverage.sum()) / 2
    return steps, _favouring_recent(probability, np.ones(steps.size), ages / cover.steps_per_policy, recent_share)


def _ages(weights: np.ndarray) -> np.ndarray:
    """How many real steps came after each of the reservoir's."""
    return weights.sum() - np.cumsum(weights)


def _favouring_recent(probability: np.ndarray, weights: np.ndarray, ages: np.ndarray, share: float) -> np.ndarray:
    """Move a ``share`` of the probability to the newest steps. ``ages`` count iterations."""
    recent = weights * np.exp(-ages / _RECENT_ITERATIONS)
    return (1 - share) * probability + share * recent / recent.sum()


def task_problem(world_model: WorldModel, cover: Cover, recent_share: float = 0.0) -> Problem:
    steps, weights = cover.reservoir.read()
    rewards = world_model.task_rewards(steps)
    focus = surprise(steps._replace(reward=np.nan_to_num(rewards, posinf=0, neginf=0)))
    starts = _start_states(cover, world_model.codec, focus, _RARE_REWARD_SHARE, recent_share)
    return Problem(world_model, starts, reward_scale(rewards, weights))


def exploration_problem(
    task: Problem, simulator: BonusSimulator, cover: Cover, codec: Codec, recent_share: float = 0.0
) -> tuple[Problem, dict[str, float]]:
    """The task with the bonus brought up to date, starting mostly at the frontier; and the bonus's metrics."""
    scale = 1.0 if simulator.reward_free else task.reward_scale
    metrics = simulator.bonus.calibrate(scale)
    steps, weights = cover.reservoir.read()
    frontier = weights * cover.uncertainty(steps.obs, steps.action, th.float32) ** 2
    problem = Problem(simulator, _start_states(cover, codec, frontier, _FRONTIER_SHARE, recent_share), scale)
    return problem, {f"cover/{name}": value for name, value in metrics.items()}


def _start_states(cover: Cover, codec: Codec, focus: np.ndarray, share: float, recent_share: float) -> th.Tensor:
    """Real states to imagine from: episode starts, a fair sample, and a ``share`` drawn by ``focus``."""
    steps, weights = cover.reservoir.read()
    probability = (1 - share) * weights / weights.sum() + share * focus / max(focus.sum(), 1e-300)
    probability = _favouring_recent(probability, weights, _ages(weights) / cover.steps_per_policy, recent_share)
    obs = steps.obs[th.multinomial(th.as_tensor(probability), _N_START_STATES, replacement=True).numpy()]
    episode_starts = cover.reservoir.read_episode_starts()
    if len(episode_starts):
        n_resets = int(_N_START_STATES * _EPISODE_START_SHARE * (1 - recent_share))
        obs[:n_resets] = episode_starts[th.randint(len(episode_starts), (n_resets,)).numpy()]
    if codec.obs.has_goal:
        # A goal does not affect the dynamics, so any goal that the env has set may go with any state. Half keep
        # their own, since the env may choose goals by the state.
        obs[::2, codec.obs.is_goal] = obs[th.randperm(len(obs)).numpy()][::2, codec.obs.is_goal]
    return cover.scaler(obs)


def return_gap(world_model: WorldModel, batch: Transitions, n_envs: int) -> dict[str, float]:
    """The mean return of short real stretches, and of the same actions replayed in the model from their starts."""
    rows = np.arange(0, batch.size, 3)
    obs, running, imagining = batch.obs[rows], np.ones(len(rows), dtype=bool), np.ones(len(rows), dtype=bool)
    real = imagined = 0.0
    for _ in range(_REPLAYED_STEPS):
        obs, reward, terminated = world_model.predict(obs, batch.action[rows])
        real += batch.reward[rows][running].sum()
        imagined += reward[running & imagining].sum()
        imagining &= ~terminated
        running &= rows + n_envs < batch.size
        rows = rows + n_envs * running
        running &= ~batch.first[rows]
    return {"model/real_return": float(real) / len(rows), "model/imagined_return": float(imagined) / len(rows)}
