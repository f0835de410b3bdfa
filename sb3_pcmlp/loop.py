"""The order of things in ``PCMLP.learn``: real steps, updates, callbacks and logs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from sb3_pcmlp.callbacks import CoverCallback


class PhaseTimer:
    """Adds up the wall-clock seconds of named phases."""

    def __init__(self) -> None:
        self.metrics: dict[str, float] = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start, key = time.perf_counter(), f"time/{phase}_seconds"
        yield
        self.metrics[key] = self.metrics.get(key, 0.0) + time.perf_counter() - start


def _find_cover_callback(callback: BaseCallback) -> CoverCallback | None:
    if isinstance(callback, CallbackList):
        return next(filter(None, map(_find_cover_callback, callback.callbacks)), None)
    return callback if isinstance(callback, CoverCallback) else None


class LearningLoop:
    """
    Unlike SB3's loop, it stores each step before callbacks hear of it, so that stopping loses nothing. And they hear
    of a batch's last step after the update, so that an evaluation or a checkpoint there sees the updated agent.
    """

    def __init__(self, agent: Any, callback: BaseCallback, log_interval: int | None) -> None:
        self.agent, self.log_interval = agent, log_interval
        given = _find_cover_callback(callback)
        self.cover_callback = given or CoverCallback()
        self.callback = callback
        if given is None:
            self.cover_callback.init_callback(agent)
        self.n_iterations = 0

    def run(self, total_timesteps: int) -> None:
        agent = self.agent
        agent.policy.front.copy_statistics(agent.get_vec_normalize_env())
        variables = {"self": agent, "total_timesteps": total_timesteps, "log_interval": self.log_interval}
        self.callback.on_training_start(variables | {"callback": self.callback}, globals())
        while agent.num_timesteps < total_timesteps and self._iterate(total_timesteps):
            pass
        agent.policy.front.copy_statistics(agent.get_vec_normalize_env())
        self.callback.on_training_end()

    def _iterate(self, total_timesteps: int) -> bool:
        """Collect a batch and update on it. Return whether to go on."""
        agent, timer = self.agent, PhaseTimer()
        self.callback.on_rollout_start()
        is_complete, goes_on, n_steps = False, True, 0
        while goes_on and not is_complete:
            with timer("collect"):
                variables = agent._take_step()
            n_steps += 1
            self.callback.update_locals(
                variables | {"replay_buffer": agent.replay_buffer, "num_collected_steps": n_steps}
            )
            is_complete = self._completes_batch(variables["dones"].sum(), agent.num_timesteps >= total_timesteps)
            if is_complete:
                self._update(timer)
            goes_on = self.callback.on_step()
        if is_complete:
            self._end_rollout(self.callback)
        return goes_on

    def _completes_batch(self, n_episodes: int, is_last: bool) -> bool:
        agent = self.agent
        by_episode = agent.train_freq is not None and agent.train_freq.unit == TrainFrequencyUnit.EPISODE
        size = agent.train_freq.frequency if by_episode else agent.steps_per_iteration
        agent._batch_progress += int(n_episodes) if by_episode else agent.n_envs
        if agent._batch_progress < size and not is_last:
            return False
        # Several envs overshoot K. Carrying the excess keeps the number of updates the same as with one.
        agent._batch_progress = agent._batch_progress % size if agent._batch_progress >= size else 0
        return True

    def _update(self, timer: PhaseTimer) -> None:
        agent = self.agent
        with timer("cover"):
            self.cover_callback.on_rollout_end()
        if agent._n_steps_seen > agent.learning_starts:
            agent.train(agent.gradient_steps, agent.batch_size)
        self.n_iterations += 1
        for name, seconds in timer.metrics.items():
            agent.logger.record(name, seconds)
        if self.log_interval and (
            self.n_iterations % self.log_interval == 0 or agent.num_timesteps >= agent._total_timesteps
        ):
            agent.dump_logs()

    def _end_rollout(self, callback: BaseCallback) -> None:
        """Tell every callback but the cover's, which has heard already."""
        if isinstance(callback, CallbackList):
            for child in callback.callbacks:
                self._end_rollout(child)
        elif callback is not self.cover_callback:
            callback.on_rollout_end()
