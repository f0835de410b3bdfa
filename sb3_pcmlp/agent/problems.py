"""Posing the two problems that an iteration plans for: the task, and the task with the bonus."""

import copy
import dataclasses

from sb3_pcmlp.agent.extension import Job, Parts
from sb3_pcmlp.core.snapshots import Stateful
from sb3_pcmlp.cover.bonus import UNGUIDED_COEF, auto_coef, bonus_scale, reward_scale, searches_gaps
from sb3_pcmlp.imagination.episodes import Episodes, Problem
from sb3_pcmlp.imagination.starts import draw_rows, favouring_rewards
from sb3_pcmlp.imagination.vec_env import ModelEnv


class ProblemBuilder(Stateful):
    saved = ("auto_coef",)

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        #: What ``bonus_coef="auto"`` stands for.
        self.auto_coef = UNGUIDED_COEF

    def pose(self, recent_share: float, rewarding_share: float, effort: float, *, has_bonus: bool) -> Job:
        """
        With the bonus as it was last calibrated.

        :param recent_share: The share of the start states that comes from the newest real steps
        :param rewarding_share: The share that comes from just before a high reward
        """
        parts, world_model = self._parts, self._parts.world_model
        steps, probability = parts.experience.weighted_steps(recent_share, parts.cover.steps_per_policy)
        if rewarding_share:
            probability = favouring_rewards(probability, steps, world_model.task_rewards(steps), rewarding_share)
        held, weights = parts.cover.reservoir.view()
        starts = world_model.scaler(draw_rows(steps.obs, probability))
        task = Problem(world_model, starts, reward_scale(world_model.task_rewards(held), weights), effort)
        if not has_bonus:
            return Job(task, None, steps, probability)
        exploration = task._replace(simulator=parts.exploring, explores=True)
        if parts.exploring.reward_free:
            exploration = exploration._replace(reward_scale=1.0)
        return Job(task, exploration, steps, probability)

    def calibrate_bonus(self) -> dict[str, float]:
        """Let the bonus catch up with the cover, the task and the settings, and return its metrics."""
        settings, bonus = self._parts.settings, self._parts.exploring.bonus
        steps, weights = self._parts.cover.reservoir.view()
        self.auto_coef, scale = UNGUIDED_COEF, 1.0
        if not settings.reward_free:
            rewards = self._parts.world_model.task_rewards(steps)
            self.auto_coef, scale = auto_coef(steps, rewards, weights), bonus_scale(steps, rewards, weights)
        learns_reward = not settings.reward_free and self._parts.world_model.reward_fn is None
        is_turn = searches_gaps(steps, self._parts.experience.n_seen, settings.steps_per_iteration)
        self._parts.cover.narrow(settings.bonus_coef == "auto" and learns_reward and is_turn)
        bonus.coef = self.auto_coef if isinstance(settings.bonus_coef, str) else settings.bonus_coef
        metrics = (bonus.calibrate(scale) if bonus.coef else {}) | {"bonus_coef": bonus.coef}
        return {f"cover/{name}": value for name, value in metrics.items()}

    def model_env(self, n_envs: int, *, has_bonus: bool) -> ModelEnv:
        """An env on a copy of the world model."""
        parts, task = self._parts, self._parts.world_model.task
        # The user's functions may not be copyable.
        shared = {id(function): function for function in (task.reward_fn, task.termination_fn, task.limits)}
        copies = copy.deepcopy({name: getattr(parts, name) for name in ("world_model", "exploring", "cover")}, shared)
        frozen = ProblemBuilder(dataclasses.replace(parts, **copies))
        if has_bonus:
            frozen.calibrate_bonus()
        job, episodes = frozen.pose(0.0, 0.0, 1.0, has_bonus=has_bonus), Episodes(n_envs)
        episodes.begin(*filter(None, [job.exploration or job.task]))
        return ModelEnv(episodes, parts.experience.codec, copies["cover"].scaler)
