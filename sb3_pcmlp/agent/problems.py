"""Posing the two problems that an iteration plans for: the task, and the task with the bonus."""

import copy
import functools
from collections.abc import Callable

from sb3_pcmlp.agent.extension import Extension, WeightedSteps
from sb3_pcmlp.agent.streams import Purpose, RandomStreams
from sb3_pcmlp.cover.bonus import BonusSimulator
from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.cover.sampling import fitting_set
from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.imagination.episodes import Episodes, Problem, TransitionBatch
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
        streams: RandomStreams,
        extensions: Extension,
    ) -> None:
        self._extensions = extensions
        self._world_model, self._exploring, self._cover = world_model, exploring, cover
        self._experience, self._streams = experience, streams

    def task(self, recent_share: float, *, follows_log: bool = False) -> Problem:
        """:param follows_log: Whether planning should start from the behaviour in the real steps"""
        task = task_problem(self._world_model, self._cover, recent_share, self._extensions.vary_starts)
        # The paper's presets do not imitate the log. They are known by their deterministic model.
        follows_log = follows_log and self._world_model.dynamics.is_stochastic
        real, real_as_taken = self._real_steps(recent_share)
        task = task._replace(real=real, real_as_taken=real_as_taken, follows_log=follows_log)
        return self._extensions.shape(task)

    def with_bonus(self, task: Problem, recent_share: float) -> tuple[Problem, dict[str, float]]:
        """The explorer's problem, and the metrics of the bonus."""
        # Most relabelled steps pay for leaving things as they are, which would teach the explorer to keep away.
        task, vary = task._replace(real=task.real_as_taken), self._extensions.vary_starts
        problem, metrics = exploration_problem(task, self._exploring, self._cover, recent_share, vary)
        return self._extensions.shape(problem), metrics

    def fitting_set(self, recent_share: float) -> WeightedSteps:
        """The real steps that the world model and the critics learn from."""
        steps, probability = fitting_set(self._experience, self._cover, recent_share)
        return steps, self._extensions.weigh_steps(steps, probability)

    def model_env(self, n_envs: int, bonus_coef: float) -> ModelEnv:
        """An env on a copy of the world model, with a bonus unless its coefficient is 0."""
        live, codec = self._world_model, self._experience.codec
        # The user's functions may not be copyable.
        shared = {id(function): function for function in (live.reward_fn, live.termination_fn, live.task.limits)}
        world_model, cover, exploring = copy.deepcopy((live, self._cover, self._exploring), shared)
        problem = task_problem(world_model, cover, vary=self._extensions.vary_starts)
        if bonus_coef > 0:
            exploring.bonus.coef = bonus_coef
            problem, _ = exploration_problem(problem, exploring, cover, vary=self._extensions.vary_starts)
        episodes = Episodes(n_envs)
        episodes.begin(problem)
        return ModelEnv(episodes, codec, cover.scaler)

    def _real_steps(self, recent_share: float) -> tuple[Callable[[], TransitionBatch], Callable[[], TransitionBatch]]:
        """As the extensions relabel them, and as they were taken. They are prepared only if a planner asks."""
        world_model = self._world_model

        @functools.cache
        def both() -> tuple[TransitionBatch, TransitionBatch]:
            # A stream of their own makes them the same whichever policy asks first.
            with self._streams.seeded(Purpose.REAL_STEPS, self._experience.n_seen):
                steps, probability = self.fitting_set(recent_share)
                steps = world_model.completed(steps)
                steps = steps._replace(reward=world_model.task.net_rewards(steps))
                relabelled = self._extensions.relabel(steps, probability)
            as_taken = real_steps(world_model, steps, probability)
            is_same = relabelled[0] is steps and relabelled[1] is probability
            return as_taken if is_same else real_steps(world_model, *relabelled), as_taken

        return lambda: both()[0], lambda: both()[1]
