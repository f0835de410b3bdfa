"""MBPO (Janner et al., 2019), as a baseline."""

import math
import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import (
    GymEnv,
    MaybeCallback,
    RolloutReturn,
    Schedule,
    TrainFreq,
    TrainFrequencyUnit,
)
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.sac.policies import SACPolicy

from sb3_pcmlp.baselines import branches
from sb3_pcmlp.core import checks
from sb3_pcmlp.core.codec import PLAIN, Codec
from sb3_pcmlp.core.extractors import AnyKeyExtractor, is_module_name
from sb3_pcmlp.core.files import Location
from sb3_pcmlp.core.scaler import Scaler
from sb3_pcmlp.data import collector, logged, replay
from sb3_pcmlp.interfaces import Dynamics
from sb3_pcmlp.sb3 import arguments
from sb3_pcmlp.sb3.base import ModelBasedAlgorithm
from sb3_pcmlp.sb3.settings import PartDefaults, Settings, Setup, frequency, rate, setting
from sb3_pcmlp.world_model.functions import TaskFunction
from sb3_pcmlp.world_model.model import MAX_FITS_AT_ONCE, WorldModel

FORMAT_VERSION = 2
# These bound the time of a fit, and the memory of the rollouts that are kept.
_MAX_FITTED_STEPS = 200_000
_MAX_IMAGINED_VALUES = 2**31


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class MbpoSettings(Settings):
    """``docs/baselines.md`` explains each."""

    learning_rate: float | Schedule = setting(3e-4, rate, live=True)
    gradient_steps: int = setting(20, partial(checks.integer, low=-1), live=True)
    learning_starts: int = setting(500, partial(checks.integer, low=0), live=True)
    train_freq: TrainFreq = setting(TrainFreq(1, TrainFrequencyUnit.STEP), frequency, live=True)
    dynamics: str | type = setting("gaussian")
    tau: float = setting(0.005, live=True)
    ent_coef: str | float = setting("auto")
    target_entropy: str | float = setting("auto", live=True)
    target_update_interval: int = setting(1, live=True)
    real_ratio: float = setting(0.05, partial(checks.number, high=1), live=True)
    rollout_length: int | Sequence[Sequence[int]] = setting(1, live=True)
    rollouts_per_step: int = setting(400, checks.integer, live=True)
    rollout_lifetime: int = setting(1000, checks.integer)
    model_train_freq: int = setting(250, checks.integer, live=True)
    model_gradient_steps: int = setting(300, partial(checks.integer, low=0), live=True)
    model_batch_size: int = setting(256, checks.integer, live=True)
    model_learning_rate: float = setting(1e-3, checks.number, live=True)

    part_departures: ClassVar[PartDefaults] = {
        "GaussianEnsemble": {"n_members": 7, "n_elites": 5, "net_arch": (200, 200, 200, 200)}
    }

    @classmethod
    def _reconcile(cls, values: dict[str, Any], given: set[str], setup: Setup, part_defaults: PartDefaults) -> None:
        super()._reconcile(values, given, setup, part_defaults)
        ensemble = values["dynamics_kwargs"]
        if ensemble.get("n_elites") and "dynamics_kwargs.n_elites" not in given and "n_members" in ensemble:
            ensemble["n_elites"] = min(ensemble["n_elites"], checks.integer("n_members", ensemble["n_members"]))
        # As SAC settles them.
        values["replay_buffer_class"] = values["replay_buffer_class"] or replay.plain_class(setup.codec)
        if values["target_entropy"] == "auto":
            values["target_entropy"] = -setup.codec.action.size
        values["target_entropy"] = float(values["target_entropy"])
        longest = max(length for _, length in branches.checked_schedule(values["rollout_length"]))
        n_kept = values["rollouts_per_step"] * max(values["rollout_lifetime"], values["model_train_freq"]) * longest
        name = "rollouts_per_step * rollout_lifetime * rollout_length * observation size"
        checks.integer(name, n_kept * setup.codec.obs.size, high=_MAX_IMAGINED_VALUES)


