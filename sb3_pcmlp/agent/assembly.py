"""Building PCMLP's parts from its settings, and building them anew when data or parameters call for other shapes."""

import copy
import itertools
import math
import warnings
from contextlib import AbstractContextManager
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from sb3_pcmlp.agent.intake import Intake
from sb3_pcmlp.agent.loop import IterativeAlgorithm
from sb3_pcmlp.core import checks
from sb3_pcmlp.core.codec import Codec, Layout
from sb3_pcmlp.core.encoder import Encoder
from sb3_pcmlp.core.history import MAX_HISTORY
from sb3_pcmlp.core.randomness import seeded
from sb3_pcmlp.core.threads import fitting_threads
from sb3_pcmlp.cover.balance import Balance, BalanceRecord
from sb3_pcmlp.cover.bonus import Bonus, BonusSimulator
from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.data import replay
from sb3_pcmlp.data.collector import Collector
from sb3_pcmlp.data.experience import Experience, Ledger, new_ledger
from sb3_pcmlp.data.front import Front, Memory
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.diagnosis.forecast import Errors
from sb3_pcmlp.diagnosis.notes import Notes
from sb3_pcmlp.diagnosis.watch import Watch
from sb3_pcmlp.imagination.routes.router import Router
from sb3_pcmlp.planners.base import Planner, PlannerContext
from sb3_pcmlp.planners.trpo.q_planner import QTrpoPlanner
from sb3_pcmlp.sb3 import choices
from sb3_pcmlp.sb3.parameters import Shapes, misfit, tensor_shapes
from sb3_pcmlp.sb3.settings import PARTS
from sb3_pcmlp.world_model import functions, probe
from sb3_pcmlp.world_model.limits import Limits
from sb3_pcmlp.world_model.model import WorldModel
from sb3_pcmlp.world_model.precedents import Precedents


class Purpose(IntEnum):
    """Keeps apart the random streams that start at the same point of training."""

    COLLECT, COVER, TRAIN, MODEL_ENV, PLAN, DIAGNOSE, EXPLORE, REAL_STEPS = range(8)


class Build(NamedTuple):
    """What decides the shapes of an agent's networks, where the user has not."""

    history: int
    #: Choose the defaults again, as if this many columns were hidden. None keeps them.
    n_ignored: int | None = None
    #: In place of the default, when the defaults are chosen again.
    dynamics: str | type | None = None


