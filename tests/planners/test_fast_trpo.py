"""The fast path against sb3-contrib's own TRPO."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import TRPO
from stable_baselines3.common.distributions import kl_divergence
from torch import nn

from sb3_pcmlp.imagination.episodes import Problem
from sb3_pcmlp.interfaces import Step
from sb3_pcmlp.planners.trpo.fast import FastTRPO
from sb3_pcmlp.planners.trpo.fisher import is_plain_mlp
from tests.envs import AnySpaces, tiny

ACTION_SPACES = {"gaussian": spaces.Box(-1, 1, (2,)), "softmax": spaces.Discrete(2)}


class Walk:
    """Noisy, with terminations; the horizon adds truncations."""

    def step(self, state, action):
        next_state = state + 0.4 * action + 0.1 * th.randn_like(state)
        return Step(next_state, next_state.sum(dim=1), next_state[:, 0] > 1, th.zeros(len(state)))


def after_rollouts(learner_class, action_space, **options):
    env = AnySpaces(action_space=action_space)
    planning = {
        "n_envs": 16,
        "n_steps": 12,
        "horizon": 5,
        "batch_size": 192,
        "ent_coef": 0,
        "fast": learner_class is not TRPO,
    }
    planner = tiny(env, planner="trpo", planner_kwargs=planning, **options)._planner
    th.manual_seed(0)
    planner.episodes.begin(Problem(Walk(), th.randn(50, 2), 1.0), Problem(Walk(), th.randn(50, 2), 1.0))
    planner.newest.value_scale[1] = 1.0
    with th.no_grad():
        planner.newest.action_net.weight.mul_(20)
        getattr(planner.newest, "log_std", th.zeros(1)).add_(-0.7)
        for weights in planner.learning.flag_weights:
            weights.normal_(std=0.3)
    learner = planner.trpo
    _, callback = learner._setup_learn(1)
    learner.collect_rollouts(learner.env, callback, learner.rollout_buffer, 12)
    return learner


def test_train_is_upstreams():
    assert FastTRPO.train is TRPO.train


@pytest.mark.parametrize("name", ACTION_SPACES)
def test_rollouts_and_bootstrap_agree_with_upstream(name, monkeypatch):
    monkeypatch.setattr("sb3_pcmlp.planners.trpo.fast._SATURATION_WEIGHT", 0)
    stock = after_rollouts(TRPO, ACTION_SPACES[name])
    fast = after_rollouts(FastTRPO, ACTION_SPACES[name])
    expected, samples = stock.rollout_buffer, fast.rollout_buffer.samples
    assert 0 < expected.episode_starts[1:].mean() < 0.5
    mean, std = fast.policy.value_scales(samples.observations[:, -1])
    halves = np.split(expected.advantages, 2, axis=1)
    for ours, theirs in [
        (samples.observations, expected.observations),
        (samples.actions, expected.actions),
        (samples.old_log_prob, expected.log_probs),
        (samples.old_values * std + mean, expected.values),
        (samples.returns * std + mean, expected.returns),
        (samples.advantages, np.hstack([half / half.std() for half in halves])),
    ]:
        np.testing.assert_allclose(ours.ravel(), theirs.ravel(), atol=1e-4)
    # Rescaling the critic has left its predictions for the task alone.
    is_tasks = samples.observations[:, -1] == 0
    th.testing.assert_close(
        fast.policy.predict_values(samples.observations[is_tasks])[:, 0], samples.old_values[is_tasks]
    )


def gradient_and_product(learner, method_owner, vectors):
    """Both as dicts by parameter, since the two classes order the parameters differently."""
    data, policy = learner.rollout_buffer.samples, learner.policy
    with th.no_grad():
        old = copy.copy(policy.get_distribution(data.observations))
    new = policy.get_distribution(data.observations)
    objective = (data.advantages * th.exp(new.log_prob(data.actions) - data.old_log_prob)).mean()
    parameters, gradient, kl_gradient, _ = method_owner._compute_actor_grad(
        learner, kl_divergence(new, old).mean(), objective
    )
    vector = th.cat([vectors[parameter] for parameter in parameters])
    product = method_owner.hessian_vector_product(learner, parameters, kl_gradient, vector)
    sizes = [parameter.numel() for parameter in parameters]
    return [dict(zip(map(id, parameters), flat.split(sizes), strict=True)) for flat in (gradient, product)]


@pytest.mark.parametrize("name", ACTION_SPACES)
@pytest.mark.parametrize(
    ("activation", "net_arch"),
    [(nn.Hardtanh, [8, 8]), (nn.Tanh, [8]), (nn.SiLU, [4, 4, 4]), (nn.ReLU, []), (nn.PReLU, [8])],
)
def test_the_gradient_and_the_fisher_product_agree_with_upstream(name, activation, net_arch):
    options = {"activation_fn": activation, "net_arch": net_arch}
    learner = after_rollouts(FastTRPO, ACTION_SPACES[name], policy_kwargs=options)
    distribution = learner.policy.get_distribution(th.zeros(1, 3))
    assert is_plain_mlp(learner.policy.network, distribution) == (activation is not nn.PReLU)
    vectors = {parameter: th.randn(parameter.numel()) for parameter in learner.policy.parameters()}
    ours, theirs = (gradient_and_product(learner, owner, vectors) for owner in (FastTRPO, TRPO))
    th.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)
