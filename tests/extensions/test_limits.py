"""A fallback with a state, hard limits on actions, and gentle exploration."""

import functools
import itertools

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import NormalActionNoise

from sb3_pcmlp import PCMLP, MlpPolicy
from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.scaler import Scaler
from sb3_pcmlp.export import export_policy
from sb3_pcmlp.extensions.limits.fallback import Imitation
from sb3_pcmlp.extensions.limits.statelessness import is_stateless
from sb3_pcmlp.extensions.limits.taper import Taper
from sb3_pcmlp.tasks.messy import kiln_controller
from tests.envs import VARIANTS, AnySpaces, Slider, logged, stored, tiny
from tests.plants import Integrating, Lag

pytestmark = pytest.mark.filterwarnings("ignore")
INTEGRAL, CONTROLLER, GAIN = np.zeros(1), Integrating(), 2.0


def with_global_array(obs):
    INTEGRAL[:] += obs[0, 0]
    return obs


def with_closure():
    total = 0.0

    def control(obs):
        nonlocal total
        total += obs
        return total

    return control


@pytest.mark.parametrize(
    ("controller", "expected"),
    [
        (kiln_controller, True),
        (lambda obs: np.clip([GAIN * kiln_controller(row) for row in obs], 0, 1), True),
        (CONTROLLER, False),
        (CONTROLLER.__call__, False),
        (lambda obs: CONTROLLER(obs) / 2, False),
        (lambda obs, memory=[]: memory.append(obs), False),
        (lambda obs: [with_global_array(row) for row in obs], False),
        (with_closure(), False),
        (functools.partial(with_global_array), False),
    ],
)
def test_only_what_cannot_hold_a_state_counts_as_stateless(controller, expected):
    assert is_stateless(controller) == expected


@pytest.mark.slow
def test_a_controller_with_a_state_sees_each_real_step_once_and_nothing_else():
    controller = Integrating()
    agent = tiny(Lag(), fallback_policy=controller, constraint_fn=lambda o, a, n: n[:, 0] > 0.1).learn(60)
    agent.predict(np.zeros(2))
    agent.update()
    steps = stored(agent)
    np.testing.assert_array_equal(np.concatenate(controller.calls), steps.obs)
    n_handed_back = np.isclose(np.concatenate(controller.answers), steps.action)[20:].sum()
    assert n_handed_back == agent._reporter.remarks().metrics["limits/hand_backs"] > 0


def test_the_imitation_foresees_a_pi_controller():
    env, controller, imitation = Lag(), Integrating(), Imitation()
    codec, scaler = Codec(env.observation_space, env.action_space), Scaler(2)
    scaler.scale.fill_(1.0)
    obs, action, *_ = logged(env, 70, controller)
    for row, vector in zip(obs[:55, None], action[:55, None], strict=True):
        imitation.record(codec, row, vector, np.array([True]))
    act = imitation.actor(codec, scaler, np.array([0]))
    foreseen = [act(0, scaler(row))[0].item() for row in obs[55:, None]]
    np.testing.assert_allclose(foreseen, action[55:, 0], atol=2e-3)
    assert np.ptp(action[55:]) > 0.05


def largest_change(actions):
    return np.abs(np.diff(np.array(actions, dtype=np.float64), axis=0)).max(axis=0)


@pytest.mark.parametrize("options", [{}, {"lookahead": 2}, VARIANTS["mppi"]], ids=["policy", "lookahead", "mppi"])
def test_the_change_of_action_is_limited_in_learn_predict_and_explore(options):
    env = AnySpaces(action_space=spaces.Box(100, 110, (2,)))
    agent = tiny(env, max_action_change=[0.01, np.inf], **options).learn(28)
    changes = np.array([largest_change(5 * episode) for episode in stored(agent).action.reshape(4, 7, 2)]).max(axis=0)
    assert 0.009 < changes[0] <= 0.01 and changes[1] > 0.05
    actions, state = [], None
    for act in [agent.predict] * 4 + [agent.explore] * 4 + [agent.predict] * 4 if "planner" not in options else []:
        action, state = act(env.observation_space.sample(), state)
        actions.append(action)
    for _ in range(4):
        action, state = agent.predict(env.observation_space.sample(), state)
        actions.append(action)
    assert 0 < largest_change(actions)[0] <= 0.01


@pytest.mark.parametrize("lookahead", [0, 2])
def test_exports_and_saved_policies_keep_the_limit(lookahead, tmp_path):
    agent = tiny(Slider(2, 10), max_action_change=1e-3, lookahead=lookahead).learn(40)
    agent.policy.save(tmp_path / "policy")
    module, policy = export_policy(agent), MlpPolicy.load(tmp_path / "policy")
    exported, saved, state, memory = [], [], th.zeros(1, module.state_size), None
    for obs in np.array([-1.0, 1.0, -1.0, 0.5]).reshape(-1, 1, 1):
        action, state = module(th.as_tensor(obs), state)
        own, memory = policy.predict(obs, memory)
        exported.append(action.item())
        saved.append(own.item())
    assert 0.9e-3 < largest_change(exported) <= 1e-3 and 0.9e-3 < largest_change(saved) <= 1e-3


def test_planning_knows_of_the_limit():
    agent = tiny(Slider(), max_action_change=0.2, reward_fn=lambda obs, action, next_obs: action[:, 0]).learn(40)
    world, steps = agent.world_model, agent._experience.steps()
    step = world.step(world.scaler(steps.obs[1:10]), th.ones(9, 1))
    expected = np.minimum(steps.action[:9, 0] + 0.2, 1)
    taken = world.codec.obs.history.last_action(world.scaler.restore(step.next_state))[0][:, 0]
    np.testing.assert_allclose([taken, step.reward], [expected, expected], atol=1e-5)


