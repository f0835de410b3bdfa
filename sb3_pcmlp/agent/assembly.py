"""Building PCMLP's parts from its settings, and building them anew when the data call for other inputs."""

from contextlib import AbstractContextManager
from enum import IntEnum
from typing import Any

import numpy as np

from sb3_pcmlp.agent import choices
from sb3_pcmlp.agent.intake import Intake
from sb3_pcmlp.agent.loop import IterativeAlgorithm
from sb3_pcmlp.agent.settings import PARTS
from sb3_pcmlp.core import checks
from sb3_pcmlp.core.codec import Codec, Layout
from sb3_pcmlp.core.encoder import Encoder
from sb3_pcmlp.core.randomness import seeded
from sb3_pcmlp.core.threads import fitting_threads
from sb3_pcmlp.cover.balance import Balance, BalanceRecord
from sb3_pcmlp.cover.bonus import Bonus, BonusSimulator
from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.data import replay
from sb3_pcmlp.data.collector import Collector
from sb3_pcmlp.data.experience import Experience, Ledger
from sb3_pcmlp.data.front import Front, Memory
from sb3_pcmlp.diagnosis.forecast import Errors
from sb3_pcmlp.diagnosis.notes import Notes
from sb3_pcmlp.diagnosis.watch import Watch
from sb3_pcmlp.imagination.routes.router import Router
from sb3_pcmlp.planners.base import Planner, PlannerContext
from sb3_pcmlp.planners.trpo.q_planner import QTrpoPlanner
from sb3_pcmlp.world_model import functions, probe
from sb3_pcmlp.world_model.limits import Limits
from sb3_pcmlp.world_model.model import WorldModel
from sb3_pcmlp.world_model.precedents import Precedents


class Purpose(IntEnum):
    """Keeps apart the random streams that start at the same point of training."""

    COLLECT, COVER, TRAIN, MODEL_ENV, PLAN, DIAGNOSE, EXPLORE, REAL_STEPS = range(8)


class AssembledAlgorithm(IterativeAlgorithm):
    policy: Any
    _ledger: Ledger
    _notes: Notes
    _balance_record: BalanceRecord
    _stream_seed: int | None
    _explorer_memory: Memory
    _goal_record: Any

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
        self._monitor = Watch(self._experience, self.world_model, self._notes)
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
        resizes = can_rebuild and not self._n_updates and was_large != choices.counts_as_large(codec.obs, len(ignored))
        is_changed = (ignored, verdict.inert) != (notes["ignored"], notes["inert"])
        notes["ignored"], notes["inert"] = ignored, verdict.inert
        if adds_history or resizes:
            self._rebuild(verdict.history if adds_history else settings.history, resizes)
        elif is_changed:
            self._hide_distractors()
            self.cover.rescale(anew=True)

    def _rebuild(self, history: int, resizes: bool) -> None:
        """Start from new networks, on all the real steps."""
        self._given = [name for name in self.settings if name in self.settings.given]
        if resizes:
            vars(self).update({name: None for name in self.settings.chosen if name not in self._given})
            self._part_defaults = {}
        self.history = history
        self._resolve_settings(len(self._notes["ignored"]))
        self._setup_lr_schedule()
        self._build_parts()
        self._bind_task()
        self._collector = self._collector and Collector(self._collector.env, self._codec)
        self._intake.recount()
        self._notes["surprises"], self._notes["checks"] = [], []
        self._balance_record.update({"is_exploring": True})
        self._explorer_memory = self._intake.memory_of_newest(self.n_envs)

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
