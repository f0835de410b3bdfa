"""When the encoders of an agent's images are fitted."""

import copy
import math
from collections.abc import Callable
from typing import cast

import numpy as np
import torch as th
from gymnasium.spaces import Box
from stable_baselines3.common.policies import ActorCriticCnnPolicy

from sb3_pcmlp.agent.extension import Columns, Extension, Parts
from sb3_pcmlp.core.codec import FORM_OF_IMAGES, Codec
from sb3_pcmlp.data import replay
from sb3_pcmlp.diagnosis.report import Remarks
from sb3_pcmlp.extensions.images.encoder import FrameEncoder
from sb3_pcmlp.policies import CnnPolicy
from sb3_pcmlp.sb3.settings import FUNCTIONS, PcmlpSettings

# Four frames of 128 x 128 x 3.
_MOST_PIXELS, _MOST_CHANNELS = 128 * 128, 12
_FEWEST_STEPS = 16
# A fit sees up to this many steps, or as many as fit in this many bytes.
_MOST_STEPS, _MOST_BYTES = 4096, 2**27


class Images(Extension):
    """The encoders are tested each time the real steps have doubled, while the buffer still holds every step."""

    saved = "tested_at", "n_changes"

    encoders: dict[str, FrameEncoder]

    def __init__(self, codec: Codec) -> None:
        self.encoders = {}
        for key, field in codec.obs.fields.items():
            if field.is_coded:
                _refuse_large((1, *field.shape)[-3:])
                self.encoders[key] = cast(FrameEncoder, field.encoder or FrameEncoder(cast(Box, field.space)))
        #: The count of real steps when the encoders were last tested, and how often they have been changed.
        self.tested_at = self.n_changes = 0

    @classmethod
    def for_agent(cls, settings: PcmlpSettings, codec: Codec, policy_class: type) -> Extension | None:
        obs = codec.obs
        if not any(field.is_coded for field in obs.fields.values()):
            if policy_class is CnnPolicy:
                raise ValueError(
                    f"'CnnPolicy' needs images, and got {obs.space}. {FORM_OF_IMAGES} For vectors, use 'MlpPolicy'."
                )
            return None
        is_sb3s = isinstance(policy_class, type) and issubclass(policy_class, ActorCriticCnnPolicy)
        options = settings.policy_kwargs
        if is_sb3s or "features_extractor_class" in options or options.get("features_extractor_kwargs"):
            raise ValueError(
                "The agent encodes each image as a few numbers, so the policy never sees pixels. Pass 'CnnPolicy' or "
                "'MultiInputPolicy' with no `features_extractor_class` or `features_extractor_kwargs`. To use an "
                "encoder of your own, apply it in an ObservationWrapper."
            )
        return cls(codec)

    def attach(self, parts: Parts) -> None:
        super().attach(parts)
        has_only_images = len(self.encoders) == len(parts.experience.codec.obs.fields)
        if has_only_images and (given := [name for name in FUNCTIONS if parts.settings[name] is not None]):
            raise ValueError(
                f"`{given[0]}` cannot be given images, because the world model does not predict pixels. Remove it, or "
                "put the readings that it needs beside the image in a Dict."
            )

    def columns(self, columns: Columns, proceed: Callable[[Columns], Columns]) -> Columns:
        # With other codes, the other extensions first have to start anew.
        return columns._replace(encoders=encoders) if (encoders := self._refitted()) else proceed(columns)

    def _refitted(self) -> dict[str, FrameEncoder] | None:
        """None unless one has changed."""
        experience = self.parts.experience
        n_stored = replay.count(experience.buffer)
        # A new code starts all learning anew from the buffer. That would lose any steps that are no longer there, or
        # the networks that `set_parameters` gave an untrained agent along with their code.
        is_costly = n_stored < experience.n_seen or not self.n_changes or not self.parts.settings.gradient_steps
        is_frozen = self._has_code and is_costly
        if is_frozen or n_stored < _FEWEST_STEPS or experience.n_seen < 2 * self.tested_at:
            return None
        encoders = copy.deepcopy(self.encoders)
        n_steps = min(_MOST_STEPS, _MOST_BYTES // replay.step_bytes(experience.codec))
        steps = replay.drawn(experience.buffer, n_steps, int(th.randint(2**31, ())))
        before, after = map(experience.codec.obs.split, (steps.obs, steps.next_obs))
        is_changed = [
            encoder.fit(before[key], after[key], np.ravel(steps.reward), is_first=not self.n_changes)
            for key, encoder in encoders.items()
        ]
        self.tested_at, self.n_changes = experience.n_seen, self.n_changes + any(is_changed)
        return encoders if any(is_changed) else None

    @property
    def _has_code(self) -> bool:
        return any(encoder.is_fitted for encoder in self.encoders.values())

    def report(self, remarks: Remarks, proceed: Callable[[Remarks], Remarks]) -> Remarks:
        if not self._has_code:
            remarks.notes.append("The images are not encoded yet: no feature of theirs predicts the next frame.")
        for key, encoder in self.encoders.items() if self._has_code else ():
            size = int(encoder.weight.any(dim=1).sum())
            remarks.notes.append(f"The image {key or 'obs'} is encoded as {size} number(s).")
        return proceed(remarks)


def _refuse_large(shape: tuple[int, ...]) -> None:
    if min(shape) > _MOST_CHANNELS or math.prod(shape) > _MOST_PIXELS * min(shape):
        raise ValueError(
            f"Images of shape {shape} are too large: up to 128 x 128 pixels with {_MOST_CHANNELS} channels are "
            "supported. Shrink them with gymnasium.wrappers.ResizeObservation, and stack fewer frames."
        )
