"""Posing the two problems that an iteration plans for: the task, and the task with the bonus."""

import copy

import numpy as np
import torch as th

from sb3_pcmlp.agent.extension import Extension, WeightedSteps
from sb3_pcmlp.core.snapshots import Stateful
from sb3_pcmlp.cover.bonus import UNGUIDED_COEF, BonusSimulator, auto_coef, bonus_scale, reward_scale
from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.cover.sampling import fitting_set
from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.imagination.episodes import Episodes, Problem
from sb3_pcmlp.imagination.starts import N_STARTS, draw_rows, favouring_rewards, least_visited
from sb3_pcmlp.imagination.vec_env import ModelEnv
from sb3_pcmlp.sb3.settings import PcmlpSettings
from sb3_pcmlp.world_model.model import WorldModel

# This share of the explorer's start states favours the least visited places.
_FRONTIER_SHARE = 0.3


class ProblemBuilder(Stateful):
    """In each method, ``recent_share`` is the share of the real steps' probability that goes to the newest."""

    saved = ("auto_coef",)

    def __init__(
        self,
        world_model: WorldModel,
        exploring: BonusSimulator,
        cover: Cover,
        experience: Experience,
        extensions: Extension,
    ) -> None:
        self._world_model, self._exploring, self._cover = world_model, exploring, cover
        self._experience, self._extensions = experience, extensions
        #: What ``bonus_coef="auto"`` stands for.
        self.auto_coef = UNGUIDED_COEF

    def fitting_set(self, recent_share: float) -> WeightedSteps:
        """The real steps that the world model learns from, and that imagined episodes start from."""
        steps, probability = fitting_set(self._experience, self._cover, recent_share)
        return steps, self._extensions.weigh_steps(steps, probability)

    def task(self, recent_share: float, rewarding_share: float = 0.0, *, follows_log: bool = False) -> Problem:
        """
        :param rewarding_share: The share of the start states that come just before a high reward
        :param follows_log: Whether planning should start from the behaviour in the real steps
        """
        # The paper's presets do not imitate the log. They are known by their deterministic model.
        follows_log = follows_log and self._world_model.dynamics.is_stochastic
        return self._extensions.shape(self._task(recent_share, rewarding_share)._replace(follows_log=follows_log))

    def with_bonus(self, task: Problem) -> Problem:
        """The task with the bonus as it was last calibrated."""
        return self._extensions.shape(self._with_bonus(task))

    def calibrate_bonus(self, settings: PcmlpSettings) -> dict[str, float]:
        """Let the bonus catch up with the cover, the task and the settings, and return its metrics."""
        steps, weights = self._cover.reservoir.view()
        self.auto_coef, scale = UNGUIDED_COEF, 1.0
        if not settings.reward_free:
            rewards = self._world_model.task_rewards(steps)
            self.auto_coef, scale = auto_coef(steps, rewards, weights), bonus_scale(steps, rewards, weights)
        bonus = self._exploring.bonus
        bonus.coef = self.auto_coef if isinstance(settings.bonus_coef, str) else settings.bonus_coef
        metrics = (bonus.calibrate(scale) if bonus.coef else {}) | {"bonus_coef": bonus.coef}
        return {f"cover/{name}": value for name, value in metrics.items()}

    def model_env(self, n_envs: int, settings: PcmlpSettings, *, has_bonus: bool) -> ModelEnv:
        """An env on a copy of the world model."""
        live = self._world_model
        # The user's functions may not be copyable.
        shared = {id(function): function for function in (live.reward_fn, live.termination_fn, live.task.limits)}
        parts = copy.deepcopy((live, self._exploring, self._cover), shared)
        frozen = ProblemBuilder(*parts, self._experience, self._extensions)
        problem = frozen._task(0.0, 0.0, relabels=False)
        if has_bonus:
            frozen.calibrate_bonus(settings)
            problem = frozen._with_bonus(problem)
        episodes = Episodes(n_envs)
        episodes.begin(problem)
        return ModelEnv(episodes, self._experience.codec, frozen._cover.scaler)

    def _task(self, recent_share: float, rewarding_share: float, *, relabels: bool = True) -> Problem:
        world_model, (steps, probability) = self._world_model, self.fitting_set(recent_share)
        if rewarding_share:
            probability = favouring_rewards(probability, steps, world_model.task_rewards(steps), rewarding_share)
        rows = draw_rows(*(self._extensions.relabel(steps, probability) if relabels else (steps.obs, probability)))
        held, weights = self._cover.reservoir.view()
        return Problem(world_model, self._states(rows), reward_scale(world_model.task_rewards(held), weights))

    def _with_bonus(self, task: Problem) -> Problem:
        frontier = self._states(least_visited(self._cover, round(_FRONTIER_SHARE * N_STARTS)))
        starts = th.cat([frontier, task.starts[len(frontier) :]])
        scale = 1.0 if self._exploring.reward_free else task.reward_scale
        return task._replace(simulator=self._exploring, starts=starts, reward_scale=scale, explores=True)

    def _states(self, rows: np.ndarray) -> th.Tensor:
        return self._cover.scaler(self._extensions.vary_starts(rows))
