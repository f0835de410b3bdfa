import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_pcmlp import PCMLP
from tests.envs import TINY_MBPO, AnySpaces, Counter, Reach, modelling, same_weights, tiny, weights

LARGEST = np.finfo(np.float32).max
SPACES = {
    "float64": spaces.Box(-3, 5, (2,), np.float64),
    "matrix": spaces.Box(-1, 2, (2, 3)),
    "scalar": spaces.Box(-1, 2, ()),
    "discrete": spaces.Discrete(3, start=-7),
    "multi-discrete": spaces.MultiDiscrete([2, 4], start=[5, -1]),
    "multi-binary": spaces.MultiBinary(3),
}
OBSERVATIONS = SPACES | {"integer": spaces.Box(-4, 9, (2,), np.int32), "dict": spaces.Dict(SPACES)}
ACTIONS = SPACES | {"fixed": spaces.Box(np.float32([-1, 0.3]), np.float32([1, 0.3]))}
#: Torch refuses some of these as names of modules, and the others are taken in an ONNX file.
ODD_KEYS = spaces.Dict(
    {key: spaces.Box(-1, 1, (1,)) for key in ("arm.angle", "arm_angle", "type", "", "linear", "offset", "action")}
)


def row(batch, index):
    return {key: array[index] for key, array in batch.items()} if isinstance(batch, dict) else batch[index]


def check_spaces(env, options):
    agent = tiny(env, **options).learn(30)
    model_env = agent.make_model_env(3)
    obs = model_env.reset()
    actions, _ = agent.predict(obs)
    single, _ = agent.predict(env.reset()[0], deterministic=True)
    assert single.shape == env.action_space.shape
    for action in (single, *actions):
        assert action.dtype == env.action_space.dtype and env.action_space.contains(np.asarray(action))
    for imagined in (obs, agent.imagine(obs, actions)[0], model_env.step(actions)[0]):
        assert all(env.observation_space.contains(row(imagined, index)) for index in range(3))
    assert agent.uncertainty(obs, actions).shape == (3,)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Casting input x to numpy array")
@pytest.mark.parametrize("name", OBSERVATIONS)
def test_observation_spaces(name, variant):
    check_spaces(AnySpaces(observation_space=OBSERVATIONS[name]), variant)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Casting input x to numpy array")
@pytest.mark.parametrize("name", ACTIONS)
def test_action_spaces(name, variant):
    check_spaces(AnySpaces(action_space=ACTIONS[name]), variant)


@pytest.mark.parametrize(
    ("observation_space", "action_space", "remedy"),
    [
        (None, spaces.Box(-np.inf, np.inf, (1,)), "must be finite"),
        (None, spaces.Box(-LARGEST, LARGEST, (1,)), "must be finite"),
        (None, spaces.Box(0, 5, (1,), np.int64), "ActionWrapper"),
        (None, spaces.Dict(a=spaces.Discrete(2)), "ActionWrapper"),
        (None, spaces.Discrete(5000), "1 to 1024"),
        (spaces.Box(0, 255, (210, 160, 3), np.uint8), None, "Image"),
        (spaces.Tuple([spaces.Discrete(2)] * 2), None, "FlattenObservation"),
        (spaces.Text(5), None, "FlattenObservation"),
        (spaces.Dict(a=spaces.Dict(b=spaces.Discrete(2))), None, "FlattenObservation"),
        (spaces.Box(0, 1, (5000,)), None, "1 to 4096"),
    ],
)
def test_unsupported_spaces_are_refused_at_construction(observation_space, action_space, remedy, either):
    with pytest.raises(ValueError, match=remedy):
        tiny(AnySpaces(observation_space, action_space), **either)


@pytest.mark.slow
def test_any_text_serves_as_a_key_and_changes_nothing(variant, tmp_path):
    names = {key: f"key{index}" for index, key in enumerate(ODD_KEYS)}

    def renamed(obs):
        return {names[key]: obs[key] for key in names}

    plain_env = gym.wrappers.TransformObservation(AnySpaces(ODD_KEYS), renamed, spaces.Dict(renamed(ODD_KEYS)))
    odd, plain = (tiny(env, **variant).learn(20) for env in (AnySpaces(ODD_KEYS), plain_env))
    assert same_weights(weights(odd), weights(plain))
    odd.save(tmp_path / "agent")
    obs, loaded = ODD_KEYS.sample(), type(odd).load(tmp_path / "agent", device="cpu")
    assert loaded.predict(obs, deterministic=True)[0] == plain.predict(renamed(obs), deterministic=True)[0]


def test_mbpo_takes_any_text_as_a_key_too(tmp_path):
    tiny(AnySpaces(ODD_KEYS), **TINY_MBPO).learn(20).save(tmp_path / "agent")
    agent = TINY_MBPO["algorithm"].load(tmp_path / "agent", device="cpu")
    assert agent.action_space.contains(agent.predict(ODD_KEYS.sample())[0])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_an_observation_that_is_not_finite_is_named(any_variant, value):
    agent = tiny(AnySpaces(), **any_variant)
    for act in (agent.predict, getattr(agent, "explore", agent.predict)):
        with pytest.raises(ValueError, match=rf"observation is not finite: obs\[1\] is {value}"):
            act(np.array([0, value]))
        with pytest.raises(ValueError, match=r"in row 2 of the batch is not finite: obs\[0\]"):
            act(np.array([[0, 0], [0, 0], [value, 0]]))


