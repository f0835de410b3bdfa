"""Users' own classes and functions work, and bad arguments get an error that names the cause."""

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.sac.policies import SACPolicy
from torch import nn

from sb3_pcmlp import PCMLP, MlpPolicy
from sb3_pcmlp.interfaces import Dynamics
from tests.envs import Reach, Slider, distance_to_half, same_weights, tiny, weights


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tau": 0.005}, "`tau`.*Remove it"),
        ({"n_steps": 2048}, "`n_steps`.*steps_per_iteration"),
        ({"clip_range": 0.2}, "`clip_range`.*target_kl"),
        ({"ent_coef": "auto"}, r"planner_kwargs=dict\(min_std="),
        ({"use_sde": True}, "`use_sde`.*bonus_coef"),
        ({"bonus": 1}, "`bonus`.*'bonus_coef'"),
        ({"bonus_coef": -1}, "`bonus_coef`"),
        ({"bonus_coef": float("nan")}, "`bonus_coef`"),
        ({"bonus_coef": 0, "reward_free": True}, "nothing to plan for"),
        ({"bonus_cap": 0}, "`bonus_cap`"),
        ({"cover_reg": 0}, "`cover_reg`"),
        ({"gamma": 1.5}, "`gamma`"),
        ({"learning_rate": "1e-3"}, "`learning_rate`"),
        ({"batch_size": 0}, "`batch_size`"),
        ({"gradient_steps": 2.5}, "`gradient_steps`"),
        ({"steps_per_iteration": 0}, "`steps_per_iteration`"),
        ({"normalize_bonus": "no"}, "`normalize_bonus`"),
        ({"buffer_size": 10**13}, "GB"),
        ({"replay_buffer_kwargs": {"n_sampled_goal": 4}}, "replay_buffer_kwargs"),
        ({"action_noise": 0.1}, "ActionNoise"),
        ({"action_noise": NormalActionNoise(np.zeros(3), np.ones(3))}, "action_noise.*shape"),
        ({"planner": "ilqr"}, "'trpo', 'mppi', 'cem'"),
        ({"planner": "mppi"}, "Valid keys.*temperature.*n_samples"),
        ({"planner_kwargs": {"kl": 1}}, "Valid keys.*target_kl"),
        ({"planner_kwargs": "dict(n_updates=1)"}, "must be a dict"),
        ({"planner_kwargs": {"n_envs": 1}}, "`n_envs`"),
        ({"dynamics_kwargs": {"net_arch": 64}}, "list of layer widths"),
        ({"feature_map_kwargs": {"n_features": 10**6}}, "2 to 4096"),
        ({"feature_map_kwargs": {"n_features": 15}}, "even"),
        ({"policy_kwargs": {"n_critics": 2}}, "n_critics.*Valid"),
        ({"policy_kwargs": {"net_arch": {"pi": [8], "qf": [8]}}}, "Rename 'qf' to 'vf'"),
        ({"policy_kwargs": {"net_arch": [100000, 100000]}}, "net_arch.*1 to 8192"),
        ({"policy_kwargs": {"net_arch": {"pi": [8], "vf": [100000]}}}, "net_arch.*1 to 8192"),
        ({"policy_kwargs": {"net_arch": [8192] * 9}}, "weights"),
        ({"dynamics_kwargs": {"net_arch": [8192] * 2, "n_members": 64}}, "weights"),
        ({"planner": "cem", "planner_kwargs": {"n_samples": 2**16, "n_particles": 256}}, "n_samples . n_particles"),
        ({"policy": SACPolicy}, "ActorCriticPolicy"),
        ({"reward_fn": "no_such_module:f"}, "cannot be imported"),
        ({"termination_fn": 3}, "must be a function"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        tiny(Slider(), **options)


def test_k_is_given_once_and_a_sac_like_one_gets_a_warning():
    with pytest.raises(ValueError, match="only one"):
        PCMLP("MlpPolicy", Slider(), train_freq=100, steps_per_iteration=100)
    with pytest.warns(UserWarning, match="every 1 real steps"):
        tiny(Slider(), train_freq=1)


def test_whole_floats_and_any_letter_case_will_do():
    agent = tiny(Slider(), buffer_size=2e3, planner="TRPO-Slope", feature_map="RFF").learn(2e1)
    assert (agent.buffer_size, agent.num_timesteps) == (2000, 20)


@pytest.mark.parametrize("name", ["reward_fn", "termination_fn"])
@pytest.mark.parametrize("function", [lambda o, a, n: n, lambda o, a, n: 0.0, lambda o, a, n: None])
def test_a_function_of_the_wrong_shape_is_named_and_the_agent_can_be_saved(name, function, tmp_path):
    agent = tiny(Slider(), **{name: function})
    with pytest.raises(ValueError, match=f"`{name}` must return one number for each row"):
        agent.learn(20)
    agent.save(tmp_path / "agent")
    assert PCMLP.load(tmp_path / "agent").num_timesteps == 0


def test_given_functions_replace_the_learned_ones(variant):
    options = {"reward_fn": "tests.envs:distance_to_half", "termination_fn": lambda o, a, n: o[:, 0] > 0}
    agent = tiny(Slider(reward_scale=0), **options, **variant).learn(20)
    obs, action = np.array([[-0.3], [0.3]]), np.zeros((2, 1))
    next_obs, reward, terminated = agent.imagine(obs, action)
    np.testing.assert_allclose(reward, distance_to_half(obs, action, next_obs), rtol=1e-6)
    assert terminated.tolist() == [False, True]


class Extractor(BaseFeaturesExtractor):
    """Reads a Dict by key. Upstream mishandles a frozen parameter, and one with "value" in its name."""

    def __init__(self, observation_space):
        super().__init__(observation_space, 4)
        self.value_embedding, self.frozen = nn.Linear(1, 4), nn.Linear(4, 4).requires_grad_(False)

    def forward(self, obs):
        return self.frozen(self.value_embedding(obs["desired_goal"] - obs["achieved_goal"]))


class MyPolicy(ActorCriticPolicy):
    def __init__(self, *args, width, **kwargs):
        super().__init__(*args, net_arch=[width], features_extractor_class=Extractor, **kwargs)


def test_a_users_policy_class_is_trained_and_saved(tmp_path):
    agent = tiny(Reach(), MyPolicy, policy_kwargs={"width": 5}, planner_kwargs={"n_updates": 3, "n_envs": 16})
    assert isinstance(agent.policy, MyPolicy) and agent.policy.action_net.in_features == 5
    extractor = agent.policy.features_extractor
    before = extractor.value_embedding.weight.clone(), extractor.frozen.weight.clone()
    agent.learn(60).save(tmp_path / "agent")
    assert not th.equal(extractor.value_embedding.weight, before[0]) and th.equal(extractor.frozen.weight, before[1])
    assert same_weights(weights(PCMLP.load(tmp_path / "agent", device="cpu")), weights(agent))


def test_policy_kwargs_shape_the_networks(tmp_path):
    options = {"net_arch": {"pi": [7], "vf": [9]}, "activation_fn": nn.ELU, "optimizer_class": th.optim.RMSprop}
    tiny(Slider(), policy_kwargs=options).learn(20).policy.save(tmp_path / "policy")
    policy = MlpPolicy.load(tmp_path / "policy")
    assert (policy.action_net.in_features, policy.value_net.in_features) == (7, 9)
    assert isinstance(policy.mlp_extractor.policy_net[1], nn.ELU) and isinstance(policy.optimizer, th.optim.RMSprop)


class Still(Dynamics):
    def __init__(self, state_size, action_size, loss=0.0):
        super().__init__()
        self.loss = loss

    def forward(self, state, action):
        return th.zeros_like(state)

    def fit(self, data, gradient_steps, batch_size, learning_rate):
        return {"dynamics_loss": self.loss}


def test_a_part_can_be_a_users_class():
    agent = tiny(Slider(), dynamics=Still, dynamics_kwargs={"loss": 3.0}).learn(20, log_interval=None)
    assert agent.imagine(np.array([[0.1]]), np.ones((1, 1)))[0] == pytest.approx(0.1)
    assert agent.logger.name_to_value["train/dynamics_loss"] == 3


def test_calls_that_come_too_early_or_with_the_wrong_shapes_say_so():
    agent = tiny(Slider())
    for call in (
        lambda: agent.imagine(np.zeros((1, 1)), np.zeros((1, 1))),
        lambda: agent.make_model_env(2),
        agent.plan,
    ):
        with pytest.raises(ValueError, match="Call `learn`"):
            call()
    agent.learn(20)
    with pytest.raises(ValueError, match=r"batch of observations of shape \('B', 1\)"):
        agent.uncertainty(np.zeros((3, 2)), np.zeros((3, 1)))
    with pytest.raises(ValueError, match="3 observations and 2 actions"):
        agent.imagine(np.zeros((3, 1)), np.zeros((2, 1)))
    with pytest.raises(ValueError, match="tuple"):
        agent.predict(Slider().reset())
    with pytest.raises(ValueError, match="Pass obs alone"):
        agent.imagine(Slider().reset(), np.zeros((1, 1)))