def test_the_limit_outlasts_a_longer_history():
    short, long = (tiny(Slider(), max_action_change=1e-3, history=history) for history in (1, 3))
    first, state = short.explore(np.zeros(1))
    assert abs(long.explore(np.zeros(1), state)[0] - first) <= 1e-3


def test_collection_stays_near_the_fallback_from_the_first_step():
    controller = Integrating()
    agent = tiny(Lag(), fallback_policy=controller, max_deviation=0.05).learn(60)
    distances = np.abs(stored(agent).action - np.concatenate(controller.answers))
    assert 0 < distances[:20].min() <= distances[:20].max() <= 0.01 and 0.049 < distances.max() <= 0.05


def test_exploration_tapers_once_the_model_stops_improving_and_returns_for_a_changed_plant():
    taper, shares = Taper(), []
    for error in (1.0, 0.5, 0.49, 0.52, 0.5, 0.5, 2.0, 1.0):
        taper.record(np.tile([error, 0.0], (100, 1)))
        taper.review()
        shares.append(taper.share)
    assert shares == [1, 1, 1 / 2, 1 / 4, 1 / 8, 1 / 8, 1, 1]


@pytest.mark.slow
def test_the_taper_follows_the_agents_model():
    options = {"fallback_policy": Integrating(), "max_deviation": 0.05, "steps_per_iteration": 100}
    assert tiny(Lag(), gradient_steps=0, **options).learn(300)._reporter.remarks().metrics == {
        "limits/exploration": 0.5
    }


@pytest.mark.slow
@pytest.mark.parametrize("bound", [3, np.inf, np.finfo(np.float32).max])
def test_an_implausible_reading_hands_the_step_to_the_fallback_which_sees_no_error_code(bound):
    env, controller = Lag(), Integrating()
    env.observation_space = spaces.Box(-bound, bound, (2,))
    agent = tiny(env, fallback_policy=controller, learning_starts=150, steps_per_iteration=200).learn(200)
    usual, state = agent.explore(np.float32([0.1, 0.2]))
    assert usual != controller.answers[-1][0]
    for reading, shown in [(-9999.0, 0.1), (8.0, 8.0)]:
        action, state = agent.explore(np.float32([reading, 0.2]), state)
        np.testing.assert_allclose(action, controller.answers[-1][0], atol=1e-6)
        assert controller.calls[-1][0, 0] == np.float32(shown)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Slider(), {"max_deviation": 0.5}, "Give that too"),
        (Slider(), {"max_action_change": 0}, "`max_action_change` must be"),
        (Slider(), {"max_action_change": "fast"}, "`max_action_change` must be"),
        (Slider(), {"max_action_change": [1, 2]}, "has 2 values"),
        (Slider(), {"max_action_change": 1, "history": 0}, "Remove `history=0`"),
        (AnySpaces(action_space=spaces.Discrete(2)), {"max_action_change": 1}, "Box action space"),
    ],
)
def test_bad_limits_are_refused(env, options, message):
    with pytest.raises(ValueError, match=message):
        tiny(env, **options)


def test_load_can_set_the_limit_only_where_there_is_a_history(tmp_path):
    for history in (0, 1):
        tiny(Slider(), history=history).save(tmp_path / str(history))
    with pytest.raises(ValueError, match="saved with no history"):
        PCMLP.load(tmp_path / "0", max_action_change=np.array([0.1]))
    assert PCMLP.load(tmp_path / "1", max_action_change=0.1).policy.front.codec.max_change == pytest.approx(0.1, 1e-4)


@pytest.mark.parametrize(
    "name", ["lookahead", "max_action_change", "max_deviation", "action_change_cost", "action_mask_fn"]
)
def test_a_setting_that_would_not_take_effect_cannot_be_assigned(name):
    with pytest.raises(AttributeError, match="constructor, or to `load`"):
        setattr(tiny(Slider()), name, 1)


def pushes_hard(obs, action, next_obs):
    return action[:, 0] > -0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lookahead": 2},
        {"action_noise": NormalActionNoise(np.zeros(1), np.ones(1))},
        {"fallback_policy": lambda o: 0 * o - 0.55},
    ],
    ids=["plain", "lookahead", "noise", "fallback"],
)
def test_no_action_that_leaves_the_agent_is_forbidden_by_itself(options, tmp_path):
    agent = tiny(Slider(), constraint_fn=pushes_hard, learning_starts=30, **options).learn(70)
    assert agent.replay_buffer.actions[:70].max() <= -0.5
    agent.policy.save(tmp_path / "policy")
    obs, starts = np.linspace(-1, 1, 20)[:, None], np.ones(20, dtype=bool)
    for model, deterministic in itertools.product([agent, MlpPolicy.load(tmp_path / "policy")], [True, False]):
        assert model.predict(obs, None, starts, deterministic)[0].max() <= -0.5
    assert agent.policy.predict(obs, None, starts, deterministic=True)[0].max() <= -0.5
    if "lookahead" not in options:
        # A network that has imitated the fallback may keep to the constraint unaided.
        agent.policy.action_net.bias.data += 1
        with pytest.raises(ValueError, match="keep to `constraint_fn`"):
            export_policy(agent)


def test_a_limit_on_change_refuses_to_act_without_the_last_action():
    agent, obs = tiny(Slider(), max_action_change=0.01), np.zeros(1)
    with pytest.raises(ValueError, match="`state`"):
        agent.predict(obs, None, np.array([False]))
    for call in (agent.predict, agent.explore):
        call(obs)
        with pytest.raises(ValueError, match="`state`"):
            call(obs)
