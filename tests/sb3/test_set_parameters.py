"""Setting parameters on an agent whose networks have changed shape on their own."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import ConvertCallback

from sb3_pcmlp import PCMLP
from tests.envs import AnySpaces, Slider, ignored, logged, same_weights, tiny, weights

pytestmark = pytest.mark.filterwarnings("ignore")


def kiln(**options):
    return tiny(gym.make("pcmlp/Kiln-v0"), **{"steps_per_iteration": 500} | options)


def grown():
    """An agent that has added a history, and its parameters and weights from before that."""
    agent = kiln().learn(40)
    earlier, before = copy.deepcopy(agent.get_parameters()), weights(agent)
    agent.add_transitions(*logged(gym.make("pcmlp/Kiln-v0"), 500))
    assert agent.update().settings.history > 0
    return agent, earlier, before


@pytest.mark.slow
def test_parameters_from_before_and_after_a_history_was_added(tmp_path):
    agent, earlier, before = grown()
    later, after, history = copy.deepcopy(agent.get_parameters()), weights(agent), agent.settings.history
    agent.save(tmp_path / "agent")
    obs = np.float32([[400, 700], [450, 700]])
    actions = agent.predict(obs, deterministic=True)[0]
    # The loaded one has no replay buffer.
    for model in (agent, PCMLP.load(tmp_path / "agent", gym.make("pcmlp/Kiln-v0"), device="cpu"), kiln(seed=1)):
        model.set_parameters(earlier)
        assert model.settings.history == 0 and same_weights(weights(model), before)
        for source in (later, earlier, tmp_path / "agent"):
            model.set_parameters(source)
        assert model.settings.history == history and same_weights(weights(model), after)
        np.testing.assert_array_equal(model.predict(obs, deterministic=True)[0], actions)
        model.add_transitions(*logged(gym.make("pcmlp/Kiln-v0"), 10))
        model.learn(10, reset_num_timesteps=False).save(tmp_path / "resumed")
        assert same_weights(weights(PCMLP.load(tmp_path / "resumed", device="cpu")), weights(model))


@pytest.mark.slow
def test_a_callback_may_go_back_in_the_middle_of_a_batch():
    agent, earlier, _ = grown()

    def go_back(*_):
        if agent.num_timesteps == 5:
            agent.set_parameters(earlier)
        return True

    agent.learn(10, ConvertCallback(go_back))
    assert (agent.settings.history, agent.cover.reservoir.view()[1].sum()) == (0, 45)


@pytest.mark.slow
def test_an_earlier_policy_alone_keeps_the_real_steps_or_is_refused(tmp_path):
    agent, earlier, before = grown()
    agent.save(tmp_path / "agent")
    loaded, after = PCMLP.load(tmp_path / "agent", device="cpu"), weights(agent)
    with pytest.raises(ValueError, match="Pass all of them"):
        loaded.set_parameters({"policy": earlier["policy"]}, exact_match=False)
    assert same_weights(weights(loaded), after)

    with pytest.warns(UserWarning, match="trains those anew"):
        agent.set_parameters({"policy": earlier["policy"]}, exact_match=False)
    assert weights(agent)["policy.action_net.weight"].equal(before["policy.action_net.weight"])
    assert agent.cover.reservoir.view()[1].sum() == 540 and agent.update().world_model.is_fitted


def with_distractors():
    rng = np.random.default_rng(0)
    space = spaces.Box(-np.inf, np.inf, (10,), np.float64)
    env = gym.wrappers.TransformObservation(Slider(), lambda obs: np.append(obs, rng.normal(size=9)), space)
    return PCMLP("MlpPolicy", env, gradient_steps=2, buffer_size=2000, seed=0, device="cpu"), env


@pytest.mark.slow
def test_parameters_from_before_and_after_columns_were_hidden():
    agent, env = with_distractors()
    earlier, before = copy.deepcopy(agent.get_parameters()), weights(agent)
    agent.add_transitions(*logged(env, 500))
    after = weights(agent.plan(n_updates=0))
    assert ignored(agent)

    fresh, _ = with_distractors()
    fresh.set_parameters(agent.get_parameters())
    assert same_weights(weights(fresh), after)
    # Finding the distractors for itself must not make it start again.
    policy = fresh.policy
    fresh.add_transitions(*logged(env, 500))
    assert fresh.plan(n_updates=0).policy is policy

    agent.set_parameters(earlier)
    assert same_weights(weights(agent), before)


@pytest.mark.parametrize("size", [2, 9])
def test_parameters_from_the_defaults_of_0_2_0(size):
    env = AnySpaces(spaces.Box(-1, 1, (size,)))
    large = {"policy_kwargs": {"net_arch": {"pi": [128, 128], "vf": [32]}}}
    large["dynamics_kwargs"] = {"net_arch": (160, 160, 160), "has_shortcut": True}
    former = {"dynamics": "noisy"} | (large if size > 6 else {"planner": "trpo"})
    old, new = (PCMLP("MlpPolicy", env, buffer_size=10, device="cpu", **options) for options in (former, {}))
    parameters = old.get_parameters()
    dropped = dict.fromkeys(("reward_scale", "n_explorers"), th.zeros(()))
    new.set_parameters(parameters | {"_planner": parameters["_planner"] | dropped})
    assert new.policy.activation_fn is th.nn.Hardtanh
    assert new.settings.dynamics == "noisy" and same_weights(weights(new), weights(old))


@pytest.mark.parametrize("options", [{"history": 0}, {"policy_kwargs": {"net_arch": [4]}}])
def test_parameters_do_not_overrule_what_the_user_gave(options):
    agent = tiny(Slider(), **options)
    before = weights(agent)
    with pytest.raises(RuntimeError, match="other spaces or settings"):
        agent.set_parameters(tiny(Slider(), history=2).get_parameters())
    assert same_weights(weights(agent), before)


@pytest.mark.parametrize(("name", "value"), [("nothing", "text"), ("policy.nothing", {}), ("gamma", None), (3, 3)])
def test_an_unknown_name_raises_sb3s_error_and_changes_nothing(either, name, value):
    agent, other = (tiny(Slider(), **either | {"seed": seed}) for seed in (0, 1))
    before = weights(agent)
    for exact_match in (True, False):
        with pytest.raises(ValueError, match=f"Key {name} is an invalid object name"):
            agent.set_parameters(other.get_parameters() | {name: value}, exact_match)
    assert same_weights(weights(agent), before)


def test_load_adds_a_cost_of_changes_only_to_an_agent_with_a_history(tmp_path):
    tiny(Slider(), history=1).save(tmp_path / "agent")
    assert PCMLP.load(tmp_path / "agent", action_change_cost=0.5).settings.action_change_cost == 0.5
    tiny(Slider()).save(tmp_path / "agent")
    for options in ({"action_change_cost": 0.5}, {"custom_objects": {"action_change_cost": 0.5}}):
        with pytest.raises(ValueError, match="saved with no history"):
            PCMLP.load(tmp_path / "agent", **options)
