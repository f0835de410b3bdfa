from dataclasses import replace

from sb3_pcmlp.compare.curve import Evaluation
from sb3_pcmlp.compare.results import Result
from sb3_pcmlp.compare.run import Run

_RUN = Run(
    env_label="Toy-v0",
    label="ppo",
    seed=100,
    env_id="Toy-v0",
    env_kwargs={},
    gym_packages=["tests.compare.toy_envs"],
    algo="ppo",
    hyperparams={},
    source="defaults",
    steps=400,
    eval_every=100,
    eval_episodes=2,
    threshold=5.0,
    stop_when_solved=False,
)


def make_run(**changes):
    return replace(_RUN, **changes)


def make_curve(returns):
    """An evaluation every 100 steps and 2 CPU seconds."""
    return [Evaluation(100 * n, value, 0.5, None, 2.0 * n, 3.0 * n) for n, value in enumerate(returns, 1)]


def make_result(returns, **changes):
    hardware = {"cpu": "Abacus", "cores": 2, "memory_gib": 8, "system": "Linux x86_64"}
    return Result(make_run(**changes), make_curve(returns), 300, "abc123", {"torch": "2.8"}, hardware)
