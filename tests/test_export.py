import gzip
import io
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_pcmlp import PCMLP
from sb3_pcmlp.export import export_onnx, export_policy
from tests.agent.test_spaces import ACTIONS, OBSERVATIONS, ODD_KEYS
from tests.core.test_codec import sample
from tests.envs import VARIANTS, AnySpaces, Slider, tiny

ENVS = {
    "odd-units": lambda: Slider(-7000, 0, offset=1e9),
    "vec-normalize": lambda: VecNormalize(DummyVecEnv([lambda: Slider(2, 10, offset=5)])),
    "discrete": lambda: AnySpaces(OBSERVATIONS["discrete"], ACTIONS["discrete"]),
    "dict": lambda: AnySpaces(OBSERVATIONS["dict"], ACTIONS["multi-discrete"]),
    "odd-keys": lambda: AnySpaces(ODD_KEYS),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ENVS)
@pytest.mark.slow
def test_the_module_and_the_onnx_file_equal_predict_on_any_batch(name, tmp_path):
    agent = tiny(ENVS[name]()).learn(60)
    # So that discrete actions differ between observations.
    agent.policy.action_net.weight.data.normal_(std=0.1, generator=th.Generator().manual_seed(0))
    obs = sample(agent.observation_space, 16)
    obs = obs + 1e9 if name == "odd-units" else obs
    expected = agent.predict(obs, deterministic=True)[0]
    assert len(np.unique(expected, axis=0)) > 1
    is_dict = isinstance(obs, dict)
    tensors = {key: th.as_tensor(array) for key, array in obs.items()} if is_dict else th.as_tensor(obs)

    module = export_policy(agent, raw_observations=False)
    program = th.export.export(module, (tensors,))
    export_onnx(agent, tmp_path / "policy.onnx", raw_observations=False)
    assert [file.name for file in tmp_path.iterdir()] == ["policy.onnx"]
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    feed = {f"obs.{key}" if key in ("", "action") else key: obs[key] for key in obs} if is_dict else {"obs": obs}
    rows = [session.run(["action"], {key: array[part] for key, array in feed.items()})[0] for part in np.s_[:1, 1:]]
    for actions in (module(tensors).numpy(), program.module()(tensors).numpy(), np.concatenate(rows)):
        assert actions.dtype == expected.dtype
        np.testing.assert_allclose(actions, expected, rtol=1e-4, atol=1e-2 if name == "odd-units" else 1e-7)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("action_space", [ACTIONS["float64"], ACTIONS["discrete"]])
def test_the_exported_explorer_draws_as_collection_does(action_space, tmp_path):
    agent, obs = tiny(AnySpaces(action_space=action_space)).learn(20), np.zeros((4000, 2), dtype=np.float32)
    agent._planner.learning.actor_flag_weights.data.normal_(std=30)
    export_onnx(agent, tmp_path / "explorer.onnx", explore=True)
    (actions,) = onnxruntime.InferenceSession(tmp_path / "explorer.onnx").run(["action"], {"obs": obs})
    expected, task = (act(obs)[0] for act in (agent.explore, agent.predict))
    for statistic in (np.mean, np.std):
        np.testing.assert_allclose(statistic(actions, axis=0), statistic(expected, axis=0), atol=0.2)
    assert np.abs(actions.mean(axis=0) - task.mean(axis=0)).max() > 0.2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["vec-normalize", "dict"])
def test_the_onnx_file_carries_the_history(name, tmp_path):
    agent = tiny(ENVS[name](), history=2).learn(60)
    export_onnx(agent, tmp_path / "policy.onnx", raw_observations=False)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    own, state = None, np.zeros((16, session.get_inputs()[-1].shape[1]))
    for time in range(5):
        obs, starts = sample(agent.observation_space, 16), (np.arange(16) < 8) & (time == 3)
        obs = {key: np.roll(obs[key], time, 0) for key in obs} if name == "dict" else np.roll(obs, time, 0)
        state[starts] = 0
        actions, state = session.run(
            ["action", "next_state"], (obs if name == "dict" else {"obs": obs}) | {"state": state}
        )
        expected, own = agent.predict(obs, own, starts, deterministic=True)
        np.testing.assert_allclose(actions, expected, rtol=1e-4)
        np.testing.assert_allclose(state[:, :-1], np.hstack(own), atol=1e-4)


def float64_names(path):
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    values = [*graph.input, *graph.value_info, *graph.output]
    return {value.name for value in values if value.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE} | {
        tensor.name for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.DOUBLE
    }


def assert_acts_as(agent, path, observations, shown=lambda obs: obs, atol=1e-5):
    """The file, over these consecutive batches, against ``predict`` on what it would be shown."""
    session, own = onnxruntime.InferenceSession(path), None
    dtypes = {given.name: np.float32 if given.type == "tensor(float)" else np.float64 for given in session.get_inputs()}
    states = [np.zeros((len(observations[0]), given.shape[1])) for given in session.get_inputs()[1:]]
    for obs in observations:
        feed = {name: array.astype(dtypes[name]) for name, array in zip(dtypes, [obs, *states], strict=True)}
        actions, *states = session.run(None, feed)
        expected, own = agent.predict(shown(obs), own, deterministic=True)
        assert np.ptp(expected) > 10 * atol
        np.testing.assert_allclose(actions, expected, rtol=0, atol=atol)


