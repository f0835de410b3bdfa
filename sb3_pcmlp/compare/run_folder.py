"""What a run keeps: its agent, its TensorBoard log and, until it ends, a checkpoint to go on from."""

import json
import pickle
import shutil
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.logger import HParam, Logger, TensorBoardOutputFormat
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_pcmlp.compare.curve import Evaluation
from sb3_pcmlp.compare.run import Run
from sb3_pcmlp.data import replay

AGENT, _BUFFER, _STATISTICS, _PROGRESS = "agent.zip", "replay_buffer.pkl", "vecnormalize.pkl", "progress.json"
_CHECKPOINTS = "checkpoint-" + "[0-9]" * 12
# After each checkpoint, training goes on for at least this many times as long as it took to write.
_TRAINING_PER_CHECKPOINT = 10


def discard_checkpoints(folder: Path) -> None:
    for checkpoint in folder.glob(_CHECKPOINTS):
        shutil.rmtree(checkpoint)


def discard_logs(folder: Path) -> None:
    for log in folder.glob("events.out.tfevents.*"):
        log.unlink()


class RunFolder:
    """:param fingerprint: Of the code. A checkpoint of other code, or of other settings, is not used."""

    def __init__(self, folder: Path, run: Run, fingerprint: str | None) -> None:
        self._folder, self._next_checkpoint = folder, 0.0
        self._identity = [asdict(replace(run, threshold=None, source="")), fingerprint]
        folder.mkdir(parents=True, exist_ok=True)

    def resume(self, model: BaseAlgorithm) -> tuple[BaseAlgorithm, list[Evaluation]]:
        """The agent and the curve of the last checkpoint; or else this new agent, and none."""
        for path in sorted(self._folder.glob(f"{_CHECKPOINTS}/{_PROGRESS}"), reverse=True):
            identity, n_steps, curve = json.loads(path.read_bytes())
            if identity == self._identity:
                return _loaded(model, path.parent, n_steps), [Evaluation(*point) for point in curve]
        discard_checkpoints(self._folder)
        discard_logs(self._folder)
        return model, []

    def open_log(self, model: BaseAlgorithm, settings: dict[str, Any]) -> None:
        output = TensorBoardOutputFormat(str(self._folder))
        model.set_logger(Logger(None, [output]))
        # Its own logger, since writing also clears what the agent has recorded.
        self._logger = Logger(None, [output])
        plain = {name: v if isinstance(v, bool | int | float | str) else json.dumps(v) for name, v in settings.items()}
        self._logger.record("hparams", HParam(plain, {"eval/mean_reward": 0.0}))
        self._logger.dump(0)

    def note(self, model: BaseAlgorithm, curve: list[Evaluation]) -> None:
        """Call it after each evaluation."""
        self._logger.record("eval/mean_reward", curve[-1].mean_return)
        if curve[-1].success_rate is not None:
            self._logger.record("eval/success_rate", curve[-1].success_rate)
        self._logger.dump(curve[-1].step)
        if (start := time.monotonic()) < self._next_checkpoint:
            return
        earlier, checkpoint = list(self._folder.glob(_CHECKPOINTS)), self._folder / f"checkpoint-{curve[-1].step:012}"
        checkpoint.mkdir(exist_ok=True)
        _save(model, checkpoint)
        if isinstance(model, OffPolicyAlgorithm):
            buffer: Any = model.replay_buffer
            # SB3 would also write the million rows that are still empty.
            is_plain = type(buffer) in (ReplayBuffer, DictReplayBuffer) and not buffer.optimize_memory_usage
            model.replay_buffer = replay.compact(buffer) if is_plain and not hasattr(model, "world_model") else buffer
            model.save_replay_buffer(checkpoint / _BUFFER)
            model.replay_buffer = buffer
        # An on-policy agent has not learned from its unfinished rollout, and so takes those steps again.
        n_unused = model.rollout_buffer.pos * model.n_envs if isinstance(model, OnPolicyAlgorithm) else 0
        # It comes last, and so says that the others are whole.
        (checkpoint / "partial").write_text(json.dumps([self._identity, model.num_timesteps - n_unused, curve]))
        (checkpoint / "partial").rename(checkpoint / _PROGRESS)
        for path in set(earlier) - {checkpoint}:
            shutil.rmtree(path)
        self._next_checkpoint = (now := time.monotonic()) + _TRAINING_PER_CHECKPOINT * (now - start)

    def finish(self, model: BaseAlgorithm) -> None:
        _save(model, self._folder)
        self._logger.close()
        discard_checkpoints(self._folder)


def _save(model: BaseAlgorithm, folder: Path) -> None:
    model.save(folder / AGENT)
    if wrapper := model.get_vec_normalize_env():
        wrapper.save(str(folder / _STATISTICS))


def _loaded(new: BaseAlgorithm, checkpoint: Path, n_steps: int) -> BaseAlgorithm:
    assert new.env is not None
    if wrapper := new.get_vec_normalize_env():
        saved = vars(pickle.loads((checkpoint / _STATISTICS).read_bytes()))
        vars(wrapper).update({name: saved[name] for name in ("obs_rms", "ret_rms") if name in saved})
    model = type(new).load(checkpoint / AGENT, new.env, device="cpu")
    model.num_timesteps = n_steps
    if isinstance(model, OffPolicyAlgorithm):
        model.load_replay_buffer(checkpoint / _BUFFER)
    # With its first seed, the env would repeat the first episodes.
    new.env.seed((new.seed or 0) + model.num_timesteps)
    return model
