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

from sb3_pcmlp import MBPO, PCMLP
from sb3_pcmlp.core.snapshots import Stateful
from tests.envs import Reach, Slider, same_weights, snapshots, tiny, weights

FIXTURES = Path(__file__).parents[1] / "fixtures"


def saved(agent):
    file = io.BytesIO()
    agent.save(file)
    return io.BytesIO(file.getvalue())


def test_pcmlp_has_two_classes_of_ours_above_it_and_shares_them_with_mbpo():
    ours = [cls for cls in PCMLP.__mro__[1:] if cls.__module__.startswith("sb3_pcmlp")]
    assert len(ours) == 2 and all(issubclass(MBPO, cls) for cls in ours)


def test_no_part_holds_the_agent():
    agent = tiny(Slider()).learn(20)
    parts = [part for part in vars(agent).values() if type(part).__module__.startswith("sb3_pcmlp.")]
    held = [getattr(value, "__self__", value) for part in parts for value in vars(part).values()]
    assert sum(isinstance(part, Stateful) for part in parts) >= 10 and not any(value is agent for value in held)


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
def test_every_value_of_the_shared_records_of_older_formats_finds_its_owner(path):
    data = load_from_zip_file(FIXTURES / path)[0]
    agent = PCMLP.load(FIXTURES / path, device="cpu")
    held = [repr(value) for part in snapshots(agent).values() for value in part.values()]
    held += map(repr, snapshots(agent)["extensions"]["limits"].values())
    # The rest of the balance shared the real steps between two policies.
    for value in [*data["_notes"].values(), data["_balance_record"]["coef"]]:
        held.remove(repr(value))
    assert agent._n_updates == data["_n_updates"] and not {"_notes", "_ledger", "_n_updates"} & vars(agent).keys()
    experience = agent._experience
    assert (experience.n_seen, experience.returns.ended) == (50, data["_ledger"]["returns"]["ended"])


def test_an_older_formats_goal_reward_goes_to_its_extension():
    agent = PCMLP.load(FIXTURES / "879ff4c/goal", device="cpu")
    assert snapshots(agent)["extensions"]["goals"]["is_true"] and agent.world_model.reward_fn is not None


@pytest.mark.slow
def test_a_diagnosis_changes_nothing(variant):
    agent = tiny(Slider(), **variant).learn(40)
    before = weights(agent), snapshots(agent)
    agent.diagnose()
    assert same_weights(weights(agent), before[0])
    np.testing.assert_equal(snapshots(agent), before[1])
