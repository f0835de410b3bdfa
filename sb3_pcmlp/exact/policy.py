"""The policy cover as an SB3 policy: every policy found so far, of which the best one acts."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_pcmlp.exact.oracle import Oracle, bonus_factor


class ExactPolicy(BasePolicy):
    """
    Holds all that ``ExactPCMLP`` learns, as float64 buffers.

    :param observation_space: The env's.
    :param action_space: The env's.
    :param oracle: Turns models into plans, and plans into actions.
    :param bonus_coef: c, for the first policy.
    :param cover_reg: λ.
    """

    covariance: th.Tensor  # λI plus the covariance of every policy but the newest
    plans: th.Tensor  # one row per policy, like the next two
    return_sums: th.Tensor
    episode_counts: th.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        oracle: Oracle,
        bonus_coef: float,
        cover_reg: float,
    ) -> None:
        super().__init__(observation_space, action_space)
        self.oracle = oracle
        self.rng = np.random.default_rng()
        self.register_buffer("covariance", cover_reg * th.eye(oracle.n_features, dtype=th.float64))
        first_plan = oracle.plan(oracle.initial_model(), bonus_factor(self.covariance, bonus_coef))
        self.register_buffer("plans", th.tensor(first_plan[None]))
        self.register_buffer("return_sums", th.zeros(1, dtype=th.float64))
        self.register_buffer("episode_counts", th.zeros(1, dtype=th.float64))

    def add(self, plan: np.ndarray, covariance: th.Tensor) -> None:
        self.plans = th.cat([self.plans, th.tensor(plan[None])])
        self.return_sums = th.nn.functional.pad(self.return_sums, (0, 1))
        self.episode_counts = th.nn.functional.pad(self.episode_counts, (0, 1))
        self.covariance = covariance

    def record_returns(self, indices: np.ndarray, returns: np.ndarray) -> None:
        np.add.at(self.return_sums.numpy(), indices, returns)
        np.add.at(self.episode_counts.numpy(), indices, 1)

    def best(self) -> tuple[int, float]:
        """Index and mean real return of the best policy that has been run; of equals, the newest."""
        counts = self.episode_counts.numpy()
        means = np.divide(self.return_sums.numpy(), counts, out=np.full_like(counts, -np.inf), where=counts > 0)
        index = len(means) - 1 - int(means[::-1].argmax())
        return index, float(means[index])

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """
        Act with the best policy. It depends on the step within the episode, which travels in ``state``.

        :param observation: One observation or a batch.
        :param state: What the last call returned. ``None`` starts an episode.
        :param episode_start: Marks the rows that start an episode.
        :param deterministic: Make the same choice every time.
        :return: The actions, and the state for the next call.
        """
        if isinstance(observation, tuple):
            raise ValueError("predict() got a tuple. Gymnasium's reset() returns (obs, info): pass obs alone.")
        obs_tensor, vectorized = self.obs_to_tensor(observation)
        assert isinstance(obs_tensor, th.Tensor)
        steps = np.zeros(len(obs_tensor), dtype=np.int64) if state is None else state[0]
        if steps.shape != (len(obs_tensor),):
            raise ValueError("state belongs to a batch of another size. Pass state=None to start new episodes.")
        if episode_start is not None:
            steps = np.where(episode_start, 0, steps)
        actions = self._act(obs_tensor.numpy(), steps, deterministic)
        return actions if vectorized else actions.squeeze(axis=0), ((steps + 1) % self.oracle.horizon,)

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        assert isinstance(observation, th.Tensor)
        return th.as_tensor(self._act(observation.numpy(), np.zeros(len(observation), dtype=np.int64), deterministic))

    def _act(self, obs: np.ndarray, steps: np.ndarray, deterministic: bool) -> np.ndarray:
        plan = self.plans.numpy()[self.best()[0]]
        plans = np.broadcast_to(plan, (len(obs), *plan.shape))
        return self.oracle.act(plans, obs, steps, None if deterministic else self.rng)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # The cover grows, so a saved one may hold any number of policies.
        for name in ("plans", "return_sums", "episode_counts"):
            if prefix + name in state_dict:
                buffer = getattr(self, name)
                setattr(self, name, buffer.new_zeros(len(state_dict[prefix + name]), *buffer.shape[1:]))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
