"""The one way in which our algorithms save and load. ``docs/saving.md`` describes the format."""

import base64
import io
import os
import sys
import warnings
from collections import UserDict
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import cloudpickle
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import HumanOutputFormat, Logger
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import configure_logger

from sb3_pcmlp import legacy
from sb3_pcmlp.core import checks, files, pickling
from sb3_pcmlp.core.files import Location
from sb3_pcmlp.core.snapshots import Snapshot, Stateful, snapshot_parts
from sb3_pcmlp.sb3.arguments import PART_ARGUMENTS
from sb3_pcmlp.sb3.parameters import check_names, with_shared, without_shared
from sb3_pcmlp.sb3.zips import compress, read_checked, read_plain
from sb3_pcmlp.world_model import functions

#: In a zip, the key of the message that takes the place of a function which could not be saved.
_LOST = "lost"


class SavedAlgorithm(BaseAlgorithm):
    """SB3's zip, with a format name and version, written atomically and checked before it is read."""

    format_name: str
    #: In a class, the version that it writes. In an agent that is being loaded, that of its file.
    format_version: int
    #: The attributes that hold a user's functions, which may no longer be importable.
    _function_names: ClassVar[tuple[str, ...]] = ()
    #: Other attributes that hold such functions.
    _users_code: tuple[str, ...] = ()

    def _adopt_format(self) -> None:
        """Bring the attributes up to this release's format. ``_setup_model`` starts with it."""
        legacy.upgrade_attributes(vars(self), self.format_name, self.format_version)
        self.format_name, self.format_version = type(self).format_name, type(self).format_version

    def _take_snapshots(self) -> Mapping[str, Snapshot]:
        """The values that ``_setup_model`` gives the parts: those that ``load`` has read, or else the present ones."""
        self._adopt_format()
        return vars(self).pop("_snapshots", None) or snapshot_parts(vars(self))

    def _open_logger(self, tb_log_name: str, reset_num_timesteps: bool) -> None:
        """As SB3 does, but with no temporary folder that would stay behind."""
        if self.tensorboard_log is None and not os.getenv("SB3_LOGDIR"):
            self._logger = Logger(None, [HumanOutputFormat(sys.stdout)] if self.verbose else [])
        else:
            self._logger = configure_logger(self.verbose, self.tensorboard_log, tb_log_name, reset_num_timesteps)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: Any = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> Any:
        if not (is_custom := self._custom_logger):
            self._open_logger(tb_log_name, reset_num_timesteps)
        self._custom_logger = True
        try:
            return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        finally:
            self._custom_logger = is_custom

    def save(self, path: Location, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """
        Save as SB3 does, but atomically: a failure leaves the previous file whole.

        The file keeps its permissions, and a read-only one is refused. The temporary file of a killed save is removed
        by the next save in that folder.
        """
        self._prepare_to_save()
        exclude, include = list(exclude or []), list(include or [])
        stand_ins = self._stand_ins()
        attributes = {name: vars(self)[name] for name in stand_ins}
        if snapshots := snapshot_parts(vars(self)):
            # SB3 would write a plain dict as JSON if it could, which turns whole-number keys into text.
            stand_ins["_snapshots"] = UserDict(snapshots)
        try:
            vars(self).update(stand_ins)
            super().save(stored := io.BytesIO(), exclude, include)
            files.save_atomically(path, "zip", lambda file: compress(stored, file))
        except files.PICKLING_ERRORS as error:
            unsaved = {*exclude, *self._excluded_save_params(), *self._get_torch_save_params()[0]} - set(include)
            if names := [name for name in vars(self) if name not in unsaved and _pickling_error(vars(self)[name])]:
                raise TypeError(
                    f"The agent's {names} cannot be pickled ({error}). Save the rest with `exclude={names}`."
                ) from error
            raise
        finally:
            vars(self).update(attributes)
            vars(self).pop("_snapshots", None)

    def _excluded_save_params(self) -> list[str]:
        """A :class:`Stateful` part is saved as its snapshot, and not pickled."""
        parts = [name for name, value in vars(self).items() if isinstance(value, Stateful)]
        return [*super()._excluded_save_params(), *parts]

    def _stand_ins(self) -> dict[str, Any]:
        """What is saved in place of some attributes."""
        given = {name: pickling.detached(getattr(self, name)) for name in (*self._function_names, *self._users_code)}
        lost = {name: f.message for name, f in given.items() if isinstance(f, functions.LostFunction)}
        return given | {name: {_LOST: message} for name, message in (lost | self._warn_of_unpicklable()).items()}

    def _warn_of_unpicklable(self) -> dict[str, str]:
        """Return the names of the user's functions that cannot be saved, with what to say when each is missed."""
        names = *self._function_names, *self._users_code
        errors = {name: error for name in names if (error := _pickling_error(pickling.detached(getattr(self, name))))}
        for name, error in errors.items():
            warnings.warn(
                f"`{name}` cannot be pickled ({error}), so `save` leaves it out. Pass it again to `load`: "
                f"load(path, {name}=...).",
                stacklevel=4,
            )
        return {name: _lost_message(name, error) for name, error in errors.items()}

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
        device, data = checks.device(device), read_checked(path, cls.format_name, cls.format_version)
        kwargs = cls._attributes_to_load(data, custom_objects or {}, kwargs)
        replaced = replacements(data, cls._function_names, custom_objects, kwargs)
        try:
            agent = super().load(path, env, device, replaced, print_system_info, force_reset, **kwargs)
        except RuntimeError as error:
            given = " or ".join(f"`{name}`" for name in PART_ARGUMENTS if name in kwargs | replaced)
            if given and "state_dict" in str(error):
                raise RuntimeError(
                    f"The saved weights do not fit the {given} that `load` was given. Load without it, or construct a "
                    "new agent with it and call `load_replay_buffer` to reuse the old steps."
                ) from error
            raise
        changed = {
            name
            for name in data
            if isinstance(data[name], int | float | None) and getattr(agent, name, None) != data[name]
        }
        agent._finish_loading(changed | (set(cls._function_names) & {*kwargs, *(custom_objects or {})}))
        return agent

    @classmethod
    def _attributes_to_load(
        cls, data: dict[str, Any], custom_objects: dict[str, Any], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        """Check the arguments of ``load``, and return the attributes that replace the saved ones."""
        return kwargs

    def _prepare_to_save(self) -> None:
        """Bring up to date whatever is copied only now and then."""

    def _finish_loading(self, changed: set[str]) -> None:
        """:param changed: The numbers and functions among the attributes that are not as they were saved"""

    def get_parameters(self) -> dict[str, dict]:
        """As in SB3. A tensor that several parts use is listed once, under the first of them."""
        return without_shared(self, super().get_parameters())

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """As in SB3. Only the entries that :meth:`get_parameters` lists are read."""
        parameters, is_file = load_path_or_dict, not isinstance(load_path_or_dict, dict)
        if is_file:
            parameters = load_from_zip_file(parameters, device=self.device, load_data=False)[1]
        check_names(self, parameters)
        self._reshape_for(parameters, exact_match)
        parameters = legacy.prepare(self, parameters, lambda: read_plain(load_path_or_dict) if is_file else {})
        super().set_parameters(with_shared(self, parameters), exact_match, device)

    def _reshape_for(self, parameters: dict[str, Any], exact_match: bool) -> None:
        """Make the agent ready to take these parameters."""


def _pickling_error(value: Any) -> Exception | None:
    try:
        pickling.dumps(value)
    except Exception as error:
        return error
    return None


def _lost_message(name: str, error: Exception) -> str:
    return (
        f"The saved `{name}` cannot be restored ({error}), so the agent cannot do what needs it. "
        f"Pass it again: load(path, {name}=...). With None, the agent goes without."
    )


def replacements(
    data: dict[str, Any], names: Iterable[str], custom_objects: dict[str, Any] | None, kwargs: dict[str, Any]
) -> dict[str, Any]:
    """What ``load`` must not unpickle: what the user gives anew, and, with a warning, the functions that are lost."""
    replaced = (custom_objects or {}) | {name: kwargs[name] for name in names if name in kwargs}
    for name in sorted(set(names) - set(replaced)):
        saved = data.get(name)
        try:
            function = saved
            if isinstance(saved, dict) and _LOST in saved:
                function = functions.LostFunction(saved[_LOST])
            elif isinstance(saved, dict):
                function = cloudpickle.loads(base64.b64decode(saved[":serialized:"]))
            functions.resolve(name, function)
        except Exception as error:
            function = functions.LostFunction(_lost_message(name, error))
        if isinstance(function, functions.LostFunction):
            warnings.warn(function.message, stacklevel=3)
            replaced[name] = function
    return replaced