class AssembledAlgorithm(IterativeAlgorithm):
    policy: Any
    _ledger: Ledger
    _notes: Notes
    _balance_record: BalanceRecord
    _stream_seed: int | None
    _explorer_memory: Memory
    _goal_record: Any
    _last_batch: Transitions | None

    def refresh_cover(self) -> dict[str, float]:
        raise NotImplementedError

    @property
    def bonus_coef(self) -> float:
        """The weight in force. Assigning a number fixes it, and ``"auto"`` frees it again."""
        given = vars(self)["bonus_coef"]
        return self._balance_record["coef"] if given == "auto" else given

    @bonus_coef.setter
    def bonus_coef(self, value: float | str) -> None:
        vars(self)["bonus_coef"] = value

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # SB3's users may assign a buffer of their own.
        if name == "replay_buffer" and "_experience" in vars(self):
            self._experience.buffer = value

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None or self._stream_seed is None:
            self._stream_seed = int(np.random.randint(2**31)) if seed is None else seed

    def _seeded(self, purpose: Purpose, *more: int) -> AbstractContextManager[None]:
        """Randomness that depends on the seed and on how far training has come, and on nothing else."""
        return seeded(self.device, self._stream_seed or 0, self._experience.n_seen, self._n_updates, purpose, *more)

    def _threads(self) -> AbstractContextManager[None]:
        return fitting_threads(self.world_model, self._planner)

    def _setup_model(self) -> None:
        settings = self._resolve_settings(len(self._notes["ignored"]))
        self._setup_lr_schedule()
        self.set_random_seed(settings.seed)
        self.replay_buffer = self.replay_buffer or self._new_buffer(settings.buffer_size)
        # Orthogonal weights would round differently on more threads.
        with fitting_threads():
            self._build_parts()

    def _build_parts(self) -> None:
        settings, size = self.settings, self.settings.steps_per_iteration
        shows_gap = self._codec.obs.has_comparable_goals and self._part("planner") is QTrpoPlanner
        layout = Layout(settings.history, shows_gap and self._takes_any_inputs())
        self._codec = codec = Codec(self.observation_space, self.action_space, layout)
        self._experience = Experience(codec, self.replay_buffer, self._ledger)
        self._encoder = encoder = Encoder(codec)
        features = settings.build("feature_map", codec.obs.size + codec.action.size)
        self.cover = Cover(codec, encoder, features, settings.cover_reg, size, self._experience.reservoir)
        self.cover.to(self.device)
        self._hide_distractors()
        self.world_model = self._new_world_model(encoder).to(self.device)
        self.world_model.task.goal_record = self._goal_record
        if self.world_model.dynamics.has_chance and codec.is_discrete:
            self.world_model.precedents = Precedents(self._experience.reservoir, encoder)
        self._intake = Intake(self._experience, self.cover, self.world_model, self._notes)
        self._monitor = Watch(
            self._experience, self.world_model, self._notes, lambda: self._new_world_model(encoder).dynamics
        )
        # The paper caps the bonus at the horizon, which discounting makes 1 / (1 - γ).
        horizon = None if settings.normalize_bonus or settings.gamma == 1 else 1 / (1 - settings.gamma)
        self._bonus = Bonus(self.cover, self.bonus_coef, settings.bonus_cap or horizon, settings.normalize_bonus)
        self._exploring = BonusSimulator(self.world_model, self._bonus, settings.reward_free)
        self._balance = Balance(self._balance_record, size)
        context = PlannerContext(
            Front(codec, encoder).to(self.device),
            self.policy_class,
            dict(settings.policy_kwargs),
            settings.gamma,
            size,
            self.device,
            self.world_model,
            self._exploring,
            Router(self.world_model, self._exploring, self.cover),
            self._experience,
            # A user's subclass may count on an explorer being planned in every iteration.
            self._balance if checks.is_ours(self._part("planner")) else None,
        )
        self._planner: Planner = settings.build("planner", context)
        self.policy = self._planner.policy

    def _new_world_model(self, encoder: Encoder) -> WorldModel:
        codec = encoder.codec
        return WorldModel(codec, encoder, self.settings.build("dynamics", codec.obs.size, codec.action.size))

    def _part(self, name: str) -> type:
        return checks.part_class(name, self.settings[name], PARTS[name])

    def _takes_any_inputs(self) -> bool:
        """A user's own classes were written for the env's observations as they are."""
        is_plain_policy = self.policy_class.__module__.startswith(("stable_baselines3", "sb3_pcmlp"))
        is_plain_policy &= "features_extractor_class" not in self.settings.policy_kwargs
        return is_plain_policy and all(checks.is_ours(self._part(name)) for name in PARTS)

    def _bind_task(self) -> None:
        super()._bind_task()
        constraint_fn = functions.resolve("constraint_fn", self.settings.constraint_fn)
        costs = self._notes["violation_cost"], self.settings.action_change_cost
        self.world_model.task.limits = Limits(constraint_fn, *costs)

    def _hide_distractors(self) -> None:
        self._encoder.ignored = self._codec.obs.copies(self._notes["ignored"])
        self.cover.inert = self._notes["inert"]

    def _choose_inputs(self) -> None:
        """Each time the real steps have doubled: add the history that they call for, and hide the distractors."""
        settings, notes, experience = self.settings, self._notes, self._experience
        n_stored = replay.count(self.replay_buffer)
        if not settings.chosen or n_stored < probe.FEWEST_STEPS or experience.n_seen < 2 * notes["probed_at"]:
            return
        spaces = self.observation_space, self.action_space
        codec = Codec(*spaces, Layout(probe.longest_history(self._codec)))
        if (steps := experience.newest(probe.MOST_STEPS, codec)).size < probe.FEWEST_STEPS:
            return
        errors = Errors(*notes["errors"]) if notes["errors"] and not settings.history else None
        model_errors = np.append(errors.one_step, errors.reward) if errors else None
        verdict = probe.examine(steps, self.world_model.task_rewards(steps), codec, model_errors)
        notes["probed_at"], notes["verdict"] = experience.n_seen, tuple(verdict)
        # The paper's model takes the observations as they come, and a frozen one cannot follow.
        if not (self.world_model.dynamics.has_chance and settings.gradient_steps):
            return
        # Limits and rewards of the user's own may read any column, and a reward that is still to come may need it.
        reads_any = settings.constraint_fn or settings.termination_fn or settings.reward_free
        ignored = [] if reads_any else verdict.useless
        was_large = choices.counts_as_large(codec.obs, len(notes["ignored"]))
        can_rebuild = n_stored >= experience.n_seen and self._takes_any_inputs()
        adds_history = can_rebuild and "history" not in settings.given and verdict.history > settings.history
        # `set_parameters` may have brought trained networks to an agent that has had no update.
        is_untrained = not (self._n_updates or self.world_model.is_fitted)
        resizes = can_rebuild and is_untrained and was_large != choices.counts_as_large(codec.obs, len(ignored))
        is_changed = (ignored, verdict.inert) != (notes["ignored"], notes["inert"])
        notes["ignored"], notes["inert"] = ignored, verdict.inert
        if adds_history or resizes:
            self._rebuild(verdict.history if adds_history else settings.history, resizes)
        elif is_changed:
            self._hide_distractors()
            self.cover.rescale(anew=True)

    def _rebuild(self, history: int, resizes: bool) -> None:
        """Start from new networks, on all the real steps."""
        self._build_anew(Build(history, len(self._notes["ignored"]) if resizes else None, self.settings.dynamics))
        self._reconnect()

    def _build_anew(self, build: Build) -> None:
        self._given = [name for name in self.settings if name in self.settings.given]
        if build.n_ignored is not None:
            vars(self).update({name: None for name in self.settings.chosen if name not in self._given})
            self._part_defaults = {}
            if build.dynamics and "dynamics" not in self._given:
                self.dynamics = build.dynamics
        self.history = build.history
        self._resolve_settings(build.n_ignored or 0)
        self._setup_lr_schedule()
        self._build_parts()

    def _reconnect(self) -> None:
        """Give new parts the task and the real steps."""
        self._bind_task()
        self._collector = self._collector and Collector(self._collector.env, self._codec)
        self._intake.recount()
        self._notes["surprises"], self._notes["checks"] = [], []
        self._balance_record.update({"is_exploring": True})
        self._explorer_memory = self._intake.memory_of_newest(self.n_envs)

    def _prepare_for_parameters(self, parameters: dict[str, Any], exact_match: bool) -> dict[str, Any]:
        self._make_room_for(parameters, exact_match)
        return super()._prepare_for_parameters(parameters, exact_match)

    def _make_room_for(self, parameters: dict[str, Any], exact_match: bool) -> None:
        """Parameters from before or after a rebuild, or from 0.2.0, bring the shapes of their networks with them."""
        given = tensor_shapes(parameters)
        if self._fits(given, exact_match):
            return
        for build in self._other_builds(given):
            trial = copy.copy(self)
            trial.verbose = 0
            with self._seeded(Purpose.TRAIN), warnings.catch_warnings(action="ignore"):
                try:
                    trial._build_anew(build)
                except ValueError:
                    # The user has given an option that this kind of model does not take.
                    continue
            if trial._fits(given, exact_match):
                self._rebuild_for_parameters(build, is_complete=trial._fits(given, exact_match=True))
                return
        if problem := misfit(given, tensor_shapes(self.get_parameters())):
            # It is a RuntimeError in SB3 too.
            raise RuntimeError(
                f"The parameters do not fit: {problem}. They come from an agent with other spaces or settings, such "
                "as `history` or `net_arch`. Give this agent the same ones, or use `load` with no such argument."
            )

    def _fits(self, given: Shapes, exact_match: bool) -> bool:
        own = tensor_shapes(self.get_parameters())
        return given == own if exact_match else not misfit(given, own)

    def _other_builds(self, given: Shapes) -> list[Build]:
        """Those that may have led to these shapes."""
        obs, settings = self._codec.obs, self.settings
        size = math.prod(given.get(("policy", "front.scaler.mean"), (obs.size,)))
        # The gap to a goal, which only some planners are shown, is narrower than a block.
        history = (size - obs.n_read) // obs.history.block_size
        is_free = "history" not in settings.given and 0 <= history <= MAX_HISTORY
        if not (settings.chosen and self._takes_any_inputs() and (is_free or history == settings.history)):
            return []
        may_resize = choices.counts_as_large(obs, 0) != choices.counts_as_large(obs, obs.n_read)
        # "noisy" was the default of 0.2.0.
        others = itertools.product([0, obs.n_read] if may_resize else [0], [None, "noisy"])
        return [Build(history), *(Build(history, *other) for other in others)]

    def _rebuild_for_parameters(self, build: Build, *, is_complete: bool) -> None:
        n_stored = replay.count(self.replay_buffer)
        if not is_complete and self.world_model.is_fitted:
            problem = "The parameters are for another history or network size than the agent's, and some are missing."
            if n_stored < self._experience.n_seen:
                raise ValueError(f"{problem} Pass all of them: the replay buffer lacks the steps to learn the rest.")
            warnings.warn(f"{problem} The next update learns those anew, from the stored steps.", stacklevel=4)
        # Steps that are still on their way to the cover have the old history.
        self.refresh_cover()
        self._last_batch, n_unfitted = None, self._ledger["n_unfitted"]
        if not n_stored:
            self._ledger["tail"] = new_ledger()["tail"]
        self._build_anew(build)
        self._reconnect()
        if is_complete:
            self._ledger["n_unfitted"] = n_unfitted

    @classmethod
    def _attributes_to_load(
        cls, data: dict[str, Any], custom_objects: dict[str, Any], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        if (custom_objects | kwargs).get("action_change_cost") and not data.get("history"):
            raise ValueError(
                "`action_change_cost` needs the last action in the state, and this agent was saved with no history. "
                "Make a new agent with it, and give that the old steps with `load_replay_buffer`."
            )
        return super()._attributes_to_load(data, custom_objects, kwargs)

    def _copy_wrapper_statistics(self) -> None:
        if self._vec_normalize_env is not None:
            self.policy.front.copy_statistics(self._vec_normalize_env, self._experience.reservoir)

    def _require_data(self) -> None:
        if self.cover.reservoir.is_empty:
            raise ValueError("The agent has no data yet. Call `learn` or `add_transitions` first.")

    def _excluded_save_params(self) -> list[str]:
        parts = "_encoder", "_experience", "_exploring", "_balance", "_intake", "_monitor"
        return [*super()._excluded_save_params(), *parts]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        # A kept policy is a copy, and the one that goes on learning has an optimiser of its own.
        newest = ["_planner.newest.optimizer"] if hasattr(self._planner, "newest") else []
        return ["policy", "policy.optimizer", "_planner", *newest, "world_model", "cover", "_bonus"], []

    def _prepare_to_save(self) -> None:
        super()._prepare_to_save()
        self._copy_wrapper_statistics()
