"""
The part of ``set_parameters`` that gives a PCMLP agent the shapes of the parameters that it is about to take.

An agent may add a history as it learns, and a saved one keeps the sizes of the networks that it was made with.
"""

import copy
import math
import warnings
from typing import Any

from sb3_pcmlp import legacy
from sb3_pcmlp.agent.schedule import Purpose
from sb3_pcmlp.core.history import MAX_HISTORY
from sb3_pcmlp.data import replay
from sb3_pcmlp.sb3.parameters import Shapes, misfit, tensor_shapes


def reshape_for(agent: Any, parameters: dict[str, Any], exact_match: bool) -> None:
    """Rebuild the agent's networks if the parameters need that. If no architecture fits, raise and change nothing."""
    given, own = _shapes(parameters, agent)
    candidates = _candidates(given, agent, parameters)
    if _fits(given, own, exact_match) and not (candidates and legacy.acts_otherwise(agent, parameters)):
        return
    for changes in candidates:
        if trial := _built_with(agent, changes):
            upgraded_shapes, shapes = _shapes(parameters, trial)
            if _fits(upgraded_shapes, shapes, exact_match):
                _rebuild(agent, changes, is_complete=upgraded_shapes == shapes)
                return
    if problem := misfit(given, own):
        # It is a RuntimeError in SB3 too.
        raise RuntimeError(
            f"The parameters do not fit: {problem}. They come from an agent with other spaces or settings, such "
            "as `history` or `net_arch`. Give this agent the same ones, or use `load` with no such argument."
        )


def _shapes(parameters: dict[str, Any], agent: Any) -> tuple[Shapes, Shapes]:
    """Those of the parameters as this agent would take them, and its own."""
    given, own = legacy.comparable(agent, parameters)
    return tensor_shapes(given), tensor_shapes(own)


def _fits(given: Shapes, own: Shapes, exact_match: bool) -> bool:
    return given == own if exact_match else not misfit(given, own)


def _candidates(given: Shapes, agent: Any, parameters: dict[str, Any]) -> list[dict[str, Any]]:
    """The changes of attributes that may lead to these shapes, and that overrule nothing that the user gave."""
    settings, obs = agent.settings, agent._codec.obs
    size = math.prod(given.get(("policy", "front.scaler.mean"), (obs.size,)))
    # The gap to a goal, which not every agent is shown, is narrower than one step of history, and so drops out.
    history = (size - obs.n_read) // obs.history.block_size
    is_free = "history" not in settings.given and 0 <= history <= MAX_HISTORY
    if not (settings.chosen and (is_free or history == settings.history)):
        return []
    present: list[dict[str, Any]] = [] if legacy.acts_otherwise(agent, parameters) else [{}]
    return [changes | {"history": history} for changes in present + legacy.former_choices(agent)]


def _built_with(agent: Any, changes: dict[str, Any]) -> Any:
    """A shallow copy of the agent with these changes. None if its parts do not take them."""
    trial = copy.copy(agent)
    with agent._seeded(Purpose.TRAIN), warnings.catch_warnings(action="ignore"):
        try:
            trial._build_with(copy.deepcopy(changes), agent._codec.obs.encoders)
        except Exception:
            return None
    return trial


def _rebuild(agent: Any, changes: dict[str, Any], *, is_complete: bool) -> None:
    if not is_complete and agent.world_model.is_fitted:
        problem = "The parameters are for another history or network size than the agent's, and some are missing."
        if replay.count(agent._experience.buffer) < agent._experience.n_seen:
            raise ValueError(f"{problem} Pass all of them: the replay buffer lacks the steps to retrain the rest.")
        warnings.warn(f"{problem} The next update trains those anew, on the stored steps.", stacklevel=6)
    # Steps that are still on their way to the cover have the old history.
    agent.refresh_cover()
    agent._rebuild(changes, agent._codec.obs.encoders, needs_refit=not is_complete)
