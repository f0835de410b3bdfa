"""The env in which ``enjoy`` and ``record-video`` run a trained agent."""

from typing import Any

from rl_zoo3.utils import ALGOS, create_test_env, get_class_by_name
from stable_baselines3.common.vec_env import VecEnv

from sb3_pcmlp import VecCoverBonus
from sb3_pcmlp.sb3.masked_envs import masks_getter, playing_on
from sb3_pcmlp.zoo.algorithms import ALGORITHMS
from sb3_pcmlp.zoo.settings import vec_env_wrappers


def create_playback_env(
    env_id: str,
    n_envs: int = 1,
    stats_path: str | None = None,
    seed: int = 0,
    log_dir: str | None = None,
    should_render: bool = True,
    hyperparams: dict[str, Any] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    *others: Any,
    **options: Any,
) -> VecEnv:
    """RL Zoo's ``create_test_env``, with the ``env_kwargs`` of the run's settings, and with the env's own rewards."""
    hyperparams = dict(hyperparams or {})
    env_kwargs = (hyperparams.get("env_kwargs") or {}) | (env_kwargs or {})
    hyperparams["vec_env_wrapper"] = [wrapper for wrapper in vec_env_wrappers(hyperparams) if not _adds_bonus(wrapper)]
    env = create_test_env(
        env_id, n_envs, stats_path, seed, log_dir, should_render, hyperparams, env_kwargs, *others, **options
    )
    if masks_getter(env):
        _pass_masks_to_next_agent(env)
    return env


def _pass_masks_to_next_agent(env: VecEnv) -> None:
    """RL Zoo loads an agent right after it has made the env, and calls ``predict`` with no masks."""
    classes = {name: algorithm.cls for name, algorithm in ALGORITHMS.items()}

    def load(cls: Any, *args: Any, **kwargs: Any) -> Any:
        ALGOS.update(classes)
        return playing_on(env, cls.__base__.load(*args, **kwargs))

    ALGOS.update({name: type(cls.__name__, (cls,), {"load": classmethod(load)}) for name, cls in classes.items()})


def _adds_bonus(wrapper: str | type | dict[str | type, Any]) -> bool:
    name = next(iter(wrapper)) if isinstance(wrapper, dict) else wrapper
    made_by = get_class_by_name(name) if isinstance(name, str) else name
    return isinstance(made_by, type) and issubclass(made_by, VecCoverBonus)
