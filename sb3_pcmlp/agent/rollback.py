"""Undoing an update that has failed or been interrupted."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from stable_baselines3.common.base_class import BaseAlgorithm


@contextmanager
def undone_on_failure(agent: BaseAlgorithm) -> Iterator[None]:
    """After an error or Ctrl-C in the block, put the agent back as it was, so that what is saved next is whole."""
    attributes, parameters = dict(vars(agent)), copy.deepcopy(agent.get_parameters())
    try:
        yield
    except BaseException:
        vars(agent).update(attributes)
        agent.set_parameters(parameters)  # type: ignore[arg-type]
        raise
