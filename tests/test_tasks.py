import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_checker import check_env

from sb3_pcmlp import PCMLP
from sb3_pcmlp.presets import load_preset
from sb3_pcmlp.tasks import true_functions
from sb3_pcmlp.zoo.env_ids import split_env_id
from tests.envs import logged, tiny

CAR = "MountainCarContinuous-v0"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["SparseSwingUp", "DecoyField", "PressureVessel"])
def test_random_actions_do_not_solve_a_sparse_task(name):
    env = gym.make(f"pcmlp/{name}-v0")
    check_env(env)
    env.action_space.seed(0)
    for seed in range(10):
        env.reset(seed=seed)
        total, done = 0.0, False
        while not done:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total, done = total + reward, terminated or truncated
        assert total < env.spec.reward_threshold / 2


@pytest.mark.parametrize(
    ("env_id", "name", "controller"),
    [
        (CAR, "mountain_car_continuous", lambda obs: np.sign(obs[1:] + 1e-9) * 0.9),
        ("Acrobot-v1", "acrobot", lambda obs: 2 * int(obs[5] > 0)),
        ("Pendulum-v1", "pendulum", lambda obs: np.sign(obs[2:])),
    ],
)
def test_the_true_functions_are_the_envs(env_id, name, controller):
    env, steps, done = gym.make(env_id), [], False
    obs, _ = env.reset(seed=0)
    while not done:
        action = controller(obs)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        steps.append((obs, action, next_obs, reward, terminated))
        obs, done = next_obs, terminated or truncated
    *batch, rewards, terminations = map(np.array, zip(*steps, strict=True))
    np.testing.assert_allclose(getattr(true_functions, f"{name}_reward")(*batch), rewards, atol=1e-4)
    if name != "acrobot":
        np.testing.assert_allclose(getattr(true_functions, f"{name}_dynamics")(*batch[:2]), batch[2], atol=1e-5)
    if name != "pendulum":
        assert terminations[-1]
        np.testing.assert_array_equal(getattr(true_functions, f"{name}_termination")(*batch), terminations)


@pytest.mark.parametrize(
    ("name", "iterations", "k", "buffer_size", "learning_rate", "hidden"),
    [
        ("table4", 15, 2000, 30_000, 1e-3, 500),
        ("table5", 30, 1000, 10_000, 5e-3, 64),
        ("table6", 50, 4000, 100_000, 1e-3, 500),
    ],
)
def test_a_preset_has_its_tables_values(name, iterations, k, buffer_size, learning_rate, hidden):
    preset = load_preset(name, CAR)
    agent = PCMLP(env=gym.make(CAR, **preset.env_kwargs), **preset.hyperparams)
    assert (preset.n_timesteps, agent.steps_per_iteration, agent.buffer_size) == (iterations * k, k, buffer_size)
    assert (agent.learning_rate, agent.cover_reg, agent.normalize_bonus) == (learning_rate, 0.01, False)
    assert agent.world_model.dynamics.net.weights[0].shape[:2] == (1, hidden)
    assert agent._planner.single_policy and (agent.reward_fn is None) == (name == "table6")
    if name == "table5":
        shooter = agent.policy.shooter
        assert (agent.cover.features.n_features, shooter.n_samples, shooter.horizon) == (20, 200, 30)
        assert (shooter.rule.temperature, shooter.noise_std**2) == pytest.approx((0.2, 0.3))
    else:
        assert (agent.gradient_steps, agent._planner.n_updates, agent.world_model.dynamics.loss_steps) == (100, 40, 2)
        assert (agent.policy.net_arch, agent.policy.optimizer.defaults["lr"]) == ([32, 32], 3e-4)


@pytest.mark.parametrize("name", ["table4", "table5", "table6"])
def test_a_preset_trains(name):
    preset = load_preset(name, CAR)
    few = {"n_samples": 4, "horizon": 3} if name == "table5" else {"n_updates": 1, "n_envs": 8, "n_steps": 16}
    preset.hyperparams["planner_kwargs"] |= few
    options = preset.hyperparams | {"steps_per_iteration": 50, "gradient_steps": 2}
    agent = PCMLP(env=gym.make(CAR, **preset.env_kwargs), **options, device="cpu").learn(100)
    assert agent._n_updates == 2


def test_an_unknown_preset_is_refused():
    with pytest.raises(ValueError, match="'table4', 'table5', 'table6'"):
        load_preset("table3", CAR)


