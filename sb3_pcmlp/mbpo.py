"""MBPO (Janner et al., 2019), as a baseline."""

import math
import warnings
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch as th
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn, TrainFreq
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.sac.policies import SACPolicy

from sb3_pcmlp import arguments, branches, checks, collection, logged_data, persistence, replay
from sb3_pcmlp.codec import Codec
from sb3_pcmlp.dynamics import DYNAMICS, GaussianEnsemble
from sb3_pcmlp.interfaces import Dynamics
from sb3_pcmlp.persistence import Location
from sb3_pcmlp.scaler import Scaler
from sb3_pcmlp.task_functions import TaskFunction
from sb3_pcmlp.world_model import MAX_FITS_AT_ONCE, WorldModel

FORMAT_VERSION = 1
_ENSEMBLE_DEFAULTS = {"n_members": 7, "n_elites": 5, "net_arch": (200, 200, 200, 200)}
_MAX_FITTED_STEPS = 200_000
_MAX_IMAGINED_VALUES = 2**31


class MBPO(SAC):
    """
    SAC, trained mostly on short rollouts that branch off real states in a learned model. See ``docs/baselines.md``.

    :param gradient_steps: SAC's, after each ``train_freq`` real steps
    :param learning_starts: Actions are uniformly random, and nothing is trained, for this many steps
    :param real_ratio: The share of real steps in SAC's batches
    :param rollout_length: The steps in a rollout, or pairs of ``[real steps, length]`` to interpolate between
    :param rollouts_per_step: The rollouts for each real step
    :param rollout_lifetime: For how many real steps a rollout is kept
    :param model_train_freq: The real steps, summed over all envs, between two fits and rounds of rollouts
    :param model_gradient_steps: The world model's in each fit
    :param model_batch_size: The world model's
    :param model_learning_rate: The world model's
    :param dynamics: As in PCMLP, with ``dynamics_kwargs``
    :param reward_fn: As in PCMLP; learned if None
    :param termination_fn: Likewise

    The other arguments are SAC's.
    """

    replay_buffer: ReplayBuffer

    def __init__(
        self,
        policy: str | type[SACPolicy],
        env: GymEnv | str | None,
        *,
        gradient_steps: int = 20,
        learning_starts: int = 500,
        real_ratio: float = 0.05,
        rollout_length: int | Sequence[Sequence[int]] = 1,
        rollouts_per_step: int = 400,
        rollout_lifetime: int = 1000,
        model_train_freq: int = 250,
        model_gradient_steps: int = 300,
        model_batch_size: int = 256,
        model_learning_rate: float = 1e-3,
        dynamics: str | type[Dynamics] = "gaussian",
        dynamics_kwargs: dict[str, Any] | None = None,
        reward_fn: TaskFunction | str | None = None,
        termination_fn: TaskFunction | str | None = None,
        _init_setup_model: bool = True,
        **options: Any,
    ) -> None:
        arguments.refuse_all_but(type(self), options, SAC)
        arguments.require_env(env, _init_setup_model)
        options |= {"gradient_steps": gradient_steps, "learning_starts": learning_starts}
        super().__init__(policy, env, _init_setup_model=False, **options)  # type: ignore[arg-type]
        self.real_ratio, self.rollout_length = real_ratio, rollout_length
        self.rollouts_per_step, self.rollout_lifetime = rollouts_per_step, rollout_lifetime
        self.model_train_freq, self.model_gradient_steps = model_train_freq, model_gradient_steps
        self.model_batch_size, self.model_learning_rate = model_batch_size, model_learning_rate
        self.dynamics, self.dynamics_kwargs = dynamics, dynamics_kwargs or {}
        self.reward_fn, self.termination_fn = reward_fn, termination_fn
        self.format_name, self.format_version = "MBPO", FORMAT_VERSION
        # Unlike `num_timesteps`, this count is never reset.
        self._n_steps_seen = 0
        self._part_defaults = {GaussianEnsemble.__name__: checks.defaults(GaussianEnsemble) | _ENSEMBLE_DEFAULTS}
        if _init_setup_model:
            self._setup_model()

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        wrapped = collection.wrap_env(env, verbose, monitor_wrapper)
        codec = Codec(wrapped.observation_space, wrapped.action_space)
        if not codec.action.is_continuous:
            raise ValueError(
                f"MBPO needs a Box action space, as SAC does, got {codec.action.space}. Use PCMLP or PETS."
            )
        if not codec.obs.counts_from_zero:
            raise ValueError("SAC's networks need discrete observations that start at 0. Shift them in a wrapper.")
        return wrapped

    def _setup_model(self) -> None:
        self._codec = codec = Codec(self.observation_space, self.action_space)
        self._settle_arguments()
        super()._setup_model()
        dynamics = arguments.build_part(self, "dynamics", DYNAMICS, codec.obs.size, codec.action.size)
        self.world_model = WorldModel(codec, Scaler(codec.obs.size), dynamics).to(self.device)
        self._imagined: deque[ReplayBuffer] = deque(maxlen=-(-self.rollout_lifetime // self.model_train_freq))
        self._collector: collection.Collector | None = None
        self._next_fit = 0

    def _settle_arguments(self) -> None:
        arguments.settle_off_policy(self, self._codec)
        if self.use_sde or self.n_steps != 1 or self.optimize_memory_usage:
            raise ValueError("MBPO does not support `use_sde`, `n_steps` or `optimize_memory_usage`. Remove them.")
        replay.check_settings(self._codec, self.buffer_size, self.replay_buffer_class, self.replay_buffer_kwargs)
        self.real_ratio = checks.number("real_ratio", self.real_ratio, high=1)
        self.model_learning_rate = checks.number("model_learning_rate", self.model_learning_rate)
        self.model_gradient_steps = checks.integer("model_gradient_steps", self.model_gradient_steps, low=0)
        for name in ("rollouts_per_step", "rollout_lifetime", "model_train_freq", "model_batch_size"):
            setattr(self, name, checks.integer(name, getattr(self, name)))
        longest = max(length for _, length in branches.checked_schedule(self.rollout_length))
        n_kept = self.rollouts_per_step * max(self.rollout_lifetime, self.model_train_freq) * longest
        name = "rollouts_per_step * rollout_lifetime * rollout_length * observation size"
        checks.integer(name, n_kept * self._codec.obs.size, high=_MAX_IMAGINED_VALUES)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "MBPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        total_timesteps = arguments.steps_to_learn(self, total_timesteps)
        if self._n_steps_seen and not replay.count(self.replay_buffer):
            warnings.warn(
                "The replay buffer is empty, so training waits for `learning_starts` new steps. To go on at once, "
                "call `load_replay_buffer` first.",
                stacklevel=2,
            )
        self._collector = collection.Collector.of(self, self._codec, self._collector)
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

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
        """As SB3's, but each step is checked, and stored before callbacks hear of it: a model learns any false one."""
        if self._collector is None or env is not self._collector.env or replay_buffer is not self.replay_buffer:
            raise ValueError("MBPO collects only from its own env into its own buffer. Call `learn` instead.")
        callback.on_rollout_start()
        n_steps = n_episodes = 0
        while should_collect_more_steps(train_freq, n_steps, n_episodes):
            obs = self._collector.observation()
            is_random = self._n_steps_seen < learning_starts
            actions = self._codec.action.random(self.n_envs) if is_random else self._act(obs).cpu()
            _, variables = self._collector.step(obs, collection.executed(self._codec, actions, action_noise))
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

    @th.no_grad()
    def _act(self, raw_obs: Any) -> th.Tensor:
        self.policy.set_training_mode(False)
        obs = raw_obs if self._vec_normalize_env is None else self._vec_normalize_env.normalize_obs(raw_obs)
        return self.actor(self.policy.obs_to_tensor(obs)[0])

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Renew the model and its rollouts if that is due, and run SAC's own ``train`` on mixed batches."""
        real = self.replay_buffer
        if replay.count(real) <= self.learning_starts and not real.full:
            return
        if self._n_steps_seen >= self._next_fit:
            self._renew_rollouts()
            self._next_fit = self._n_steps_seen + self.model_train_freq
        self.replay_buffer = branches.MixedBatches(real, self.real_ratio, self._imagined)  # type: ignore[assignment]
        try:
            super().train(gradient_steps, batch_size)
        finally:
            self.replay_buffer = real

    def _renew_rollouts(self) -> None:
        world = self.world_model
        world.set_task(self.reward_fn, self.termination_fn)
        steps = replay.sample(self.replay_buffer, self._codec, _MAX_FITTED_STEPS)
        metrics: dict[str, float] = {}
        if not world.is_fitted or (self.model_gradient_steps and self.model_learning_rate):
            # A first fit has all the warm-up to learn from.
            n_fits = 1 if world.is_fitted else min(math.ceil(steps.size / self.model_train_freq), MAX_FITS_AT_ONCE)
            world.scaler.follow(np.concatenate([steps.obs, steps.next_obs]), np.ones(2 * steps.size))
            settings = n_fits * self.model_gradient_steps, self.model_batch_size, self.model_learning_rate
            metrics = world.fit(steps, np.ones(steps.size), *settings)
        length = int(np.interp(self._n_steps_seen, *np.transpose(branches.checked_schedule(self.rollout_length))))
        starts = steps.obs[np.random.randint(steps.size, size=self.rollouts_per_step * self.model_train_freq)]
        imagined = branches.branch(world, starts, self._act, length)
        if len(imagined.reward):
            self._imagined.append(replay.holding(imagined, self._codec, self.device))
        for name, value in (metrics | {"rollout_length": len(imagined.reward) / len(starts)}).items():
            self.logger.record(f"model/{name}", value)

    # Saving and loading.

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_codec", "_collector", "_imagined", "_next_fit"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        return [*state_dicts, "world_model"], variables

    def save(self, path: Location, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save as SB3 does, but atomically. Rollouts are not saved: the next ``train`` makes new ones."""
        save = super().save
        persistence.save_atomically(path, "zip", lambda file: save(file, exclude, include))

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
        """Load as SB3 does. That runs pickled code, so load only files that you trust."""
        data = persistence.read_checked(path, "MBPO", FORMAT_VERSION)
        arguments.refuse_all_but(cls, kwargs, SAC)
        replaced = persistence.replacements(data, ("reward_fn", "termination_fn"), custom_objects, kwargs)
        return super().load(path, env, device, replaced, print_system_info, force_reset, **kwargs)

    def save_replay_buffer(self, path: Location) -> None:
        persistence.save_atomically(path, "pkl", super().save_replay_buffer)

    def load_replay_buffer(self, path: Location, truncate_last_traj: bool = True) -> None:
        """Load our own buffer or another off-policy algorithm's, which then counts towards ``learning_starts``."""
        self.replay_buffer = logged_data.adopted(logged_data.read_buffer(path, self._codec), self, self._codec)
        self._n_steps_seen = max(self._n_steps_seen, replay.count(self.replay_buffer))