@pytest.mark.parametrize(
    ("key", "value", "name"),
    [
        ("matrix", [[0, 0, 0], [0, 0, np.nan]], r"obs\['matrix'\]\[1, 2\]"),
        ("float64", [None, 0.0], r"obs\['float64'\]\[0\]"),
        ("discrete", np.array(np.nan), r"obs\['discrete'\]"),
    ],
)
def test_a_missing_reading_in_a_dict_is_named_before_a_fallback_acts_on_it(key, value, name):
    agent = tiny(AnySpaces(OBSERVATIONS["dict"]), fallback_policy=lambda obs: np.zeros((len(obs["scalar"]), 1)))
    for act in (agent.predict, agent.explore, agent.policy.predict):
        with pytest.raises(ValueError, match=f"{name} is nan"):
            act(OBSERVATIONS["dict"].sample() | {key: value})


def test_policy_names_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="needs images"):
        tiny(AnySpaces(), "CnnPolicy")
    with pytest.raises(ValueError, match="MultiInputPolicy"):
        tiny(Reach(), "MlpPolicy")


def goal_batch(position, goal):
    position, goal = np.array(position)[:, None], np.array(goal)[:, None]
    return {"observation": position, "achieved_goal": position, "desired_goal": goal}


@pytest.mark.slow
def test_a_goal_env_is_planned_for_with_its_own_reward(tmp_path):
    agent = modelling(Reach(), planner_kwargs={"n_updates": 20, "n_envs": 32})
    env = Monitor(Reach())
    env.reset(seed=0)
    assert evaluate_policy(agent, env, 20)[0] < 8
    agent.learn(300).save(tmp_path / "agent")
    assert evaluate_policy(agent, env, 20)[0] > 15
    assert len(agent.ep_success_buffer) == 15

    obs = goal_batch([0.0, 0.0, 0.0], [0.1, 0.7, 55.0])
    for model in (agent, PCMLP.load(tmp_path / "agent")):
        next_obs, reward, _ = model.imagine(obs, np.zeros((3, 1)))
        np.testing.assert_array_equal(next_obs["desired_goal"], obs["desired_goal"])
        assert reward.tolist() == [1, 0, 0]


@pytest.mark.slow
def test_a_compute_reward_that_a_wrapper_has_outdated_is_not_used():
    with pytest.warns(UserWarning, match=r"differs from the env's rewards in \d+ of \d+ steps.*reward_fn"):
        agent = modelling(gym.wrappers.TransformReward(Reach(), lambda reward: reward - 5)).learn(300)
    assert agent.imagine(goal_batch([0.0], [0.8]), np.zeros((1, 1)))[1] == pytest.approx(-5, abs=0.3)


class Ladder(Counter):
    """It counts to 9 in whole numbers, whatever it declares."""

    def __init__(self, high, dtype):
        super().__init__(length=9)
        self.observation_space, self.count = spaces.Box(0, high, (1,), dtype), np.zeros(1, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.float32])
def test_declared_bounds_that_the_env_leaves_do_not_hold_imagined_states(dtype):
    obs, action = np.arange(10)[:, None].astype(dtype), np.zeros((10, 1))
    narrow, true = (modelling(Ladder(high, dtype), gradient_steps=60).learn(50) for high in (3, 100))
    np.testing.assert_allclose(narrow.imagine(obs, action)[0], obs + 1, atol=0.45)
    assert th.equal(*(th.as_tensor(agent.policy.parameters_to_vector()) for agent in (narrow, true)))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The env's `compute_reward`")
@pytest.mark.parametrize(("n_crashes", "ends"), [(6, False), (60, True)], ids=["rare", "common, at endings"])
def test_what_compute_reward_leaves_out_is_learned(n_crashes, ends, tmp_path):
    rng = np.random.default_rng(0)
    position, goal, action = rng.uniform(-0.8, 0.78, 600), rng.uniform(-1, 1, 600), rng.uniform(-1, 1, (600, 1))
    position[:n_crashes], action[:n_crashes, 0] = np.linspace(0.9, 1.1, n_crashes), np.linspace(1, 0.2, n_crashes)
    moved = position + 0.2 * action[:, 0]
    reward = (np.abs(moved - goal) < 0.2) - 100.0 * (moved > 0.99)
    agent = modelling(Reach(), steps_per_iteration=600)
    endings = (moved > 0.99) & ends, np.zeros(600)
    agent.add_transitions(goal_batch(position, goal), action, reward, goal_batch(moved, goal), *endings)
    agent.plan(n_updates=0).save(tmp_path / "agent")
    for model in (agent, PCMLP.load(tmp_path / "agent")):
        rewards = model.imagine(goal_batch([0.95, -0.4, -0.4], [-0.5, -0.2, 0.5]), np.ones((3, 1)))[1]
        assert rewards[0] == pytest.approx(-100, abs=10) and rewards[1] - rewards[2] == pytest.approx(1, abs=0.3)
        assert rewards[2] == pytest.approx(0, abs=1)