class MBPO(ModelBasedAlgorithm[MbpoSettings], SAC):
    """
    SAC, trained mostly on short rollouts that branch off real states in a learned model. See ``docs/baselines.md``.

    :param gradient_steps: SAC's gradient steps after each ``train_freq`` real steps
    :param learning_starts: Actions are uniformly random, and nothing is trained, for this many steps
    :param real_ratio: The share of real steps in SAC's batches
    :param rollout_length: The steps in a rollout, or pairs of ``[real steps, length]`` to interpolate between
    :param rollouts_per_step: The number of model rollouts per real step
    :param rollout_lifetime: For how many real steps a rollout is kept
    :param model_train_freq: The real steps, summed over all envs, between fits of the model. New rollouts follow each.
    :param model_gradient_steps: The world model's gradient steps in each fit
    :param model_batch_size: The world model's batch size
    :param model_learning_rate: The world model's learning rate
    :param dynamics: As in PCMLP, with ``dynamics_kwargs``
    :param reward_fn: As in PCMLP; learned if None
    :param termination_fn: Likewise

    The other arguments are SAC's. One left at None takes its default, and :attr:`settings` shows the values in use.
    """

    format_name, format_version = "MBPO", FORMAT_VERSION
    settings_class = MbpoSettings
    _layout = PLAIN

    def __init__(
        self,
        policy: str | type[SACPolicy],
        env: GymEnv | str | None,
        *,
        gradient_steps: int | None = None,
        learning_starts: int | None = None,
        real_ratio: float | None = None,
        rollout_length: int | Sequence[Sequence[int]] | None = None,
        rollouts_per_step: int | None = None,
        rollout_lifetime: int | None = None,
        model_train_freq: int | None = None,
        model_gradient_steps: int | None = None,
        model_batch_size: int | None = None,
        model_learning_rate: float | None = None,
        dynamics: str | type[Dynamics] | None = None,
        dynamics_kwargs: dict[str, Any] | None = None,
        reward_fn: TaskFunction | str | None = None,
        termination_fn: TaskFunction | str | None = None,
        _init_setup_model: bool = True,
        **options: Any,
    ) -> None:
        given = dict(locals()) | options
        self._refuse_unknown(options)
        arguments.require_env(env, _init_setup_model)
        device = checks.device(options.get("device", "auto"))
        # SAC would add to the user's own `policy_kwargs`.
        super().__init__(policy, env, _init_setup_model=False, **options | {"policy_kwargs": None, "device": device})  # type: ignore[arg-type]
        self._store_arguments(given)
        # Unlike `num_timesteps`, this count is never reset.
        self._n_steps_seen = 0
        if _init_setup_model:
            self._setup_model()

    @staticmethod
    def _wrap_env(env: GymEnv | str, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        wrapped = collector.wrap_env(env, verbose, monitor_wrapper)
        codec = Codec(wrapped.observation_space, wrapped.action_space)
        if not codec.action.is_continuous:
            raise ValueError(
                f"MBPO needs a Box action space, as SAC does, got {codec.action.space}. Use PCMLP or PETS."
            )
        if not codec.obs.counts_from_zero:
            raise ValueError("SAC's networks need discrete observations that start at 0. Shift them in a wrapper.")
        return wrapped

    def _setup_model(self) -> None:
        if self.use_sde or self.n_steps != 1 or self.optimize_memory_usage:
            raise ValueError("MBPO does not support `use_sde`, `n_steps` or `optimize_memory_usage`. Remove them.")
        settings, codec = self._resolve_settings(), self._codec
        if codec.obs.is_dict and not all(map(is_module_name, codec.obs.fields)):
            self.policy_kwargs = {"features_extractor_class": AnyKeyExtractor} | self.policy_kwargs
        super()._setup_model()
        dynamics = settings.build("dynamics", codec.obs.size, codec.action.size)
        self.world_model = WorldModel(codec, Scaler(codec.obs.size), dynamics).to(self.device)
        self._imagined: deque[ReplayBuffer] = deque(maxlen=-(-settings.rollout_lifetime // settings.model_train_freq))
        self._next_fit = 0
        self._bind()

    @classmethod
    def _refuse_unknown(cls, names: Mapping[str, Any]) -> None:
        arguments.refuse_all_but(cls, names, SAC)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "MBPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        total_timesteps = self._checked_timesteps(total_timesteps)
        self._n_steps_seen = max(self._n_steps_seen, replay.count(self.replay_buffer))
        if self._n_steps_seen and not replay.count(self.replay_buffer):
            warnings.warn(
                "The replay buffer is empty, so training waits for `learning_starts` new steps. To go on at once, "
                "call `load_replay_buffer` first.",
                stacklevel=2,
            )
        with self._collecting():
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            callback.on_training_start(locals(), globals())
            # SAC's loop would wait for `num_timesteps` to pass `learning_starts`, and so warm up in every call.
            while self.num_timesteps < total_timesteps and self._collect_and_train(callback, log_interval):
                pass
            callback.on_training_end()
        return self

    def _collect_and_train(self, callback: BaseCallback, log_interval: int) -> bool:
        """Return whether to go on."""
        assert self.env is not None
        settings = self.settings
        rollout = self.collect_rollouts(
            self.env,
            callback,
            settings.train_freq,
            self.replay_buffer,
            self.action_noise,
            self.learning_starts,
            log_interval,
        )
        gradient_steps = settings.gradient_steps if settings.gradient_steps >= 0 else rollout.episode_timesteps
        if rollout.continue_training and gradient_steps and self._n_steps_seen > settings.learning_starts:
            self.train(gradient_steps, settings.batch_size)
        return rollout.continue_training

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """As in SB3, but each step is checked for NaN and infinity, and is stored before callbacks run."""
        if self._collector is None or env is not self._collector.env or replay_buffer is not self.replay_buffer:
            raise ValueError("MBPO collects only from its own env into its own buffer. Call `learn` instead.")
        callback.on_rollout_start()
        n_steps = n_episodes = 0
        while should_collect_more_steps(train_freq, n_steps, n_episodes):
            variables = self._step_env(learning_starts, action_noise).variables
            n_ended = int(variables["dones"].sum())
            n_steps, n_episodes = n_steps + 1, n_episodes + n_ended
            self._n_steps_seen += self.n_envs
            callback.update_locals(variables | {"replay_buffer": replay_buffer, "num_collected_steps": n_steps})
            if not callback.on_step():
                return RolloutReturn(n_steps * self.n_envs, n_episodes, continue_training=False)
            if log_interval and self._episode_num % log_interval < n_ended:
                self.dump_logs()
        callback.on_rollout_end()
        return RolloutReturn(n_steps * self.n_envs, n_episodes, continue_training=True)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        is_warming_up = self._n_steps_seen < learning_starts
        actions = self._codec.action.random(self.n_envs) if is_warming_up else self._act(self._raw_obs())
        executed = collector.executed(self._codec, actions.cpu(), action_noise)
        return self._codec.action.to_env(executed), executed

    @th.no_grad()
    def _act(self, raw_obs: Any) -> th.Tensor:
        self.policy.set_training_mode(False)
        obs = raw_obs if self._vec_normalize_env is None else self._vec_normalize_env.normalize_obs(raw_obs)
        return self.actor(self.policy.obs_to_tensor(obs)[0])

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Refit the model and add rollouts if that is due, then run SAC's ``train`` on real and imagined steps."""
        real, settings = self.replay_buffer, self.settings
        if replay.count(real) <= self.learning_starts and not real.full:
            return
        if self._n_steps_seen >= self._next_fit:
            self._renew_rollouts()
            self._next_fit = self._n_steps_seen + settings.model_train_freq
        self.replay_buffer = branches.MixedBatches(real, settings.real_ratio, self._imagined)  # type: ignore[assignment]
        try:
            super().train(gradient_steps, batch_size)
        finally:
            self.replay_buffer = real

    def _renew_rollouts(self) -> None:
        world, settings = self.world_model, self.settings
        steps = replay.sample(self.replay_buffer, self._codec, _MAX_FITTED_STEPS)
        metrics: dict[str, float] = {}
        if not world.is_fitted or (settings.model_gradient_steps and settings.model_learning_rate):
            # A first fit has all the warm-up to learn from.
            n_fits = 1 if world.is_fitted else min(math.ceil(steps.size / settings.model_train_freq), MAX_FITS_AT_ONCE)
            world.scaler.follow(np.concatenate([steps.obs, steps.next_obs]), np.ones(2 * steps.size))
            effort = n_fits * settings.model_gradient_steps, settings.model_batch_size, settings.model_learning_rate
            metrics = world.fit(steps, np.ones(steps.size), *effort)
        length = int(np.interp(self._n_steps_seen, *np.transpose(branches.checked_schedule(settings.rollout_length))))
        starts = steps.obs[np.random.randint(steps.size, size=settings.rollouts_per_step * settings.model_train_freq)]
        imagined = branches.branch(world, starts, self._act, length)
        if len(imagined.reward):
            self._imagined.append(replay.holding(imagined, self._codec, self.device))
        for name, value in (metrics | {"rollout_length": len(imagined.reward) / len(starts)}).items():
            self.logger.record(f"model/{name}", value)

    # Saving and loading.

    def _excluded_save_params(self) -> list[str]:
        # The next `train` makes new rollouts.
        return [*super()._excluded_save_params(), "_imagined", "_next_fit"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        return [*state_dicts, "world_model"], variables

    def load_replay_buffer(self, path: Location, truncate_last_traj: bool = True) -> None:
        """Load a buffer saved by MBPO or another off-policy algorithm. Its steps count towards ``learning_starts``."""
        loaded = logged.read_buffer(path, self._codec)
        self.replay_buffer = self.replay_buffer or self._new_buffer(self.buffer_size)
        self._merge_buffer(self.replay_buffer, loaded, logged.lacked_by(self.replay_buffer, loaded))
        self._n_steps_seen = max(self._n_steps_seen, replay.count(self.replay_buffer))
