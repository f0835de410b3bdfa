"""Value iteration on a table of counts. It is exact, so there is nothing to train."""

from typing import Any

import numpy as np
import scipy
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_pcmlp.data.adapter import Memory
from sb3_pcmlp.imagination.episodes import Problem
from sb3_pcmlp.imagination.rollout import Actor
from sb3_pcmlp.planners.base import Planner, PlannerContext
from sb3_pcmlp.policies import IMPOSSIBLE, action_outputs, env_facing

# Values are refined until they change by this many reward scales. An iteration goes on from those of the last one.
_TOLERANCE, _SWEEPS_IN_AN_ITERATION, _SWEEPS_IN_A_PLAN = 1e-4, 200, 5000
_LARGEST_GAMMA = 0.999
# Each action's logit is this far below that of the next better one, so a draw gives the best that is legal.
_LOGIT_STEP = 20.0


class LookUp(BaseFeaturesExtractor):
    """For each state, the logits of its actions and then its value."""

    rows: th.Tensor

    def __init__(self, observation_space: spaces.Space, n_states: int, n_actions: int) -> None:
        super().__init__(observation_space, n_actions + 1)
        self.register_buffer("rows", th.zeros(n_states, n_actions + 1))

    def forward(self, state: th.Tensor) -> th.Tensor:
        # States run from -1 to 1.
        return self.rows[((state[:, 0] + 1) * ((len(self.rows) - 1) / 2)).round().long().clamp(0, len(self.rows) - 1)]


class TablePlanner(Planner):
    """``predict`` keeps to actions that have been tried. Collection first tries the others, wherever it can get to."""

    #: By state and action, what a mask has ruled out.
    is_illegal: th.Tensor

    def __init__(self, context: PlannerContext) -> None:
        super().__init__()
        codec, self._context = context.front.codec, context
        shape = int(codec.obs.high[0] - codec.obs.low[0]) + 1, codec.action.size
        self.policy, self.explorer = self._new_policy(*shape), self._new_policy(*shape)
        self.register_buffer("is_illegal", th.zeros(shape, dtype=th.float16, device=context.device))

    def _new_policy(self, n_states: int, n_actions: int) -> Any:
        """An SB3 policy like any other, so that saving, masks and exports need no more code."""
        context, codec = self._context, self._context.front.codec
        policy = env_facing(context.policy_class)(
            *(codec.obs.policy_space, codec.action.policy_space, lambda _: 0.0),
            net_arch=[],
            features_extractor_class=LookUp,
            features_extractor_kwargs={"n_states": n_states, "n_actions": n_actions},
        )
        policy.action_net.weight.data, policy.value_net.weight.data = (
            part.clone() for part in th.eye(n_actions + 1).split(n_actions)
        )
        policy.to(context.device).attach(context.front)
        return policy

    def update(self, task: Problem | None, exploration: Problem | None) -> dict[str, float]:
        for policy, problem in ((self.policy, task or exploration), (self.explorer, exploration or task)):
            assert problem is not None
            self._solve(policy, problem, _SWEEPS_IN_AN_ITERATION, tries_new=policy is self.explorer)
        return {}

    def plan_task(self, task: Problem, n_updates: int | None, *, is_new: bool) -> dict[str, float]:
        self._solve(self.policy, task, _SWEEPS_IN_A_PLAN if n_updates is None else n_updates, tries_new=False)
        return {}

    @th.no_grad()
    def explore(self, state: th.Tensor, memory: Memory, episode_start: np.ndarray) -> tuple[th.Tensor, Memory]:
        model: Any = self._context.task_simulator
        logits, numbers = action_outputs(self.explorer, state), model.numbers(state)
        actions = (logits + th.rand_like(logits)).argmax(dim=1)
        self.is_illegal[numbers] = (logits < IMPOSSIBLE / 2).half()
        # Until the next update, an action that was new goes to the back of the queue. Else it would be tried K times.
        is_new = model.dynamics.visits(numbers * logits.shape[1] + actions.cpu().numpy()) == 0
        rows = self.explorer.features_extractor.rows
        rows[numbers[is_new], actions[is_new]] -= _LOGIT_STEP * logits.shape[1]
        return actions[:, None], None

    def actor(self, *, is_collecting: bool = False) -> Actor:
        policy, action = self.explorer if is_collecting else self.policy, self._context.front.codec.action
        return lambda _time, state: (action.to_vector(action.from_vector(action_outputs(policy, state))),)

    @th.no_grad()
    def _solve(self, policy: Any, problem: Problem, n_sweeps: int, *, tries_new: bool) -> None:
        model: Any = self._context.task_simulator
        (pairs, following, counts), n_actions = model.dynamics.steps(), model.dynamics.n_actions
        seen, rows = np.unique(np.append(pairs // n_actions, following)), policy.features_extractor.rows
        # What has not been tried is taken to lead nowhere, and the explorer is paid the whole bonus for it for ever.
        new = np.setdiff1d((seen[:, None] * n_actions + np.arange(n_actions)), pairs)
        new = new[self.is_illegal.cpu().numpy().ravel()[new] == 0]
        new = new if tries_new else new[~np.isin(new // n_actions, pairs // n_actions)]
        pairs, following = np.append(pairs, new), np.append(following, new // n_actions)
        action = th.eye(n_actions, device=rows.device)[pairs % n_actions]
        outcome = problem.simulator.expected_outcome(model.states(pairs // n_actions), action, model.states(following))
        rewards, ends = (part.double().cpu().numpy() for part in outcome)
        if problem.explores and len(new) and len(counts):
            # As in R-max, it also pays more than any step so far. Else a small sure reward would end the search.
            tried, untried = np.split(rewards, [len(counts)])
            untried += max(tried.max() - untried.max(), 0) + problem.reward_scale

        places = np.searchsorted(seen, pairs // n_actions) * n_actions + pairs % n_actions
        counts = np.append(counts, np.ones(len(new)))
        visits = np.bincount(places, counts, len(seen) * n_actions)
        shares, gamma = counts / visits[places], min(self._context.gamma, _LARGEST_GAMMA)
        paid = np.where(visits > 0, np.bincount(places, shares * np.nan_to_num(rewards), len(visits)), -np.inf)
        # By action first, which makes the maximum over them fast.
        order = np.arange(len(visits)).reshape(-1, n_actions).T.ravel()
        goes_on = gamma * shares * (1 - ends), (places, np.searchsorted(seen, following))
        transitions, paid = scipy.sparse.csr_array(goes_on, shape=(len(visits), len(seen)))[order], paid[order]
        values = rows[seen, -1].double().cpu().numpy()
        for _ in range(max(n_sweeps, 1)):
            action_values = (paid + transitions @ values).reshape(n_actions, -1)
            values, before = np.nan_to_num(action_values.max(axis=0), neginf=0), values
            if np.abs(values - before).max() < _TOLERANCE * problem.reward_scale:
                break
        # Equal values share a rank, and so are drawn equally often.
        ranks = scipy.stats.rankdata(-action_values, method="dense", axis=0) - 1
        rows[seen] = th.as_tensor(np.vstack([-_LOGIT_STEP * ranks, values]).T).to(rows)
        policy.value_scale[1] = 1.0
