"""Images, in an env that draws a spot on a line."""

import copy
import io
import sys
import warnings
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_pcmlp import PCMLP, inspection
from sb3_pcmlp.core.codec import UNREAD, Codec
from sb3_pcmlp.export import export_onnx
from sb3_pcmlp.extensions.images.encoder import FrameEncoder
from sb3_pcmlp.extensions.images.fitting import Cosines
from tests.envs import (
    TINY,
    TINY_MBPO,
    TINY_SLOPE,
    AnySpaces,
    Slider,
    distance_to_half,
    logged,
    same_weights,
    tiny,
    weights,
)
from tests.extensions.test_masks import Shop

IMAGE = spaces.Box(0, 255, (12, 16, 1), np.uint8)
POSITIONS = np.linspace(-0.9, 0.9, 7)


def drawn(x, y=0.0):
    """A batch of frames with a spot at these places."""
    x, y = (np.reshape(value, (-1, 1, 1, 1)) for value in (x, y))
    squares = (np.linspace(-2, 2, 16)[:, None] - x) ** 2 + (np.linspace(-2, 2, 12)[:, None, None] - y) ** 2
    return (255 * np.exp(-squares / 0.2)).astype(np.uint8)


def spot():
    return gym.wrappers.TransformObservation(Slider(), lambda obs: drawn(obs)[0], IMAGE)


def spot_and_reading():
    space = spaces.Dict(camera=IMAGE, reading=Slider().observation_space)
    return gym.wrappers.TransformObservation(Slider(), lambda obs: {"camera": drawn(obs)[0], "reading": obs}, space)


def actions(model):
    return model.predict(drawn(POSITIONS), deterministic=True)[0]


@pytest.fixture(scope="module")
def agent():
    return tiny(spot(), "CnnPolicy", history=0).learn(60)


def test_the_code_follows_what_lasts_and_is_replaced_only_if_it_misses_some_of_that():
    th.manual_seed(0)
    rng, encoder = np.random.default_rng(0), FrameEncoder(IMAGE)
    x, y = rng.uniform(-1, 1, (2, 600))

    def fit(y, next_y, is_first=False):
        return encoder.fit(drawn(x, y), drawn(x + 0.1, next_y), np.zeros(600), is_first=is_first)

    def explained(values):
        codes = encoder.encode(drawn(x, y).reshape(600, -1))
        return 1 - np.var(values - codes @ np.linalg.lstsq(codes, values)[0]) / np.var(values)

    # A jitter that nothing predicts is left out.
    assert fit(y, rng.permutation(y), is_first=True) and explained(x) > 0.9 and explained(y) < 0.1
    assert fit(y, y) and min(explained(x), explained(y)) > 0.9 and encoder.weight.any(dim=1).sum() == 2
    assert not fit(y, y)


def test_a_frame_has_exactly_one_code_so_episodes_stay_joined(agent):
    codes = agent._codec.obs.encode(drawn(POSITIONS))
    np.testing.assert_array_equal(codes, [agent._codec.obs.encode(frame[None])[0] for frame in drawn(POSITIONS)])
    steps = agent._experience.steps()
    assert steps.continues.sum() == 57 and agent.replay_buffer.observations.dtype == np.uint8
    np.testing.assert_array_equal(agent.cover.reservoir.view()[0].obs, steps.obs)


def test_channels_may_come_first_or_last_and_scaled_images_are_refused(agent):
    transposed = drawn(POSITIONS).transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(agent.predict(transposed, deterministic=True)[0], actions(agent))
    assert agent.predict(drawn(0)[0])[0].shape == (1,)
    with pytest.raises(ValueError, match="as the env does"):
        agent.predict(drawn(0) / 255)


def test_the_encoder_goes_with_the_agent_its_parameters_and_its_policy(agent, tmp_path):
    agent.save(tmp_path / "agent")
    agent.policy.save(tmp_path / "policy")
    other = tiny(spot(), "CnnPolicy", history=0)
    other.set_parameters(copy.deepcopy(agent.get_parameters()))
    for model in (PCMLP.load(tmp_path / "agent"), other, type(agent.policy).load(tmp_path / "policy")):
        np.testing.assert_allclose(actions(model), actions(agent), atol=1e-6)
    assert np.ptp(actions(agent)) > 1e-3


def test_a_code_that_came_with_parameters_is_kept_and_so_are_the_networks(agent):
    other = tiny(spot(), "CnnPolicy", history=0, planner_kwargs=TINY_SLOPE | {"n_updates": 0})
    other.set_parameters(copy.deepcopy(agent.get_parameters()))
    policy, codes = other.policy, other.world_model.codec.obs.encode(drawn(POSITIONS))
    assert other.learn(40).policy is policy
    np.testing.assert_array_equal(other.world_model.codec.obs.encode(drawn(POSITIONS)), codes)


