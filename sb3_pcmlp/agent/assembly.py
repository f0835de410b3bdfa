"""Building PCMLP's parts from its settings."""

import numpy as np
import torch as th

from sb3_pcmlp.agent.extension import Parts
from sb3_pcmlp.agent.schedule import TrainingSchedule
from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.scaler import Scaler
from sb3_pcmlp.cover.bonus import Bonus, BonusSimulator
from sb3_pcmlp.cover.counts import CountingCover
from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.data.adapter import ObservationAdapter
from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.diagnosis.monitor import LearningMonitor
from sb3_pcmlp.planners.base import PlannerContext
from sb3_pcmlp.sb3.settings import PcmlpSettings


def build_parts(
    settings: PcmlpSettings, policy_class: type, device: th.device, experience: Experience, schedule: TrainingSchedule
) -> Parts:
    """Untrained ones. They share one scaler, and the order in which they are built decides their initial weights."""
    codec, size = experience.codec, settings.steps_per_iteration
    scaler = Scaler(codec.obs.size)
    features = None if settings.is_tabular else settings.build("feature_map", codec.obs.size + codec.action.size)
    world_model = settings.build_world_model(codec, scaler).to(device)
    if features is None:
        cover: Cover = CountingCover(world_model, settings.cover_reg, size, experience.reservoir).to(device)
    else:
        cover = Cover(codec, scaler, features, settings.cover_reg, size, experience.reservoir).to(device)
    # The paper caps the bonus at the horizon, which discounting makes 1 / (1 - γ).
    horizon = None if settings.normalize_bonus or settings.gamma == 1 else 1 / (1 - settings.gamma)
    # `ProblemBuilder` sets the coefficient.
    bonus = Bonus(cover, 0.0, settings.bonus_cap or horizon, settings.normalize_bonus)
    exploring = BonusSimulator(world_model, bonus, settings.reward_free)
    front, options = ObservationAdapter(codec, scaler).to(device), dict(settings.policy_kwargs)
    context = PlannerContext(
        front, policy_class, options, settings.gamma, size, device, world_model, exploring, experience
    )
    planner = settings.build("planner", context)
    monitor = LearningMonitor(experience, world_model, settings.build_world_model)
    return Parts(settings, None, policy_class, experience, cover, world_model, exploring, planner, schedule, monitor)


@th.no_grad()
def works_with(parts: Parts, history: int) -> bool:
    """Whether these parts could take a history of this length. A user's own may be written for one size of state."""
    obs, action, device = parts.experience.codec.obs, parts.experience.codec.action, parts.cover.gram.device
    codec = Codec(obs.space, action.space, obs.layout._replace(history=history))
    state, vectors = (th.zeros(2, size, device=device) for size in (codec.obs.size, action.size))
    try:
        experience = Experience(codec, parts.experience.buffer)
        trial = build_parts(parts.settings, parts.policy_class, device, experience, parts.schedule)
        trial.cover.embed(state, vectors)
        trial.planner.explore(state, None, np.ones(2, dtype=bool))
        return trial.world_model.dynamics(state, vectors).shape == state.shape
    except Exception:
        return False
