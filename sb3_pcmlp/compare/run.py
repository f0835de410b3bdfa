"""What one run is asked to do."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Run:
    """One algorithm on one env with one seed. Every field is plain JSON, and is stored with the result.

    :param env_label: The env's name in the tables.
    :param label: The algorithm's name in the tables.
    :param seed: Seeds the agent, its env and the evaluation episodes.
    :param env_id: The env's id in Gymnasium.
    :param env_kwargs: Arguments of ``gymnasium.make``.
    :param gym_packages: Modules to import, which register envs.
    :param algo: The algorithm's name in RL Zoo, or a rule's as ``module:name``.
    :param hyperparams: All its settings, as an entry of an RL Zoo YAML file.
    :param source: Where those come from, in words.
    :param steps: The budget of real steps.
    :param eval_every: The real steps between two evaluations.
    :param eval_episodes: The episodes of one evaluation.
    :param threshold: The mean return at which an evaluation passes, if there is one.
    :param stop_when_solved: Whether to stop after two passes in a row.
    """

    env_label: str
    label: str
    seed: int
    env_id: str
    env_kwargs: dict[str, Any]
    gym_packages: list[str]
    algo: str
    hyperparams: dict[str, Any]
    source: str
    steps: int
    eval_every: int
    eval_episodes: int
    threshold: float | None
    stop_when_solved: bool

    @property
    def is_rule(self) -> bool:
        """Whether ``algo`` names a controller of the user's, which is not trained."""
        return ":" in self.algo

    def __str__(self) -> str:
        return f"{self.label} on {self.env_label}, seed {self.seed}"
