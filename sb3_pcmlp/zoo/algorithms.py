"""The table of this package's algorithms. Each also has its settings in ``hyperparams/<name>.yml``."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import optuna
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_pcmlp import MBPO, PCMLP, PETS


@dataclass(frozen=True)
class Algorithm:
    """What RL Zoo needs to know of an algorithm.

    :param cls: The algorithm.
    :param suggest: Draws one point of its search space from an Optuna trial.
    """

    cls: type[BaseAlgorithm]
    suggest: Callable[[optuna.Trial], None]

    def sample(self, trial: optuna.Trial, n_actions: int, n_envs: int, additional_args: dict) -> dict[str, Any]:
        """Draw constructor arguments. The signature is that of RL Zoo's samplers."""
        self.suggest(trial)
        return self.convert(trial.params)

    @staticmethod
    def convert(sampled_params: dict[str, Any]) -> dict[str, Any]:
        """Turn the parameters that a study stores into constructor arguments."""
        hyperparams = dict(sampled_params)
        if "one_minus_gamma" in hyperparams:
            hyperparams["gamma"] = 1 - hyperparams.pop("one_minus_gamma")
        return hyperparams


def _suggest_pcmlp(trial: optuna.Trial) -> None:
    # Only arguments that suit every choice of parts, and change no other default. A `learning_rate` would replace a
    # table with networks, and `steps_per_iteration` would remove the random start.
    trial.suggest_float("bonus_coef", 0.5, 100.0, log=True)
    trial.suggest_float("cover_reg", 1e-3, 1.0, log=True)
    trial.suggest_float("one_minus_gamma", 0.003, 0.05, log=True)
    trial.suggest_categorical("batch_size", [128, 256, 512])


def _suggest_mbpo(trial: optuna.Trial) -> None:
    trial.suggest_float("one_minus_gamma", 0.003, 0.05, log=True)
    trial.suggest_float("learning_rate", 1e-4, 3e-3, log=True)
    trial.suggest_float("model_learning_rate", 5e-4, 1e-2, log=True)
    trial.suggest_categorical("gradient_steps", [5, 10, 20, 40])
    trial.suggest_categorical("rollout_length", [1, 3, 5, 15])
    trial.suggest_categorical("real_ratio", [0.0, 0.05, 0.2])


def _suggest_pets(trial: optuna.Trial) -> None:
    trial.suggest_float("one_minus_gamma", 0.001, 0.05, log=True)
    trial.suggest_float("learning_rate", 1e-3, 2e-2, log=True)
    trial.suggest_categorical("gradient_steps", [300, 1000])
    trial.suggest_categorical("steps_per_iteration", [100, 200, 500])


ALGORITHMS = {
    "pcmlp": Algorithm(PCMLP, _suggest_pcmlp),
    "mbpo": Algorithm(MBPO, _suggest_mbpo),
    "pets": Algorithm(PETS, _suggest_pets),
}
