"""Exports with a lookahead, and with guards."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces

from sb3_pcmlp import PCMLP
from sb3_pcmlp.export import export_onnx, export_policy, stand_in
from tests.envs import AnySpaces, Slider, logged, tiny
from tests.plants import Integrating, Lag, lag_agent, lag_reward, mean_error, predicting

pytestmark = pytest.mark.filterwarnings("ignore")


def stepping(path):
    """Runs an ONNX file on batches, and carries its state. It returns the other outputs."""
    session, state = onnxruntime.InferenceSession(path), None

    def step(obs):
        nonlocal state
        given = session.get_inputs()[1]
        if state is None:
            state = np.zeros((len(obs), given.shape[1]), np.float64 if "double" in given.type else np.float32)
        action, state, *others = session.run(None, {"obs": obs, "state": state})
        return action, *others

    return step


@pytest.mark.slow
def test_a_file_with_a_lookahead_controls_as_predict_does(tmp_path, monkeypatch):
    monkeypatch.setattr(stand_in, "_GRADIENT_STEPS", 600)
    agent = lag_agent(lookahead=2, history=1, action_change_cost=0.05)
    with pytest.warns(UserWarning, match=r"stands in for the reward.* by 0\.0\d+ on average"):
        export_onnx(agent, tmp_path / "policy.onnx", guards=True, float32=True)
    graph = onnx.load(tmp_path / "policy.onnx").graph
    assert onnx.TensorProto.DOUBLE not in {value.type.tensor_type.elem_type for value in graph.value_info}
    step, own = stepping(tmp_path / "policy.onnx"), mean_error(predicting(agent))
    assert mean_error(lambda obs: step(obs)[0]) == pytest.approx(own, rel=0.1) and own < 0.8 * mean_error(Integrating())


@pytest.mark.slow
def test_a_lookahead_on_random_counts_is_exported(tmp_path):
    random, never = np.random.default_rng(0), np.zeros(300, bool)
    obs, action = random.poisson(9, (300, 2)).astype(np.float32), random.uniform(-1, 1, (300, 1))
    options = {"lookahead": 2, "history": 0, "hide_noise": False, "planner_kwargs": {"n_updates": 1}, "seed": 0}
    agent = PCMLP.from_spaces(spaces.Box(0, np.inf, (2,)), spaces.Box(-1, 1, (1,)), **options)
    reward = random.normal(-obs[:, 0], 5)
    agent.add_transitions(obs, action, reward, obs + random.poisson(1 + action, obs.shape), never, ~never)
    assert agent.update().world_model.dynamics.is_sparse.any() and agent.world_model.heads.is_sparse
    export_onnx(agent, tmp_path / "policy.onnx")
    np.testing.assert_allclose(stepping(tmp_path / "policy.onnx")(obs[:3])[0], predicting(agent)(obs[:3]), atol=1e-3)


def test_the_warning_of_a_stand_in_points_at_the_caller(monkeypatch):
    monkeypatch.setattr(stand_in, "_GRADIENT_STEPS", 2)
    monkeypatch.setattr(stand_in, "_FITTED_STEPS", 8)
    agent = tiny(Lag(), lookahead=1, reward_fn=lag_reward).learn(20)
    with pytest.warns(UserWarning, match="stands in") as caught:
        export_policy(agent)
    assert [warning.filename for warning in caught if "stands in" in str(warning.message)] == [__file__]


def test_a_lookahead_with_a_learned_reward_is_exported_exactly():
    agent = tiny(Lag(), lookahead=2).learn(40)
    module, act = export_policy(agent), predicting(agent)
    state = th.zeros(1, module.state_size)
    for obs in logged(Lag(), 5)[0][:, None]:
        action, state = module(th.as_tensor(obs), state)
        np.testing.assert_allclose(action, act(obs), atol=1e-5)
    with pytest.raises(ValueError, match="needs its state"):
        module(th.as_tensor(obs))


@pytest.mark.slow
def test_guards_hold_the_last_action_for_each_bad_row(tmp_path):
    agent = tiny(Slider(2, 10)).learn(60)
    export_onnx(agent, tmp_path / "policy.onnx", guards=True)
    step, good = stepping(tmp_path / "policy.onnx"), np.array([[-0.5], [0.0], [0.3], [0.5], [np.nan]])
    first, ok = step(good)
    assert ok.tolist() == [True] * 4 + [False] and 2 <= first[4] <= 10
    second, ok = step(np.array([[np.nan], [np.inf], [-9999], [-0.5], [0.0]]))
    assert ok.tolist() == [False] * 3 + [True] * 2
    np.testing.assert_allclose(second, first[[0, 1, 2, 0, 1]], rtol=1e-6)
    np.testing.assert_allclose(first[:4], agent.predict(good[:4], deterministic=True)[0], rtol=1e-5)
    assert len(np.unique(first[:4])) == 4


def test_what_cannot_be_exported_is_refused(tmp_path):
    with pytest.raises(ValueError, match="lookahead=0"):
        export_policy(tiny(AnySpaces(spaces.Discrete(3)), lookahead=2).learn(20))
    with pytest.raises(ValueError, match="no data"):
        export_onnx(tiny(Slider()), tmp_path / "policy.onnx", guards=True)
