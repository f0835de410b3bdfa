"""Action masks. The envs here raise on an illegal action."""

import io
import warnings

import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnvWrapper

from sb3_pcmlp import PCMLP, MlpPolicy
from sb3_pcmlp.export import export_onnx, export_policy
from sb3_pcmlp.imagination.episodes import Episodes
from sb3_pcmlp.tasks.board import TicTacToe
from tests.envs import TINY, VARIANTS, AnySpaces, Slider, ignored, logged, same_weights, stored, tiny, weights

BOARDS = np.random.default_rng(0).integers(3, size=(50, 9))
BOARDS[:, 4] = 0


def empty_squares(obs):
    return obs == 0


class RandomMasks(AnySpaces):
    """Nothing in the observation tells what is legal."""

    def reset(self, **options):
        result = super().reset(**options)
        self._draw()
        return result

    def _draw(self):
        self.legal = [self.np_random.permutation(size) < 2 for size in self.action_space.nvec]

    def action_masks(self):
        return np.concatenate(self.legal)

    def step(self, action):
        assert all(legal[choice] for legal, choice in zip(self.legal, action - self.action_space.start, strict=True))
        self._draw()
        return super().step(action)


class Shop(AnySpaces):
    """Action ``a`` pays ``a``, but only those up to the observation are legal."""

    def __init__(self):
        super().__init__(spaces.Discrete(4), spaces.Discrete(4))

    def reset(self, **options):
        self.limit, info = super().reset(**options)
        return self.limit, info

    def action_masks(self):
        return np.arange(4) <= self.limit

    def step(self, action):
        assert action <= self.limit
        self.limit, _, *ends = super().step(action)
        return self.limit, float(action), *ends


def reloaded(agent):
    agent.save(file := io.BytesIO())
    return PCMLP.load(io.BytesIO(file.getvalue()), device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["trpo-slope", "trpo", "stock-trpo", "history"])
def test_no_illegal_action_reaches_the_env(variant):
    obs_space = spaces.Dict(b=spaces.Box(-1, 1, (2,)), a=spaces.Discrete(2))
    env = make_vec_env(lambda: RandomMasks(obs_space, spaces.MultiDiscrete([4, 5], start=[1, -2])), 2)
    agent = tiny(env, learning_starts=10, **VARIANTS[variant]).learn(60)
    assert len(np.unique(agent.replay_buffer.actions[:30])) == 5


def test_a_shooting_planner_is_screened_with_a_warning():
    with pytest.warns(UserWarning, match="replaced by a legal one"):
        agent = tiny(TicTacToe(), **VARIANTS["mppi"]).learn(30)
    assert not BOARDS[np.arange(50), agent.predict(BOARDS, action_masks=BOARDS == 0)[0]].any()


@pytest.mark.parametrize("deterministic", [True, False])
def test_a_lookahead_keeps_to_the_masks(deterministic):
    agent = tiny(TicTacToe(), lookahead=2).learn(30)
    actions = agent.predict(BOARDS, deterministic=deterministic, action_masks=BOARDS == 0)[0]
    assert not BOARDS[np.arange(50), actions].any()


@pytest.mark.parametrize("form", [list, th.tensor, lambda m: m.astype(object), lambda m: m.astype(np.float16)])
def test_a_mask_may_be_of_any_usual_type(form):
    actions = tiny(TicTacToe()).predict(BOARDS, action_masks=form(BOARDS == 0))[0]
    assert not BOARDS[np.arange(50), actions].any()


class Lottery(AnySpaces):
    """Chance decides which one action is legal, so no classifier can tell. Any other fails the test."""

    def __init__(self):
        super().__init__(action_space=spaces.Discrete(4))

    def legal(self):
        self.mask = np.arange(4) == self.np_random.integers(4)
        return self.mask

    def step(self, action):
        assert self.mask[action]
        return super().step(action)


class MaskedLottery(Lottery):
    action_masks = Lottery.legal


