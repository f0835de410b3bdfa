"""The order of things in ``PCMLP.learn``: real steps, updates, callbacks and logs."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ProgressBarCallback
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from sb3_pcmlp.core import progress
from sb3_pcmlp.data.collector import EnvStep
from sb3_pcmlp.sb3.base import ModelBasedAlgorithm
from sb3_pcmlp.sb3.callbacks import CoverCallback
from sb3_pcmlp.sb3.settings import PcmlpSettings

Kind = TypeVar("Kind", bound=BaseCallback)


class PhaseTimer:
    """Adds up the wall-clock seconds of named phases."""

    def __init__(self) -> None:
        self.metrics: dict[str, float] = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start, key = time.perf_counter(), f"time/{phase}_seconds"
        yield
        self.metrics[key] = self.metrics.get(key, 0.0) + time.perf_counter() - start


def _find(kind: type[Kind], callback: BaseCallback) -> Kind | None:
    if isinstance(callback, CallbackList):
        return next(filter(None, (_find(kind, child) for child in callback.callbacks)), None)
    return callback if isinstance(callback, kind) else None


def _end_rollout(callback: BaseCallback, cover_callback: CoverCallback) -> None:
    """Tell every callback but the cover's, which has heard already."""
    if isinstance(callback, CallbackList):
        for child in callback.callbacks:
            _end_rollout(child, cover_callback)
    elif callback is not cover_callback:
        callback.on_rollout_end()


class IterativeAlgorithm(ModelBasedAlgorithm[PcmlpSettings]):
    """
    Learns in iterations of K real steps. Callbacks hear of a batch's last step after the update, so that an evaluation
    or a checkpoint there sees the updated agent.
    """

    #: The steps, or episodes, towards the next update.
    _batch_progress: int

    def _take_step(self) -> EnvStep:
        raise NotImplementedError

    def _is_due(self) -> bool:
        raise NotImplementedError

    def _run_iterations(self, total_timesteps: int, callback: BaseCallback, log_interval: int | None) -> None:
        if (cover_callback := _find(CoverCallback, callback)) is None:
            cover_callback = CoverCallback()
            cover_callback.init_callback(self)
        variables = {"self": self, "total_timesteps": total_timesteps, "log_interval": log_interval}
        callback.on_training_start(variables | {"callback": callback}, globals())
        n_iterations, goes_on, bar = 0, True, _find(ProgressBarCallback, callback)
        while goes_on and self.num_timesteps < total_timesteps:
            timer = PhaseTimer()
            if not self._collect_batch(callback, timer):
                break
            with timer("cover"):
                cover_callback.on_rollout_end()
            if self._is_due():
                with progress.reported_to(bar.pbar.set_description_str if bar else None):
                    self.train(self.gradient_steps, self.batch_size)
            n_iterations += 1
            for name, seconds in timer.metrics.items():
                self.logger.record(name, seconds)
            goes_on = callback.on_step()
            _end_rollout(callback, cover_callback)
            if log_interval and (
                n_iterations % log_interval == 0 or not goes_on or self.num_timesteps >= total_timesteps
            ):
                self.dump_logs()

    def _collect_batch(self, callback: BaseCallback, timer: PhaseTimer) -> bool:
        """Take steps until the batch is complete, unless a callback stops that. They have yet to hear of the last."""
        callback.on_rollout_start()
        for n_steps in itertools.count(1):
            with timer("collect"):
                variables = self._take_step().variables
            callback.update_locals(variables | {"replay_buffer": self.replay_buffer, "num_collected_steps": n_steps})
            if self._completes_batch(int(variables["dones"].sum())):
                return True
            if not callback.on_step():
                break
        return False

    def _completes_batch(self, n_episodes: int) -> bool:
        settings = self.settings
        size, advance = settings.steps_per_iteration, self.n_envs
        if settings.train_freq is not None and settings.train_freq.unit == TrainFrequencyUnit.EPISODE:
            size, advance = settings.train_freq.frequency, n_episodes
        self._batch_progress += advance
        if self._batch_progress < size and self.num_timesteps < self._total_timesteps:
            return False
        # Several envs overshoot K. Carrying the excess keeps the number of updates the same as with one.
        self._batch_progress = self._batch_progress % size if self._batch_progress >= size else 0
        return True

    def _progress_remaining_before(self, n_steps: int) -> float:
        """For schedules: a fit gets the value from the start of its batch, or the last one would have a rate of 0."""
        done = max(self.num_timesteps - n_steps, 0)
        return max(1 - done / self._total_timesteps, 0.0) if self._total_timesteps else 1.0

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "SB3's collection would bypass the cover. Call `learn(n, reset_num_timesteps=False)`, or collect in a "
            "loop of your own and call `add_transitions`."
        )
