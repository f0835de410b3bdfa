"""
The part of ``set_parameters`` that gives a PCMLP agent the shapes of the parameters that it is about to take.

An agent may add a history as it learns, and earlier releases had other defaults.
"""

import copy
import math
import warnings
from typing import Any

from torch import nn

from sb3_pcmlp.agent.assembly import takes_any_inputs
from sb3_pcmlp.agent.inputs import Architecture
from sb3_pcmlp.agent.streams import Purpose
from sb3_pcmlp.core.codec import ObservationCodec
from sb3_pcmlp.core.history import MAX_HISTORY
from sb3_pcmlp.data import replay
from sb3_pcmlp.sb3.former_defaults import former_parts
from sb3_pcmlp.sb3.migrations import is_of_two_policies, upgraded
from sb3_pcmlp.sb3.parameters import Shapes, misfit, tensor_shapes
from sb3_pcmlp.sb3.settings import PcmlpSettings

_GRAM, _WHITENER = ("cover", "gram"), ("_bonus", "scaled_whitener")


def reshape_for(agent: Any, parameters: dict[str, Any], exact_match: bool) -> None:
    """Rebuild the agent's networks if the parameters need that. If no architecture fits, raise and change nothing."""
    _reshape_networks(agent, parameters, exact_match)
    if (shape := tensor_shapes(parameters).get(_GRAM)) and shape != agent.cover.gram.shape:
        agent.cover.resize(shape[0])
        agent._bonus.resize()


def _reshape_networks(agent: Any, parameters: dict[str, Any], exact_match: bool) -> None:
    given, own = _shapes(parameters, agent)
    candidates = _candidates(given, agent.settings, agent.policy_class, agent._codec.obs)
    if candidates and is_of_two_policies(parameters) and _has_newer_activation(agent.settings):
        # Shapes do not show the activation, so today's networks might fit and act otherwise.
        candidates = [architecture for architecture in candidates if architecture.former]
    elif _fits(given, own, exact_match):
        return
    for architecture in candidates:
        if trial := _built_with(agent, architecture):
            upgraded_shapes, shapes = _shapes(parameters, trial)
            if _fits(upgraded_shapes, shapes, exact_match):
                _rebuild(agent, architecture, is_complete=upgraded_shapes == shapes)
                return
    if problem := misfit(given, own):
        # It is a RuntimeError in SB3 too.
        raise RuntimeError(
            f"The parameters do not fit: {problem}. They come from an agent with other spaces or settings, such "
            "as `history` or `net_arch`. Give this agent the same ones, or use `load` with no such argument."
        )


def _has_newer_activation(settings: PcmlpSettings) -> bool:
    is_given = "policy_kwargs.activation_fn" in settings.given
    return not is_given and settings.policy_kwargs.get("activation_fn", nn.Hardtanh) is not nn.Hardtanh


def _shapes(parameters: dict[str, Any], agent: Any) -> tuple[Shapes, Shapes]:
    """Those of the parameters as this agent would take them, and its own once its cover is resized for them."""
    own = agent.get_parameters()
    given_shapes, own_shapes = tensor_shapes(upgraded(parameters, own)), tensor_shapes(own)
    if given_shapes.get(_GRAM) in [(width, width) for width in agent.cover.widths]:
        own_shapes |= dict.fromkeys((_GRAM, _WHITENER), given_shapes[_GRAM])
    return given_shapes, own_shapes


def _fits(given: Shapes, own: Shapes, exact_match: bool) -> bool:
    return given == own if exact_match else not misfit(given, own)


def _candidates(
    given: Shapes, settings: PcmlpSettings, policy_class: type, obs: ObservationCodec
) -> list[Architecture]:
    """The architectures that may have led to these shapes, and that overrule nothing that the user gave."""
    size = math.prod(given.get(("policy", "front.scaler.mean"), (obs.size,)))
    # The gap to a goal, which only some planners are shown, is narrower than one step of history, and so drops out.
    history = (size - obs.n_read) // obs.history.block_size
    is_free = "history" not in settings.given and 0 <= history <= MAX_HISTORY
    if not (settings.chosen and takes_any_inputs(settings, policy_class) and (is_free or history == settings.history)):
        return []
    return [Architecture(history, former) for former in (None, *former_parts())]


def _built_with(agent: Any, architecture: Architecture) -> Any:
    """A shallow copy of the agent with this architecture. None if its parts do not take the user's options."""
    trial = copy.copy(agent)
    trial.verbose = 0
    with agent._seeded(Purpose.TRAIN), warnings.catch_warnings(action="ignore"):
        try:
            trial._build_with(architecture)
        except ValueError:
            return None
    return trial


def _rebuild(agent: Any, architecture: Architecture, *, is_complete: bool) -> None:
    if not is_complete and agent.world_model.is_fitted:
        problem = "The parameters are for another history or network size than the agent's, and some are missing."
        if replay.count(agent.replay_buffer) < agent._experience.n_seen:
            raise ValueError(f"{problem} Pass all of them: the replay buffer lacks the steps to retrain the rest.")
        warnings.warn(f"{problem} The next update trains those anew, on the stored steps.", stacklevel=6)
    # Steps that are still on their way to the cover have the old history.
    agent.refresh_cover()
    agent._rebuild(architecture, needs_refit=not is_complete)
