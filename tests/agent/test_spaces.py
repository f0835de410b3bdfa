import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_pcmlp import PCMLP
from tests.envs import AnySpaces, Reach, modelling, tiny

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


@pytest.mark.filterwarnings("ignore:.*Casting input x to numpy array")
@pytest.mark.parametrize("name", OBSERVATIONS)
def test_observation_spaces(name, variant):
    check_spaces(AnySpaces(observation_space=OBSERVATIONS[name]), variant)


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
        (spaces.Box(0, 255, (36, 36, 3), np.uint8), None, "Image"),
        (spaces.Tuple([spaces.Discrete(2)] * 2), None, "FlattenObservation"),
        (spaces.Text(5), None, "FlattenObservation"),
        (spaces.Dict(a=spaces.Dict(b=spaces.Discrete(2))), None, "FlattenObservation"),
        (spaces.Box(0, 1, (5000,)), None, "1 to 4096"),
    ],
)
def test_unsupported_spaces_are_refused_at_construction(observation_space, action_space, remedy, either):
    with pytest.raises(ValueError, match=remedy):
        tiny(AnySpaces(observation_space, action_space), **either)


def test_policy_names_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="encode images"):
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
    with pytest.warns(UserWarning, match="differs from the rewards"):
        agent = modelling(gym.wrappers.TransformReward(Reach(), lambda reward: reward - 5)).learn(300)
    assert agent.imagine(goal_batch([0.0], [0.8]), np.zeros((1, 1)))[1] == pytest.approx(-5, abs=0.3)
