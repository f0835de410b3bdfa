"""The five seams between the core and the special cases in ``extensions/``."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from sb3_pcmlp.agent.schedule import TrainingSchedule
from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.snapshots import Snapshot, Stateful
from sb3_pcmlp.cover.bonus import BonusSimulator
from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.data.adapter import Memory
from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.diagnosis.monitor import LearningMonitor
from sb3_pcmlp.diagnosis.report import Remarks
from sb3_pcmlp.imagination.episodes import Problem
from sb3_pcmlp.interfaces import FieldEncoder
from sb3_pcmlp.planners.base import Planner
from sb3_pcmlp.sb3.settings import PcmlpSettings
from sb3_pcmlp.world_model.model import WorldModel

Metrics = dict[str, float]
Given = TypeVar("Given")
Result = TypeVar("Result")


@dataclass
class Parts:
    """What an agent is made of. The settings and the env may be replaced; the others stay the same objects."""

    settings: PcmlpSettings
    env: VecEnv | None
    policy_class: type
    experience: Experience
    cover: Cover
    world_model: WorldModel
    #: The world model with the bonus added to its reward.
    exploring: BonusSimulator
    planner: Planner
    schedule: TrainingSchedule
    monitor: LearningMonitor


class Columns(NamedTuple):
    """What the networks see of an observation. With another history or other encoders, they are built anew."""

    history: int
    encoders: Mapping[str, FieldEncoder]
    #: The columns that are hidden from every network, and those that earn no bonus.
    ignored: list[int]
    inert: list[int]


class Request(NamedTuple):
    """One call for actions: of ``predict``, of ``explore``, or for a step of ``learn``."""

    #: Flat observations in the env's units, with their history.
    rows: th.Tensor
    #: The rest of what was carried from the last step.
    memory: Memory
    episode_start: np.ndarray | None
    #: Whether the actions are for steps that the agent will learn from.
    is_collecting: bool
    is_deterministic: bool = False
    #: As the caller gave them, until an extension has found and checked them.
    action_masks: Any = None
    #: The agent's own envs, if the actions are for those.
    env: VecEnv | None = None


class Choice(NamedTuple):
    #: In policy form, on the CPU.
    actions: th.Tensor
    #: From the action vectors that are taken in the end to the memory for the next step.
    remember: Callable[[th.Tensor], Memory]
    #: For each action, the :class:`~sb3_pcmlp.data.returns.Source` that chose it.
    sources: np.ndarray
    #: Gives what ``predict`` would do with no noise. It is None for the actions of an untrained agent.
    best: Callable[[], th.Tensor] | None


class Fit(NamedTuple):
    """One fit of the world model."""

    gradient_steps: int
    batch_size: int
    learning_rate: float
    #: From real steps and how often each would be drawn, to how often it is.
    weigh: Callable[[Transitions, np.ndarray], np.ndarray] = lambda _, probability: probability


class Job(NamedTuple):
    """One improvement of the policy."""

    #: None while a reward-free agent has none.
    task: Problem | None
    #: The task with the bonus; None if there is no bonus.
    exploration: Problem | None
    #: The real steps that the start states were drawn from, and how often each was.
    steps: Transitions
    probability: np.ndarray
    #: Whether the world model has just had its first fit.
    is_first: bool = False
    #: Whether this is ``plan``, after which no real step may come to correct the policy.
    is_final: bool = False
    #: Of ``plan``: whether its task is a new one, and the TRPO updates that it was asked for.
    is_new: bool = False
    n_updates: int | None = None

    def with_problems(self, change: Callable[[Problem], Problem]) -> "Job":
        return self._replace(
            task=self.task and change(self.task), exploration=self.exploration and change(self.exploration)
        )


class Extension(Stateful):
    """
    A special case. It overrides the seams that it needs, and calls ``proceed`` for the next extension and the core.

    It is built anew whenever the networks are. The values that it names in ``saved`` outlast that, and are saved.
    """

    parts: Parts
    #: While it is, none of its seams is called.
    is_idle = False
    #: Whether :meth:`act` changes ``predict``, which the policy's network alone then does not reproduce.
    acts_in_predict = False
    #: By key, what turns an image into a code.
    encoders: Mapping[str, FieldEncoder] = {}
    #: The tensors that it acts by. They are among the agent's parameters.
    learned: nn.Module | None = None

    @classmethod
    def for_agent(cls, settings: PcmlpSettings, codec: Codec, policy_class: type) -> "Extension | None":
        """
        The extension, or None if this agent can have no use for it.

        :param codec: Of the env's own columns, with the encoders of any networks that are being replaced
        """
        return cls()

    def attach(self, parts: Parts) -> None:
        """Called once the parts are built, and again whenever the settings, the env or the parameters are replaced."""
        self.parts = parts

    def columns(self, columns: Columns, proceed: Callable[[Columns], Columns]) -> Columns:
        """Shape the state, before each update."""
        return proceed(columns)

    def act(self, request: Request, proceed: Callable[[Request], Choice]) -> Choice:
        """Wrap the choice of real actions."""
        return proceed(request)

    def learn(self, fit: Fit, proceed: Callable[[Fit], Metrics]) -> Metrics:
        """Wrap the fit of the world model, and learn from the real steps too."""
        return proceed(fit)

    def plan(self, job: Job, proceed: Callable[[Job], Metrics]) -> Metrics:
        """Wrap one improvement of the policy."""
        return proceed(job)

    def report(self, remarks: Remarks, proceed: Callable[[Remarks], Remarks]) -> Remarks:
        """Add to what the user is told."""
        return proceed(remarks)


class Extensions(Stateful):
    """:param classes: From the outermost in, by the names that their values are saved under"""

    def __init__(self, classes: Mapping[str, type[Extension]], *arguments: Any) -> None:
        built = {name: cls.for_agent(*arguments) for name, cls in classes.items()}
        self.by_name = {name: extension for name, extension in built.items() if extension is not None}

    def attach(self, parts: Parts) -> None:
        for extension in self.by_name.values():
            extension.attach(parts)

    def around(self, seam: str, given: Given, core: Callable[[Given], Result]) -> Result:
        """Call ``core`` inside each extension's method of that name."""
        for extension in reversed(self.by_name.values()):
            if not extension.is_idle and getattr(type(extension), seam) is not getattr(Extension, seam):
                core = functools.partial(getattr(extension, seam), proceed=core)
        return core(given)

    @property
    def act_in_predict(self) -> bool:
        return any(extension.acts_in_predict for extension in self.by_name.values())

    def snapshot(self, **changes: bool) -> Snapshot:
        return {name: extension.snapshot(**changes) for name, extension in self.by_name.items()}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        for name, extension in self.by_name.items():
            extension.restore(snapshot.get(name, {}))
