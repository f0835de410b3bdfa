"""Building PCMLP's networks from its settings."""

from typing import NamedTuple

import torch as th
from stable_baselines3.common.policies import BasePolicy

from sb3_pcmlp.agent.extension import Blueprint, Extension, Parts
from sb3_pcmlp.agent.inputs import InputSelector
from sb3_pcmlp.core import checks
from sb3_pcmlp.core.codec import Codec, Layout
from sb3_pcmlp.core.encoder import Encoder
from sb3_pcmlp.cover.bonus import Bonus, BonusSimulator
from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.data.adapter import ObservationAdapter
from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.planners.base import Planner, PlannerContext
from sb3_pcmlp.policies import is_stock
from sb3_pcmlp.sb3.settings import PARTS, PcmlpSettings
from sb3_pcmlp.world_model.model import WorldModel


class Networks(NamedTuple):
    cover: Cover
    world_model: WorldModel
    #: The world model with the bonus added to its reward.
    exploring: BonusSimulator
    planner: Planner


def takes_any_inputs(settings: PcmlpSettings, policy_class: type) -> bool:
    """False if any class is the user's own, since that was written for the env's observations as they are."""
    is_plain_policy = is_stock(policy_class) and "features_extractor_class" not in settings.policy_kwargs
    return is_plain_policy and all(checks.is_ours(_class_of(settings, name)) for name in PARTS)


def blueprint(settings: PcmlpSettings, policy_class: type, plain: Codec, former: Experience | None) -> Blueprint:
    planner_class, takes_any = _class_of(settings, "planner"), takes_any_inputs(settings, policy_class)
    layout = former.codec.obs.layout if former else None
    return Blueprint(settings, plain, planner_class, takes_any, policy_class, layout)


def build_codec(settings: PcmlpSettings, plain: Codec, extensions: Extension) -> Codec:
    """The layout of a state: the observation, its history, and whatever the extensions derive from it."""
    return Codec(plain.obs.space, plain.action.space, extensions.layout(Layout(settings.history)))


def build_networks(
    settings: PcmlpSettings,
    policy_class: type[BasePolicy],
    device: th.device,
    experience: Experience,
    inputs: InputSelector,
    extensions: Extension,
) -> Networks:
    """Untrained ones. They share one encoder, and the order in which they are built decides their initial weights."""
    codec, size = experience.codec, settings.steps_per_iteration
    encoder = Encoder(codec)
    features = settings.build("feature_map", codec.obs.size + codec.action.size)
    cover = Cover(codec, encoder, features, settings.cover_reg, size, experience.reservoir).to(device)
    inputs.apply_to(cover, codec)
    world_model = settings.build_world_model(codec, encoder).to(device)
    # The paper caps the bonus at the horizon, which discounting makes 1 / (1 - γ).
    horizon = None if settings.normalize_bonus or settings.gamma == 1 else 1 / (1 - settings.gamma)
    # `ProblemBuilder` sets the coefficient.
    bonus = Bonus(cover, 0.0, settings.bonus_cap or horizon, settings.normalize_bonus)
    exploring = BonusSimulator(world_model, bonus, settings.reward_free)
    extensions.attach(Parts(experience, cover, world_model, exploring))
    context = PlannerContext(
        ObservationAdapter(codec, encoder).to(device),
        policy_class,
        dict(settings.policy_kwargs),
        settings.gamma,
        size,
        device,
        world_model,
        exploring,
        experience=experience,
    )
    planner = settings.build("planner", extensions.extend_context(context))
    extensions.attach_planner(planner)
    return Networks(cover, world_model, exploring, planner)


def _class_of(settings: PcmlpSettings, name: str) -> type:
    return checks.part_class(name, settings[name], PARTS[name])