@pytest.mark.parametrize("name", ["CornerMaze", "CornerAntMaze", "HandEgg"])
@pytest.mark.slow
def test_a_robotics_env_trains_on_its_own_reward_also_once_loaded(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = gym.make(f"pcmlp/{name}-v0", reward_type="dense")
    first, second = env.reset(seed=0)[0], env.reset(seed=1)[0]
    if name.endswith("Maze"):
        assert env.unwrapped.maze.cell_xy_to_rowcol(first["achieved_goal"]).tolist() == [1, 1]
    else:
        np.testing.assert_allclose(first["desired_goal"][3:], first["achieved_goal"][3:], atol=1e-6)
    assert not np.allclose(first["desired_goal"][:2], second["desired_goal"][:2])

    tiny(env).learn(20).save("agent")
    obs = {key: np.stack([first[key]] * 2) for key in first}
    agent, action = PCMLP.load("agent"), np.zeros((2, *env.action_space.shape))
    obs["desired_goal"][1, 0] += 1
    next_obs, reward, _ = agent.imagine(obs, action)
    expected = env.unwrapped.compute_reward(next_obs["achieved_goal"], obs["desired_goal"], {})
    assert expected[0] != expected[1]
    np.testing.assert_allclose(reward, expected, rtol=1e-5)


def test_the_eggs_reward_ignores_the_length_of_an_imagined_quaternion():
    env = gym.make("pcmlp/HandEgg-v0").unwrapped
    goal = env.reset(seed=0)[0]["desired_goal"]
    achieved = goal * np.array([[1] * 3 + [0.98] * 4, [1] * 3 + [-1, 1, 1, 1]])
    assert env.compute_reward(achieved, np.array([goal, goal]), {}).tolist() == [0, -1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["Kiln", "Gantry", "Upkeep"])
def test_random_actions_do_not_solve_a_messy_task(name):
    env = gym.make(f"pcmlp/{name}-v0")
    check_env(env)
    assert logged(env, 10 * env.spec.max_episode_steps)[2].sum() / 10 < env.spec.reward_threshold - 20


@pytest.mark.filterwarnings("ignore")
def test_a_dm_control_task_holds_each_action_and_adds_up_the_rewards(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    modules, env_id = split_env_id("dmc/cartpole-balance-v0")
    single, double = (gym.make(f"{modules[0]}:{env_id}", action_repeat=repeat) for repeat in (1, 2))
    fine, coarse = (logged(env, n, lambda obs: np.ones((1, 1))) for env, n in ((single, 1000), (double, 500)))
    np.testing.assert_allclose(coarse[3], fine[3][1::2])
    assert coarse[2].sum() == pytest.approx(fine[2].sum()) and coarse[5].nonzero()[0].tolist() == [499]
    assert (single.metadata["render_fps"], double.metadata["render_fps"]) == (100, 50)


@pytest.fixture
def dmc(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    return lambda name, **options: gym.make(f"sb3_pcmlp.tasks.dmc:dmc/{name}-v0", **options)


@pytest.mark.filterwarnings("ignore")
def test_random_physics_are_the_same_in_every_dm_control_env_and_unseeded_episodes_are_not(dmc):
    envs = dmc("lqr-lqr_2_1"), dmc("lqr-lqr_2_1"), dmc("lqr-lqr_2_1", physics_seed=1)
    assert not np.array_equal(envs[0].reset()[0], envs[1].reset()[0])
    first, second, other = (logged(env, 5, lambda obs: np.ones((1, 1)))[3] for env in envs)
    assert np.array_equal(first, second) and not np.allclose(first, other)


@pytest.mark.filterwarnings("ignore")
def test_a_reset_seed_gives_dm_controls_own_episode(dmc):
    obs = dmc("reacher-easy").reset(seed=7)[0]
    from dm_control import suite

    own = suite.load("reacher", "easy", {"random": 7}).reset().observation
    np.testing.assert_array_equal(obs, np.concatenate(list(own.values())))


@pytest.mark.filterwarnings("ignore")
def test_render_kwargs_reach_dm_controls_camera(dmc, monkeypatch):
    env = dmc("cartpole-balance", render_mode="rgb_array", render_kwargs={"width": 8, "height": 6})
    monkeypatch.setattr(env.unwrapped.physics, "render", lambda width, height: np.zeros((height, width, 3), np.uint8))
    env.reset()
    assert env.render().shape == (6, 8, 3)
