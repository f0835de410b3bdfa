"""Steps from before a change of the plant are put aside, and come back when the plant does."""

import gymnasium as gym
import numpy as np
import pytest

from sb3_pcmlp import PCMLP
from tests.envs import Slider, kinds, logged, modelling

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def steps_with_gain(gain, n_steps, seed=1):
    plant = gym.wrappers.TransformAction(Slider(), lambda action: np.float32(gain) * action, None)
    return logged(plant, n_steps, seed=seed)


def with_plant():
    """An agent that has had 600 steps with a gain of 1."""
    agent = modelling(Slider(), gradient_steps=60, history=0)
    for seed in (2, 3):
        agent.add_transitions(*steps_with_gain(1, 300, seed))
        agent.update()
    return agent


def gain_of(agent):
    return 10 * agent.imagine(np.zeros((1, 1)), np.ones((1, 1)))[0].item()


def n_in_cover(agent):
    return agent.cover.reservoir.view()[1].sum()


@pytest.mark.parametrize("has_buffer", [True, False])
def test_steps_come_back_when_the_plant_does(has_buffer, tmp_path):
    agent = with_plant()
    agent.add_transitions(*steps_with_gain(-0.5, 60))
    assert "plant_changed" in kinds(agent.update()) and n_in_cover(agent) == 66
    agent.save(tmp_path / "agent")
    agent.save_replay_buffer(tmp_path / "buffer")
    agent = PCMLP.load(tmp_path / "agent", device="cpu")
    if has_buffer:
        agent.load_replay_buffer(tmp_path / "buffer")

    agent.add_transitions(*steps_with_gain(1, 40, seed=4))
    assert "plant_changed" not in kinds(agent.update()) and n_in_cover(agent) == 640
    steps = agent._experience.steps()
    np.testing.assert_allclose(steps.next_obs - steps.obs, 0.1 * steps.action, atol=1e-6)
    assert steps.size >= 640 and gain_of(agent) == pytest.approx(1, abs=0.05)


def test_a_plant_that_an_earlier_release_remembered_comes_back(tmp_path):
    agent = with_plant()
    agent.add_transitions(*steps_with_gain(-0.5, 60))
    model = agent.update()._extensions.by_name["plants"].former[0]["model"]
    for key in [key for key in model if any(name in key for name in ("ramps", "chance", "sparse", "offset", "whole"))]:
        del model[key]
    agent.save(tmp_path / "agent")
    agent = PCMLP.load(tmp_path / "agent")
    agent.add_transitions(*steps_with_gain(1, 40, seed=4))
    assert n_in_cover(agent.update()) == 640


def test_a_fault_that_comes_back_is_reported_and_only_its_own_steps_are_put_aside():
    agent = with_plant()
    agent.add_transitions(*steps_with_gain(-0.5, 60))
    agent.update().add_transitions(*steps_with_gain(-0.5, 40, seed=4))
    agent.add_transitions(*steps_with_gain(1, 100, seed=5))
    assert n_in_cover(agent.update()) == pytest.approx(700, abs=2)
    agent.add_transitions(*steps_with_gain(-0.5, 60, seed=6))
    assert "plant_changed" in kinds(agent.update()) and n_in_cover(agent) < 180


def test_they_stay_aside_for_as_long_as_the_change_lasts():
    agent = with_plant()
    for seed in (4, 5):
        agent.add_transitions(*steps_with_gain(-1, 200, seed))
        agent.update()
    assert n_in_cover(agent) == 420 and gain_of(agent) == pytest.approx(-1, abs=0.1)
