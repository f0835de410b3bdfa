"""What an iteration works on, drawn from the data so far: the steps to fit, and the problems to plan for."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_pcmlp import replay
from sb3_pcmlp._x import X
from sb3_pcmlp.codec import Codec
from sb3_pcmlp.cover import Bonus, Cover, reward_scale
from sb3_pcmlp.imagination import Problem
from sb3_pcmlp.interfaces import Simulator, Step
from sb3_pcmlp.transitions import Transitions, concatenate, surprise
from sb3_pcmlp.world_model import WorldModel

# These bound a fit, so that an iteration costs the same however much is stored.
_MAX_FITTED_STEPS = 40_000
_MAX_FITTED_VALUES = 2**24
_REPLAYED_STEPS = 16
_N_START_STATES = 8192


class BonusSimulator:
    """Adds a bonus to a simulator's reward or, if ``reward_free``, pays the bonus alone."""

    def __init__(
        self, simulator: Simulator, bonus: Callable[[th.Tensor, th.Tensor], th.Tensor], reward_free: bool
    ) -> None:
        self.simulator, self.bonus, self.reward_free = simulator, bonus, reward_free

    def step(self, state: th.Tensor, action: th.Tensor) -> Step:
        step = self.simulator.step(state, action)
        bonus = self.bonus(state, action)
        return step._replace(reward=bonus if self.reward_free else step.reward + bonus)


class BonusSettings(NamedTuple):
    coef: float
    is_unit_free: bool
    cap: float | None
    reward_free: bool
    gamma: float


def fitting_set(buffer: ReplayBuffer, cover: Cover, codec: Codec) -> tuple[Transitions, np.ndarray]:
    """Real steps from the whole cover, and how often to draw each: half of the draws favour thinly covered ones."""
    steps = replay.sample(buffer, codec, min(_MAX_FITTED_STEPS, _MAX_FITTED_VALUES // codec.obs.size))
    held, weights = cover.reservoir.read()
    if weights.sum() > steps.size + 0.5:
        # The reservoir still has the rare steps that were evicted, not sampled, or lost with the buffer.
        steps = concatenate([steps, held])
    leverage = cover.uncertainty(steps.obs, steps.action, th.float32) ** 2 + 1e-30
    share = X.get("lev", 0.5)
    return steps, (1 - share) / steps.size + share * leverage / leverage.sum()


def task_problem(world_model: WorldModel, cover: Cover) -> Problem:
    steps, weights = cover.reservoir.read()
    rewards = world_model.task_rewards(steps)
    focus = surprise(steps._replace(reward=np.nan_to_num(rewards, posinf=0, neginf=0)))
    starts = _start_states(cover, world_model.codec, focus, X.get("sshare", 0.1))
    return Problem(world_model, starts, reward_scale(rewards, weights))


def exploration_problem(
    task: Problem, cover: Cover, codec: Codec, settings: BonusSettings
) -> tuple[Problem, dict[str, float]]:
    """The task with the bonus, starting mostly at the frontier; and the size of that bonus on the data."""
    steps, weights = cover.reservoir.read()
    uncertainty = cover.uncertainty(steps.obs, steps.action, th.float32)
    scale = 1.0 if settings.reward_free else task.reward_scale
    if settings.is_unit_free:
        # About `coef` reward scales for what was never seen, and less as the cover fills.
        gain = settings.coef * scale * cover.reg**0.5
        # States that the model dreams up then pay no more than the real frontier.
        cap = gain * uncertainty.max() if settings.cap is None else settings.cap * scale
    else:
        gain = settings.coef
        cap = 1 / max(1 - settings.gamma, 1e-12) if settings.cap is None else settings.cap
    on_data = np.minimum(gain * uncertainty, cap)
    mean = float(np.average(on_data, weights=weights))
    # Centred on the data, the bonus is no reason to end or to prolong an episode.
    bonus = Bonus(cover, gain, float(cap), offset=mean * X.get("centre", 1.0) if settings.is_unit_free else 0.0)
    simulator = BonusSimulator(task.simulator, bonus, settings.reward_free)
    starts = _start_states(cover, codec, weights * uncertainty**2, X.get("fshare", 0.7))
    return Problem(simulator, starts, scale), {"cover/bonus_mean": mean, "cover/bonus_max": float(on_data.max())}


def _start_states(cover: Cover, codec: Codec, focus: np.ndarray, share: float) -> th.Tensor:
    """Real states to imagine from: episode starts, a fair sample, and a ``share`` drawn by ``focus``."""
    steps, weights = cover.reservoir.read()
    probability = (1 - share) * weights / weights.sum() + share * focus / max(focus.sum(), 1e-300)
    if X.get("recent"):
        rec = np.zeros(steps.size)
        rec[-2000:] = weights[-2000:]
        probability = (1 - X["recent"]) * probability + X["recent"] * rec / rec.sum()
    obs = steps.obs[th.multinomial(th.as_tensor(probability), _N_START_STATES, replacement=True).numpy()]
    episode_starts = cover.reservoir.read_episode_starts()
    if len(episode_starts):
        n_resets = int(_N_START_STATES * X.get("rshare", 0.2))
        obs[:n_resets] = episode_starts[th.randint(len(episode_starts), (n_resets,)).numpy()]
    if codec.obs.has_goal:
        # A goal does not affect the dynamics, so any goal that the env has set may go with any state.
        obs[:, codec.obs.is_goal] = obs[th.randperm(len(obs)).numpy()][:, codec.obs.is_goal]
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
