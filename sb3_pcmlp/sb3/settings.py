"""Every value that an agent runs with: the defaults, their checks, and the one place where they are resolved."""

import copy
import dataclasses
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.type_aliases import Schedule, TrainFreq, TrainFrequencyUnit

from sb3_pcmlp.core import checks
from sb3_pcmlp.core.codec import MAX_OBSERVATION_SIZE, Codec
from sb3_pcmlp.core.features import FEATURE_MAPS
from sb3_pcmlp.core.history import MAX_HISTORY
from sb3_pcmlp.core.scaler import Scaler
from sb3_pcmlp.cover.bonus import UNGUIDED_COEF
from sb3_pcmlp.data import replay
from sb3_pcmlp.planners import PLANNERS
from sb3_pcmlp.planners.trpo.policy_options import policy_defaults
from sb3_pcmlp.policies import is_stock
from sb3_pcmlp.sb3.choices import CHOSEN, TABLE_LIMITS, choose, fits_a_table
from sb3_pcmlp.world_model import functions
from sb3_pcmlp.world_model.dynamics import DYNAMICS
from sb3_pcmlp.world_model.functions import TaskFunction
from sb3_pcmlp.world_model.model import WorldModel
from sb3_pcmlp.world_model.table import TableModel

#: The arguments that choose a part by name. Each has its options in ``<argument>_kwargs``.
PARTS: dict[str, Mapping[str, type]] = {"dynamics": DYNAMICS, "feature_map": FEATURE_MAPS, "planner": PLANNERS}
#: The defaults that an agent's parts had when it was made, by class. They are saved, so that ours can change.
PartDefaults = dict[str, dict[str, Any]]

#: The settings that need a history of at least one step.
NEED_LAST_ACTION = "action_change_cost", "max_action_change"
#: Those that hold a function of the user's.
FUNCTIONS = "reward_fn", "termination_fn", "constraint_fn", "fallback_policy", "action_mask_fn"
_OF_NO_USE_TO_A_TABLE = "history", "lookahead", "action_change_cost", "policy_kwargs", "follow_changes", "hide_noise"
MAX_LOOKAHEAD = 64
DEFAULT_STEPS_PER_ITERATION = 500
# Planning takes seconds, so with fewer real steps than this between plans a run takes hours.
FEW_STEPS = 20
# The default million steps would not fit in memory. This holds 50,000 steps of 64 x 64 x 3.
_IMAGE_BUFFER_BYTES = 1_250_000_000