@pytest.mark.slow
@pytest.mark.parametrize("history", [0, 2])
def test_raw_observations_puts_vec_normalize_inside_with_its_clipping(history, tmp_path):
    env = VecNormalize(DummyVecEnv([lambda: Slider(scale=30, offset=500)]), clip_obs=1.5)
    with warnings.catch_warnings(action="ignore"):
        tiny(env, history=history).learn(60).save(tmp_path / "agent")
    agent, raw = PCMLP.load(tmp_path / "agent", device="cpu"), np.random.default_rng(0).uniform(400, 600, (3, 32, 1))
    assert 0 < (np.abs(env.normalize_obs(raw)) == 1.5).mean() < 0.9
    export_onnx(agent, tmp_path / "raw.onnx", raw_observations=True)
    assert_acts_as(agent, tmp_path / "raw.onnx", raw, env.normalize_obs)


@pytest.mark.slow
def test_by_default_an_export_takes_the_envs_own_readings():
    env = ENVS["vec-normalize"]()
    agent, raw = tiny(env).learn(40), np.linspace(4.5, 5.5, 8)[:, None]
    shown = env.normalize_obs(raw)
    for module, obs in ((export_policy(agent, raw_observations=False), shown), (export_policy(agent), raw)):
        np.testing.assert_allclose(module(th.as_tensor(obs)), agent.predict(shown, deterministic=True)[0], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("opset", [None, 13])
def test_a_float32_env_needs_no_float64_even_far_from_zero(opset, tmp_path):
    space = spaces.Box(1e5, 1e5 + 1, (2,))
    agent, path = tiny(AnySpaces(space)).learn(40), tmp_path / "policy.onnx"
    export_onnx(agent, path, opset=opset)
    assert not float64_names(path)
    assert_acts_as(agent, path, [sample(space, 16)], atol=1e-6)
    if opset:
        assert (onnx.load(path).opset_import[0].version, onnx.load(path).ir_version) == (13, 7)


@pytest.mark.slow
def test_only_float32_changes_the_dtypes_of_a_files_inputs_and_outputs(tmp_path):
    space = spaces.Box(-3, 5, (2,), np.float64)
    agent, path = tiny(AnySpaces(space, spaces.Box(-0.1, 0.1, (1,), np.float64)), history=2).learn(40), tmp_path / "a"
    observations = sample(space, 48).reshape(3, 16, 2)
    export_onnx(agent, path)
    assert {"obs", "state", "action", "next_state"} <= float64_names(path)
    assert_acts_as(agent, path, observations, atol=1e-7)
    export_onnx(agent, path, float32=True, opset=17)
    assert not float64_names(path)
    assert_acts_as(agent, path, observations, atol=1e-7)

    with pytest.raises(ValueError, match="cannot be written in opset 9"):
        export_onnx(agent, path, opset=9)
    assert onnx.load(path).opset_import[0].version == 17

    agent.policy.action_net.bias.data += 5
    action, _ = export_policy(agent, float32=True)(th.zeros(1, 2), th.zeros(1, export_policy(agent).state_size))
    assert 0.1 - 1e-7 < action.item() <= 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "options", "cause"),
    [
        (lambda: Slider(offset=1e9), {}, r"obs\[0\]"),
        (lambda: Slider(scale=1e-60), {}, r"obs\[0\]"),
        (lambda: VecNormalize(DummyVecEnv([lambda: Slider(offset=1e9)])), {}, r"obs\[0\]"),
        (lambda: Slider(offset=5e3), {"history": 1}, "a difference between two readings"),
        (lambda: AnySpaces(action_space=spaces.Box(1e9, 1e9 + 1, (1,), np.float64)), {}, r"bounds of dimensions \[0\]"),
    ],
)
def test_float32_is_refused_where_it_would_change_the_actions(env, options, cause, tmp_path):
    with pytest.raises(ValueError, match=f"would change the actions.*{cause}"):
        export_onnx(tiny(env(), **options).learn(40), tmp_path / "policy.onnx", raw_observations=True, float32=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_recipe_of_the_first_release_works_with_a_history_and_warns(tmp_path):
    model = tiny(gym.make("Pendulum-v1"), history=2).learn(40)
    with pytest.warns(UserWarning, match="Without `state`"):
        program = th.export.export(export_policy(model), (th.zeros(1, 3),))
    th.onnx.export(program, f=tmp_path / "policy.onnx", verbose=False)
    obs = np.float32([[0.6, 0.8, -1]])
    (action,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"obs": obs})
    np.testing.assert_allclose(action, model.predict(obs, deterministic=True)[0], rtol=1e-4)


def test_a_shooting_planner_is_refused():
    with pytest.raises(ValueError, match="planner='trpo'"):
        export_policy(tiny(Slider(), **VARIANTS["mppi"]))


@pytest.mark.parametrize("name", ["plain", "history"])
def test_a_module_that_0_2_0_saved_acts_as_it_did_and_can_be_saved_again(name, tmp_path):
    folder = Path(__file__).parent / "fixtures" / "46d74af"
    saved, content = np.load(folder / f"{name}.npz"), gzip.decompress((folder / f"{name}-module.gz").read_bytes())
    released = th.load(io.BytesIO(content), weights_only=False)
    th.save(released, tmp_path / "again.pt")
    for module in (released, th.load(tmp_path / "again.pt", weights_only=False)):
        state = th.zeros(4, module.state_size) if name == "history" else None
        for obs, expected in zip(th.as_tensor(saved["obs"]), saved["action"], strict=True):
            action, state = (module(obs), None) if state is None else module(obs, state)
            np.testing.assert_allclose(action, expected, atol=1e-5)
