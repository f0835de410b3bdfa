"""The one interface between the core and the special cases in ``extensions/``."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv

from sb3_pcmlp.core.codec import Codec, Layout
from sb3_pcmlp.core.snapshots import Snapshot, Stateful
from sb3_pcmlp.cover.bonus import BonusSimulator
from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.imagination.episodes import Problem
from sb3_pcmlp.imagination.rollout import Actor
from sb3_pcmlp.planners.base import Planner, PlannerContext
from sb3_pcmlp.planners.trpo.learner import Improve, Improvement
from sb3_pcmlp.sb3.settings import PcmlpSettings
from sb3_pcmlp.world_model.model import WorldModel

#: Real steps, and how often each should be drawn.
WeightedSteps = tuple[Transitions, np.ndarray]


class Blueprint(NamedTuple):
    """What is known of an agent before its networks are built."""

    settings: PcmlpSettings
    #: Of the env's spaces, with no derived columns, and with zeros for each code. ``Parts`` has the full one.
    codec: Codec
    planner_class: type
    #: False if any part is the user's own class, since that was written for the env's observations as they are.
    takes_any_inputs: bool
    policy_class: type
    #: That of the networks which these replace, if any.
    former_layout: Layout | None


class Parts(NamedTuple):
    """What an extension works with. They stay the same objects for as long as it lives."""

    experience: Experience
    cover: Cover
    world_model: WorldModel
    #: The world model with the bonus added to its reward.
    exploring: BonusSimulator


class Proposal(NamedTuple):
    """The actions that the agent means to take in a real step. Actions are on the CPU, and in policy form."""

    #: The flat observations, with their history.
    rows: np.ndarray
    actions: th.Tensor
    #: For each, the :class:`~sb3_pcmlp.data.returns.Source` that chose it.
    sources: np.ndarray
    #: Gives what the task policy would do with no noise. It is None until the agent has been trained.
    best: Callable[[], th.Tensor] | None
    task_actor: Actor | None


class ActionRequest(NamedTuple):
    """One call for actions: of ``predict``, of ``explore``, or for a step of ``learn``."""

    #: Gives the flat observations, in the env's units.
    rows: Callable[[], np.ndarray]
    #: The arguments of the call that are meant for extensions. None stands for "not given".
    options: Mapping[str, Any]
    #: Whether the actions are for steps that the agent will learn from, and so pass ``screen_actions``.
    is_collecting: bool
    #: The agent's own envs, if the actions are for those.
    env: VecEnv | None = None


class Extension(Stateful):
    """
    A special case. It overrides the hooks that it needs; by default each changes nothing.

    It is built anew whenever the networks are. The values that it names in ``saved`` outlast that, and are saved.
    """

    parts: Parts
    #: The arguments of ``predict`` and ``explore`` that it takes.
    options: ClassVar[tuple[str, ...]] = ()

    # Building, in this order.

    @classmethod
    def for_agent(cls, blueprint: Blueprint) -> "Extension | None":
        """The extension, or None if this agent can have no use for it."""
        return cls()

    def layout(self, layout: Layout) -> Layout:
        """Choose the columns that are derived from an observation."""
        return layout

    def attach(self, parts: Parts) -> None:
        self.parts = parts

    def extend_context(self, context: PlannerContext) -> PlannerContext:
        """Add to what the planner is built with."""
        return context

    def attach_planner(self, planner: Planner) -> None:
        """See the planner once it is built."""

    def export_obstacle(self) -> str | None:
        """Why the policy's network alone would not act as ``predict`` does, with the remedy; None if it would."""
        return None

    # Real steps.

    def bind(self, settings: PcmlpSettings, env: VecEnv | None) -> None:
        """Take up the settings and the env in force. It is called before the task is used, since both may change."""

    @contextmanager
    def acting(self, request: ActionRequest) -> Iterator[None]:
        """Wrap the choice of actions."""
        yield

    def first_actions(self, rows: np.ndarray, settings: PcmlpSettings) -> th.Tensor | None:
        """Act in place of an untrained agent, in policy form. With None, the agent does."""
        return None

    def supervise(self, proposal: Proposal, settings: PcmlpSettings) -> Proposal:
        """Change the actions of a real step. It is called once for each, in order."""
        return proposal

    def screen_actions(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Have the last word on the actions of real steps, which are in policy form, for these flat observations."""
        return actions

    def observe(self, steps: Transitions) -> None:
        """See new real steps, before they are counted."""

    # An iteration, in this order.

    def revise_columns(self) -> bool:
        """Change how observations are flattened, and say so. All networks then learn anew, from replay."""
        return False

    def forget_columns(self) -> None:
        """Some extension has done that, so flat observations that were kept are void."""

    def reads_any_column(self) -> bool:
        """True stops the agent from hiding columns that look like noise, because this extension may read them."""
        return False

    def weigh_steps(self, steps: Transitions, probability: np.ndarray) -> np.ndarray:
        """Change how often each real step is drawn, to fit the world model or to start from."""
        return probability

    def fit(self, gradient_steps: int, batch_size: int, learning_rate: float) -> None:
        """Train networks of its own, after the world model and with its effort."""

    def relabel(self, steps: Transitions, probability: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The flat observations that imagined episodes may start from, and how often each is drawn."""
        return steps.obs, probability

    def vary_starts(self, rows: np.ndarray) -> np.ndarray:
        """Change those that have been drawn."""
        return rows

    def shape(self, problem: Problem) -> Problem:
        """Change the task, or the task with the bonus, which ``problem.explores`` tells apart."""
        return problem

    def improve(self, job: Improvement, proceed: Improve) -> dict[str, float]:
        """Wrap the improvement of the policy network: ``proceed`` does it, and returns its metrics."""
        return proceed(job)

    # Reporting.

    def metrics(self) -> dict[str, float]:
        """To be logged after each iteration."""
        return {}

    def notes(self) -> list[str]:
        """Sentences for the report of ``diagnose``."""
        return []


class Extensions(Extension):
    """
    All that an agent has, as one. Each hook goes through them in order, so the first one's ``improve`` is outermost.

    :param classes: By the names that their values are saved under
    """

    def __init__(self, classes: Mapping[str, type[Extension]], blueprint: Blueprint) -> None:
        built = {name: cls.for_agent(blueprint) for name, cls in classes.items()}
        self.by_name = {name: extension for name, extension in built.items() if extension is not None}

    def snapshot(self) -> Snapshot:
        return {name: extension.snapshot() for name, extension in self.by_name.items()}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        for name, extension in self.by_name.items():
            extension.restore(snapshot.get(name, {}))

    def layout(self, layout: Layout) -> Layout:
        for extension in self.by_name.values():
            layout = extension.layout(layout)
        return layout

    def attach(self, parts: Parts) -> None:
        for extension in self.by_name.values():
            extension.attach(parts)

    def extend_context(self, context: PlannerContext) -> PlannerContext:
        for extension in self.by_name.values():
            context = extension.extend_context(context)
        return context._replace(around_improve=self.improve)

    def attach_planner(self, planner: Planner) -> None:
        for extension in self.by_name.values():
            extension.attach_planner(planner)

    def export_obstacle(self) -> str | None:
        return next(filter(None, (extension.export_obstacle() for extension in self.by_name.values())), None)

    @contextmanager
    def acting(self, request: ActionRequest) -> Iterator[None]:
        for name, value in request.options.items():
            if value is not None and not any(name in extension.options for extension in self.by_name.values()):
                raise ValueError(f"`{name}` does not apply to an agent with these spaces. Remove it.")
        with ExitStack() as stack:
            for extension in self.by_name.values():
                stack.enter_context(extension.acting(request))
            yield

    def bind(self, settings: PcmlpSettings, env: VecEnv | None) -> None:
        for extension in self.by_name.values():
            extension.bind(settings, env)

    def first_actions(self, rows: np.ndarray, settings: PcmlpSettings) -> th.Tensor | None:
        answers = (extension.first_actions(rows, settings) for extension in self.by_name.values())
        return next((answer for answer in answers if answer is not None), None)

    def supervise(self, proposal: Proposal, settings: PcmlpSettings) -> Proposal:
        for extension in self.by_name.values():
            proposal = extension.supervise(proposal, settings)
        return proposal

    def screen_actions(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        for extension in self.by_name.values():
            actions = extension.screen_actions(rows, actions)
        return actions

    def observe(self, steps: Transitions) -> None:
        for extension in self.by_name.values():
            extension.observe(steps)

    def revise_columns(self) -> bool:
        answers = [extension.revise_columns() for extension in self.by_name.values()]
        return any(answers)

    def forget_columns(self) -> None:
        for extension in self.by_name.values():
            extension.forget_columns()

    def reads_any_column(self) -> bool:
        return any(extension.reads_any_column() for extension in self.by_name.values())

    def weigh_steps(self, steps: Transitions, probability: np.ndarray) -> np.ndarray:
        for extension in self.by_name.values():
            probability = extension.weigh_steps(steps, probability)
        return probability

    def fit(self, gradient_steps: int, batch_size: int, learning_rate: float) -> None:
        for extension in self.by_name.values():
            extension.fit(gradient_steps, batch_size, learning_rate)

    def vary_starts(self, rows: np.ndarray) -> np.ndarray:
        for extension in self.by_name.values():
            rows = extension.vary_starts(rows)
        return rows

    def relabel(self, steps: Transitions, probability: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        answers = (extension.relabel(steps, probability) for extension in self.by_name.values())
        return next((answer for answer in answers if answer[0] is not steps.obs), (steps.obs, probability))

    def shape(self, problem: Problem) -> Problem:
        for extension in self.by_name.values():
            problem = extension.shape(problem)
        return problem

    def improve(self, job: Improvement, proceed: Improve) -> dict[str, float]:
        for extension in reversed(self.by_name.values()):
            proceed = functools.partial(extension.improve, proceed=proceed)
        return proceed(job)

    def metrics(self) -> dict[str, float]:
        return {name: value for extension in self.by_name.values() for name, value in extension.metrics().items()}

    def notes(self) -> list[str]:
        return [note for extension in self.by_name.values() for note in extension.notes()]
