"""What sets PETS apart. The rest of the contract runs over it as one of ``VARIANTS``."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th

from sb3_pcmlp import PCMLP, PETS
from sb3_pcmlp.tasks import true_functions
from sb3_pcmlp.world_model.dynamics import GaussianEnsemble
from tests.agent.test_numbers import slider_return
from tests.envs import VARIANTS, Slider, logged, modelling, tiny

SHORT = {"horizon": 4, "n_samples": 24, "n_iterations": 2}


def test_its_defaults_stay_under_a_users_options_and_under_those_given_to_load(tmp_path):
    PETS("MlpPolicy", Slider(), planner_kwargs={"horizon": 7}, buffer_size=10).save(tmp_path / "agent")
    agent = PETS.load(tmp_path / "agent", planner_kwargs={"horizon": 9})
    assert (agent.policy.shooter.horizon, agent.policy.shooter.n_particles, agent.policy.critic) == (9, 2, None)
    assert isinstance(agent.world_model.dynamics, GaussianEnsemble) and agent.bonus_coef == 0
    with pytest.raises(ValueError, match="not saved by PCMLP"):
        PCMLP.load(tmp_path / "agent")
    with pytest.raises(ValueError, match="no bonus"):
        PETS("MlpPolicy", Slider(), bonus_coef=1)


@pytest.mark.slow
def test_it_plans_well_in_a_fitted_model_and_not_in_an_unfitted_one():
    def score(**options):
        return slider_return(modelling(Slider(), algorithm=PETS, planner_kwargs=SHORT, **options).learn(300))

    assert score(learning_starts=299) > -5 > -7 > score(learning_starts=299, gradient_steps=0)


def test_given_dynamics_are_exact_far_from_the_data_and_are_saved(tmp_path):
    agent = tiny(gym.make("Pendulum-v1"), dynamics_fn=true_functions.pendulum_dynamics, **VARIANTS["pets"]).learn(20)
    agent.save(tmp_path / "agent")
    obs, action = np.array([[1.0, 0, 7], [0, -1, -6]]), np.array([[2.0], [-1]])
    for model in (agent, PETS.load(tmp_path / "agent")):
        np.testing.assert_allclose(model.imagine(obs, action)[0], agent.dynamics_fn(obs, action), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        VARIANTS["pets"],
        {"algorithm": PETS, "planner": "trpo-slope", "planner_kwargs": {"n_updates": 1, "n_envs": 8}, "lookahead": 2},
    ],
    ids=["cem", "slopes and lookahead"],
)
def test_given_dynamics_serve_every_use_of_the_model(options):
    """The second update meets familiar steps, and so tests them for a change of the plant."""
    env, function = gym.make("Pendulum-v1"), true_functions.pendulum_dynamics
    agent = tiny(env, dynamics_fn=function, buffer_size=2000, **options)
    for seed in 0, 1:
        agent.add_transitions(*logged(env, 1000, seed=seed))
        agent.update()
    assert agent._extensions.by_name["plants"].familiar_errors[-1] < 1e-3

    world, obs, action = agent.world_model, np.array([[1.0, 0, 7]]), th.ones(1, 1)
    state, expected = world.scaler(obs), world.scaler(function(obs, np.array([[2.0]])))
    th.testing.assert_close(world.draw(state, action)[0], expected)
    th.testing.assert_close(world.biased_next_state(state, action, th.ones(1, 3)), expected + 1)


def test_dynamics_of_the_wrong_shape_are_named():
    with pytest.raises(ValueError, match="`dynamics_fn` must return"):
        tiny(Slider(), dynamics_fn=lambda obs, action: obs[:1], **VARIANTS["pets"]).learn(40)
