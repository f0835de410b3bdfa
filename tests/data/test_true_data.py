"""Only true transitions reach the model. On the counter env, every one has ``next = current + 1``."""

import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from tests.envs import Counter, Reach, Slider, modelling, stored, tiny


def assert_counts_up(agent):
    steps = stored(agent)
    for data in [steps, agent.cover.reservoir.read()[0]] if hasattr(agent, "cover") else [steps]:
        np.testing.assert_allclose(data.next_obs[:, 0], data.obs[:, 0] + 1, atol=1e-4)
    linked = np.flatnonzero(steps.continues)
    np.testing.assert_allclose(steps.obs[linked + 1], steps.obs[linked] + 1, atol=1e-4)
    return steps


class StopAt(BaseCallback):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def _on_step(self):
        return self.num_timesteps != self.step


@pytest.mark.slow
def test_several_envs_with_episodes_of_different_lengths(any_variant):
    env = DummyVecEnv([lambda n=n: Counter(n) for n in (3, 5, 7)])
    steps = assert_counts_up(tiny(env, **any_variant | {"buffer_size": 33}).learn(60))
    assert set(steps.next_obs[steps.terminated, 0]) == {3, 5, 7}
    assert not steps.continues[steps.terminated].any()


def test_an_env_that_reuses_its_array_is_copied(either):
    assert assert_counts_up(tiny(Counter(reuse_array=True), **either).learn(20)).terminated.sum() == 4


def test_a_ready_made_vec_env_that_reuses_its_array_is_copied(either):
    agent = tiny(DummyVecEnv([lambda: Counter(reuse_array=True)]), **either).learn(20)
    assert assert_counts_up(agent).terminated.sum() == 4


def test_in_another_process_a_reused_array_loses_just_the_last_observations(either):
    env = SubprocVecEnv([lambda: Counter(reuse_array=True)], start_method="fork")
    steps = stored(tiny(env, **either).learn(20))
    env.close()
    assert (steps.has_outcome == ~steps.terminated).all() and steps.reward.sum() == 4
    assert (steps.with_outcomes().next_obs == steps.with_outcomes().obs + 1).all()


def test_a_reused_array_in_a_loop_of_the_users_is_refused():
    env = Counter(reuse_array=True)
    agent, obs = tiny(Counter()), env.reset()[0]
    action = agent.explore(obs)[0]
    with pytest.raises(ValueError, match="reuses its array"):
        agent.add_transitions(obs, action, 0.0, env.step(action)[0], False, False)


@pytest.mark.parametrize("wrapper", [gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward])
def test_running_statistics_are_refused_until_they_are_frozen(wrapper, either):
    env = wrapper(Counter())
    for given in (env, DummyVecEnv([lambda: env])):
        with pytest.raises(ValueError, match=wrapper.__name__):
            tiny(given, **either)
    env.update_running_mean = False
    assert_counts_up(tiny(env, **either).learn(10))


def test_the_step_at_which_a_callback_stops_is_kept(any_variant):
    agent = tiny(Counter(), **any_variant).learn(100, StopAt(5))
    steps = assert_counts_up(agent.learn(15, reset_num_timesteps=False))
    assert (steps.size, steps.reward.sum(), agent.num_timesteps) == (20, 4, 20)
    assert not hasattr(agent, "cover") or agent.cover.reservoir.read()[1].sum() == 20


def test_a_second_learn_breaks_windows_and_does_not_warm_up_again(either, monkeypatch):
    agent = tiny(Counter(), **either | {"learning_starts": 10}).learn(23)
    monkeypatch.setattr(agent.world_model.codec.action, "random", lambda n: pytest.fail("a second warm-up"))
    with warnings.catch_warnings(action="error"):
        steps = assert_counts_up(agent.learn(20))
    assert steps.continues[21] and not steps.continues[22]


@pytest.mark.parametrize("shared", ["vec_env", "gym_env", "subprocess"])
def test_evaluation_on_the_training_env_resynchronises(shared, either):
    env = SubprocVecEnv([Counter], start_method="fork") if shared == "subprocess" else Counter()
    agent = tiny(env, **either)
    callback = EvalCallback(agent.get_env() if shared == "vec_env" else env, eval_freq=3, n_eval_episodes=1, verbose=0)
    with pytest.warns(UserWarning, match="reset from outside"):
        agent.learn(20, callback)
    assert assert_counts_up(agent).size == 20
    env.close()


@pytest.mark.slow
@pytest.mark.parametrize("use", ["vec_env", "gym_env", "steps", "subprocess", "another_agent"])
def test_use_of_the_training_env_between_two_calls_resynchronises(use, either):
    env = SubprocVecEnv([Counter], start_method="fork") if use == "subprocess" else Counter()
    agent = tiny(env, **either).learn(23)
    if use == "steps":
        env.step(np.zeros(1))
    elif use == "another_agent":
        tiny(agent.get_env(), **either).learn(2)
    else:
        evaluate_policy(agent, env if use == "gym_env" else agent.get_env(), n_eval_episodes=1, warn=False)
    with pytest.warns(UserWarning, match="reset from outside"):
        assert_counts_up(agent.learn(20, reset_num_timesteps=False))
    env.close()


