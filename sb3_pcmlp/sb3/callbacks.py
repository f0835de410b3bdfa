"""The callback that keeps the policy cover up to date, and its place among the user's callbacks."""

from contextlib import AbstractContextManager
from typing import TypeVar

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ProgressBarCallback

from sb3_pcmlp.core import progress

Kind = TypeVar("Kind", bound=BaseCallback)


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


def find_cover_callback(callback: BaseCallback, model: BaseAlgorithm) -> CoverCallback:
    """The user's own, if this callback holds one, or else a new one for the model."""
    if (cover_callback := _find(CoverCallback, callback)) is None:
        cover_callback = CoverCallback()
        cover_callback.init_callback(model)
    return cover_callback


def end_rollout(callback: BaseCallback, cover_callback: CoverCallback) -> None:
    """Call ``on_rollout_end`` of every callback but the cover's, which was called before the update."""
    if isinstance(callback, CallbackList):
        for child in callback.callbacks:
            end_rollout(child, cover_callback)
    elif callback is not cover_callback:
        callback.on_rollout_end()


def showing_progress(callback: BaseCallback) -> AbstractContextManager[None]:
    """If this callback holds a progress bar, it shows how far fitting and planning have come during the block."""
    bar = _find(ProgressBarCallback, callback)
    return progress.reported_to(bar.pbar.set_description_str if bar else None)


def _find(kind: type[Kind], callback: BaseCallback) -> Kind | None:
    if isinstance(callback, CallbackList):
        return next(filter(None, (_find(kind, child) for child in callback.callbacks)), None)
    return callback if isinstance(callback, kind) else None
