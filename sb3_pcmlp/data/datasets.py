"""Minari data sets, as the arguments of ``add_transitions``."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from sb3_pcmlp.core.codec import Codec, OutsideSpaceError
from sb3_pcmlp.data import log_checks


def from_dataset(dataset: Any, codec: Codec, clip_actions: bool) -> dict[str, Any]:
    if not hasattr(dataset, "iterate_episodes"):
        raise ValueError(f"Expected a Minari data set, got {dataset!r}. Open one with `minari.load_dataset(name)`.")
    log_checks.refuse_other_spaces(codec, dataset, "data set", is_env_form=True)
    episodes = [episode for episode in dataset.iterate_episodes() if len(episode.rewards)]
    if not episodes:
        raise ValueError("The data set holds no step.")
    observations, actions = [codec.obs.split(episode.observations) for episode in episodes], []
    for episode, readings in zip(episodes, observations, strict=True):
        with _naming(episode):
            actions.append(log_checks.bounded_actions(codec, np.asarray(episode.actions), clip_actions))
            for key, field in codec.obs.fields.items():
                log_checks.refuse_unstorable(field.encode(readings[key]), field.space)
    arguments = {
        name: codec.obs.join(
            {key: np.concatenate([part[key][rows] for part in observations]) for key in codec.obs.fields}
        )
        for name, rows in (("obs", slice(-1)), ("next_obs", slice(1, None)))
    }
    for name, column in (("reward", "rewards"), ("terminated", "terminations")):
        arguments[name] = np.concatenate([getattr(episode, column) for episode in episodes])
    # An episode ends with its last step, whatever its flags say.
    arguments["truncated"] = np.concatenate([np.arange(len(e.rewards)) == len(e.rewards) - 1 for e in episodes])
    return arguments | {"action": np.concatenate(actions)}


@contextmanager
def _naming(episode: Any) -> Iterator[None]:
    try:
        yield
    except OutsideSpaceError as error:
        raise ValueError(f"Nothing was added. In step {error.row} of episode {episode.id}, {error.problem}") from None
