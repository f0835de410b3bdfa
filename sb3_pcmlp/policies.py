"""Policies that act on standardised states, with an adapter, ``front``, that speaks the env's own formats."""

import copy
import functools
import importlib
import io
import itertools
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel, BasePolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    MlpExtractor,
)
from torch import nn

from sb3_pcmlp.core import checks, files
from sb3_pcmlp.core.codec import Codec, Layout, is_reset_result
from sb3_pcmlp.core.extractors import AnyKeyExtractor
from sb3_pcmlp.core.scaler import Scaler, fold
from sb3_pcmlp.data.adapter import ObservationAdapter, PolicyInput

#: Added to a logit, it makes that choice impossible. Unlike infinity, it leaves entropies and gradients finite.
IMPOSSIBLE = -1e4
#: Of the files that ``policy.save`` writes.
FORMAT_VERSION = 2


class Owner:
    """A policy's link to its agent, which copies of the policy do not take along."""

    def __init__(self, agent: Any = None, changes_actions: bool = False) -> None:
        """:param changes_actions: Whether the agent's ``predict`` does more than the policy's, such as keep limits"""
        self._agent, self.changes_actions = (agent,), changes_actions

    @property
    def agent(self) -> Any:
        if self._agent[0] is None:
            raise ValueError("This policy needs its agent, which a copy does not have. Use `save` and `load` instead.")
        return self._agent[0]

    def save(self, path: str) -> None:
        """Write the file of a policy that needs more than its network to act as the agent does."""
        agent, content = self.agent, io.BytesIO()
        agent.save(content)
        saved = {"format_version": FORMAT_VERSION, "algorithm": agent.format_name}
        saved |= {"agent": th.frombuffer(content.getbuffer(), dtype=th.uint8)}
        files.save_atomically(path, None, lambda file: th.save(saved, file))

    def __reduce__(self) -> tuple[Any, ...]:
        return Owner, (None, self.changes_actions)


def load_policy(path: str, device: th.device | str = "auto") -> Any:
    """Load what ``policy.save`` wrote, whichever planner and policy class the agent was given."""
    package, device = importlib.import_module("sb3_pcmlp"), checks.device(device)
    saved = package.legacy.upgraded_policy(th.load(path, map_location=device, weights_only=False))
    if not isinstance(saved, dict):
        return saved
    if "agent" in saved:
        content = io.BytesIO(saved["agent"].cpu().numpy().tobytes())
        agent = getattr(package, saved["algorithm"]).load(content, device=device)
        policy = copy.copy(agent.policy)
        policy.predict = agent.predict
        return policy
    saved["data"].pop("format_version", None)
    env_spaces: tuple[spaces.Space, spaces.Space] = saved["data"].pop("env_spaces")
    codec = Codec(*env_spaces, Layout(*saved["data"].pop("layout")))
    policy = env_facing(saved["data"].pop("network_class"))(**saved["data"])
    policy.attach(ObservationAdapter(codec, Scaler(codec.obs.size)))
    policy.load_state_dict(saved["state_dict"])
    return policy.to(device)


class EnvFacing(BasePolicy):
    """
    Mixed into a policy class: its networks see standardised states, while ``predict`` speaks the env's formats.

    ``observation_space`` and ``action_space`` are those of the networks.
    """

    front: ObservationAdapter
    network_class: type[BasePolicy]
    #: Set while the network alone would not act as its agent does.
    owner: Owner | None = None

    def attach(self, front: ObservationAdapter) -> None:
        self.front = front
        # The mean and the standard deviation of the critic's output. The latter is 0 until the first update.
        self.register_buffer("value_scale", th.zeros(2, device=self.device))

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        if self.features_extractor_class is CombinedExtractor and isinstance(self.observation_space, spaces.Dict):
            return AnyKeyExtractor(self.observation_space, **self.features_extractor_kwargs)
        return super().make_features_extractor()

    def obs_to_tensor(self, observation: Any) -> tuple[Any, bool]:
        state, batched = self.front.observe(observation)
        return self.front.codec.obs.for_policy(state), batched

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        if is_reset_result(observation):
            super().predict(observation)  # Raises SB3's own error.
        if self.owner and self.owner.changes_actions and not isinstance(observation, PolicyInput):
            return self.owner.agent.predict(observation, state, episode_start, deterministic)
        inputs: Any = self.front.recall(observation, state, episode_start)
        actions, state = super().predict(inputs, inputs.memory, episode_start, deterministic)
        return self.front.finish(inputs, actions, state)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        codec = self.front.codec
        ours = {"network_class": self.network_class, "env_spaces": (codec.obs.space, codec.action.space)}
        return (
            super()._get_constructor_parameters()
            | ours
            | {"layout": tuple(codec.obs.layout), "format_version": FORMAT_VERSION}
        )

    def save(self, path: str) -> None:
        if self.owner:
            self.owner.save(path)
        else:
            files.save_atomically(path, None, super().save)

    load = staticmethod(load_policy)


