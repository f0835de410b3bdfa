"""Each time the real steps have doubled, a probe looks for a history that would help, and for columns that do not."""

from collections.abc import Callable

import numpy as np

from sb3_pcmlp.agent import assembly
from sb3_pcmlp.agent.extension import Columns, Extension, Parts
from sb3_pcmlp.core.codec import Codec, Layout
from sb3_pcmlp.data import replay
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.diagnosis.report import Finding, Remarks
from sb3_pcmlp.extensions.inputs import probe
from sb3_pcmlp.extensions.inputs.probe import Verdict
from sb3_pcmlp.extensions.inputs.redundancy import fit_readout
from sb3_pcmlp.sb3.settings import FUNCTIONS, PcmlpSettings

_MOST_NAMED = 3


class Inputs(Extension):
    saved = of_columns = "probed_at", "verdict_fields", "redundant", "readout"

    def __init__(self) -> None:
        #: The count of real steps at the last probe, and the fields of its :class:`Verdict`.
        self.probed_at = 0
        self.verdict_fields: tuple | None = None
        #: The columns that are not needed, and how they follow from the others, as from :func:`fit_readout`.
        self.redundant: list[int] = []
        self.readout: tuple[np.ndarray, ...] | None = None

    @classmethod
    def for_agent(cls, settings: PcmlpSettings, codec: Codec, policy_class: type) -> Extension | None:
        return cls() if settings.chosen and not settings.is_tabular else None

    @property
    def verdict(self) -> Verdict:
        """What the last probe found, whether or not the agent could act on it."""
        return Verdict(*self.verdict_fields) if self.verdict_fields else Verdict(0, 1.0, [], [])

    @property
    def _may_hide(self) -> bool:
        """The user's functions may read any column, and so may a reward that is still to come."""
        settings = self.parts.settings
        return settings.hide_noise and not settings.reward_free and all(settings[name] is None for name in FUNCTIONS)

    def attach(self, parts: Parts) -> None:
        super().attach(parts)
        parts.world_model.scaler.read_out(self.readout)

    def columns(self, columns: Columns, proceed: Callable[[Columns], Columns]) -> Columns:
        settings, experience = self.parts.settings, self.parts.experience
        # `set_parameters` may have brought in networks that were trained on the hidden columns.
        is_relied_on = self.redundant and self._is_trained and self.parts.world_model.scaler.scale[self.redundant].any()
        if is_relied_on or not self._may_hide:
            self.redundant = []
        # A frozen model cannot adapt to other inputs.
        is_new, verdict, can_adapt = self._probe(), self.verdict, settings.gradient_steps != 0
        if can_adapt:
            ignored = sorted({*verdict.useless, *self.redundant}) if self._may_hide else []
            columns = columns._replace(ignored=ignored, inert=verdict.inert if settings.hide_noise else [])
        # New networks learn everything again from replay, so that must still hold every step.
        can_grow = can_adapt and settings.adds_history and replay.count(experience.buffer) >= experience.n_seen
        if (
            is_new
            and can_grow
            and verdict.history > columns.history
            and assembly.works_with(self.parts, verdict.history)
        ):
            columns = columns._replace(history=verdict.history)
        return proceed(columns)

    @property
    def _is_trained(self) -> bool:
        """A policy may have come from ``set_parameters``, without its model."""
        learner = self.parts.planner.learner
        return bool(self.parts.world_model.is_fitted or (learner and learner.policy.value_scale.any()))

    def _find_redundant(self, steps: Transitions, rewards: np.ndarray, codec: Codec) -> None:
        """Trained networks rely on all that they see. So they only ever get columns back."""
        if self._may_hide and (self.redundant or not self._is_trained):
            self.redundant = probe.find_redundant(steps, rewards, codec, self.redundant)
            self.readout = fit_readout(steps.obs[:, : codec.obs.n_read], self.redundant) if self.redundant else None
            self.parts.world_model.scaler.read_out(self.readout)

    def _probe(self) -> bool:
        """Examine the newest real steps if that is due, and return whether there is a new verdict."""
        parts, experience, own = self.parts, self.parts.experience, self.parts.experience.codec
        if replay.count(experience.buffer) < probe.FEWEST_STEPS or experience.n_seen < 2 * self.probed_at:
            return False
        layout = Layout(probe.longest_history(own), encoders=own.obs.layout.encoders)
        codec = Codec(own.obs.space, own.action.space, layout)
        if (steps := experience.newest(probe.MOST_STEPS, codec)).size < probe.FEWEST_STEPS:
            return False
        # The probe takes these for the errors of a model that sees no history.
        errors = None if parts.settings.history else parts.monitor.one_step_errors()
        rewards = parts.world_model.task_rewards(steps)
        self._find_redundant(steps, rewards, codec)
        verdict = probe.examine(steps, rewards, codec, errors, self.redundant)
        self.probed_at, self.verdict_fields = experience.n_seen, tuple(verdict)
        return True

    def report(self, remarks: Remarks, proceed: Callable[[Remarks], Remarks]) -> Remarks:
        settings, experience, verdict = self.parts.settings, self.parts.experience, self.verdict
        if verdict.history and not settings.history:
            remarks.add_finding(
                "hidden_state",
                f"With the last {verdict.history} step(s) as extra inputs, a prediction error falls to "
                f"{verdict.gain:.0%} of its size, so the env has a delay or hidden state. Make a new agent with "
                f"`history={verdict.history}`.",
            )
        if verdict.useless and not experience.inert:
            remarks.add_finding(
                "distractors",
                f"These columns cannot be predicted, and affect nothing else: {self._some(verdict.useless)}. Remove "
                "them from the observation, or give `hide_noise=True`.",
            )
        if settings.history and "history" not in settings.given:
            is_found = settings.history > (settings.needs_last_action or experience.codec.obs.has_single_frames)
            reason = "the cost or limit on changes of action needs" if settings.needs_last_action else None
            reason = "reveal a delay or hidden state" if is_found else reason or "show how fast things in a frame move"
            remarks.notes.append(
                f"The agent also sees the last {settings.history} step(s), which {reason}. It keeps them in `state`, "
                "so pass that back in: `action, state = model.predict(obs, state)`."
            )
            remarks.news.extend([Finding("history", remarks.notes[-1])] * is_found)
        if experience.ignored:
            names = self._some(experience.ignored)
            remarks.notes.append(f"These columns are not needed to predict the rest, so they are ignored: {names}.")
        return proceed(remarks)

    def _some(self, columns: list[int]) -> str:
        more = f" and {len(columns) - _MOST_NAMED} more" if len(columns) > _MOST_NAMED else ""
        return ", ".join(self.parts.experience.labels.obs[column] for column in columns[:_MOST_NAMED]) + more
