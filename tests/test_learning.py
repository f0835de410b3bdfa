"""The defaults on real tasks. Each test has a control that must fail."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import sb3_pcmlp.tasks  # noqa: F401
from sb3_pcmlp import PCMLP
from sb3_pcmlp.planners.trpo import slope
from tests.agent.test_numbers import PLANNING
from tests.envs import VARIANTS, Slider, modelling, same_weights, tiny, weights


def is_solved_within(env_id, steps, **options):
    agent, env = PCMLP("MlpPolicy", gym.make(env_id), seed=0, device="cpu", **options), make_vec_env(env_id, 5, seed=0)
    while agent.num_timesteps < steps:
        if evaluate_policy(agent.learn(500, reset_num_timesteps=False), env, 5)[0] >= gym.spec(env_id).reward_threshold:
            return True
    return False


@pytest.mark.parametrize("bonus", [True, False], ids=["bonus", "control"])
@pytest.mark.parametrize(("env_id", "steps"), [("MountainCarContinuous-v0", 3000), ("pcmlp/DecoyField-v0", 5000)])
@pytest.mark.slow
def test_a_sparse_task_is_solved_with_the_bonus_and_not_without(env_id, steps, bonus):
    assert is_solved_within(env_id, steps, **({} if bonus else {"bonus_coef": 0})) == bonus


def final_position(agent):
    obs = np.zeros((1, 1))
    for _ in range(20):
        obs = obs + 0.1 * agent.predict(obs, deterministic=True)[0]
    return obs.item()


@pytest.mark.parametrize(
    "options",
    [{"planner_kwargs": PLANNING}, VARIANTS["cem-knr"] | {"planner_kwargs": {"terminal_value": False}}],
    ids=["trpo", "cem-knr"],
)
@pytest.mark.slow
def test_one_reward_free_exploration_serves_several_tasks(options, tmp_path):
    agent = modelling(Slider(), reward_free=True, **options).learn(300)
    # The env's own reward, which is highest at 0.5, has not been planned for.
    assert abs(final_position(agent) - 0.5) > 0.3
    for target in (-0.7, 0.9):
        agent.plan(lambda obs, action, next_obs, target=target: -np.abs(next_obs[:, 0] - target), n_updates=60)
        assert final_position(agent) == pytest.approx(target, abs=0.15)
    assert agent.num_timesteps == 300

    agent.save(tmp_path / "agent")
    loaded = PCMLP.load(tmp_path / "agent", device="cpu")
    assert final_position(loaded.plan(n_updates=5)) == pytest.approx(0.9, abs=0.15)
    assert final_position(agent.learn(20)) == pytest.approx(0.9, abs=0.15)


def test_a_plan_that_fails_changes_nothing(variant):
    agent = tiny(Slider(), **variant).learn(20)
    before, position = weights(agent), final_position(agent)
    with pytest.raises(ValueError, match="one number for each row"):
        agent.plan(lambda obs, action, next_obs: next_obs)
    assert agent.reward_fn is None and same_weights(weights(agent), before)
    assert final_position(agent) == position


class StepSlider(gym.ActionWrapper):
    """Left, stay or right."""

    def __init__(self):
        super().__init__(Slider())
        self.action_space = gym.spaces.Discrete(3)

    def action(self, action):
        return np.float32([action - 1])


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1], ids=["plain", "slope flipped"])
@pytest.mark.parametrize("make", [Slider, StepSlider])
def test_trpo_on_the_slope_learns(make, sign, monkeypatch):
    evened = slope._evened
    monkeypatch.setattr(slope, "_evened", lambda slopes: sign * evened(slopes))
    options = {"n_updates": 20, "n_envs": 32, "critic_arch": [32, 32]}
    agent = modelling(make(), planner_kwargs=options, gamma=0.9, bonus_coef=0, gradient_steps=100)
    # Standing still earns -12, and the best policy about -2.5.
    assert (evaluate_policy(agent.learn(600), make_vec_env(make, 20, seed=0), 20)[0] > -7) == (sign > 0)


@pytest.mark.slow
@pytest.mark.parametrize("collapses", [False, True], ids=["defaults", "control"])
@pytest.mark.parametrize(("env_id", "solved"), [("CartPole-v1", 475), ("Pendulum-v1", -200)])
def test_the_defaults_solve_a_task_within_750_steps_and_it_stays_solved(env_id, solved, collapses, monkeypatch):
    agent, env = PCMLP("MlpPolicy", env_id, seed=0, device="cpu").learn(500), make_vec_env(env_id, 10)

    def is_solved():
        agent.learn(250, reset_num_timesteps=False)
        env.seed(0)
        return evaluate_policy(agent, env, 10)[0] >= solved

    assert is_solved()
    if collapses:
        evened = slope._evened
        monkeypatch.setattr(slope, "_evened", lambda slopes: -evened(slopes))
    assert all(is_solved() for _ in range(5)) != collapses
