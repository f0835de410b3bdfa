"""Choosing real actions: for ``learn``, for ``explore`` and for ``predict``."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th

from sb3_pcmlp.agent.extension import Choice, Extensions, Parts, Request
from sb3_pcmlp.core.snapshots import Stateful
from sb3_pcmlp.data import collector, replay
from sb3_pcmlp.data.adapter import Memory, PolicyInput, recalled, remembered
from sb3_pcmlp.data.collector import EnvStep
from sb3_pcmlp.data.experience import Origins
from sb3_pcmlp.data.returns import Source
from sb3_pcmlp.data.transitions import Transitions


class BehaviourPolicy(Stateful):
    """It collects at random during the warm-up, and after that as the planner explores, with any action noise."""

    saved = ("memory",)

    def __init__(self, parts: Parts, extensions: Extensions) -> None:
        self._parts, self._extensions, self._codec = parts, extensions, parts.experience.codec
        #: What :meth:`act` carries from one step to the next: the planner's memory, the extensions', and the history.
        self.memory: Memory = None
        #: For each env, which policy chose the action of the last :meth:`act`.
        self._sources = np.zeros(0, dtype=int)
        #: The planner's memory after the last :meth:`propose`, if its caller passed no ``state``.
        self._dropped_memory: Memory = None

    def act(self, obs: Any, episode_start: np.ndarray) -> np.ndarray:
        """The actions, in policy form, for the agent's own envs. ``obs`` is in the env's own units."""
        rows, memory = recalled(self._codec, th.as_tensor(self._codec.obs.encode(obs)), self.memory, episode_start)
        request = Request(rows, memory, episode_start, is_collecting=True, env=self._parts.env)
        actions, memory, self._sources = self._choose(request, self._explore)
        self.memory = remembered(self._codec, rows, th.as_tensor(actions), memory)
        return actions

    def annotate(self, step: EnvStep) -> tuple[Transitions, Origins]:
        """The step that followed the last :meth:`act`, with its history and with the policy that took it."""
        steps, history = step.steps, self._codec.obs.history
        if history.length and self.memory:
            ends = self.memory[-2], steps.action, steps.next_obs
            steps = steps._replace(obs=ends[0], next_obs=history.pushed(*map(th.as_tensor, ends)).numpy())
        reports = map(collector.reported_success, step.variables["infos"])
        success = np.array([np.nan if report is None else np.all(report) for report in reports], dtype=float)
        return steps, Origins(step.variables["dones"].copy(), self._sources, np.arange(steps.size), success)

    def propose(
        self, inputs: PolicyInput, has_state: bool, episode_start: Any, masks: Any
    ) -> tuple[np.ndarray, Memory]:
        """The actions for a user's own loop, and the ``state``, as ``predict`` returns them."""
        memory, n_rows = inputs.memory, len(inputs.rows)
        if episode_start is None:
            # A caller who never passes `state` on is in the middle of an episode more often than not.
            if not has_state and self._dropped_memory and len(self._dropped_memory[0]) == n_rows:
                memory = self._dropped_memory
            episode_start = np.full(n_rows, memory is None)
        episode_start = np.broadcast_to(np.asarray(episode_start, dtype=bool), n_rows).copy()
        request = Request(inputs.rows, memory, episode_start, is_collecting=True, action_masks=masks)
        actions, memory, sources = self._choose(request, self._explore)
        self._dropped_memory = None if has_state else memory
        self._parts.experience.note_proposals(inputs.rows.cpu().numpy(), sources)
        return self._parts.planner.policy.front.finish(inputs, actions if inputs.batched else actions[0], memory)

    def predict(
        self, inputs: PolicyInput, episode_start: np.ndarray | None, deterministic: bool, masks: Any
    ) -> tuple[np.ndarray, Memory]:
        """The task policy's actions, as the extensions change them."""
        request = Request(inputs.rows, inputs.memory, episode_start, False, deterministic, masks)
        actions, memory, _ = self._choose(request, functools.partial(self._exploit, inputs))
        return self._parts.planner.policy.front.finish(inputs, actions if inputs.batched else actions[0], memory)

    def take_over(self, previous: "BehaviourPolicy", n_envs: int) -> None:
        """Go on with the episodes that were running before the networks were rebuilt, perhaps with another history."""
        newest = replay.newest(self._parts.experience.buffer, self._codec, 1)
        has_history = self._codec.obs.history.length and newest.size == n_envs
        self.memory = (newest.obs, newest.action) if has_history else None
        self._dropped_memory = previous._dropped_memory

    @th.no_grad()
    def _choose(self, request: Request, core: Callable[[Request], Choice]) -> tuple[np.ndarray, Memory, np.ndarray]:
        """The actions in policy form, the memory, and who chose each action."""
        if request.action_masks is not None and self._codec.action.is_continuous:
            raise ValueError("`action_masks` does not apply to an agent with these spaces. Remove it.")
        choice = self._extensions.around("act", request, core)
        actions = self._codec.limited(request.rows.cpu(), choice.actions)
        return actions.numpy(), choice.remember(self._codec.action.to_vector(actions)), choice.sources

    def _explore(self, request: Request) -> Choice:
        parts, action, n_rows = self._parts, self._codec.action, len(request.rows)
        is_warming_up = parts.schedule.is_warming_up(parts.settings, parts.experience, parts.world_model)
        state = parts.world_model.scaler(request.rows)
        if is_warming_up:
            actions, memory = action.random(n_rows), request.memory
        else:
            actions, memory = parts.planner.explore(state, request.memory, np.asarray(request.episode_start))
        executed = th.as_tensor(collector.executed(self._codec, actions.cpu(), parts.settings.action_noise))
        if is_warming_up or not parts.schedule.n_updates:
            return Choice(executed, lambda _: memory, np.full(n_rows, Source.UNTRAINED), None)

        def best() -> th.Tensor:
            # A planner that has no network adds no noise of its own.
            return (action.from_vector(act(0, state)[0]) if (act := parts.planner.actor()) else actions).cpu()

        return Choice(executed, lambda _: memory, np.full(n_rows, Source.TASK), best)

    def _exploit(self, inputs: PolicyInput, request: Request) -> Choice:
        inputs = inputs._replace(batched=True, memory=request.memory)
        env_actions, state = self._parts.planner.policy.predict(
            inputs, request.memory, request.episode_start, request.is_deterministic
        )
        actions = th.as_tensor(self._codec.action.from_env(env_actions))
        # The history is added once the actions are final.
        memory = (state[:-2] or None) if state and self._codec.obs.history.length else state
        return Choice(actions, lambda _: memory, np.full(len(actions), Source.TASK), lambda: actions)
