"""The behaviour policy, which chooses the actions of real steps."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.noise import ActionNoise

from sb3_pcmlp.agent.extension import Extension, Proposal
from sb3_pcmlp.agent.lookahead import LookaheadControl, split_carry, with_noise
from sb3_pcmlp.agent.schedule import TrainingSchedule
from sb3_pcmlp.core.snapshots import Stateful
from sb3_pcmlp.data import collector, replay
from sb3_pcmlp.data.adapter import Memory, ObservationAdapter, recalled, remembered
from sb3_pcmlp.data.collector import EnvStep
from sb3_pcmlp.data.experience import Experience, Origins
from sb3_pcmlp.data.returns import Source
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.planners.base import Planner
from sb3_pcmlp.sb3.function_trials import FunctionTrials, placeholder_steps
from sb3_pcmlp.sb3.settings import PcmlpSettings
from sb3_pcmlp.world_model.model import WorldModel


class BehaviourPolicy(Stateful):
    """
    Acts at random during the warm-up, and after that as the planner explores.

    It adds the lookahead and the action noise. Extensions may act in its place, or change its actions.
    """

    saved = ("memory",)

    def __init__(
        self,
        planner: Planner,
        lookahead: LookaheadControl,
        world_model: WorldModel,
        experience: Experience,
        schedule: TrainingSchedule,
        trials: FunctionTrials,
        extensions: Extension,
    ) -> None:
        self._planner, self._world_model, self._experience, self._schedule = planner, world_model, experience, schedule
        self._codec, self._trials, self._extensions = experience.codec, trials, extensions
        self._lookahead = lookahead
        #: What :meth:`act` carries from one step to the next: the planner's memory, the lookahead's, and the history.
        self.memory: Memory = None
        #: For each env, which policy chose the action of the last :meth:`act`.
        self._sources = np.zeros(0, dtype=int)
        #: The planner's memory after the last :meth:`propose`, if its caller passed no ``state``.
        self._dropped_memory: Memory = None

    def act(
        self, obs: Any, episode_start: np.ndarray, settings: PcmlpSettings, noise: ActionNoise | None
    ) -> np.ndarray:
        """The actions, in policy form, for the agent's own envs. ``obs`` is in the env's own units."""
        rows, memory = recalled(self._codec, th.as_tensor(self._codec.obs.encode(obs)), self.memory, episode_start)
        actions, memory, self._sources = self._choose(rows, memory, episode_start, settings, noise)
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
        self,
        front: ObservationAdapter,
        obs: Any,
        state: Memory,
        episode_start: np.ndarray | None,
        settings: PcmlpSettings,
    ) -> tuple[np.ndarray, Memory]:
        """The actions for a user's own loop. It takes and returns what ``predict`` does."""
        inputs = front.recall(obs, state, episode_start)
        flat, memory, n_rows = inputs.rows.cpu().numpy(), inputs.memory, len(inputs.rows)
        self._trials.run(settings, self._world_model, lambda: placeholder_steps(self._codec, flat), skips_lost=True)
        if episode_start is None:
            # A caller who never passes `state` on is in the middle of an episode more often than not.
            if state is None and self._dropped_memory and len(self._dropped_memory[0]) == n_rows:
                memory = self._dropped_memory
            episode_start = np.full(n_rows, memory is None)
        episode_start = np.broadcast_to(np.asarray(episode_start, dtype=bool), n_rows).copy()
        actions, memory, sources = self._choose(inputs.rows, memory, episode_start, settings, settings.action_noise)
        self._dropped_memory = memory if state is None else None
        self._experience.note_proposals(flat, sources)
        env_actions = front.env_action(actions if inputs.batched else actions[0], inputs.batched)
        return env_actions, front.remember(inputs, env_actions, memory)

    def take_over(self, previous: "BehaviourPolicy", n_envs: int) -> None:
        """Go on with the episodes that were running before the networks were rebuilt, perhaps with another history."""
        newest = replay.newest(self._experience.buffer, self._codec, 1)
        has_history = self._codec.obs.history.length and newest.size == n_envs
        self.memory = (newest.obs, newest.action) if has_history else None
        self._dropped_memory = previous._dropped_memory

    @th.no_grad()
    def _choose(
        self,
        rows: th.Tensor,
        memory: Memory,
        episode_start: np.ndarray,
        settings: PcmlpSettings,
        noise: ActionNoise | None,
    ) -> tuple[np.ndarray, Memory, np.ndarray]:
        """For flat observations with their history: the actions, the planner's memory, and who chose each action."""
        codec, flat = self._codec, rows.cpu().numpy()
        is_warming_up = self._schedule.is_warming_up(settings, self._experience, self._world_model)
        is_trained = self._schedule.n_updates > 0 and not is_warming_up
        sources = np.full(len(rows), Source.UNTRAINED)
        if lookahead := self._lookahead.build(settings) if is_trained else None:
            carry, memory = split_carry(lookahead, rows, memory, episode_start)
            carry = lookahead(rows.to(carry.rows), carry)
        if not is_trained and (first := self._extensions.first_actions(flat, settings)) is not None:
            actions, sources = first, np.full(len(rows), Source.FALLBACK)
        elif is_warming_up:
            actions = codec.action.random(len(rows))
        else:
            actions, memory = self._planner.explore(self._world_model.scaler(rows), memory, episode_start)
        if is_trained:
            sources[:] = np.where(self._planner.acted_for_task(memory), Source.TASK, Source.OTHER)
        if lookahead:
            actions = codec.action.from_vector(with_noise(lookahead, carry, rows, actions))
        executed = collector.executed(codec, actions.cpu(), noise)
        actor = self._planner.actor()

        def best() -> th.Tensor:
            if lookahead:
                return codec.action.from_vector(carry.action).cpu()
            # A planner that has no network adds no noise of its own.
            return (
                codec.action.from_vector(actor(0, self._world_model.scaler(rows))[0]).cpu() if actor else actions.cpu()
            )

        proposal = Proposal(flat, th.as_tensor(executed), sources, best if is_trained else None, actor)
        proposal = self._extensions.supervise(proposal, settings)
        executed, sources = self._extensions.screen_actions(flat, proposal.actions.numpy()), proposal.sources
        if lookahead:
            taken = codec.action.to_vector(th.as_tensor(executed))
            memory = *(memory or ()), carry._replace(action=taken).packed().cpu().numpy()
        return executed, memory, sources