class FrozenDict(dict[str, Any]):
    """Read-only, and unlike ``MappingProxyType`` it can be copied, pickled and written as JSON."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("Settings are read-only. Give the value to the constructor, or to `load`.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


class Setup(NamedTuple):
    """What settings depend on, apart from the arguments."""

    codec: Codec
    n_envs: int
    policy_class: type
    #: The most steps in one of the env's episodes, if it says so.
    time_limit: int | None


def setting(default: Any, check: Callable[[str, Any], Any] | None = None, *, live: bool = False) -> Any:
    """
    A field of :class:`Settings`.

    :param check: Takes the name and a value other than None, and returns the value in its proper type
    :param live: Whether assigning to the agent's attribute of that name takes effect. If not, it is refused.
    """
    return dataclasses.field(default_factory=partial(copy.copy, default), metadata={"check": check, "live": live})


def function(name: str, value: Any) -> Any:
    functions.resolve(name, value)
    return value


def rate(name: str, value: Any) -> Any:
    return value if callable(value) else checks.number(name, value)


def _auto_or_number(name: str, value: Any) -> float | str:
    return checks.choice(name, value, ["auto"]) if isinstance(value, str) else checks.number(name, value)


def _options(name: str, value: Any) -> Any:
    if not isinstance(value, Mapping):
        raise ValueError(f"`{name}` must be a dict, got {value!r}.")
    return value


def _distances(name: str, value: Any) -> float | list[float]:
    values = np.asarray(value, dtype=object).ravel()
    # Infinity leaves one dimension free. No action moves as far as the largest float.
    checked = [checks.number(name, sys.float_info.max if v == np.inf else v, exclusive=True) for v in values]
    return checked if np.ndim(value) else checked[0]


def frequency(name: str, value: Any) -> TrainFreq:
    count, unit = value if isinstance(value, tuple | list) else (value, "step")
    return TrainFreq(
        checks.integer(name, count),
        TrainFrequencyUnit(checks.choice(f"{name} unit", getattr(unit, "value", unit), ["step", "episode"])),
    )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Settings(Mapping[str, Any]):
    """
    Read-only, by attribute or by key. The ``*_kwargs`` hold every option of their part, defaults included.

    :param given: The names of the values that the user gave, such as ``"gamma"`` or ``"planner_kwargs.horizon"``
    """

    given: frozenset[str] = frozenset()
    gamma: float = setting(0.99, partial(checks.number, high=1))
    learning_rate: float | Schedule = setting(1e-2, rate, live=True)
    batch_size: int = setting(256, partial(checks.integer, high=2**20), live=True)
    gradient_steps: int = setting(300, partial(checks.integer, low=-1), live=True)
    learning_starts: int = setting(0, partial(checks.integer, low=0), live=True)
    train_freq: TrainFreq | None = setting(None, frequency, live=True)
    buffer_size: int = setting(1_000_000, checks.integer)
    replay_buffer_class: type[ReplayBuffer] | None = setting(None)
    replay_buffer_kwargs: dict[str, Any] = setting({}, _options)
    action_noise: ActionNoise | None = setting(None, live=True)
    reward_fn: TaskFunction | str | None = setting(None, function, live=True)
    termination_fn: TaskFunction | str | None = setting(None, function, live=True)
    dynamics: str | type = setting("ensemble")
    dynamics_kwargs: dict[str, Any] = setting({}, _options)
    policy_kwargs: dict[str, Any] = setting({}, _options)
    seed: int | None = setting(None, partial(checks.integer, low=0, high=2**32 - 1), live=True)

    #: Where an algorithm departs from the defaults in a part's signature, by the part's class.
    part_departures: ClassVar[PartDefaults] = {}
    #: The settings whose defaults depend on other settings.
    chosen: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return dict(cls())

    @classmethod
    def resolve(
        cls, arguments: Mapping[str, Any], given: Collection[str], setup: Setup, part_defaults: PartDefaults
    ) -> Self:
        """
        Check the arguments, and complete them.

        :param arguments: A value for each setting; None stands for the default
        :param given: The names of those that are the user's
        :param part_defaults: Those of a saved agent. What it lacks is added to it.
        """
        values = cls.defaults()
        if any(arguments[name] is None for name in cls.chosen):
            choices = choose(arguments, setup.codec, setup.time_limit, is_stock(setup.policy_class))
            values |= choices.values
            for key, departures in choices.parts.items():
                part_defaults.setdefault(key, dict(departures))
        for name, check in ((field.name, field.metadata["check"]) for field in cls._fields()):
            if arguments[name] is not None:
                values[name] = check(name, arguments[name]) if check else arguments[name]
        names = set(given)
        for name in (name for name in values if name.endswith("_kwargs")):
            names |= set(_paths(name, values[name]))
        for name in PARTS.keys() & values.keys():
            part_class = checks.part_class(name, values[name], PARTS[name])
            values[f"{name}_kwargs"] = cls._completed(part_class, values[f"{name}_kwargs"], part_defaults)
        cls._reconcile(values, names, setup, part_defaults)
        values |= {name: FrozenDict(value) for name, value in values.items() if name.endswith("_kwargs")}
        return cls(given=frozenset(names), **values)

    @classmethod
    def _reconcile(cls, values: dict[str, Any], given: set[str], setup: Setup, part_defaults: PartDefaults) -> None:
        """Check and settle the values that depend on each other or on the env."""
        if values["action_noise"] is not None:
            values["action_noise"] = _fitted_noise(values["action_noise"], setup)
        _check_table(values, setup.codec, may_be_used=bool(cls.chosen))
        checks.policy_layers(values["policy_kwargs"].get("net_arch"))
        if "buffer_size" not in given and any(field.is_coded for field in setup.codec.obs.fields.values()):
            values["buffer_size"] = min(values["buffer_size"], _IMAGE_BUFFER_BYTES // replay.step_bytes(setup.codec))
        buffer = (values[name] for name in ("buffer_size", "replay_buffer_class", "replay_buffer_kwargs"))
        replay.check_settings(setup.codec, *buffer)

    @classmethod
    def _completed(
        cls, part_class: type, options: Mapping[str, Any], part_defaults: PartDefaults, owner: str = ""
    ) -> dict[str, Any]:
        """A part's options over its defaults, and likewise for the parts inside it."""
        key = owner + part_class.__name__
        defaults = checks.defaults(part_class) | cls.part_departures.get(key, {})
        part_defaults[key] = defaults | part_defaults.get(key, {})
        completed = part_defaults[key] | dict(options)
        if checks.is_ours(part_class) and hasattr(part_class, "inner_parts"):
            for name, (inner_class, fixed) in part_class.inner_parts(completed).items():
                inner_options = _options(name, completed[name] or {})
                completed[name] = FrozenDict(
                    cls._completed(inner_class, inner_options, part_defaults, f"{key}.") | fixed
                )
        return completed

    def build(self, name: str, *args: Any) -> Any:
        """Construct the part that the setting ``name`` chooses."""
        return checks.build_part(name, self[name], self[f"{name}_kwargs"], PARTS[name], *args)

    def build_world_model(self, codec: Codec, scaler: Scaler) -> Any:
        model_class = TableModel if codec.obs.is_numbered else WorldModel
        return model_class(codec, scaler, self.build("dynamics", codec.obs.size, codec.action.size))

    @classmethod
    @cache
    def is_live(cls) -> dict[str, bool]:
        """For each setting, whether it may be assigned."""
        return {field.name: field.metadata["live"] for field in cls._fields()}

    @classmethod
    def _fields(cls) -> list[dataclasses.Field]:
        return [field for field in dataclasses.fields(cls) if field.metadata]

    def __getitem__(self, name: str) -> Any:
        if name == "given":
            raise KeyError(name)
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return (field.name for field in self._fields())

    def __len__(self) -> int:
        return len(self._fields())

    def __repr__(self) -> str:
        return "\n".join(f"{name}: {self[name]}{' (given)' * (name in self.given)}" for name in sorted(self))


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PcmlpSettings(Settings):
    """``docs/parameters.md`` explains each."""

    steps_per_iteration: int = setting(DEFAULT_STEPS_PER_ITERATION, checks.integer, live=True)
    bonus_coef: float | str = setting("auto", _auto_or_number, live=True)
    normalize_bonus: bool = setting(True, checks.flag)
    bonus_cap: float | None = setting(None, partial(checks.number, exclusive=True))
    cover_reg: float = setting(0.01, partial(checks.number, exclusive=True))
    recent_share: float = setting(0.0, partial(checks.number, high=1), live=True)
    reward_free: bool = setting(False, checks.flag, live=True)
    feature_map: str | type = setting("rff")
    feature_map_kwargs: dict[str, Any] = setting({}, _options)
    planner: str | type = setting("trpo")
    planner_kwargs: dict[str, Any] = setting({}, _options)
    history: int = setting(0, partial(checks.integer, low=0, high=MAX_HISTORY))
    lookahead: int = setting(0, partial(checks.integer, low=0, high=MAX_LOOKAHEAD))
    constraint_fn: TaskFunction | str | None = setting(None, function, live=True)
    fallback_policy: Callable[[Any], np.ndarray] | str | None = setting(None, function, live=True)
    action_mask_fn: Callable[[Any], np.ndarray] | str | None = setting(None, function)
    action_change_cost: float = setting(0.0, checks.number)
    max_action_change: ArrayLike | None = setting(None, _distances)
    max_deviation: ArrayLike | None = setting(None, _distances)
    effort: float = setting(1.0, partial(checks.number, high=100, exclusive=True), live=True)
    hide_noise: bool = setting(False, checks.flag)
    follow_changes: bool = setting(False, checks.flag, live=True)
    imitate_logs: bool = setting(False, checks.flag, live=True)
    hindsight: bool = setting(False, checks.flag, live=True)
    #: Whether the agent may add to its history, and whether a goal env's state holds the gap to the goal.
    adds_history: bool = setting(False)
    shows_gap: bool = setting(False)
    #: The new real steps that get ``gradient_steps`` and ``n_updates``; 0 if every iteration gets them in full.
    effort_steps: int = setting(0)

    chosen: ClassVar[tuple[str, ...]] = CHOSEN

    @property
    def is_tabular(self) -> bool:
        return self.planner == "table"

    @property
    def needs_last_action(self) -> bool:
        return any(self[name] for name in NEED_LAST_ACTION)

    @classmethod
    def _reconcile(cls, values: dict[str, Any], given: set[str], setup: Setup, part_defaults: PartDefaults) -> None:
        super()._reconcile(values, given, setup, part_defaults)
        if values["reward_free"] and values["bonus_coef"] == 0:
            raise ValueError("`reward_free=True` with `bonus_coef=0` leaves nothing to plan for. Raise `bonus_coef`.")
        _check_limits(values, setup.codec)
        if (names := [name for name in NEED_LAST_ACTION if values[name]]) and values["history"] == 0:
            if "history" in given:
                raise ValueError(f"`{names[0]}` needs the previous action from the history. Remove `history=0`.")
            values["history"] = 1
        values["adds_history"] &= "history" not in given
        if "history" not in given and setup.codec.obs.has_single_frames:
            # A single frame shows no speed, so without a history faster steps would look like a change of the plant.
            values["history"] = max(values["history"], 1)
        if values["bonus_coef"] == "auto" and not values["normalize_bonus"]:
            # The paper's `c` has units, so nothing can set it but the user.
            values["bonus_coef"] = UNGUIDED_COEF
        values["steps_per_iteration"] = _iteration_size(values["steps_per_iteration"], values["train_freq"], setup)
        if values["steps_per_iteration"] < FEW_STEPS and not values["effort_steps"]:
            _warn_of_few_steps(values["steps_per_iteration"])
        planner_class = checks.part_class("planner", values["planner"], PLANNERS)
        has_network = issubclass(planner_class, tuple(PLANNERS.values())) and values["planner"] != "table"
        if has_network and values["planner_kwargs"].get("terminal_value", True):
            defaults = policy_defaults(setup.policy_class, values["policy_kwargs"])
            # A user's class has no defaults of ours.
            part_defaults["policy"] = defaults and defaults | part_defaults.get("policy", {})
            values["policy_kwargs"] = part_defaults["policy"] | values["policy_kwargs"]


