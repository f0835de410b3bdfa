"""What an agent does differently in a goal env."""

import functools
from collections.abc import Callable

import numpy as np
import torch as th
from torch import nn

from sb3_pcmlp.agent.extension import Extension, Fit, Job, Metrics, Parts
from sb3_pcmlp.core.codec import GOAL_KEYS, Codec
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.extensions.goals.contact import Contact
from sb3_pcmlp.extensions.goals.failure import cost_range, lasting_cost
from sb3_pcmlp.extensions.goals.hindsight import is_at_goal, with_hindsight
from sb3_pcmlp.extensions.goals.manipulation import NearContact, exploring_cost, task_cost
from sb3_pcmlp.extensions.goals.moves import favouring_moves, seldom_moves
from sb3_pcmlp.extensions.goals.reward import GoalReward, pickle_compute_reward
from sb3_pcmlp.extensions.goals.workspace import Workspace
from sb3_pcmlp.imagination.episodes import Problem
from sb3_pcmlp.imagination.starts import draw_rows
from sb3_pcmlp.sb3.settings import PcmlpSettings

# Only the first steps tell whether `achieved_goal` is an object, since a skilled policy moves one all the time.
_FIRST_STEPS = 1000


class Goals(Extension):
    """
    Plans on the env's own ``compute_reward``, and from any state towards any goal that the env has set.

    With ``hindsight``, also towards the goals that were reached; and it favours steps that move ``achieved_goal``.
    """

    saved = "pickled", "has_object", "costs"
    learned: nn.ParameterDict

    def __init__(self, codec: Codec) -> None:
        self._achieved, self._desired = (codec.obs.fields[key].columns for key in GOAL_KEYS)
        #: Whether ``compute_reward`` gives the rewards that were paid: 1 or -1, and 0 until there are steps to tell.
        self.learned = nn.ParameterDict({"is_true": nn.Parameter(th.zeros(()), requires_grad=False)})
        #: ``compute_reward``, for an agent that is loaded without its env.
        self.pickled = b""
        #: Whether ``achieved_goal`` rests until it is touched; None until there are enough steps to be sure.
        self.has_object: bool | None = None
        #: The ``cost_range`` of the env's rewards.
        self.costs: tuple[float, float] | None = None
        self._reward_of = functools.lru_cache(1)(GoalReward.of_env)

    @classmethod
    def for_agent(cls, settings: PcmlpSettings, codec: Codec, policy_class: type) -> Extension | None:
        return cls(codec) if codec.obs.has_goal else None

    def attach(self, parts: Parts) -> None:
        super().attach(parts)
        self._has_hindsight = parts.settings.hindsight and parts.experience.codec.obs.has_comparable_goals
        task = parts.world_model.task
        # Networks that are built anew have lost the flag.
        self.learned["is_true"].masked_fill_((self.learned["is_true"] == 0) & bool(self.pickled), 1.0)
        if self.learned["is_true"] != 1:
            task.env_reward = None
        elif parts.settings.reward_fn is None:
            live = parts.env and self._reward_of(parts.env)
            task.env_reward = live or task.env_reward or GoalReward.of_pickle(self.pickled)
        task.bind(parts.settings.reward_fn, parts.settings.termination_fn)
        # A user's `reward_fn` is taken as it is.
        costs = self.costs if self._has_hindsight and parts.settings.reward_fn is None else None
        task.ending_cost = functools.partial(lasting_cost, *costs, parts.settings.gamma) if costs else None

    def learn(self, fit: Fit, proceed: Callable[[Fit], Metrics]) -> Metrics:
        """Use ``compute_reward`` for as long as it gives the rewards that real steps were paid."""
        env, held = self.parts.env, self.parts.cover.reservoir.view()[0]
        steps, self.costs = held.with_outcomes(), cost_range(held.reward, held.terminated)
        if self.learned["is_true"] != -1 and self.parts.settings.reward_fn is None and env is not None and steps.size:
            reward = self._reward_of(env)
            is_true = reward is not None and reward.explains(steps, self.parts.experience.codec)
            self.learned["is_true"].fill_(1.0 if is_true else -1.0)
            self.pickled = (self.pickled or pickle_compute_reward(env)) if is_true else b""
        self.attach(self.parts)
        return proceed(fit._replace(weigh=self._weighed) if self._has_hindsight else fit)

    def plan(self, job: Job, proceed: Callable[[Job], Metrics]) -> Metrics:
        world_model, obs, probability = self.parts.world_model, job.steps.obs, job.probability
        if self._has_hindsight:
            probability = self._weighed(job.steps, probability)
            if self._can_judge_any_goal:
                obs, probability = with_hindsight(world_model, job.steps, probability)
        # A goal does not affect the dynamics, so any goal that the env has set may go with any state. Half keep
        # their own, since the env may choose goals by the state.
        rows = draw_rows(obs, probability)
        goals = rows[th.randperm(len(rows)).numpy()][::2, self._desired]
        rows[::2] = world_model.codec.obs.with_goals(rows[::2], goals)
        starts, has_detours = world_model.scaler(rows), self._has_detours()

        def posed(problem: Problem) -> Problem:
            problem = problem._replace(starts=starts, has_detours=has_detours)
            return self._near_contact(problem, job.steps) if self._has_hindsight else problem

        return proceed(job.with_problems(posed))

    def _has_detours(self) -> bool:
        """Where a failure is dear, short slopes teach standing still. But long ones are no use through contacts."""
        has_failed = self.parts.world_model.task.ending_cost is not None
        return has_failed and "planner_kwargs.n_steps" not in self.parts.settings.given and not self._workspace()

    def _weighed(self, steps: Transitions, probability: np.ndarray) -> np.ndarray:
        is_inside, weights = self._within(self._workspace(), steps), np.zeros(steps.size)
        shares = probability[is_inside] / probability[is_inside].sum()
        weights[is_inside] = favouring_moves(shares, steps.kept(is_inside), self._achieved)
        return weights

    def _near_contact(self, problem: Problem, steps: Transitions) -> Problem:
        world_model, exploring = self.parts.world_model, self.parts.exploring
        if not (workspace := self._workspace()):
            return problem
        inside = steps.kept(self._within(workspace, steps))
        if not (contact := Contact.of(inside, world_model.codec.obs, world_model.scaler)):
            return problem
        costs = [exploring_cost(contact, exploring.bonus.coef * problem.reward_scale)] if problem.explores else []
        has_task = not (problem.explores and exploring.reward_free)
        if has_task and self._can_judge_any_goal and not self._ignores_goal():
            costs.append(task_cost(contact, world_model, workspace, world_model.task_rewards(steps)))
        if not costs:
            return problem
        return problem._replace(simulator=NearContact(problem.simulator, contact, costs, self.parts.settings.gamma))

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
        return self.parts.settings.reward_fn is not None and bool(is_at_goal(world_model, steps).all())

    @property
    def _can_judge_any_goal(self) -> bool:
        return self.parts.world_model.reward_fn is not None
