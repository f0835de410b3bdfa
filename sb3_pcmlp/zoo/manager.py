"""RL Zoo's experiment manager, extended to find and parse the settings of this package's algorithms."""

import argparse
import functools
from collections import OrderedDict
from pathlib import Path
from pprint import pprint
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import ALGOS
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_pcmlp.presets import PRESET_NAMES, preset_file
from sb3_pcmlp.zoo import checkpoints
from sb3_pcmlp.zoo.algorithms import ALGORITHMS
from sb3_pcmlp.zoo.settings import (
    as_typed,
    evaluate_kwargs,
    packaged_file,
    read_entry,
    with_frames_stacked_first,
    with_proper_types,
)


class Manager(ExperimentManager):
    """Reads the settings of this package's algorithms. RL Zoo's own algorithms go through unchanged."""

    _checkpoints: checkpoints.WholeCheckpoints | None = None

    def __init__(self, args: argparse.Namespace, algo: str, *others: Any, **kwargs: Any):
        if algo in ALGORITHMS and not kwargs.get("config"):
            kwargs["config"] = packaged_file(algo)
        elif algo == "pcmlp" and kwargs["config"].lower() in PRESET_NAMES:
            kwargs["config"] = preset_file(kwargs["config"])
        super().__init__(args, algo, *others, **kwargs)

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the settings to use, and the copy of them that is saved with the run."""
        if self.algo not in ALGORITHMS:
            return super().read_hyperparameters()
        is_yaml = self.config.lower().endswith((".yml", ".yaml"))
        hyperparams = self._read_yaml_settings() if is_yaml else super().read_hyperparameters()[0]
        default = read_entry(packaged_file(self.algo), "default")
        hyperparams = {key: default[key] for key in ("policy", "n_timesteps")} | with_frames_stacked_first(hyperparams)
        if isinstance(hyperparams.get("env_kwargs"), str):
            hyperparams["env_kwargs"] = evaluate_kwargs("env_kwargs", hyperparams["env_kwargs"]) or {}
        if self.env_kwargs and "env_kwargs" in hyperparams:
            hyperparams["env_kwargs"] = self.env_kwargs
        # RL Zoo would evaluate on an env made without the file's env_kwargs.
        self.eval_env_kwargs = self.eval_env_kwargs or hyperparams.get("env_kwargs") or {}
        saved = OrderedDict(sorted(hyperparams.items()))
        if is_yaml:
            pprint(saved)
        return with_proper_types(hyperparams), saved

    def create_callbacks(self) -> None:
        """Our algorithms' real steps are dear, so they always leave a checkpoint to go on from."""
        if self.algo not in ALGORITHMS or self.optimize_hyperparameters:
            return super().create_callbacks()
        interval, self.save_freq = self.save_freq, -1
        super().create_callbacks()
        save_freq = max((interval if interval > 0 else checkpoints.DEFAULT_INTERVAL) // self.n_envs, 1)
        self._checkpoints = checkpoints.WholeCheckpoints(save_freq, self.save_path, keeps_all=interval > 0)
        return self.callbacks.append(self._checkpoints)

    def _companion(self, kind: str) -> Path | None:
        path = checkpoints.companion(self.trained_agent, kind) if self.algo in ALGORITHMS else None
        return path if path and path.exists() else None

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        if not (path := self._companion("vecnormalize")):
            return super()._maybe_normalize(env, eval_env)
        wrapper = VecNormalize.load(str(path), env)
        wrapper.training, wrapper.norm_reward = not eval_env, wrapper.norm_reward and not eval_env
        return wrapper

    def learn(self, model: Any) -> None:
        """Train. An error saves the run first, as Ctrl-C does: our algorithms stop before they store a bad step."""
        trained: Any = model
        if self.algo in ALGORITHMS and (buffer := checkpoints.companion(self.trained_agent, "replay_buffer")):
            # From a checkpoint, the run keeps its step count, takes new episodes, and ends where it would have.
            if buffer.exists():
                model.load_replay_buffer(buffer)
            model.env.seed(self.seed + model.num_timesteps)
            self.n_timesteps = max(self.n_timesteps - model.num_timesteps, 0)
            trained = SimpleNamespace(learn=functools.partial(model.learn, reset_num_timesteps=False), env=model.env)
        try:
            super().learn(trained)
        except Exception:
            if self.algo in ALGORITHMS:
                self.save_trained_model(model)
            raise

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        super().save_trained_model(model)
        if self._checkpoints and model.num_timesteps >= model._total_timesteps:
            self._checkpoints.discard()

    def _read_yaml_settings(self) -> dict[str, Any]:
        print(f"Loading hyperparameters from: {self.config}")
        hyperparams = read_entry(self.config, self.env_name.gym_id)
        if self.storage and self.study_name and self.trial_id is not None:
            hyperparams |= self.load_trial(self.storage, self.study_name, self.trial_id)
        return hyperparams | (self.custom_hyperparams or {})

    def _preprocess_action_noise(
        self, hyperparams: dict[str, Any], saved_hyperparams: dict[str, Any], env: VecEnv
    ) -> dict[str, Any]:
        # The one step of the setup that sees both the settings and the env.
        if self.algo in ALGORITHMS:
            hyperparams["policy"] = saved_hyperparams["policy"] = _policy_for(env, hyperparams["policy"])
        return super()._preprocess_action_noise(hyperparams, saved_hyperparams, env)


def build_agent(
    algo: str, env_id: str, env_kwargs: dict[str, Any], hyperparams: dict[str, Any], seed: int, n_eval_envs: int
) -> tuple[BaseAlgorithm, VecEnv]:
    """Return an agent on the CPU and its evaluation env, set up as RL Zoo would, but with nothing written to disk.

    :param algo: The algorithm's name in RL Zoo.
    :param env_id: A registered env.
    :param env_kwargs: Arguments of ``gymnasium.make``.
    :param hyperparams: An entry of an RL Zoo YAML file.
    :param seed: Seeds the agent and its env.
    :param n_eval_envs: How many copies the evaluation env steps at once.
    """
    manager = Manager(argparse.Namespace(), algo, env_id, log_folder="", seed=seed, verbose=0)
    hyperparams = {"policy": "MlpPolicy", "n_timesteps": 0} | hyperparams
    if algo in ALGORITHMS:
        hyperparams = with_proper_types(with_frames_stacked_first(hyperparams))
    else:
        hyperparams |= {key: as_typed(value) for key, value in hyperparams.items() if isinstance(value, str)}
    kwargs, manager.env_wrapper, _, manager.vec_env_wrapper = manager._preprocess_hyperparams(hyperparams)
    manager.env_kwargs = manager.eval_env_kwargs = manager.env_kwargs | env_kwargs
    eval_env = manager.create_envs(n_eval_envs, eval_env=True)
    env = manager.create_envs(1 if algo == "ars" else manager.n_envs, no_log=True)
    kwargs = manager._preprocess_action_noise(kwargs, {}, env)
    kwargs["policy"] = _policy_for(env, kwargs["policy"])
    return ALGOS[algo](env=env, seed=seed, device="cpu", **kwargs), eval_env


def build_plain_env(env_id: str, env_kwargs: dict[str, Any], n_envs: int) -> VecEnv:
    """Return an evaluation env as :func:`build_agent` does for an algorithm with no wrappers."""
    return make_vec_env(lambda: gym.make(env_id, **env_kwargs), n_envs)


def _policy_for(env: VecEnv, policy: Any) -> Any:
    """The ``default`` entries cannot know that an env has Dict observations."""
    return "MultiInputPolicy" if policy == "MlpPolicy" and isinstance(env.observation_space, spaces.Dict) else policy
