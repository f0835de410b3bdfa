"""MBPO's imagined data: short rollouts that branch off real states, and batches that mix them with real steps."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_pcmlp.core import checks
from sb3_pcmlp.data import replay
from sb3_pcmlp.data.replay import ReplayRows
from sb3_pcmlp.imagination.rollout import after_first, outcomes, rollout
from sb3_pcmlp.world_model.model import WorldModel

MAX_ROLLOUT_LENGTH = 1000
# Larger temporaries would cost page faults.
_CHUNK_ROWS = 4096


def checked_schedule(value: Any) -> list[list[int]]:
    """``rollout_length`` as a list of ``[real steps, length]``."""
    points = value if isinstance(value, list | tuple) else [[0, value]]
    if not points or not all(isinstance(point, list | tuple) and len(point) == 2 for point in points):
        raise ValueError(
            f"`rollout_length` must be a number, or pairs of [real steps, length] to interpolate between, such as "
            f"[[20000, 1], [100000, 15]], got {value!r}."
        )
    steps = [checks.integer("rollout_length's real steps", step, low=0) for step, _ in points]
    if steps != sorted(set(steps)):
        raise ValueError(f"The real steps in `rollout_length` must increase, got {steps}.")
    lengths = [checks.integer("rollout_length", length, high=MAX_ROLLOUT_LENGTH) for _, length in points]
    return [list(point) for point in zip(steps, lengths, strict=True)]


@th.no_grad()
def branch(world_model: WorldModel, starts: np.ndarray, act: Callable[[Any], th.Tensor], length: int) -> ReplayRows:
    """
    Roll out from flat observations. A rollout ends early where it terminates; a step that diverges is dropped.

    :param act: From a batch of observations in env form to actions in policy form
    """
    codec = world_model.codec
    chunks = np.array_split(starts, -(-len(starts) // _CHUNK_ROWS))
    records = [_branch_from(world_model, obs, act, length) for obs in chunks]
    obs, actions, reward, next_obs, terminated = map(np.concatenate, zip(*records, strict=True))
    return ReplayRows(
        codec.obs.decode(obs), actions, reward, codec.obs.decode(next_obs), terminated, np.zeros_like(terminated)
    )


def _branch_from(
    world_model: WorldModel, obs: np.ndarray, act: Callable[[Any], th.Tensor], length: int
) -> list[np.ndarray]:
    codec, start = world_model.codec, world_model.scaler(obs)

    def act_on(_time: int, state: th.Tensor) -> tuple[th.Tensor]:
        return (codec.action.to_vector(act(codec.obs.decode(world_model.moved(obs, start, state)))),)

    path = rollout(world_model.advance, act_on, start, length)
    rewards, ends = outcomes(world_model, path)
    is_valid = rewards.isfinite() & path.effects[0].isfinite()
    kept = (is_valid & ~after_first(ends | ~is_valid)[:-1]).cpu().numpy()
    visited = world_model.moved(obs, start, path.states)
    actions, reward, terminated = (field.cpu().numpy() for field in (path.actions, rewards, ends))
    return [field[kept] for field in (visited[:-1], actions, reward, visited[1:], terminated)]


class MixedBatches:
    """
    Stands in for the replay buffer while SAC trains.

    :param real_ratio: The share of real steps in a batch
    :param imagined: A buffer for each round of rollouts
    """

    def __init__(self, real: ReplayBuffer, real_ratio: float, imagined: deque[ReplayBuffer]) -> None:
        self.real, self.real_ratio, self.imagined = real, real_ratio, imagined

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        n_real = round(self.real_ratio * batch_size)
        if n_real == batch_size or not self.imagined:
            return self.real.sample(batch_size, env)
        sizes = np.array([replay.count(buffer) for buffer in self.imagined])
        imagined = self.imagined[np.random.choice(len(sizes), p=sizes / sizes.sum())].sample(batch_size - n_real, env)
        return type(imagined)(*map(_joined, self.real.sample(n_real, env), imagined)) if n_real else imagined


def _joined(real: Any, imagined: Any) -> Any:
    if isinstance(real, dict):
        return {key: _joined(real[key], imagined[key]) for key in real}
    return None if real is None else th.cat([real, imagined])
