"""Choosing what the networks see: how many past steps, and which columns of the observation."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sb3_pcmlp.core.codec import Codec, Layout
from sb3_pcmlp.core.snapshots import Stateful
from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.data import replay
from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.sb3.former_defaults import FormerParts
from sb3_pcmlp.sb3.settings import PcmlpSettings
from sb3_pcmlp.world_model import probe
from sb3_pcmlp.world_model.model import WorldModel
from sb3_pcmlp.world_model.probe import Verdict


class Architecture(NamedTuple):
    """What decides the shapes of an agent's networks, where the user has not."""

    history: int
    #: The parts of an earlier release, in place of the defaults.
    former: FormerParts | None = None


class InputSelector(Stateful):
    """Each time the real steps have doubled, it looks for a history that would help, and for columns that do not."""

    saved = "probed_at", "verdict_fields", "ignored", "inert"

    def __init__(self) -> None:
        #: The count of real steps at the last probe, and the fields of its :class:`Verdict`.
        self.probed_at = 0
        self.verdict_fields: tuple | None = None
        #: The columns of the flat observation that are hidden from every network.
        self.ignored: list[int] = []
        #: The columns that no action moves. They earn no bonus.
        self.inert: list[int] = []

    def forget(self) -> None:
        """The columns mean something else now, so the next iteration probes them again."""
        self.restore(InputSelector().snapshot())

    @property
    def verdict(self) -> Verdict:
        """What the last probe found, whether or not the agent could act on it."""
        return Verdict(*self.verdict_fields) if self.verdict_fields else Verdict(0, 1.0, [], [])

    def probe(
        self,
        settings: PcmlpSettings,
        experience: Experience,
        world_model: WorldModel,
        model_errors: Callable[[], np.ndarray | None],
    ) -> bool:
        """
        Examine the newest real steps if that is due, and return whether there is a new verdict to :meth:`adopt`.

        :param model_errors: Gives the world model's error in each column, and then in the reward
        """
        is_due = replay.count(experience.buffer) >= probe.FEWEST_STEPS and experience.n_seen >= 2 * self.probed_at
        if not (settings.chosen and is_due):
            return False
        own = experience.codec
        codec = Codec(
            own.obs.space, own.action.space, Layout(probe.longest_history(own), encoders=own.obs.layout.encoders)
        )
        if (steps := experience.newest(probe.MOST_STEPS, codec)).size < probe.FEWEST_STEPS:
            return False
        # The probe takes these for the errors of a model that sees no history.
        errors = None if settings.history else model_errors()
        verdict = probe.examine(steps, world_model.task_rewards(steps), codec, errors)
        self.probed_at, self.verdict_fields = experience.n_seen, tuple(verdict)
        # The paper's model takes the observations as they come, and a frozen model cannot adapt to other inputs.
        return bool(world_model.dynamics.is_stochastic and settings.gradient_steps)

    def adopt(
        self, settings: PcmlpSettings, experience: Experience, cover: Cover, can_reshape: bool, can_hide: bool
    ) -> Architecture | None:
        """
        Hide the columns that the verdict calls useless. If it calls for new networks, return their architecture.

        :param can_reshape: Whether the agent's classes work with other inputs than the env's observations
        :param can_hide: Whether the extensions can do without those columns
        """
        verdict = self.verdict
        # Limits and rewards of the user's own may read any column, and a reward that is still to come may need it.
        reads_any = settings.constraint_fn or settings.termination_fn or settings.reward_free
        ignored = verdict.useless if can_hide and not reads_any else []
        # New networks learn everything again from replay, so that must still hold every step.
        can_rebuild = can_reshape and replay.count(experience.buffer) >= experience.n_seen
        adds_history = can_rebuild and "history" not in settings.given and verdict.history > settings.history
        is_changed = (ignored, verdict.inert) != (self.ignored, self.inert)
        self.ignored, self.inert = ignored, verdict.inert
        if adds_history:
            return Architecture(verdict.history)
        if is_changed:
            self.apply_to(cover, experience.codec)
            cover.rescale(anew=True)
        return None

    def apply_to(self, cover: Cover, codec: Codec) -> None:
        """Hide the columns in the cover's scaling, which all networks share."""
        cover.scaler.ignored = codec.obs.copies(self.ignored)
        cover.inert = self.inert
