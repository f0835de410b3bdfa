"""The callback that keeps the policy cover up to date, and its place among the user's callbacks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EvalCallback, ProgressBarCallback

from sb3_pcmlp.core import progress
from sb3_pcmlp.sb3.masked_envs import playing_on


class CoverCallback(BaseCallback):
    """
    Adds each iteration's real steps to the cover, from which the bonus is computed, and logs the ``cover/`` metrics.

    ``PCMLP.learn`` attaches one by itself, unless its ``callback`` holds one: pass a subclass to act just before or
    after the refresh. A step is never counted twice.
    """

    def _init_callback(self) -> None:
        if not hasattr(self.model, "refresh_cover"):
            raise ValueError(f"CoverCallback needs a PCMLP agent, got {type(self.model).__name__}. Remove it.")

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        for name, value in self.model.refresh_cover().items():  # type: ignore[attr-defined]
            self.logger.record(f"cover/{name}", value)


class IterationCallbacks(CallbackList):
    """
    The cover's callback, which gets SB3's events as they happen, and the user's others.

    Those hear of an iteration's last step and of its end in :meth:`on_update_end`. So an evaluation or a checkpoint
    at that step has the updated agent.

    :param callback: The user's, initialised
    """

    def __init__(self, callback: BaseCallback) -> None:
        given = list(_leaves(callback))
        for each in given:
            if isinstance(each, EvalCallback):
                each.model = playing_on(each.eval_env, each.model)
        self._covers: list[BaseCallback] = [each for each in given if isinstance(each, CoverCallback)]
        self._others = [each for each in given if not isinstance(each, CoverCallback)]
        if not self._covers:
            # The user's lists then stay whole.
            self._covers, self._others = [CoverCallback()], [callback]
            self._covers[0].init_callback(callback.model)
        super().__init__([*self._covers, *self._others])
        self.model = callback.model

    def _on_step(self) -> bool:
        return _stepped(self._covers if self.locals["is_rollout_end"] else self.callbacks)

    def _on_rollout_end(self) -> None:
        for callback in self._covers:
            callback.on_rollout_end()

    def on_update_end(self) -> bool:
        """Return False to stop training."""
        goes_on = _stepped(self._others)
        for callback in self._others:
            callback.on_rollout_end()
        return goes_on

    def showing_progress(self) -> AbstractContextManager[None]:
        """If there is a progress bar, it shows how far fitting and planning have come during the block."""
        bars = [each.pbar for each in _leaves(self) if isinstance(each, ProgressBarCallback)]
        return progress.reported_to(bars[0].set_description_str if bars else None)


def _leaves(callback: BaseCallback) -> Iterator[BaseCallback]:
    if isinstance(callback, CallbackList):
        for child in callback.callbacks:
            yield from _leaves(child)
    else:
        yield callback


def _stepped(callbacks: list[BaseCallback]) -> bool:
    answers = [callback.on_step() for callback in callbacks]
    return all(answers)
