"""How much training the real steps get, and when updates thin out."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_pcmlp import PCMLP
from sb3_pcmlp.data.returns import Progress, Returns
from sb3_pcmlp.planners.trpo.slope_planner import SlopePlanner
from sb3_pcmlp.world_model.model import WorldModel
from tests.envs import AnySpaces, Slider

pytestmark = pytest.mark.filterwarnings("ignore::sb3_pcmlp.LearningWarning")


@pytest.fixture
def updates(monkeypatch):
    """In place of planning, the number of TRPO updates that each iteration asks for."""
    counts = []
    monkeypatch.setattr(SlopePlanner, "improve", lambda _, task, exploration, n: counts.append(n) or {})
    return counts


def small(env=None, **options):
    sizes = {"dynamics_kwargs": {"net_arch": [4], "n_waves": 0}, "feature_map_kwargs": {"n_features": 8}}
    return PCMLP("MlpPolicy", env or Slider(), bonus_coef=0, history=0, buffer_size=9999, seed=0, **sizes | options)


def test_training_is_in_proportion_to_the_new_steps(updates):
    agent = small()
    for _ in range(41):
        agent.learn(1, reset_num_timesteps=False)
    agent.learn(125, reset_num_timesteps=False)
    # The first fit is a whole one. After that, 20 steps get 3 of the 35 updates that 250 do.
    assert updates == [35, 3, 3, 18]


@pytest.mark.slow
@pytest.mark.parametrize(("effort", "expected"), [(0.5, (110, 18)), (2, (440, 70))])
def test_effort_multiplies_the_training_of_the_model_and_of_the_policy(effort, expected, updates, monkeypatch):
    fits, fit = [], WorldModel.fit
    monkeypatch.setattr(
        WorldModel, "fit", lambda model, *args: fits.append(args[2]) or fit(model, *args[:2], 1, 8, 0.1)
    )
    small(effort=effort).learn(250)
    assert (fits[0], updates[0]) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("options", "expected"), [({}, [70]), ({"learning_starts": 100}, [35, 35])])
def test_the_first_update_waits_for_two_batches(options, expected, updates):
    small(**options).learn(500)
    assert updates == expected


@pytest.mark.slow
@pytest.mark.parametrize(("n_dimensions", "first_update"), [(1, 500), (3, 750), (20, 2000)])
def test_actions_are_uniform_until_there_are_steps_for_each_dimension(n_dimensions, first_update, updates):
    agent = small(AnySpaces(action_space=spaces.Box(-1, 1, (n_dimensions,))), effort=1 / 35)
    agent.learn(first_update + 1)
    assert updates == [first_update // 250]
    # A clipped Gaussian would put a third of them at the bounds.
    assert np.abs(agent.replay_buffer.actions[:first_update]).mean() == pytest.approx(0.5, abs=0.05)


class Drifting(Slider):
    """It moves the other way once ``is_reversed`` is set."""

    is_reversed = False

    def step(self, action):
        return super().step(-np.asarray(action) if self.is_reversed else action)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["none", "dip", "plant", "fall", "rise", "fixed iterations"])
def test_updates_thin_out_while_the_model_is_right_and_the_return_is_level(change, updates, monkeypatch):
    env = Drifting()
    agent = small(env, **({"steps_per_iteration": 250} if change == "fixed iterations" else {})).learn(500)
    # The return last rose long ago, unless it is rising now.
    rise_time = 1000 if change == "rise" else -10_000
    level = Progress({"fall": 0.8, "dip": 0.9}.get(change, 1.0), 1.0, 0.01, 0.0, rise_time)
    monkeypatch.setattr(Returns, "progress", lambda _: level)
    env.is_reversed = change == "plant"
    updates.clear()
    agent.learn(500, reset_num_timesteps=False)
    # The last update of `learn` is never left out, and does not make up for those that were.
    assert updates == ([35] if change in ("none", "dip") else [35, 35])
