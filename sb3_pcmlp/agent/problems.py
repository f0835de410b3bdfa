"""Posing the two problems that an iteration plans for: the task, and the task with the bonus."""

import copy
import functools
from collections.abc import Callable

from sb3_pcmlp.agent.streams import Purpose, RandomStreams
from sb3_pcmlp.agent.task_setup import TaskSetup
from sb3_pcmlp.cover.bonus import BonusSimulator
from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.cover.sampling import fitting_set
from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.imagination.contact import Contact
from sb3_pcmlp.imagination.episodes import Episodes, Problem, RealSteps
from sb3_pcmlp.imagination.starts import exploration_problem, real_steps, task_problem
from sb3_pcmlp.imagination.vec_env import ModelEnv
from sb3_pcmlp.world_model.model import WorldModel


class ProblemBuilder:
    """In each method, ``recent_share`` is the share of the start states and real steps that goes to the newest."""

    def __init__(
        self,
        world_model: WorldModel,
        exploring: BonusSimulator,
        cover: Cover,
        experience: Experience,
        task_setup: TaskSetup,
        streams: RandomStreams,
    ) -> None:
        self._world_model, self._exploring, self._cover = world_model, exploring, cover
        self._experience, self._task_setup, self._streams = experience, task_setup, streams

    def task(self, recent_share: float, bonus_coef: float, *, follows_log: bool = False) -> Problem:
        """
        :param bonus_coef: A forbidden step is made to cost more than a bonus of this size could pay for it
        :param follows_log: Whether planning should start from the behaviour in the real steps
        """
        task = task_problem(self._world_model, self._cover, recent_share)
        self._task_setup.price_violations(bonus_coef, task.reward_scale)
        # The paper's presets do not imitate the log. They are known by their deterministic model.
        follows_log = follows_log and self._world_model.dynamics.has_chance
        return task._replace(real=self._real_steps(recent_share, has_hindsight=True), follows_log=follows_log)

    def with_bonus(self, task: Problem, recent_share: float) -> tuple[Problem, dict[str, float]]:
        """The explorer's problem, and the metrics of the bonus."""
        codec, contact = self._experience.codec, None
        if codec.obs.layout.shows_gap:
            task, contact = self._for_exploring_goals(task, recent_share)
        return exploration_problem(task, self._exploring, self._cover, codec, recent_share, contact)

    def _for_exploring_goals(self, task: Problem, recent_share: float) -> tuple[Problem, Contact | None]:
        # Most hindsight goals pay for leaving things where they lie, which would teach the explorer to keep away.
        task = task._replace(real=self._real_steps(recent_share, has_hindsight=False))
        return task, Contact.of(self._experience.steps(), self._experience.codec.obs, self._cover.scaler)

    def model_env(self, n_envs: int, bonus_coef: float) -> ModelEnv:
        """An env on a copy of the world model, with a bonus unless its coefficient is 0."""
        live, codec = self._world_model, self._experience.codec
        # The user's functions may not be copyable.
        shared = {id(function): function for function in (live.reward_fn, live.termination_fn, live.task.limits)}
        world_model, cover, exploring = copy.deepcopy((live, self._cover, self._exploring), shared)
        problem = task_problem(world_model, cover)
        if bonus_coef > 0:
            exploring.bonus.coef = bonus_coef
            problem, _ = exploration_problem(problem, exploring, cover, codec)
        episodes = Episodes(n_envs)
        episodes.begin(problem)
        return ModelEnv(episodes, codec, cover.scaler)

    def _real_steps(self, recent_share: float, *, has_hindsight: bool) -> Callable[[], RealSteps]:
        """They are prepared only if a planner asks for them."""

        @functools.cache
        def real() -> RealSteps:
            # A stream of their own makes them the same whichever policy asks first.
            with self._streams.seeded(Purpose.REAL_STEPS, self._experience.n_seen):
                steps, probability = fitting_set(self._experience, self._cover, recent_share)
                steps = self._world_model.completed(steps)
                return real_steps(self._world_model, steps, probability, has_hindsight=has_hindsight)

        return real
