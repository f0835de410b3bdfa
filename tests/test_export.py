import numpy as np
import onnxruntime
import pytest
import torch as th
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_pcmlp.export import export_onnx, export_policy
from tests.agent.test_spaces import ACTIONS, OBSERVATIONS
from tests.core.test_codec import sample
from tests.envs import VARIANTS, AnySpaces, Slider, tiny

ENVS = {
    "odd-units": lambda: Slider(-7000, 0, offset=1e9),
    "vec-normalize": lambda: VecNormalize(DummyVecEnv([lambda: Slider(2, 10, offset=5)])),
    "discrete": lambda: AnySpaces(OBSERVATIONS["discrete"], ACTIONS["discrete"]),
    "dict": lambda: AnySpaces(OBSERVATIONS["dict"], ACTIONS["multi-discrete"]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ENVS)
@pytest.mark.slow
def test_the_module_and_the_onnx_file_equal_predict_on_any_batch(name, tmp_path):
    agent = tiny(ENVS[name]()).learn(60)
    obs = sample(agent.observation_space, 16)
    obs = obs + 1e9 if name == "odd-units" else obs
    expected = agent.predict(obs, deterministic=True)[0]
    assert len(np.unique(expected, axis=0)) > 1
    tensors = {key: th.as_tensor(array) for key, array in obs.items()} if name == "dict" else th.as_tensor(obs)

    module = export_policy(agent)
    program = th.export.export(module, (tensors,))
    export_onnx(agent, tmp_path / "policy.onnx")
    assert [file.name for file in tmp_path.iterdir()] == ["policy.onnx"]
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    feed = dict(obs) if name == "dict" else {"obs": obs}
    rows = [session.run(["action"], {key: array[part] for key, array in feed.items()})[0] for part in np.s_[:1, 1:]]
    for actions in (module(tensors).numpy(), program.module()(tensors).numpy(), np.concatenate(rows)):
        assert actions.dtype == expected.dtype
        np.testing.assert_allclose(actions, expected, rtol=1e-4, atol=1e-2 * (name == "odd-units"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("action_space", [ACTIONS["float64"], ACTIONS["discrete"]])
def test_the_exported_explorer_draws_as_collection_does(action_space, tmp_path):
    agent, obs = tiny(AnySpaces(action_space=action_space)).learn(20), np.zeros((4000, 2), dtype=np.float32)
    agent._planner.explorer.action_net.bias.data[0] += 2
    export_onnx(agent, tmp_path / "explorer.onnx", explore=True)
    (actions,) = onnxruntime.InferenceSession(tmp_path / "explorer.onnx").run(["action"], {"obs": obs})
    expected, task = (policy.predict(obs)[0] for policy in (agent._planner.explorer, agent))
    for statistic in (np.mean, np.std):
        np.testing.assert_allclose(statistic(actions, axis=0), statistic(expected, axis=0), atol=0.2)
    assert np.abs(actions.mean(axis=0) - task.mean(axis=0)).max() > 0.2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["vec-normalize", "dict"])
def test_the_onnx_file_carries_the_history(name, tmp_path):
    agent = tiny(ENVS[name](), history=2).learn(60)
    export_onnx(agent, tmp_path / "policy.onnx")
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


def test_a_shooting_planner_is_refused():
    with pytest.raises(ValueError, match="planner='trpo'"):
        export_policy(tiny(Slider(), **VARIANTS["mppi"]))
