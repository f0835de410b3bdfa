"""Giving the world model its task: the user's reward and termination, and what the extensions add."""

from collections.abc import Iterable

from stable_baselines3.common.vec_env import VecEnv

from sb3_pcmlp.agent.extension import Extension
from sb3_pcmlp.core.snapshots import Stateful
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.sb3.function_trials import FunctionTrials
from sb3_pcmlp.sb3.settings import PcmlpSettings
from sb3_pcmlp.world_model.model import WorldModel


class TaskSetup(Stateful):
    """The user may assign new functions at any time, so the agent calls :meth:`bind` before it uses the task."""

    saved = ("is_planned",)

    def __init__(
        self, world_model: WorldModel, trials: FunctionTrials, settings: PcmlpSettings, extensions: Extension
    ) -> None:
        self._world_model, self._trials, self._settings = world_model, trials, settings
        self._extensions = extensions
        #: Whether ``plan`` has been called. Until then, a reward-free agent has no task.
        self.is_planned = False

    def bind(self, settings: PcmlpSettings, env: VecEnv | None) -> None:
        """Use the functions of these settings and of this env from now on."""
        self._settings = settings
        self._extensions.bind(settings, env)
        self._world_model.task.bind(settings.reward_fn, settings.termination_fn)

    @property
    def has_reward_fn(self) -> bool:
        return self._settings.reward_fn is not None

    def mark_planned(self) -> None:
        self.is_planned = True

    def try_on(self, sample: Transitions, chunks: Iterable[Transitions]) -> None:
        """Call the user's functions on steps before those are stored. A function may fail on just one of them."""
        known = sample.with_outcomes() if sample.has_outcome.any() else sample
        self._trials.run(self._settings, self._world_model, lambda: known, skips_lost=True)
        if self.has_reward_fn or self._settings.constraint_fn is not None:
            for steps in chunks:
                self._world_model.task.net_rewards(steps)