def _check_table(values: Mapping[str, Any], codec: Codec, *, may_be_used: bool) -> None:
    is_table = [values.get(name) == "table" for name in ("dynamics", "planner")]
    if codec.obs.is_numbered and codec.obs.high[0] - codec.obs.low[0] >= MAX_OBSERVATION_SIZE and not all(is_table):
        raise ValueError(
            f"Networks take a Discrete observation of at most {MAX_OBSERVATION_SIZE} values. A table takes more, with "
            f"PCMLP's defaults and {TABLE_LIMITS}."
        )
    if any(is_table) and not (all(is_table) and may_be_used and fits_a_table(codec)):
        raise ValueError(
            f"A table is both PCMLP's `dynamics` and its `planner`, and needs {TABLE_LIMITS}. To change between a "
            "table and networks, load the replay buffer into a new agent."
        )
    unused = [name for name in _OF_NO_USE_TO_A_TABLE if values.get(name)]
    unused += ["gradient_steps=0"] * (not values["gradient_steps"])
    unused += ["feature_map"] * (values.get("feature_map") != "rff")
    if all(is_table) and unused:
        raise ValueError(f"A table has no use for {unused}. Remove that, or make an agent with `dynamics='hybrid'`.")


def _check_limits(values: Mapping[str, Any], codec: Codec) -> None:
    for name in (name for name in ("max_action_change", "max_deviation") if values[name] is not None):
        if not codec.action.is_continuous:
            raise ValueError(f"`{name}` needs a Box action space. Forbid discrete actions with `constraint_fn`.")
        if (size := np.size(values[name])) not in (1, codec.action.size):
            raise ValueError(
                f"`{name}` has {size} values. Give one, or one for each of {codec.action.size} dimensions."
            )
    if values["max_deviation"] is not None and values["fallback_policy"] is None:
        raise ValueError("`max_deviation` is a distance from the action of `fallback_policy`. Give that too.")