def test_the_history_that_single_frames_start_with_is_no_finding():
    with warnings.catch_warnings(record=True, action="always") as caught:
        report = tiny(spot(), "CnnPolicy", history="auto").learn(20).diagnose()
    assert not [warning for warning in caught if "history" in str(warning.message)]
    assert "how fast things in a frame move" in str(report)


def test_normalised_images_are_refused():
    with pytest.raises(ValueError, match="norm_obs_keys"):
        tiny(VecNormalize(make_vec_env(spot_and_reading)))


def test_learning_resumes_across_a_change_of_the_code_with_no_warning_and_no_new_episode():
    with warnings.catch_warnings(action="error", category=UserWarning):
        agent = tiny(spot(), "CnnPolicy", steps_per_iteration=30, history=1).learn(30)
        agent.save(file := io.BytesIO())
        agent.save_replay_buffer(buffer := io.BytesIO())
        loaded = PCMLP.load(io.BytesIO(file.getvalue()), spot())
        loaded.load_replay_buffer(io.BytesIO(buffer.getvalue()))
        assert loaded.learn(10).cover.reservoir.view()[1].sum() == 40
        assert agent.learn(10, reset_num_timesteps=False)._experience.steps().first.sum() == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sb3_pcmlp.LearningWarning")
def test_an_interrupted_update_takes_a_new_code_back(monkeypatch):
    agent = PCMLP.from_spaces(IMAGE, Slider().action_space, **TINY)
    agent.add_transitions(*logged(spot(), 40))
    before = weights(agent)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(PCMLP, "_plan_policy", lambda *_: 1 / 0)
        agent.update()
    assert same_weights(weights(agent), before)
    assert "is encoded as" in str(agent.update().diagnose()) and agent.explore(drawn(0)[0])[0].shape == (1,)


@pytest.mark.filterwarnings("ignore::sb3_pcmlp.LearningWarning")
def test_a_log_in_the_envs_layout_gives_a_code_though_it_overflows_the_buffer_and_the_env_can_follow():
    agent = PCMLP.from_spaces(IMAGE, Slider().action_space, **TINY | {"buffer_size": 30, "history": 0})
    frames, ends = drawn(np.linspace(-1, 1, 41)), np.zeros(40, dtype=bool)
    episode = SimpleNamespace(observations=frames, actions=np.ones((40, 1)), rewards=np.ones(40), terminations=ends)
    agent.add_dataset(
        SimpleNamespace(observation_space=IMAGE, action_space=agent.action_space, iterate_episodes=lambda: [episode])
    )
    np.testing.assert_array_equal(agent.replay_buffer.observations[9, 0], frames[39].transpose(2, 0, 1))
    assert agent.update()._extensions.by_name["images"].n_changes == 1
    agent.set_env(spot())
    assert agent.learn(5).num_timesteps == 5


@pytest.mark.filterwarnings("ignore::sb3_pcmlp.LearningWarning")
def test_extensions_find_the_vectors_behind_an_image_in_their_final_columns():
    space = spaces.Dict(camera=IMAGE, limit=spaces.Discrete(4))
    env = gym.wrappers.TransformObservation(Shop(), lambda obs: {"camera": drawn(obs / 2)[0], "limit": obs}, space)
    agent = tiny(env, history=0, gradient_steps=50).learn(60)
    unread = Codec(agent.observation_space, agent.action_space, UNREAD).obs
    assert unread.fields["limit"].columns == agent._codec.obs.fields["limit"].columns == slice(8, 12)
    obs = {"camera": drawn(np.zeros(30)), "limit": np.zeros(30, dtype=int)}
    for model in (agent, tiny(env, history=0, action_mask_fn=lambda obs: np.arange(4) <= obs["limit"][:, None])):
        assert not model.predict(obs)[0].any()


@pytest.mark.parametrize(("channels", "n_features"), [(3, 768), (4, 1024), (12, 972)])
def test_many_channels_make_the_eigenproblem_no_larger(channels, n_features):
    assert Cosines(channels, 64, 64)(th.zeros(1, channels, 64, 64)).shape == (1, n_features)


