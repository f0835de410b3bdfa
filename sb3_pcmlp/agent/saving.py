"""The one way in which our algorithms save and load. ``docs/saving.md`` describes the formats."""

import base64
import copy
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import cloudpickle
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import GymEnv

from sb3_pcmlp.agent import files, migrations
from sb3_pcmlp.agent.files import Location
from sb3_pcmlp.world_model import functions


class SavedAlgorithm(BaseAlgorithm):
    """SB3's zip, with a format name and version, written atomically and checked before it is read."""

    format_name: str
    #: In a class, the version that it writes. In an agent that is being loaded, that of its file.
    format_version: int
    #: The attributes that hold a user's functions, which may no longer be importable.
    _function_names: ClassVar[tuple[str, ...]] = ()

    def _adopt_format(self) -> None:
        """Bring the attributes up to this release's format. ``_setup_model`` starts with it."""
        migrations.migrate(vars(self), self.format_name, self.format_version)
        self.format_name, self.format_version = type(self).format_name, type(self).format_version

    def save(self, path: Location, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save as SB3 does, but atomically: a failure leaves the previous file whole."""
        self._prepare_to_save()
        save = super().save
        files.save_atomically(path, "zip", lambda file: save(file, exclude, include))

    @classmethod
    def load(
        cls,
        path: Location,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """
        Load as SB3 does, but refuse a damaged file, another algorithm's, or one of a newer format.

        Loading runs pickled code, so load only files that you trust.
        """
        data = files.read_checked(path, cls.format_name, cls.format_version)
        kwargs = cls._attributes_to_load(data, custom_objects or {}, kwargs)
        replaced = replacements(data, cls._function_names, custom_objects, kwargs)
        agent = super().load(path, env, device, replaced, print_system_info, force_reset, **kwargs)
        agent._finish_loading()
        return agent

    @classmethod
    def _attributes_to_load(
        cls, data: dict[str, Any], custom_objects: dict[str, Any], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        """Check the arguments of ``load``, and return the attributes that replace the saved ones."""
        return kwargs

    def _prepare_to_save(self) -> None:
        """Bring up to date whatever is copied only now and then."""

    def _finish_loading(self) -> None:
        """Runs once the attributes and the parameters are in place."""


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


def replacements(
    data: dict[str, Any], names: Iterable[str], custom_objects: dict[str, Any] | None, kwargs: dict[str, Any]
) -> dict[str, Any]:
    """What ``load`` must not unpickle: what the user gives anew, and, with a warning, the functions that are lost."""
    replaced = (custom_objects or {}) | {name: kwargs[name] for name in names if name in kwargs}
    for name in sorted(set(names) - set(replaced)):
        saved = data.get(name)
        try:
            function = cloudpickle.loads(base64.b64decode(saved[":serialized:"])) if isinstance(saved, dict) else saved
            functions.resolve(name, function)
        except Exception as error:
            message = (
                f"The saved `{name}` cannot be restored ({error}), so the agent cannot plan or imagine. "
                f"Pass it again: load(path, {name}=...)."
            )
            warnings.warn(message, stacklevel=3)
            replaced[name] = functions.LostFunction(message)
    return replaced
