"""RL Zoo with this package's algorithms. No other part of the package imports ``rl_zoo3``.

Importing RL Zoo replaces Gymnasium's ``TimeLimit`` for the whole process.
"""

import sys

try:
    import rl_zoo3.train
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}. RL Zoo comes with the 'zoo' extra: pip install 'PATH/TO/sb3_pcmlp[zoo]'", name=error.name
    ) from error

from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from rl_zoo3.utils import ALGOS

import sb3_pcmlp.tasks  # noqa: F401
from sb3_pcmlp.zoo.algorithms import ALGORITHMS
from sb3_pcmlp.zoo.manager import Manager
from sb3_pcmlp.zoo.playback import create_playback_env

__all__ = ["register"]


def register() -> None:
    """Make this package's algorithms, with their settings and search spaces, known to RL Zoo.

    Call it before ``rl_zoo3.train.train()`` or ``rl_zoo3.enjoy.enjoy()``. A second call changes nothing.
    """
    for name, algorithm in ALGORITHMS.items():
        ALGOS[name] = algorithm.cls
        HYPERPARAMS_SAMPLER[name] = algorithm.sample
        HYPERPARAMS_CONVERTER[name] = algorithm.convert
    # RL Zoo has no hook for another package's YAML files or wrappers.
    rl_zoo3.train.ExperimentManager = Manager  # type: ignore[misc]
    # `enjoy` keeps its own reference once imported. Importing it here would add 15 MiB to every benchmark run.
    for module in sys.modules.keys() & {"rl_zoo3", "rl_zoo3.utils", "rl_zoo3.enjoy"}:
        vars(sys.modules[module])["create_test_env"] = create_playback_env
