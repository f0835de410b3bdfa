"""Defaults that follow the task, and inputs that follow the data."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_pcmlp import PCMLP, LearningWarning, MultiInputPolicy
from sb3_pcmlp.extensions.inputs import probe
from sb3_pcmlp.planners import SlopePlanner
from sb3_pcmlp.world_model.dynamics import HybridEnsemble
from tests.envs import AnySpaces, Reach, Slider, kinds, logged, tiny


@pytest.mark.parametrize(
    ("space", "options", "expected"),
    [
        (spaces.Box(-1, 1, (2,)), {}, ("trpo-slope", "hybrid", 250)),
        (spaces.Discrete(100), {}, ("trpo-slope", "hybrid", 250)),
        (spaces.Box(-1, 1, (17,)), {}, ("trpo-slope", "hybrid", 250)),
        (
            spaces.Box(-1, 1, (17,)),
            {"planner_kwargs": {"horizon": 64}, "steps_per_iteration": 99},
            ("trpo-slope", "hybrid", 99),
        ),
        (spaces.Box(-1, 1, (2,)), {"planner_kwargs": {"single_policy": True}}, ("trpo", "hybrid", 500)),
        (spaces.Box(-1, 1, (2,)), {"planner": "trpo"}, ("trpo", "hybrid", 500)),
        (spaces.Box(-1, 1, (2,)), {"dynamics_kwargs": {"loss_steps": 1}}, ("trpo-slope", "ensemble", 250)),
        (spaces.Box(-1, 1, (2,)), {"dynamics_kwargs": {"has_shortcut": True}}, ("trpo-slope", "noisy", 250)),
    ],
)
def test_only_an_option_that_the_default_part_lacks_chooses_another(space, options, expected, tmp_path):
    agent = PCMLP("MlpPolicy", AnySpaces(space), buffer_size=10, **options)
    agent.save(tmp_path / "agent")
    for settings in (agent.settings, PCMLP.load(tmp_path / "agent").settings):
        assert (settings.planner, settings.dynamics, settings.steps_per_iteration) == expected


@pytest.mark.parametrize(("limit", "gamma"), [(None, 0.99), (200, 0.99), (700, 0.993), (5000, 0.995)])
def test_the_horizon_follows_the_time_limit(limit, gamma):
    env = gym.wrappers.TimeLimit(AnySpaces(), limit) if limit else AnySpaces()
    assert PCMLP("MlpPolicy", env, buffer_size=10).gamma == gamma


def test_a_subclass_of_a_part_changes_no_default():
    def derived(cls):
        return type("Mine", (cls,), {})

    parts = {"planner": derived(SlopePlanner), "dynamics": derived(HybridEnsemble)}
    plain = PCMLP("MultiInputPolicy", Reach(), buffer_size=10)
    own = PCMLP(derived(MultiInputPolicy), Reach(), buffer_size=10, **parts)
    assert {name for name in plain.settings if own.settings[name] != plain.settings[name]} <= {
        *parts,
        *(f"{name}_kwargs" for name in parts),
    }
    assert own.settings.hindsight and not PCMLP("MultiInputPolicy", Reach(), planner="trpo").settings.hindsight


def probed(env, **options):
    agent = tiny(env, steps_per_iteration=500, **options)
    agent.add_transitions(*logged(env, 500))
    with warnings.catch_warnings(record=True, action="always") as caught:
        agent.update()
    return agent, [str(warning.message).partition(":")[0] for warning in caught if warning.category is LearningWarning]


@pytest.mark.slow
def test_a_delay_gets_its_history_and_the_agent_says_so(tmp_path):
    agent, warned = probed(gym.make("pcmlp/Kiln-v0"))
    assert (agent.settings.history, warned) == (4, ["history"]) and "hidden_state" not in kinds(agent)
    assert agent.cover.reservoir.view()[1].sum() == 500
    agent.learn(10).save(tmp_path / "agent")
    loaded, obs = PCMLP.load(tmp_path / "agent", device="cpu"), np.float32([[400, 700], [450, 700]])
    actions = [
        model.predict(obs[1], model.predict(obs[0], None, [True], True)[1], None, True)[0] for model in (agent, loaded)
    ]
    with pytest.warns(UserWarning, match="Pass it back in"):
        forgetful = loaded.predict(obs[1], episode_start=np.array([False]), deterministic=True)[0]
    assert actions[0] == actions[1] != forgetful
    with pytest.raises(ValueError, match="cannot change"):
        PCMLP.load(tmp_path / "agent", history=0)


@pytest.mark.slow
def test_with_history_off_the_cause_is_named():
    agent, warned = probed(gym.make("pcmlp/Kiln-v0"), history=0)
    assert (agent.settings.history, warned) == (0, ["hidden_state"])


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["Pendulum-v1", "CartPole-v1", "pcmlp/RiverCrossing-v0", "Hopper-v5"])
def test_a_clean_env_is_left_as_it_is(env_id):
    agent, warned = probed(gym.make(env_id))
    assert (agent.settings.history, agent._experience.inert, warned) == (0, [], [])


def test_the_probes_network_without_a_history_can_learn_a_curve():
    """Else it would lose to those with one, and the curve would be taken for a hidden state."""
    th.manual_seed(0)
    inputs = np.random.default_rng(0).uniform(-1.7, 1.7, (1000, 100)).astype(np.float32)
    cubic = inputs[:, :1] ** 3 - 1.7 * inputs[:, :1]
    errors = probe._held_out_errors(inputs, cubic, np.arange(100)[None] < 3, np.arange(1000) % 4 == 3)
    assert errors.item() < 0.1 * np.abs(cubic).mean()


@pytest.mark.slow
def test_an_explorer_that_leaves_the_known_states_is_no_sign_of_a_hidden_one():
    assert PCMLP("MlpPolicy", "pcmlp/DoubleWell-v0", seed=1, device="cpu").learn(1000).settings.history == 0


@pytest.mark.slow
def test_a_hidden_speed_distractors_and_error_codes_at_once():
    agent, warned = probed(gym.make("pcmlp/Gantry-v0"))
    assert agent.settings.history >= 1 and agent._experience.ignored == [1, 2, 3] and "outliers" in warned
    obs = np.float32([[1, 0, 0, 0], [1, 3, -3, 3]])
    assert np.ptp(agent.uncertainty(obs, np.zeros((2, 1)))) < 1e-4 > np.ptp(agent.predict(obs, deterministic=True)[0])
    assert "distractors" in probed(gym.make("pcmlp/Gantry-v0"), dynamics="ensemble")[1]


@pytest.mark.slow
def test_a_column_that_no_action_moves_is_seen_if_it_matters_but_earns_no_bonus():
    rng = np.random.default_rng(0)

    class Priced(Slider):
        def step(self, action):
            price = self.price
            obs, _, *rest = super().step(action)
            return obs, price * action[0], *rest

        def observe(self):
            self.price = rng.normal()
            return np.array([self.position, self.price])

    agent, _ = probed(Priced(extra=True))
    assert (agent._experience.inert, agent._experience.ignored, agent.cover.input_weights[1]) == ([1], [], 0)


@pytest.mark.slow
@pytest.mark.parametrize(("width", "n_threads"), [(8, 1), (300, 2)])
def test_small_networks_train_on_one_thread_and_the_users_setting_stays(width, n_threads):
    seen = []

    def reward(obs, action, next_obs):
        seen.append(th.get_num_threads())
        return obs[:, 0]

    th.set_num_threads(2)
    try:
        tiny(Slider(), reward_fn=reward, dynamics_kwargs={"net_arch": [width, width]}).learn(20)
        assert (seen[-1], th.get_num_threads()) == (n_threads, 2)
    finally:
        th.set_num_threads(1)