class MaskedAbove(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()

    def action_masks(self):
        return self.venv.env_method("legal")


@pytest.mark.parametrize("make", [MaskedLottery, lambda: MaskedAbove(make_vec_env(Lottery, 2))], ids=["env", "wrapper"])
def test_sb3s_own_evaluation_keeps_to_the_masks_of_an_env_or_a_wrapper(make):
    callback = EvalCallback(make(), eval_freq=10, verbose=0, warn=False)
    tiny(make()).learn(40, callback)
    assert callback.last_mean_reward > 0


@pytest.mark.slow
def test_every_copy_of_an_agent_keeps_to_the_masks_that_it_learned(tmp_path):
    agent, states = tiny(Shop(), gradient_steps=50).learn(60), np.arange(4)
    agent.policy.save(tmp_path / "policy")
    agent.save(tmp_path / "agent")
    copies = [MlpPolicy.load(tmp_path / "policy"), tiny(Shop(), seed=1), tiny(Shop(), seed=2)]
    copies[1].set_parameters(tmp_path / "agent")
    copies[2].set_parameters(agent.get_parameters())

    def choices(model):
        return [set(column) for column in model.predict(np.tile(states, 99))[0].reshape(99, 4).T.tolist()]

    assert all(choices(model) == choices(agent) != choices(tiny(Shop())) for model in copies)
    expected, module = agent.predict(states, deterministic=True)[0], export_policy(agent)
    np.testing.assert_array_equal(module(th.tensor(states)), expected)

    export_onnx(agent, tmp_path / "policy.onnx")
    session, masks = onnxruntime.InferenceSession(tmp_path / "policy.onnx"), np.eye(4, dtype=np.float32)[[3, 2, 1, 0]]
    np.testing.assert_array_equal(session.run(None, {"obs": states})[0], expected)
    assert session.run(None, {"obs": states, "action_masks": masks})[0].tolist() == [3, 2, 1, 0]


def test_sb3_contribs_evaluation_works_and_changes_nothing():
    callback = MaskableEvalCallback(Monitor(TicTacToe()), eval_freq=10, n_eval_episodes=3, verbose=0)
    assert same_weights(weights(tiny(TicTacToe()).learn(40, callback)), weights(tiny(TicTacToe()).learn(40)))
    assert -1 <= callback.last_mean_reward <= 1


def test_a_full_board_is_not_taken_for_a_time_limit():
    env = TicTacToe()
    agent, rng = tiny(env), np.random.default_rng(0)
    agent.add_transitions(*logged(env, 600, lambda obs: [rng.choice(np.flatnonzero(obs == 0))]))
    assert agent._experience.clock.longest == 5 and not agent._experience.clock.is_clock


def test_a_given_mask_overrules_the_learned_one_in_predict_and_explore():
    agent = PCMLP.from_spaces(spaces.Discrete(4), spaces.Discrete(4), **TINY | {"gradient_steps": 50})
    for obs in np.arange(40) % 4:
        action, _ = agent.explore(obs, action_masks=np.arange(4) <= obs)
        assert action <= obs
        agent.add_transitions(obs, action, float(action), (obs + 1) % 4, False, False)
    for model in (agent.update(), reloaded(agent)):
        assert not model.predict(np.zeros(30, dtype=int))[0].any()
        for act in (model.predict, model.explore):
            assert act(np.zeros(4, dtype=int), action_masks=np.eye(4))[0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("source", ["function", "learned", "control"])
def test_imagined_actions_are_legal(source, monkeypatch):
    options = {"action_mask_fn": lambda obs: np.arange(4) <= obs[:, None]} if source == "function" else {}
    env = AnySpaces(spaces.Discrete(4), spaces.Discrete(4)) if source == "control" else Shop()
    agent = tiny(env, gradient_steps=50, steps_per_iteration=40, **options)
    excess, step = [], type(agent.world_model).draw

    def spy(world, state, action):
        excess.append((action.argmax(1) - world.scaler.unscale(state).argmax(1)).max())
        return step(world, state, action)

    monkeypatch.setattr(type(agent.world_model), "draw", spy)
    agent.learn(40)
    assert (max(excess) > 0) == (source == "control")


def test_the_bonus_pays_least_for_an_illegal_action_although_it_was_never_tried():
    agent = tiny(Shop(), gradient_steps=50, steps_per_iteration=40, reward_free=True).learn(40)
    assert agent.uncertainty(np.zeros(4, dtype=int), np.arange(4)).argmin() == 0
    episodes: Episodes = agent.make_model_env(4).episodes
    episodes.state = agent.cover.scaler(np.eye(4)[[0] * 4])
    assert (episodes.step(th.eye(4)).reward == -agent._bonus.offset).tolist() == [False, True, True, True]


def test_the_function_serves_where_no_mask_is_given_and_is_saved():
    agent = reloaded(tiny(TicTacToe(), action_mask_fn=empty_squares))
    assert not BOARDS[np.arange(50), agent.predict(BOARDS)[0]].any()
    with pytest.raises(ValueError, match="needs `action_masks`"):
        export_policy(agent)(th.tensor(BOARDS))


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (np.zeros(9, dtype=bool), "forbids every action"),
        (np.ones(8, dtype=bool), r"shape \(8,\), and \(1, 9\) is expected"),
        (np.arange(9), "only True and False"),
    ],
)
def test_a_bad_mask_is_refused_whatever_its_source(masks, message):
    env = TicTacToe()
    for act in (tiny(env).predict, tiny(env).explore):
        with pytest.raises(ValueError, match=f"`action_masks`.*{message}"):
            act(BOARDS[0], action_masks=masks)
    with pytest.raises(ValueError, match=f"`action_mask_fn`.*{message}"):
        tiny(env, action_mask_fn=lambda obs: masks).predict(BOARDS[0])
    env = Shop()
    env.action_masks = lambda: masks[:4] if len(masks) == 9 else masks
    with pytest.raises(ValueError, match="The env's `action_masks"):
        tiny(env).learn(5)


