"""The callback that keeps the policy cover up to date."""

from stable_baselines3.common.callbacks import BaseCallback


class CoverCallback(BaseCallback):
    """
    Adds each finished batch of real steps to ``Σ̂ₙ``, and logs the ``cover/`` metrics.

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