def test_the_model_speaks_in_codes(agent):
    codes, rewards, _ = agent.imagine(drawn(POSITIONS), np.ones((7, 1)))
    assert codes.shape == agent.imagine(codes, np.ones((7, 1)))[0].shape == (7, 8) and rewards.shape == (7,)
    env = agent.make_model_env(3)
    assert env.observation_space.contains(env.step(agent.predict(env.reset())[0])[0][0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sb3_pcmlp.LearningWarning")
def test_functions_read_the_vectors_beside_stacked_images():
    def reward(obs, action, next_obs):
        assert next_obs["camera"].shape == (len(action), 8)
        return distance_to_half(None, action, next_obs["reading"])

    agent = tiny(VecFrameStack(make_vec_env(spot_and_reading, 2), 2), reward_fn=reward).learn(40)
    assert agent.replay_buffer.observations["camera"].shape[2:] == (2, 12, 16)
    assert "The image camera is encoded as" in str(agent.diagnose())


def test_what_cannot_work_is_refused_with_the_remedy():
    with pytest.raises(ValueError, match="beside the image in a Dict"):
        tiny(spot(), "CnnPolicy", reward_fn=distance_to_half)
    for options in ({"features_extractor_class": th.nn.Flatten}, {"features_extractor_kwargs": {"features_dim": 8}}):
        with pytest.raises(ValueError, match="ObservationWrapper"):
            tiny(spot(), "CnnPolicy", policy_kwargs=options)
    for space in (spaces.Box(0, 255, (12, 16), np.uint8), spaces.Box(-1, 1, (3, 64, 64))):
        with pytest.raises(ValueError, match="from 0 to 255, or of floats"):
            tiny(AnySpaces(space), "CnnPolicy")
    with pytest.raises(ValueError, match="need PCMLP"):
        tiny(spot(), **TINY_MBPO)


def test_the_defaults_follow_the_images():
    env = AnySpaces(spaces.Box(0, 255, (64, 64, 3), np.uint8))
    single, stacked = PCMLP("CnnPolicy", env), tiny(VecFrameStack(make_vec_env(spot), 4), "CnnPolicy")
    assert 50_000 <= single.buffer_size < 60_000 and (single.settings.history, stacked.settings.history) == (1, 0)


@pytest.mark.slow
def test_onnx_takes_the_frames(agent, tmp_path):
    export_onnx(agent, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (exported,) = session.run(None, {"obs": drawn(POSITIONS).transpose(0, 3, 1, 2)})
    np.testing.assert_allclose(exported, actions(agent), atol=1e-4)


@pytest.mark.slow
def test_inspect_draws_the_frames(agent, tmp_path, monkeypatch):
    agent.save(tmp_path / "agent")
    agent.save_replay_buffer(tmp_path / "replay_buffer")
    monkeypatch.setattr(sys, "argv", ["inspect", str(tmp_path)])
    inspection.inspect()
    assert (tmp_path / "diagnostics-frames.png").stat().st_size > 1000


@pytest.mark.slow
@pytest.mark.parametrize("is_shown", [True, False], ids=["spot", "control"])
def test_it_learns_to_move_the_spot_to_where_it_pays(is_shown):
    env = spot() if is_shown else gym.wrappers.TransformObservation(Slider(), lambda _: drawn(0)[0], IMAGE)
    options = {"steps_per_iteration": 200, "gradient_steps": 400, "planner_kwargs": {"n_updates": 20, "n_envs": 64}}
    agent = PCMLP("CnnPolicy", env, bonus_coef=0, history=0, seed=0, device="cpu", **options).learn(200)
    moves = agent.predict(drawn([-0.5, 0.0, 0.9]), deterministic=True)[0].ravel()
    assert (np.sign(moves).tolist() == [1, 1, -1]) == is_shown


@pytest.mark.slow
@pytest.mark.parametrize("form", ["floats", "grey", "VecNormalize"])
def test_other_forms_of_an_image_learn_just_as_the_plain_one_does(form):
    def frames(shown=lambda frame: frame, space=None):
        def drawn_large(obs):
            return shown(
                np.tile(255 * np.exp(-4 * (np.linspace(-2, 2, 24) - obs[0]) ** 2), (24, 1)).astype(np.uint8)[..., None]
            )

        return gym.wrappers.TransformObservation(
            Slider(), drawn_large, space or spaces.Box(0, 255, (24, 24, 1), np.uint8)
        )

    other = {
        "floats": lambda: frames(lambda frame: frame / np.float32(255), spaces.Box(0, 1, (24, 24, 1))),
        "grey": lambda: frames(lambda frame: frame[..., 0], spaces.Box(0, 255, (24, 24), np.uint8)),
        "VecNormalize": lambda: VecNormalize(make_vec_env(frames), norm_obs=False),
    }[form]()
    plain, agent = (tiny(env, "CnnPolicy").learn(60) for env in (frames(), other))
    np.testing.assert_allclose(agent.replay_buffer.actions[:60], plain.replay_buffer.actions[:60], atol=1e-4)
    assert "is encoded as" in str(agent.diagnose()) and "up to 20 steps" in str(agent.diagnose())