def _paths(name: str, options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        yield f"{name}.{key}"
        if isinstance(value, Mapping):
            yield from _paths(f"{name}.{key}", value)


def _fitted_noise(noise: Any, setup: Setup) -> ActionNoise:
    action = setup.codec.action
    if not (isinstance(noise, ActionNoise) and action.is_continuous):
        raise ValueError("`action_noise` must be one of SB3's ActionNoise objects, and needs a Box action space.")
    if isinstance(noise, VectorizedActionNoise) and noise.n_envs != setup.n_envs:
        # It was saved with another number of envs. SB3 makes one copy for each env again.
        noise = noise.base_noise
    shape = np.shape(copy.deepcopy(getattr(noise, "base_noise", noise))())
    if np.prod(shape) not in (1, action.size):
        raise ValueError(f"`action_noise` has shape {shape}. Give it the actions' shape, {action.shape}.")
    return noise


def _iteration_size(size: int, train_freq: TrainFreq | None, setup: Setup) -> int:
    if train_freq is not None and train_freq.unit == TrainFrequencyUnit.STEP:
        size = train_freq.frequency * setup.n_envs
    elif train_freq is not None and setup.n_envs > 1:
        raise ValueError("`train_freq` in episodes needs a single env. Give `steps_per_iteration` instead.")
    return size


def _warn_of_few_steps(size: int) -> None:
    warnings.warn(
        f"The model will be refitted and the policies replanned every {size} real steps, "
        "which takes seconds each time. Remove `train_freq` and `gradient_steps` from a SAC script, or raise "
        "`steps_per_iteration` to a few hundred.",
        stacklevel=7,
    )
