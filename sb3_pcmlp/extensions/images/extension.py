"""When the encoders of an agent's images are fitted."""

import math

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticCnnPolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_pcmlp.agent.extension import Blueprint, Extension
from sb3_pcmlp.core.codec import FORM_OF_IMAGES, Layout
from sb3_pcmlp.data import replay
from sb3_pcmlp.extensions.images.encoder import FrameEncoder
from sb3_pcmlp.policies import CnnPolicy
from sb3_pcmlp.sb3.settings import PcmlpSettings

# Four frames of 128 x 128 x 3.
_MOST_PIXELS, _MOST_CHANNELS = 128 * 128, 12
_FEWEST_STEPS = 16
# A fit sees up to this many steps, or as many as fit in this many bytes.
_MOST_STEPS, _MOST_BYTES = 4096, 2**27
_FUNCTIONS = "reward_fn", "termination_fn", "constraint_fn", "fallback_policy", "action_mask_fn"


class Images(Extension):
    """The encoders are tested each time the real steps have doubled, while the buffer still holds every step."""

    saved = "tested_at", "n_changes"

    def __init__(self, blueprint: Blueprint) -> None:
        fields = blueprint.codec.obs.fields
        former = (blueprint.former_layout and blueprint.former_layout.encoders) or {}
        self._encoders: dict[str, FrameEncoder] = {}
        for key in (key for key in fields if fields[key].is_coded):
            _refuse_large(fields[key].shape)
            kept = former.get(key)
            self._encoders[key] = kept if isinstance(kept, FrameEncoder) else FrameEncoder(fields[key].space)
        self._has_only_images = len(self._encoders) == len(fields)
        self._settings = blueprint.settings
        self.bind(blueprint.settings, None)
        #: The count of real steps when the encoders were last tested, and how often they have been changed.
        self.tested_at = self.n_changes = 0

    @classmethod
    def for_agent(cls, blueprint: Blueprint) -> Extension | None:
        obs, policy_class = blueprint.codec.obs, blueprint.policy_class
        if not any(field.is_coded for field in obs.fields.values()):
            if policy_class is CnnPolicy:
                raise ValueError(
                    f"'CnnPolicy' needs images, and got {obs.space}. {FORM_OF_IMAGES} For vectors, use 'MlpPolicy'."
                )
            return None
        is_sb3s = isinstance(policy_class, type) and issubclass(policy_class, ActorCriticCnnPolicy)
        options = blueprint.settings.policy_kwargs
        if is_sb3s or "features_extractor_class" in options or options.get("features_extractor_kwargs"):
            raise ValueError(
                "The agent encodes each image as a few numbers, so the policy never sees pixels. Pass 'CnnPolicy' or "
                "'MultiInputPolicy' with no `features_extractor_class` or `features_extractor_kwargs`. To use an "
                "encoder of your own, apply it in an ObservationWrapper."
            )
        return cls(blueprint)

    def layout(self, layout: Layout) -> Layout:
        return layout._replace(encoders=self._encoders)

    def bind(self, settings: PcmlpSettings, env: VecEnv | None) -> None:
        self._settings = settings
        if self._has_only_images and (given := [name for name in _FUNCTIONS if settings[name] is not None]):
            raise ValueError(
                f"`{given[0]}` cannot be given images, because the world model does not predict pixels. Remove it, or "
                "put the readings that it needs beside the image in a Dict."
            )

    def revise_columns(self) -> bool:
        experience = self.parts.experience
        n_stored = replay.count(experience.buffer)
        # A new code starts all learning anew from the buffer. That would lose any steps that are no longer there, or
        # the networks that `set_parameters` gave an untrained agent along with their code.
        is_costly = n_stored < experience.n_seen or not self.n_changes or not self._settings.gradient_steps
        is_frozen = self._has_code and is_costly
        if is_frozen or n_stored < _FEWEST_STEPS or experience.n_seen < 2 * self.tested_at:
            return False
        n_steps = min(_MOST_STEPS, _MOST_BYTES // replay.step_bytes(experience.codec))
        steps = replay.stored(experience.buffer, th.randperm(n_stored)[:n_steps].numpy())
        before, after = map(experience.codec.obs.split, (steps.obs, steps.next_obs))
        is_changed = [
            encoder.fit(before[key], after[key], np.ravel(steps.reward), is_first=not self.n_changes)
            for key, encoder in self._encoders.items()
        ]
        self.tested_at, self.n_changes = experience.n_seen, self.n_changes + any(is_changed)
        return any(is_changed)

    @property
    def _has_code(self) -> bool:
        return any(encoder.is_fitted for encoder in self._encoders.values())

    def notes(self) -> list[str]:
        if not self._has_code:
            return ["The images are not encoded yet: no feature has been found in them that predicts the next frame."]
        return [
            f"The image {key or 'obs'} is encoded as {int(encoder.weight.any(dim=1).sum())} number(s)."
            for key, encoder in self._encoders.items()
        ]


def _refuse_large(shape: tuple[int, ...]) -> None:
    if min(shape) > _MOST_CHANNELS or math.prod(shape) > _MOST_PIXELS * min(shape):
        raise ValueError(
            f"Images of shape {shape} are too large: up to 128 x 128 pixels with {_MOST_CHANNELS} channels are "
            "supported. Shrink them with gymnasium.wrappers.ResizeObservation, and stack fewer frames."
        )
