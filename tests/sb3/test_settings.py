"""``model.settings``."""

import copy
import json

import numpy as np
import pytest
from torch import nn

from sb3_pcmlp import MBPO, PCMLP, PETS
from sb3_pcmlp.core.features import RandomFourierFeatures
from sb3_pcmlp.planners import PLANNERS
from tests.envs import TINY_MBPO, VARIANTS, Slider, ignored, tiny


def as_json(settings):
    return json.loads(json.dumps(dict(settings), default=str))


def test_it_tells_a_given_value_from_an_equal_default_and_shows_nested_defaults(capsys):
    options = {"gamma": 0.99, "planner": "mppi", "planner_kwargs": {"critic_kwargs": {"n_envs": 4}}}
    settings = PCMLP("MlpPolicy", Slider(), verbose=1, **options).settings
    assert settings.given == {*options, "planner_kwargs.critic_kwargs", "planner_kwargs.critic_kwargs.n_envs"}
    critic = settings["planner_kwargs"]["critic_kwargs"]
    assert (critic["n_envs"], critic["n_steps"], critic["follow_routes"]) == (4, 16, False)
    assert (settings.cover_reg, settings.policy_kwargs["activation_fn"]) == (0.01, nn.Hardtanh)
    assert {"gamma: 0.99 (given)", "cover_reg: 0.01"} <= set(capsys.readouterr().out.splitlines())


@pytest.mark.parametrize(("algorithm", "name", "default"), [(PETS, "planner", "cem"), (MBPO, "tau", 0.005)])
def test_a_baselines_own_defaults_do_not_count_as_given(algorithm, name, default):
    settings = algorithm("MlpPolicy", Slider(), buffer_size=10).settings
    assert settings[name] == default
    assert settings.given == {"buffer_size"}


def test_it_is_read_only_but_can_be_copied_and_written_out():
    agent = tiny(Slider())
    with pytest.raises(AttributeError):
        agent.settings.gamma = 0.5
    with pytest.raises(AttributeError):
        agent.settings = None
    with pytest.raises(TypeError, match="read-only"):
        agent.settings.planner_kwargs["horizon"] = 3
    assert copy.deepcopy(agent.settings) == agent.settings
    assert as_json(agent.settings)["planner_kwargs"]["horizon"] == 100


def test_it_follows_assignments_and_arguments_of_load(tmp_path):
    agent = tiny(Slider())
    agent.bonus_coef = 3.0
    agent.save(tmp_path / "agent")
    settings = PCMLP.load(tmp_path / "agent", cover_reg=0.5, custom_objects={"gamma": 0.5}).settings
    assert (agent.settings.bonus_coef, settings.bonus_coef, settings.cover_reg, settings.gamma) == (3, 3, 0.5, 0.5)
    assert settings.given == agent.settings.given | {"bonus_coef", "cover_reg", "gamma"}


@pytest.mark.parametrize("options", [VARIANTS["mppi"], VARIANTS["cem-knr"], TINY_MBPO], ids=["mppi", "knr", "mbpo"])
def test_it_is_saved_whole_whatever_the_defaults_become(options, tmp_path, monkeypatch):
    agent = tiny(Slider(), **options)
    agent.save(tmp_path / "agent")
    monkeypatch.setitem(PLANNERS["trpo"].__init__.__kwdefaults__, "horizon", 5)
    monkeypatch.setitem(RandomFourierFeatures.__init__.__kwdefaults__, "bandwidth", 9.0)
    monkeypatch.setattr("sb3_pcmlp.sb3.settings.policy_defaults", lambda *_: {"activation_fn": nn.ELU})
    loaded = type(agent).load(tmp_path / "agent").settings
    assert (as_json(loaded), loaded.given) == (as_json(agent.settings), agent.settings.given)


def test_an_assigned_setting_is_checked_and_takes_effect_or_is_refused(either):
    agent = tiny(Slider(), **either).learn(20)
    for name, value in {"batch_size": 0, "reward_fn": 3, "learning_rate": -1}.items():
        with pytest.raises(ValueError, match=name):
            setattr(agent, name, value)
    for name, value in {"gamma": 0.5, "buffer_size": 7, "dynamics_kwargs": {}}.items():
        with pytest.raises(AttributeError, match=name):
            setattr(agent, name, value)
    with pytest.raises(TypeError, match="read-only"):
        agent.dynamics_kwargs["n_members"] = 9
    agent.learning_rate = 0.0123
    assert agent.learn(20, log_interval=None).logger.name_to_value["train/learning_rate"] == 0.0123
    assert (agent.batch_size, agent.gamma) == (16, 0.99) and "learning_rate" in agent.settings.given


@pytest.mark.slow
@pytest.mark.parametrize("name", ["constraint_fn", "reward_fn"])
def test_a_function_that_is_assigned_later_sees_a_column_that_was_ignored(name):
    def function(obs, action, next_obs):
        spreads.append(obs[:, 1].std())
        return obs[:, 1] > 9

    spreads, noise = [], np.random.default_rng(0).normal(size=2000)
    agent = tiny(Slider(extra=noise.__getitem__), steps_per_iteration=500).learn(1000)
    assert ignored(agent) == ["obs[1]"]
    setattr(agent, name, function)
    assert not ignored(agent.plan()) and np.quantile(spreads[-20:], 0.9) > 0.5


@pytest.mark.parametrize("device", ["mps", "meta", "abacus"])
def test_a_device_that_cannot_work_is_refused_by_name(device, either):
    with pytest.raises(ValueError, match=device):
        tiny(Slider(), **either | {"device": device})
