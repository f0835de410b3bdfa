"""Ask and tell, logs and limits."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_pcmlp import PCMLP, LearningWarning
from sb3_pcmlp.data.returns import Source
from sb3_pcmlp.tasks.messy import kiln_controller
from tests.agent.test_numbers import PLANNING, slider_return
from tests.envs import TINY, AnySpaces, Reach, Slider, kinds, logged, modelling, stored, tiny


def without_env(env, algorithm=PCMLP, **options):
    return algorithm.from_spaces(env.observation_space, env.action_space, **TINY | options)


def run_batches(agent, env, n_batches, size, path):
    """One step at a time, with a restart after each batch."""
    obs, state = env.reset(seed=0)[0], None
    for _ in range(n_batches):
        for _ in range(size):
            action, state = agent.explore(obs, state)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            agent.add_transitions(obs, action, reward, next_obs, terminated, truncated)
            obs, state = (env.reset()[0], None) if terminated or truncated else (next_obs, state)
        agent.update().save(path)
        agent = type(agent).load(path, device="cpu")
    return agent


@pytest.mark.slow
@pytest.mark.parametrize("make", [Slider, Reach])
def test_every_variant_learns_with_no_env(variant, make, tmp_path):
    agent = run_batches(without_env(make(), **variant), make(), 2, 30, tmp_path / "agent")
    steps, weights = agent.cover.reservoir.read()
    assert (agent._n_updates, weights.sum(), agent._experience.n_logged) == (2, 60, 0)
    assert len(agent.cover.reservoir.read_episode_starts()) == 3 and len(np.unique(steps.action)) > 2
    assert len(agent._experience.returns.episodes(Source.UNTRAINED)) == 1


def test_explore_takes_batches_and_discrete_actions_and_does_not_repeat_itself():
    agent = without_env(AnySpaces(action_space=spaces.Discrete(4, start=1)))
    first, second = (agent.explore(np.zeros((50, 2)))[0] for _ in range(2))
    assert first.shape == (50,) and set(first) == {1, 2, 3, 4} and (first != second).any()
    with pytest.raises(ValueError, match="no data"):
        agent.update()
    with pytest.raises(ValueError, match="two Gymnasium spaces"):
        PCMLP.from_spaces(Slider(), None)


@pytest.mark.slow
@pytest.mark.parametrize("n_updates", [PLANNING["n_updates"], 0], ids=["planning", "control"])
def test_ask_and_tell_solves_a_task(n_updates, tmp_path):
    options = {"steps_per_iteration": 200, "gradient_steps": 200, "batch_size": 64, "gamma": 0.9}
    agent = without_env(Slider(), planner_kwargs=PLANNING | {"n_updates": n_updates}, **options)
    assert (slider_return(run_batches(agent, Slider(), 3, 200, tmp_path / "agent")) > -4.5) == bool(n_updates)


@pytest.mark.slow
def test_a_log_is_planned_on_before_the_first_real_step():
    agent = modelling(Slider(), bonus_coef=0)
    agent.add_transitions(*logged(Slider(), 100, lambda obs: np.float32([[0.6]])))
    assert stored(agent.learn(20)).action[100:].mean() == pytest.approx(0.6, abs=0.25) and agent._n_updates == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_closed_loop_log_is_imitated_with_a_finding():
    env = gym.make("pcmlp/Kiln-v0")
    log = logged(env, 1600, kiln_controller)
    agent = without_env(env, steps_per_iteration=800, gradient_steps=100, planner_kwargs=PLANNING, buffer_size=1600)
    agent.add_transitions(*log)
    with pytest.warns(LearningWarning, match="narrow_log"):
        agent.plan()
    report, own = agent.diagnose(), evaluate_policy(agent, make_vec_env("pcmlp/Kiln-v0", 20, seed=0), 20)[0]
    assert report.real_returns["logged"] == pytest.approx(log[2].sum() / 20) and own > 1.1 * log[2].sum() / 20
    assert "narrow_log" in kinds(agent)


def past_a_fifth(obs, action, next_obs):
    return next_obs[:, 0] > 0.2


class LowSlider(Slider):
    def reset(self, **options):
        super().reset(**options)
        self.position = -0.5
        return self.observe(), {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limits", "most"),
    [
        ({"constraint_fn": past_a_fifth, "fallback_policy": lambda obs: np.clip(-3 * obs - 0.6, -1, 1)}, 0.0),
        ({"constraint_fn": past_a_fifth}, 0.01),
        ({}, None),
    ],
    ids=["fallback", "alone", "control"],
)
def test_a_limit_holds_although_the_reward_lies_beyond_it(limits, most):
    agent = modelling(LowSlider(), planner_kwargs=PLANNING, gamma=0.9, buffer_size=1500, **limits)
    agent.learn(1500, log_interval=None)
    positions = stored(agent).next_obs[:, 0]
    share = np.mean(positions[0 if "fallback_policy" in limits else 300 :] > 0.2)
    assert share > 0.2 if most is None else share <= most
    assert positions[1200:].max() > 0.1
    assert agent.logger.name_to_value.get("limits/violations") == (np.sum(positions > 0.2) if limits else None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fallback_policy": lambda obs: obs[0]}, "action for each row"),
        ({"constraint_fn": lambda obs, action, next_obs: next_obs > 0}, "one number for each row"),
        ({"action_change_cost": 1, "history": 0}, "Remove `history=0`"),
    ],
)
def test_bad_limits_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tiny(Slider(), **options).learn(20)


def test_jerky_actions_cost_their_squared_change_in_planning_alone():
    agent = tiny(Slider(), action_change_cost=2.0).learn(20)
    steps = agent._experience.steps()
    costs = steps.reward - agent.world_model.task.net_rewards(steps)
    np.testing.assert_allclose(costs, np.append(0, 2 * np.diff(steps.action[:, 0]) ** 2), atol=1e-5)
    world, observed = agent.world_model, (steps.obs, steps.next_obs)
    step = world.scaler(steps.obs), th.as_tensor(steps.action), world.scaler(steps.next_obs)
    planned, told = (world.outcome(*step, ends)[0] for ends in (None, observed))
    np.testing.assert_allclose(told - planned, costs, atol=1e-4)