class MlpPolicy(EnvFacing, ActorCriticPolicy):
    """The task policy for ``"MlpPolicy"``."""

    network_class = ActorCriticPolicy


class CnnPolicy(MlpPolicy):
    """For ``"CnnPolicy"``. Each image is first encoded as a few numbers, so its networks are an ``MlpPolicy``'s."""


class MultiInputPolicy(EnvFacing, MultiInputActorCriticPolicy):
    """The task policy for ``"MultiInputPolicy"``."""

    network_class = MultiInputActorCriticPolicy


def action_outputs(policy: Any, state: th.Tensor) -> th.Tensor:
    """The means or the logits of a policy's actions. SB3's distributions are slow, and cannot be traced."""
    observation = policy.front.codec.obs.for_policy(state)
    features = BaseModel.extract_features(policy, observation, policy.pi_features_extractor)
    return policy.action_net(policy.mlp_extractor.forward_actor(features))


def first_layers(policy: Any) -> list[nn.Linear]:
    """The first linear layer after the features extractor: the actor's, and the value network's."""
    layers = []
    for name, head in (("policy_net", policy.action_net), ("value_net", policy.value_net)):
        modules = itertools.chain(getattr(policy.mlp_extractor, name, head).modules(), head.modules())
        layers.append(next(module for module in modules if isinstance(module, nn.Linear) and module.bias is not None))
    return layers


def is_stock(policy_class: type) -> bool:
    """Whether it is built as SB3's are. A user's own constructor has its own defaults."""
    return getattr(getattr(policy_class, "__init__", None), "__module__", "").startswith(
        ("stable_baselines3", "sb3_pcmlp")
    )


def has_plain_inputs(policy: Any) -> bool:
    """Whether its :func:`first_layers` see the state as it is."""
    is_flat = type(policy.features_extractor) in (FlattenExtractor, AnyKeyExtractor)
    return is_flat and type(policy.mlp_extractor) is MlpExtractor


def fold_scaling(policy: Any, old: th.Tensor, new: th.Tensor) -> None:
    """Keep a policy's outputs as the scaling of states changes. One with layers of the user's own has to adapt."""
    # Random weights suit standardised states as they are.
    if has_plain_inputs(policy) and policy.value_scale[1] > 0:
        for layer in first_layers(policy):
            if layer.weight.requires_grad:
                fold(layer.weight, layer.bias, old, new)


def overridden_method(policy_class: type) -> str | None:
    """The name of a method by which a class may act otherwise than :func:`action_outputs` says."""
    names = "get_distribution", "_get_action_dist_from_latent", "_predict"
    return next((name for name in names if getattr(policy_class, name) is not getattr(ActorCriticPolicy, name)), None)


@functools.cache
def env_facing(policy_class: type[BasePolicy]) -> Any:
    """The subclass of ``policy_class`` that speaks the env's formats."""
    for ours in (MlpPolicy, CnnPolicy, MultiInputPolicy):
        if policy_class in (ours, ours.network_class):
            return ours
    bases = (policy_class,) if issubclass(policy_class, EnvFacing) else (EnvFacing, policy_class)
    return type(policy_class.__name__, bases, {"network_class": policy_class})
