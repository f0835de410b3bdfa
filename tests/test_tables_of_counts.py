"""With Discrete observations and actions, the defaults are a table of counts."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_pcmlp import MBPO, PCMLP, PETS, MlpPolicy, plotting
from sb3_pcmlp.export import export_onnx, export_policy

pytestmark = pytest.mark.filterwarnings("ignore::sb3_pcmlp.LearningWarning")


class Chain(gym.Env):
    """Twelve steps in a row, each by its own action, reach the prize. Any other action leads back, for a crumb."""

    action_space = spaces.Discrete(3, start=1)

    def __init__(self, n_states=13):
        self.observation_space, self.stride = spaces.Discrete(n_states, start=-3), (n_states - 1) // 12

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.time = 0
        return -3, {}

    def step(self, action):
        self.place, self.time = (self.place + 1) * (action == 1 + self.place % 3), self.time + 1
        reward = {0: 0.001, 12: 1.0}.get(self.place, 0.0)
        return self.place * self.stride - 3, reward, bool(self.place == 12), self.time == 30, {}


class MaskedChain(Chain):
    def action_masks(self):
        return np.arange(3) != (self.place + 1) % 3

    def step(self, action):
        assert self.action_masks()[action - 1]
        return super().step(action)


def earned(agent, env):
    return evaluate_policy(agent, env, 2, warn=False)[0]


@pytest.mark.slow
@pytest.mark.parametrize(("bonus_coef", "expected"), [("auto", 1), (0, 0.03)])
def test_the_bonus_finds_the_end_of_a_chain(bonus_coef, expected):
    agent = PCMLP("MlpPolicy", Chain(), bonus_coef=bonus_coef, seed=0).learn(1500)
    assert earned(agent, Chain()) == pytest.approx(expected)


@pytest.mark.slow
def test_a_huge_space_gives_a_small_file_and_every_copy_acts_alike(tmp_path):
    env = Chain(100_000)
    agent = PCMLP("MlpPolicy", env, seed=0).learn(1500)
    agent.save(tmp_path / "agent")
    agent.policy.save(tmp_path / "policy")
    assert (tmp_path / "agent.zip").stat().st_size < 200_000
    loaded, other = PCMLP.load(tmp_path / "agent", env), PCMLP("MlpPolicy", env)
    other.set_parameters(tmp_path / "agent")
    assert [earned(each, env) for each in (loaded, other, MlpPolicy.load(tmp_path / "policy"))] == [1, 1, 1]
    states, actions = np.arange(12) * env.stride - 3, 1 + np.arange(12) % 3
    assert export_policy(agent)(th.tensor(states)).tolist() == actions.tolist()
    assert other.imagine(states, actions)[0].tolist() == (states + env.stride).tolist()
    assert agent.diagnose(lambda obs: 2, env).gain.mean == pytest.approx(0.97 / 30)


def test_the_model_the_cover_and_the_values_have_their_closed_forms():
    agent = PCMLP.from_spaces(spaces.Discrete(3), spaces.Discrete(2), gamma=0.5, seed=0)
    # Action 0 pays 1 and stays, three times in four, and else ends with 4. Action 1 ends with 2.
    steps = [(0, 0, 1.0, 0, False)] * 6 + [(0, 0, 4.0, 1, True)] * 2 + [(0, 1, 2.0, 2, True)]
    agent.add_transitions(*map(np.array, zip(*steps, strict=True)), np.zeros(9, bool))
    agent.plan()
    assert agent.policy.predict_values(agent.policy.obs_to_tensor(0)[0]).item() == pytest.approx(1.75 / 0.625, abs=1e-3)
    uncertainty = agent.uncertainty(np.array([0, 0, 1]), np.array([0, 1, 0]))
    np.testing.assert_allclose(uncertainty, (0.01 + np.array([8, 1, 0]) / 50) ** -0.5, rtol=1e-5)
    env = agent.make_model_env(4000, bonus=False)
    env.reset()
    _, rewards, ends, _ = env.step(np.zeros(4000, int))
    assert (rewards.mean(), ends.mean()) == pytest.approx((1.75, 0.25), rel=0.1)
    assert agent.predict(0)[0] == 0 and agent.plan(lambda obs, action, next_obs: next_obs).predict(0)[0] == 1


@pytest.mark.slow
@pytest.mark.parametrize(("explore", "action"), [(False, 0), (True, 1)])
def test_only_the_exported_explorer_takes_the_action_that_was_never_tried(explore, action, tmp_path):
    agent = PCMLP.from_spaces(spaces.Discrete(2), spaces.Discrete(2), seed=0)
    agent.add_transitions(0, 0, 1.0, 1, True, False)
    export_onnx(agent.update(), tmp_path / "policy.onnx", explore=explore)
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "policy.onnx")
    assert session.run(["action"], {"obs": np.zeros(5, np.int64)})[0].tolist() == [action] * 5


def test_a_trial_of_the_zoos_search_keeps_the_table_and_the_random_start():
    algorithm = pytest.importorskip("sb3_pcmlp.zoo.algorithms").ALGORITHMS["pcmlp"]
    drawn = algorithm.sample(pytest.importorskip("optuna").create_study().ask(), 1, 1, {})
    assert PCMLP("MlpPolicy", Chain(), **drawn).settings.dynamics == "table"
    assert not {"steps_per_iteration", "train_freq", "gradient_steps", "learning_starts"} & drawn.keys()


@pytest.mark.slow
@pytest.mark.parametrize("is_paid", [True, False])
def test_a_table_that_learns_nothing_is_reported(is_paid):
    env = gym.wrappers.TransformReward(gym.make("FrozenLake-v1", is_slippery=False), lambda reward: reward * is_paid)
    report = PCMLP("MlpPolicy", env, seed=0).learn(1200).diagnose()
    assert "task policy" in report.real_returns
    assert [finding.kind for finding in report.findings] == ([] if is_paid else ["no_progress"])


@pytest.mark.slow
def test_it_keeps_to_masks_on_several_envs():
    agent = PCMLP("MlpPolicy", make_vec_env(MaskedChain, 2), seed=0).learn(1500)
    assert earned(agent, MaskedChain()) == 1


def test_a_failed_call_leaves_the_counts_as_they_were(monkeypatch):
    agent = PCMLP("MlpPolicy", Chain(), seed=0).learn(20)
    before, step = agent.uncertainty([-3], [1]), (-3, 1, 0.0, -2, False, False)
    monkeypatch.setattr("sb3_pcmlp.data.replay.write", None)
    with pytest.raises(TypeError):
        agent.add_transitions(*step)
    assert agent.uncertainty([-3], [1]) == before


def test_networks_are_used_where_they_are_asked_for_and_refused_where_they_cannot_be():
    assert PCMLP("MlpPolicy", Chain(), history=1).settings.dynamics == "hybrid"
    for algorithm, options in [(PCMLP, {"dynamics": "hybrid"}), (PCMLP, {"history": 1}), (MBPO, {}), (PETS, {})]:
        with pytest.raises(ValueError, match="A table"):
            algorithm("MlpPolicy", Chain(5000) if algorithm is not MBPO else continuous(Chain(5000)), **options)
    with pytest.raises(ValueError, match="A table"):
        PCMLP("MlpPolicy", "Pendulum-v1", planner="table")


def continuous(env):
    env.action_space = spaces.Box(-1, 1, (1,))
    return env


@pytest.mark.slow
def test_a_mask_function_buffers_reports_and_plots_work_with_a_table(tmp_path):
    agent = PCMLP("MlpPolicy", "FrozenLake-v1", action_mask_fn=lambda obs: np.arange(4) != obs[:, None] % 4, seed=0)
    agent.learn(300).save_replay_buffer(tmp_path / "buffer")
    buffer = agent.replay_buffer
    assert (buffer.actions[:300].ravel() != buffer.observations[:300].ravel() % 4).all()
    other = PCMLP.from_spaces(agent.observation_space, agent.action_space)
    other.load_replay_buffer(tmp_path / "buffer")
    np.testing.assert_array_equal(*(each.uncertainty(np.arange(4), np.arange(4)) for each in (agent, other)))
    # The first action was never tried in the first state.
    assert other.plan().diagnose(lambda obs: 0).verdict == "unknown"
    assert plotting.plot_diagnostics(other).axes
