"""Checkpoints from which RL Zoo's ``train`` can go on."""

import re
from pathlib import Path

from stable_baselines3.common.callbacks import CheckpointCallback

#: Real steps between checkpoints, unless ``--save-freq`` is given.
DEFAULT_INTERVAL = 1000
_OURS = re.compile(r"rl_model_(\d+_steps\.zip|(replay_buffer|vecnormalize)_\d+_steps\.pkl)")
_NAME = re.compile(r"rl_model_(\d+)_steps\.zip")


class WholeCheckpoints(CheckpointCallback):
    """
    With the replay buffer and ``VecNormalize``'s statistics.

    :param keeps_all: If False, each replaces the last, and none is left once training has ended
    """

    def __init__(self, save_freq: int, save_path: str, *, keeps_all: bool) -> None:
        super().__init__(save_freq, save_path, save_replay_buffer=True, save_vecnormalize=True)
        self._keeps_all = keeps_all

    def _on_step(self) -> bool:
        earlier = self._files() if self.n_calls % self.save_freq == 0 else []
        super()._on_step()
        for path in earlier:
            path.unlink()
        return True

    def discard(self) -> None:
        for path in self._files():
            path.unlink()

    def _files(self) -> list[Path]:
        return [path for path in Path(self.save_path).iterdir() if _OURS.fullmatch(path.name) and not self._keeps_all]


def companion(agent_path: str, kind: str) -> Path | None:
    """The ``"replay_buffer"`` or ``"vecnormalize"`` file of a checkpoint; None if the agent's file is not one."""
    match = _NAME.fullmatch(Path(agent_path).name)
    return Path(agent_path).with_name(f"rl_model_{kind}_{match[1]}_steps.pkl") if match else None
