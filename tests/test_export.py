import numpy as np
import onnxruntime
import pytest
import torch as th
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_pcmlp.export import export_policy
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
def test_the_module_equals_predict_also_through_torch_export_and_onnx(name):
    agent = tiny(ENVS[name]()).learn(60)
    obs = sample(agent.observation_space, 16)
    obs = obs + 1e9 if name == "odd-units" else obs
    expected = agent.predict(obs, deterministic=True)[0]
    assert len(np.unique(expected, axis=0)) > 1
    tensors = {key: th.as_tensor(array) for key, array in obs.items()} if name == "dict" else th.as_tensor(obs)

    module = export_policy(agent)
    program = th.export.export(module, (tensors,))
    session = onnxruntime.InferenceSession(th.onnx.export(program, verbose=False).model_proto.SerializeToString())
    arrays = list(obs.values()) if name == "dict" else [obs]
    feed = {entry.name: array for entry, array in zip(session.get_inputs(), arrays, strict=True)}
    for actions in (module(tensors).numpy(), program.module()(tensors).numpy(), session.run(None, feed)[0]):
        assert actions.dtype == expected.dtype
        np.testing.assert_allclose(actions, expected, rtol=1e-4, atol=1e-2 * (name == "odd-units"))


def test_a_shooting_planner_is_refused():
    with pytest.raises(ValueError, match="planner='trpo'"):
        export_policy(tiny(Slider(), **VARIANTS["mppi"]))
