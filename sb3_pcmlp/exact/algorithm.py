"""The loop of PC-MLP as the theorems state it. Fitting and planning are left to an ``Oracle``."""

import math
import time
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import safe_mean

from sb3_pcmlp.core.linalg import information_gain
from sb3_pcmlp.exact.checks import check_between, check_counts
from sb3_pcmlp.exact.knr import KNR, KNROracle
from sb3_pcmlp.exact.linear_mdp import LinearMDP, LinearMDPOracle
from sb3_pcmlp.exact.oracle import Oracle, Transitions, bonus_factor
from sb3_pcmlp.exact.policy import ExactPolicy
from sb3_pcmlp.sb3.saving import SavedAlgorithm

FORMAT_NAME, FORMAT_VERSION = "ExactPCMLP", 1


class Round(NamedTuple):
    """One episode in each env."""

    transitions: Transitions
    returns: np.ndarray


class ExactPCMLP(SavedAlgorithm):
    """
    PC-MLP with an explicit list of policies. Each iteration runs the newest policy for K episodes to estimate its
    feature covariance, runs M episodes of the list's uniform mixture to fit a model, and adds the policy that is
    best in that model for reward plus bonus. ``predict`` uses the policy with the best mean real return, and
    ``n_policies`` is the length of the list.

    :param policy: ``"ExactPolicy"``.
    :param env: The env or VecEnv, or its id. Every episode must last exactly ``problem.horizon`` steps.
    :param problem: What is known beforehand: a ``LinearMDP`` or a ``KNR``.
    :param cover_episodes: The paper's K, rounded up to a multiple of the number of envs.
    :param model_episodes: M, rounded likewise. The newest of n policies gets only M / n of them.
    :param bonus_coef: The weight of the bonus, the paper's c. 0 turns it off.
    :param cover_reg: The regulariser of the feature covariance, the paper's λ.
    :param stats_window_size: How many episodes the ``rollout/`` statistics average.
    :param tensorboard_log: Folder for TensorBoard logs.
    :param verbose: 0 is silent, and 1 prints the logs.
    :param seed: Seeds the env and every random choice.
    :param device: ``"auto"`` or ``"cpu"``, which both mean the CPU.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"ExactPolicy": ExactPolicy}
    format_name, format_version = FORMAT_NAME, FORMAT_VERSION
    _users_code = ("problem",)
    policy: ExactPolicy

    def __init__(
        self,
        policy: str | type[ExactPolicy],
        env: GymEnv | str | None,
        *,
        problem: LinearMDP | KNR | None = None,
        cover_episodes: int = 16,
        model_episodes: int = 64,
        bonus_coef: float = 0.1,
        cover_reg: float = 0.01,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        if str(device) not in ("auto", "cpu"):
            raise ValueError(f"ExactPCMLP runs on the CPU only. Leave out device={device!r}.")
        if isinstance(policy, str) and policy not in self.policy_aliases:
            raise ValueError(f"ExactPCMLP has no networks. Pass 'ExactPolicy' in place of {policy!r}.")
        super().__init__(
            policy,
            env,
            learning_rate=0.0,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device="cpu",
            support_multi_env=True,
            seed=seed,
        )
        self.problem = problem
        self.cover_episodes = cover_episodes
        self.model_episodes = model_episodes
        self.bonus_coef = bonus_coef
        self.cover_reg = cover_reg
        if _init_setup_model:
            self._setup_model()

    @property
    def n_policies(self) -> int:
        """The size of the cover: one more than the number of finished iterations."""
        return len(self.policy.plans)

    def _setup_model(self) -> None:
        check_counts(cover_episodes=self.cover_episodes, model_episodes=self.model_episodes)
        check_between(0, cover_reg=self.cover_reg)
        if self.bonus_coef != 0:
            check_between(0, bonus_coef=self.bonus_coef)
        if not hasattr(self, "observation_space"):
            raise ValueError("ExactPCMLP needs an env. Only load() works without one.")
        self._adopt_format()
        self._warn_of_unpicklable()
        self._oracle = self._make_oracle()
        self.policy = ExactPolicy(
            self.observation_space, self.action_space, self._oracle, self.bonus_coef, self.cover_reg
        )
        # The unfinished iteration's data, one entry per round of episodes.
        self._cover_data: list[Transitions] = []
        self._model_data: list[Transitions] = []
        self._rng = np.random.default_rng()
        self.set_random_seed(self.seed)

    def _make_oracle(self) -> Oracle:
        if isinstance(self.problem, LinearMDP):
            return LinearMDPOracle(self.problem, self.observation_space, self.action_space)
        if isinstance(self.problem, KNR):
            return KNROracle(self.problem, self.observation_space, self.action_space)
        raise ValueError(
            f"Pass problem=LinearMDP(...) or problem=KNR(...), not {self.problem!r}. "
            "load() needs it too if the saved functions can no longer be imported."
        )

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None:
            # Separate streams, so that evaluating never changes what training does.
            self._rng, self.policy.rng = np.random.default_rng(seed).spawn(2)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str = "ExactPCMLP",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """
        Take real steps, in whole episodes. The next call carries on with an unfinished iteration.

        ``save`` drops that iteration's episodes. Each iteration logs ``cover/information_gain``, ``cover/best_policy``
        (an index) and ``cover/best_return``.

        :param total_timesteps: Real steps to take, rounded up to a multiple of ``horizon * n_envs``.
        :param callback: Called at every real step. A *rollout* is one episode in each env.
        :param log_interval: Iterations between two dumps of the logs.
        :param tb_log_name: Name of the TensorBoard run.
        :param reset_num_timesteps: Count steps from 0 again. The cover is kept either way.
        :param progress_bar: Show a progress bar.
        """
        if self.env is None:
            raise ValueError("learn() needs an env. Pass one to load(), or call set_env().")
        if self._vec_normalize_env is not None:
            raise ValueError("The problem is stated in the env's own units. Remove the VecNormalize wrapper.")
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        callback.on_training_start(locals(), globals())
        while self.num_timesteps < total_timesteps:
            if len(self._cover_data) * self.n_envs < self.cover_episodes:
                data, indices = self._cover_data, np.full(self.n_envs, self.n_policies - 1)
            else:
                data, indices = self._model_data, self._rng.integers(self.n_policies, size=self.n_envs)
            episodes = self._run_episodes(indices, callback)
            if episodes is None:
                break
            data.append(episodes.transitions)
            self.policy.record_returns(indices, episodes.returns)
            self._update_current_progress_remaining(min(self.num_timesteps, total_timesteps), total_timesteps)
            if len(self._model_data) * self.n_envs >= self.model_episodes:
                self._add_policy()
                if log_interval and (self.n_policies - 1) % log_interval == 0:
                    self.dump_logs()
        callback.on_training_end()
        return self

    def _add_policy(self) -> None:
        cover_data = Transitions.join(self._cover_data)
        features = th.tensor(self._oracle.features(cover_data.obs, cover_data.actions))
        covariance = self.policy.covariance + features.T @ features / len(features)
        model = self._oracle.fit(Transitions.join(self._model_data), self._rng)
        plan = self._oracle.plan(model, bonus_factor(covariance, self.bonus_coef))
        self.policy.add(plan, covariance)
        self._cover_data, self._model_data = [], []

    def _run_episodes(self, indices: np.ndarray, callback: BaseCallback) -> Round | None:
        """Run policy ``indices[i]`` for one episode in env i. ``None`` means that a callback stopped training."""
        assert self.env is not None
        callback.on_rollout_start()
        plans = self.policy.plans.numpy()[indices]
        # While this is None, an interrupted agent resets the env before it learns again.
        obs, self._last_obs = self._last_obs, None
        steps, returns = [], np.zeros(self.n_envs)
        for step in range(self._oracle.horizon):
            assert isinstance(obs, np.ndarray)
            actions = self._oracle.act(plans, obs, np.full(self.n_envs, step), self._rng)
            new_obs, rewards, dones, infos = self.env.step(actions)
            self.num_timesteps += self.n_envs
            self._update_info_buffer(infos, dones)
            callback.update_locals(locals())
            if not callback.on_step():
                return None
            steps.append(Transitions(obs, actions, self._next_obs(step, new_obs, rewards, dones, infos)))
            returns += rewards
            obs = new_obs  # type: ignore[assignment]
        self._last_obs = obs
        self._episode_num += self.n_envs
        callback.on_rollout_end()
        return Round(Transitions.join(steps), returns)

    def _next_obs(
        self, step: int, new_obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]
    ) -> np.ndarray:
        """The observations that a step really led to, once it is known to fit the problem."""
        horizon = self._oracle.horizon
        is_last = step == horizon - 1
        if (dones != is_last).any():
            raise ValueError(
                f"Every episode must last exactly horizon={horizon} steps, but one "
                f"{'went on after' if is_last else 'ended at'} step {step + 1}. Set a TimeLimit, make terminal "
                "states absorbing, and evaluate on an env of its own."
            )
        next_obs = np.array([info["terminal_observation"] for info in infos]) if is_last else new_obs
        if not math.isfinite(next_obs.sum() + rewards.sum()):
            raise ValueError(
                f"The env returned NaN or infinity at timestep {self.num_timesteps}. Find it with VecCheckNan."
            )
        return next_obs

    def dump_logs(self) -> None:
        """Write the logs."""
        elapsed = max((time.time_ns() - self.start_time) / 1e9, 1e-9)
        best_index, best_return = self.policy.best()
        if self.ep_info_buffer:
            self.logger.record("rollout/ep_rew_mean", safe_mean([info["r"] for info in self.ep_info_buffer]))
            self.logger.record("rollout/ep_len_mean", safe_mean([info["l"] for info in self.ep_info_buffer]))
        if self.ep_success_buffer:
            self.logger.record("rollout/success_rate", safe_mean(list(self.ep_success_buffer)))
        self.logger.record("cover/information_gain", information_gain(self.policy.covariance, self.cover_reg))
        self.logger.record("cover/best_policy", best_index)
        self.logger.record("cover/best_return", best_return)
        self.logger.record("time/iterations", self.n_policies - 1)
        self.logger.record("time/fps", int((self.num_timesteps - self._num_timesteps_at_start) / elapsed))
        self.logger.record("time/time_elapsed", int(elapsed), exclude="tensorboard")
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(step=self.num_timesteps)

    def _stand_ins(self) -> dict[str, Any]:
        # `load` asks for a problem that is missing.
        return dict.fromkeys(self._warn_of_unpicklable())

    def _excluded_save_params(self) -> list[str]:
        # An unfinished iteration's data is not saved.
        return [*super()._excluded_save_params(), "_oracle", "_rng", "_cover_data", "_model_data"]
