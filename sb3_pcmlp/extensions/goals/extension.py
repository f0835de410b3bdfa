"""What an agent does differently in a goal env."""

from typing import ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv

from sb3_pcmlp.agent.extension import Blueprint, Extension
from sb3_pcmlp.core.codec import GOAL_KEYS, Layout
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.extensions.goals.contact import Contact
from sb3_pcmlp.extensions.goals.hindsight import is_at_goal, with_hindsight
from sb3_pcmlp.extensions.goals.manipulation import NearContact, exploring_cost, task_cost
from sb3_pcmlp.extensions.goals.moves import favouring_moves, seldom_moves
from sb3_pcmlp.extensions.goals.reward import GoalReward, pickle_compute_reward
from sb3_pcmlp.extensions.goals.workspace import Workspace
from sb3_pcmlp.imagination.episodes import Problem
from sb3_pcmlp.planners.trpo.slope_planner import SlopePlanner
from sb3_pcmlp.sb3.settings import PcmlpSettings

# Only the first steps tell whether `achieved_goal` is an object, since a skilled policy moves one all the time.
_FIRST_STEPS = 1000


class Goals(Extension):
    """Plans on the env's own ``compute_reward``, and from any state towards any goal that the env has set."""

    saved: ClassVar[tuple[str, ...]] = "is_true", "pickled"

    def __init__(self, blueprint: Blueprint) -> None:
        self._settings = blueprint.settings
        self._env: VecEnv | None = None
        self._achieved, self._desired = (blueprint.codec.obs.fields[key].columns for key in GOAL_KEYS)
        #: Whether ``compute_reward`` gives the rewards that were paid; None until there are steps to tell.
        self.is_true: bool | None = None
        #: ``compute_reward``, for an agent that is loaded without its env.
        self.pickled = b""

    @classmethod
    def for_agent(cls, blueprint: Blueprint) -> Extension | None:
        obs = blueprint.codec.obs
        # The other planners keep to the paper's way.
        if obs.has_comparable_goals and blueprint.planner_class is SlopePlanner and blueprint.takes_any_inputs:
            return HindsightGoals(blueprint)
        return Goals(blueprint) if obs.has_goal else None

    def bind(self, settings: PcmlpSettings, env: VecEnv | None) -> None:
        self._settings, self._env = settings, env
        task = self.parts.world_model.task
        if not self.is_true:
            task.env_reward = None
        elif settings.reward_fn is None:
            live = None if env is None else GoalReward.of_env(env)
            task.env_reward = live or task.env_reward or GoalReward.of_pickle(self.pickled)

    def observe(self, steps: Transitions) -> None:
        """Use ``compute_reward`` for as long as it gives the rewards that real steps were paid."""
        settings, env, world_model = self._settings, self._env, self.parts.world_model
        if settings.reward_fn is not None or env is None:
            return
        if self.is_true is not False and (steps := steps.with_outcomes()).size:
            reward = GoalReward.of_env(env)
            self.is_true = reward is not None and reward.explains(steps, world_model.codec)
            if self.is_true and not self.pickled:
                self.pickled = pickle_compute_reward(env)
        self.bind(settings, env)
        world_model.set_task(None, settings.termination_fn)

    def vary_starts(self, rows: np.ndarray) -> np.ndarray:
        # A goal does not affect the dynamics, so any goal that the env has set may go with any state. Half keep
        # their own, since the env may choose goals by the state.
        goals = rows[th.randperm(len(rows)).numpy()][::2, self._desired]
        rows[::2] = self.parts.world_model.codec.obs.with_goals(rows[::2], goals)
        return rows


class HindsightGoals(Goals):
    """Also starts towards the goals that were reached, and looks for the steps that move ``achieved_goal``."""

    saved = (*Goals.saved, "has_object")
    #: Whether ``achieved_goal`` rests until it is touched; None until there are enough steps to be sure.
    has_object: bool | None = None

    def layout(self, layout: Layout) -> Layout:
        return layout._replace(shows_gap=True)

    def weigh_steps(self, steps: Transitions, probability: np.ndarray) -> np.ndarray:
        is_inside, weights = self._within(self._workspace(), steps), np.zeros(steps.size)
        shares = probability[is_inside] / probability[is_inside].sum()
        weights[is_inside] = favouring_moves(shares, steps.kept(is_inside), self._achieved)
        return weights

    def relabel(self, steps: Transitions, probability: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self._can_judge_any_goal:
            return steps.obs, probability
        return with_hindsight(self.parts.world_model, steps, probability)

    def shape(self, problem: Problem) -> Problem:
        experience, cover, world_model, exploring = self.parts
        if not (workspace := self._workspace()):
            return problem
        steps = experience.steps()
        if not (contact := Contact.of(steps.kept(self._within(workspace, steps)), experience.codec.obs, cover.scaler)):
            return problem
        costs = [exploring_cost(contact, exploring.bonus.coef * problem.reward_scale)] if problem.explores else []
        has_task = not (problem.explores and exploring.reward_free)
        if has_task and self._can_judge_any_goal and not self._ignores_goal():
            costs.append(task_cost(contact, world_model, workspace, world_model.task_rewards(steps)))
        if not costs:
            return problem
        return problem._replace(simulator=NearContact(problem.simulator, contact, costs, self._settings.gamma))

    def _within(self, workspace: Workspace | None, steps: Transitions) -> np.ndarray:
        """Whether each step starts in the workspace. All count if there is none, or no step is in it."""
        if workspace and (is_inside := workspace.holds(steps.obs[:, self._achieved])).any():
            return is_inside
        return np.ones(steps.size, dtype=bool)

    def _workspace(self) -> Workspace | None:
        """None unless ``achieved_goal`` is an object that has to be touched."""
        reservoir = self.parts.cover.reservoir
        steps, has_object = reservoir.view()[0], self.has_object
        if has_object is None and steps.size:
            has_object = seldom_moves((steps.next_obs - steps.obs)[:_FIRST_STEPS, self._achieved])
            self.has_object = has_object if steps.size >= _FIRST_STEPS else None
        if not (has_object and len(starts := reservoir.read_episode_starts())):
            return None
        workspace = Workspace.of(steps, starts, self._achieved, self._desired)
        return workspace.unbounded() if self._ignores_goal() else workspace

    def _ignores_goal(self) -> bool:
        """Whether a user's ``reward_fn`` pays the same wherever the goal is, and so sets another task."""
        world_model, steps = self.parts.world_model, self.parts.cover.reservoir.view()[0]
        return self._settings.reward_fn is not None and bool(is_at_goal(world_model, steps).all())

    @property
    def _can_judge_any_goal(self) -> bool:
        return self.parts.world_model.reward_fn is not None