def test_continuous_actions_take_no_mask():
    with pytest.raises(ValueError, match="does not apply"):
        tiny(Slider()).predict(np.zeros(1), action_masks=[True])
    with pytest.raises(ValueError, match="needs discrete actions"):
        tiny(Slider(), action_mask_fn=empty_squares)


@pytest.mark.slow
@pytest.mark.parametrize("n_updates", [10, 0], ids=["planned", "control"])
def test_it_learns_where_chance_decides_what_is_legal(n_updates):
    env = InvalidActionEnvDiscrete(dim=6, n_invalid_actions=3)
    env.action_space.seed(0)
    options = {"steps_per_iteration": 100, "gradient_steps": 60, "planner_kwargs": {"n_updates": n_updates}}
    agent = PCMLP("MlpPolicy", env, bonus_coef=0, seed=0, device="cpu", **options).learn(200)
    actions, _ = agent.predict(np.arange(6), deterministic=True, action_masks=np.ones((6, 6)))
    assert (actions == np.arange(6)).all() == (n_updates > 0)


def test_data_that_an_env_keeps_under_the_methods_name_is_left_alone():
    env = AnySpaces(spaces.Box(-1, 1, (2,)), spaces.Discrete(3))
    env.action_masks = np.zeros(3)
    assert set(stored(tiny(env).learn(40)).action.argmax(axis=1)) == {0, 1, 2}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda obs: np.zeros(obs.shape, dtype=bool), "forbids every action"),
        (lambda obs: np.arange(9) == obs.argmax(axis=1, keepdims=True), "allows none of the actions"),
        (lambda env: env.action_masks(), "not the env"),
    ],
)
def test_a_mask_function_is_tried_against_the_envs_masks_before_the_first_update(function, message):
    agent = tiny(TicTacToe(), action_mask_fn=function)
    with pytest.raises(ValueError, match=message):
        agent.learn(40)
    assert not agent.world_model.is_fitted


class Gate(AnySpaces):
    """The second column is noise that decides only what is legal."""

    def __init__(self):
        super().__init__(spaces.Box(-1, 1, (2,)), spaces.Discrete(3))

    def reset(self, **options):
        super().reset(**options)
        self.position = 0.0
        return self._observe(), {}

    def _observe(self):
        self.obs = np.array([self.position, self.np_random.uniform(-1, 1)], dtype=np.float32)
        return self.obs

    def step(self, action):
        self.position = np.clip(self.position + (0.1 if action else -0.1), -1, 1)
        return self._observe(), self.position, *super().step(action)[2:]


def open_gates(obs):
    return np.stack([np.ones(len(obs), dtype=bool), obs[:, 1] > 0, obs[:, 1] <= 0], axis=1)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["env", "function", None])
def test_a_column_that_decides_only_what_is_legal_is_not_hidden(source):
    env, function = Gate(), open_gates if source == "function" else None
    if source == "env":
        env.action_masks = lambda: open_gates(env.obs[None])[0]
    agent = tiny(env, steps_per_iteration=300, gradient_steps=100, batch_size=64, action_mask_fn=function).learn(600)
    obs = np.random.default_rng(0).uniform(-1, 1, (200, 2)).astype(np.float32)
    assert ignored(agent) == ([] if source else ["obs[1]"])
    if source:
        states = agent.world_model.scaler(th.as_tensor(obs))
        may_pass = agent._parts.exploring.is_eligible(states, th.eye(3)[[1] * len(obs)])
        assert np.mean(may_pass.numpy() == open_gates(obs)[:, 1]) > 0.9


@pytest.mark.parametrize(
    ("dtype", "function", "is_fragile"),
    [(np.float32, empty_squares, True), (np.float32, lambda obs: obs.round() == 0, False), (int, empty_squares, False)],
)
def test_a_function_that_compares_floats_exactly_gets_a_warning(dtype, function, is_fragile):
    env = TransformObservation(TicTacToe(), lambda obs: obs.astype(dtype), spaces.Box(0, 2, (9,), dtype))
    with warnings.catch_warnings(record=True, action="always") as caught:
        tiny(env, action_mask_fn=function).learn(10)
    assert any("rounding error" in str(warning.message) for warning in caught) == is_fragile
