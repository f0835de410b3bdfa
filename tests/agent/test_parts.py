"""PCMLP holds its parts, and each part owns its values."""

import io
import json
import pickletools
import zipfile
from base64 import b64decode
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_pcmlp import PCMLP
from tests.envs import Reach, Slider, same_weights, snapshots, tiny, weights

FIXTURES = Path(__file__).parents[1] / "fixtures"


def saved(agent):
    file = io.BytesIO()
    agent.save(file)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("env", [Slider, Reach])
def test_every_value_comes_back_from_a_zip_that_names_no_class_of_ours(env):
    agent = tiny(env(), history=1).learn(50, lambda variables, _: variables["self"].num_timesteps < 45)
    np.testing.assert_equal(snapshots(PCMLP.load(saved(agent), device="cpu")), snapshots(agent))
    pickled = b64decode(json.loads(zipfile.ZipFile(saved(agent)).read("data"))["_snapshots"][":serialized:"])
    assert not [text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str) and "sb3_pcmlp" in text]


def test_a_proposal_is_remembered_by_an_agent_that_is_saved_before_its_first_step():
    agent, obs = tiny(Slider()), np.zeros(1)
    action, _ = agent.explore(obs)
    agent = PCMLP.load(saved(agent), device="cpu")
    agent.add_transitions(obs, action, 0.0, obs, False, False)
    assert agent._experience.n_logged == 0


@pytest.mark.parametrize("path", ["format-3/history", "format-4/trpo"])
def test_the_shared_records_of_older_formats_find_their_owners(path):
    data = load_from_zip_file(FIXTURES / path)[0]
    agent = PCMLP.load(FIXTURES / path, device="cpu")
    assert (agent.bonus_coef, agent.diagnose().errors.keys() >= {"obs[0]"}) == (data["_balance_record"]["coef"], True)
    assert agent._n_updates == data["_n_updates"] and not {"_notes", "_ledger", "_n_updates"} & vars(agent).keys()
    experience = agent._experience
    assert (experience.n_seen, experience.returns.ended) == (50, data["_ledger"]["returns"]["ended"])


def test_an_older_formats_goal_reward_is_kept_and_its_env_is_not():
    agent = PCMLP.load(FIXTURES / "879ff4c/goal", device="cpu")
    assert agent.world_model.reward_fn is not None
    again = zipfile.ZipFile(saved(agent))
    assert b"action_space" not in b64decode(json.loads(again.read("data"))["_snapshots"][":serialized:"])


@pytest.mark.slow
def test_a_diagnosis_changes_nothing(variant):
    agent = tiny(Slider(), **variant).learn(40)
    before = weights(agent), snapshots(agent)
    agent.diagnose()
    assert same_weights(weights(agent), before[0])
    np.testing.assert_equal(snapshots(agent), before[1])