def test_the_env_is_left_as_it_was_and_a_new_option_on_it_does_not_end_the_episode(either, tmp_path):
    def copy_env(*_):
        copies.append(pickle.dumps(env))
        return True

    env, copies = Counter(), []
    agent = tiny(env, **either).learn(23, copy_env)
    assert "reset" not in vars(env) and b"sb3_pcmlp" not in copies[0]
    env.length = 6
    agent.save(tmp_path / "agent")
    resumed = type(agent).load(tmp_path / "agent", agent.get_env(), force_reset=False)
    resumed.replay_buffer = agent.replay_buffer
    with warnings.catch_warnings(action="error"):
        assert assert_counts_up(resumed.learn(5, reset_num_timesteps=False)).continues[22]


def test_the_last_observation_of_another_env_is_not_trusted(either):
    agent, env = tiny(Counter(), **either).learn(23), DummyVecEnv([Counter])
    env.reset()
    agent.set_env(env, force_reset=False)
    assert_counts_up(agent.learn(20, reset_num_timesteps=False))


def test_vec_normalize_does_not_clip_a_terminal_observation(either):
    spiked = gym.wrappers.TransformObservation(Counter(), lambda obs: np.where(obs == 5, 1000, obs), None)
    env = VecNormalize(DummyVecEnv([lambda: spiked]))
    steps = stored(tiny(env, **either).learn(40))
    np.testing.assert_allclose(steps.next_obs[steps.terminated], 1000, rtol=1e-5)
    np.testing.assert_array_equal(steps.reward, steps.terminated)
    assert env.clip_obs == 10


def test_a_wrapper_that_hides_vec_normalize_is_refused(either):
    with pytest.raises(ValueError, match="outermost"):
        tiny(VecFrameStack(VecNormalize(DummyVecEnv([Counter])), 2), **either)


@pytest.mark.slow
def test_a_time_limit_is_not_learned_as_termination():
    obs, action = np.arange(5.0)[:, None], np.zeros((5, 1))
    limited = modelling(gym.wrappers.TimeLimit(Counter(length=99), 5)).learn(300)
    assert not limited.imagine(obs, action)[2].any()
    assert modelling(Counter()).learn(300).imagine(obs, action)[2].tolist() == [False] * 4 + [True]


@pytest.mark.slow
def test_reward_1_for_ever_has_the_value_50_at_gamma_098():
    from sb3_pcmlp.planners.trpo.fast import state_values

    # The tiny cost gives the planner something to learn: with no signal at all it rightly stands still.
    def reward_fn(obs, action, next_obs):
        return 1 - 1e-3 * action[:, 0] ** 2

    options = {"n_updates": 100, "n_envs": 16, "n_steps": 16, "cg_max_steps": 1, "horizon": 8}
    agent = modelling(Slider(), gamma=0.98, bonus_coef=0, reward_fn=reward_fn, planner_kwargs=options).learn(300)
    values = state_values(agent.policy, agent.world_model.codec, agent.cover.scaler(np.zeros((1, 1))))
    assert values.item() == pytest.approx(50, abs=1)


@pytest.mark.parametrize(("low", "high"), [(2, 10), (-7000, 0)])
@pytest.mark.slow
def test_model_and_reward_fn_see_the_executed_action_in_the_envs_units(low, high):
    seen = []

    def reward_fn(obs, action, next_obs):
        seen.append(action)
        return action[:, 0]

    agent = modelling(Slider(low, high), reward_fn=reward_fn).learn(300)
    seen_actions = np.concatenate(seen)
    assert (seen_actions.min(), seen_actions.max()) == (low, high)
    actions = np.array([[low], [high], [high + 1e4]])
    next_obs, reward, _ = agent.imagine(np.zeros((3, 1)), actions)
    np.testing.assert_allclose(next_obs[:, 0], [-0.1, 0.1, 0.1], atol=0.01)
    np.testing.assert_allclose(reward, [low, high, high])
    uncertainty = agent.uncertainty(np.zeros((3, 1)), actions)
    assert uncertainty[1] == pytest.approx(uncertainty[2]) != uncertainty[0]


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"replay_buffer_class": HerReplayBuffer}, "HerReplayBuffer"),
        ({"replay_buffer_class": NStepReplayBuffer}, "NStepReplayBuffer"),
        ({"optimize_memory_usage": True}, "optimize_memory_usage"),
        ({"replay_buffer_kwargs": {"handle_timeout_termination": False}}, "handle_timeout_termination"),
    ],
)
def test_buffers_that_do_not_hold_true_steps_are_refused_by_name(options, name, either):
    with pytest.raises(ValueError, match=name):
        tiny(Reach(), **either, **options)
