"""From the state dicts of any release to those of this one. ``zips.py`` describes the formats."""

from collections.abc import Callable, Mapping
from typing import Any

import torch as th

from sb3_pcmlp.core.error_codes import HUGE
from sb3_pcmlp.legacy import cover
from sb3_pcmlp.legacy.critic import saved_critic

Parameters = dict[str, Any]


def prepare(agent: Any, parameters: Parameters, read_attributes: Callable[[], dict[str, Any]]) -> Parameters:
    """
    Make the agent ready for these parameters, and return them as it takes them.

    :param read_attributes: Gives those of the zip that they came from, if ``load`` has not
    """
    own, snapshots = agent.get_parameters(), vars(agent).pop("_former_snapshots", None)
    if "_learned" not in own:
        return _upgraded(parameters, own)
    if (width := _width(agent, parameters)) not in (None, len(agent.cover.gram)):
        cover.resize(agent, width)
    upgraded = _upgraded(parameters, own)
    if (plants := agent._extensions.by_name.get("plants")) and plants.former:
        arrays = {key: value.cpu().numpy().copy() for key, value in own["world_model"].items()}
        for plant in plants.former.values():
            plant["model"] = _world_model(plant["model"], arrays)
    if "_learned" in upgraded and "_learned" not in parameters:
        snapshots = snapshots or read_attributes().get("_snapshots", {})
        upgraded["_learned"] |= {key: value for key, value in _learned(snapshots).items() if key in own["_learned"]}
        if arrays := saved_critic(parameters.get("_planner")):
            critic = {"arrays": arrays, "activation": snapshots.get("lookahead", {}).get("former_activation")}
            agent._extensions.restore({"lookahead": {"borrowed_critic": critic}})
    return upgraded


def comparable(agent: Any, parameters: Parameters) -> tuple[Parameters, Parameters]:
    """These parameters and the agent's own, in the shapes that :func:`prepare` would give them."""
    own = agent.get_parameters()
    if width := _width(agent, parameters):
        own["cover"]["gram"] = own["_bonus"]["scaled_whitener"] = th.empty(width, width)
    return _upgraded(parameters, own), own


def _width(agent: Any, parameters: Parameters) -> Any:
    gram = parameters["cover"].get("gram") if isinstance(parameters.get("cover"), Mapping) else None
    return len(gram) if gram is not None and gram.ndim == 2 and cover.is_possible_width(agent, len(gram)) else None


def _upgraded(parameters: Parameters, own: Parameters) -> Parameters:
    is_whole = own.keys() - parameters.keys() == {"_learned"}
    parameters = {name: without_whitener(state) if name == "cover" else state for name, state in parameters.items()}
    if (saved := parameters.get("world_model")) is not None and "heads.reward_stats" in saved:
        parameters["world_model"] = _world_model(saved, own["world_model"])
    if is_whole:
        # Networks keep their first weights, and all else is as in an untrained agent.
        parameters["_learned"] = {key: value * (".net." in key) for key, value in own["_learned"].items()}
        clipping = {key: 0 * value for key, value in own["policy"].items() if key.endswith("front.wrapper_clip")}
        parameters["policy"] = clipping | parameters["policy"]
    if "features_extractor.rows" in own["policy"] and "_learned" in parameters:
        # In some tables of format 8, the extensions' weights are sized for one-hot states. They were never fitted.
        wider = {
            key: value
            for key, value in own["_learned"].items()
            if value.shape != parameters["_learned"].get(key, value).shape
        }
        parameters["_learned"] = parameters["_learned"] | wider
    if is_of_two_policies(parameters) and "_planner" in own:
        parameters.pop("_planner.newest.optimizer", None)
        parameters["_planner"] = _one_policy(parameters["_planner"], parameters.get("policy", {}), own["_planner"])
    return parameters


def _world_model(saved: Parameters, own: Parameters) -> Parameters:
    # 0.1.0 had no residual heads, and 0.2.0's lacked two numbers. New heads predict nothing.
    networks = {key: value for key, value in own.items() if key.startswith("residual_heads.") or ".sparse." in key}
    # Up to format 6, no limits were found for terminations. Up to format 7, all noise was Gaussian.
    later = "heads.ramps", "dynamics.chance.", "is_sparse", "dynamics.offset", "is_whole"
    return networks | {key: 0 * value for key, value in own.items() if any(name in key for name in later)} | saved


def without_whitener(state: Any) -> Any:
    """0.1.0 saved the cover's whitener, which has to follow from the λ and K now in force."""
    return {key: value for key, value in state.items() if key not in ("whitener", "cover.whitener")}


def _learned(snapshots: Mapping[str, Any]) -> Parameters:
    """What formats 5 and 6 held as plain data."""
    extensions, lookahead, found = snapshots.get("extensions", {}), snapshots.get("lookahead", {}), {}
    found["limits.violation_cost"] = extensions.get("limits", {}).get("violation_cost", 0.0)
    found["goals.is_true"] = {True: 1.0, False: -1.0, None: 0.0}[extensions.get("goals", {}).get("is_true")]
    if weights := extensions.get("masks", {}).get("weights"):
        found |= {f"masks.net.{key}": value for key, value in weights.items()} | {"masks.is_fitted": 1.0}
    if fields := lookahead.get("calibration_fields"):
        gain, largest_miss, *_ = fields
        is_set_point = [float(column in lookahead["set_points"]) for column in range(len(gain))]
        # Its bounds on readings would ignore a far set point.
        observer = {"gain": gain, "largest_miss": largest_miss, "low": 0 * gain - HUGE, "high": 0 * gain + HUGE}
        observer |= {"is_set_point": is_set_point, "is_calibrated": 1.0}
        found |= {f"lookahead.{key}": value for key, value in observer.items()}
    return {key: th.as_tensor(value) for key, value in found.items()}


def is_of_two_policies(parameters: Mapping[str, Any]) -> bool:
    """Whether these are the state dicts of a TRPO planner up to format 5."""
    saved = parameters.get("_planner")
    return isinstance(saved, Mapping) and any(key.endswith("n_explorers") for key in saved)


def _one_policy(saved: Mapping[str, Any], policy: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """What the two policies' planner had of ``own``'s entries, and the rest as in a planner that is untrained."""
    newest = {f"newest.{key}": value for key, value in policy.items()}
    is_reset = ("flag_weights", "bonus_value_scale", "critic.scale", "average.count", "average.checksum")
    untrained = {key: value * 0 if any(name in key for name in is_reset) else value for key, value in own.items()}
    return {key: saved.get(key, newest.get(key, value)) for key, value in untrained.items()}
