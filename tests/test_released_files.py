"""Files that a release saved must open whole for ever. Add a folder for each new format, and never rewrite one."""

import gzip
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from sb3_pcmlp import MBPO, PCMLP, PETS, mbpo
from sb3_pcmlp.pcmlp import FORMAT_VERSION
from sb3_pcmlp.planners.shooting import ShootingPolicy
from tests.envs import stored

FIXTURES = Path(__file__).parent / "fixtures"
AGENTS = sorted(FIXTURES.glob("format-*/*.zip"))
MBPO_AGENTS = sorted(FIXTURES.glob("mbpo-format-*/*.zip"))


def test_every_format_has_a_fixture():
    assert {path.parent.name for path in AGENTS} == {f"format-{n}" for n in range(1, FORMAT_VERSION + 1)}
    assert {path.parent.name for path in MBPO_AGENTS} == {f"mbpo-format-{n + 1}" for n in range(mbpo.FORMAT_VERSION)}


@pytest.mark.parametrize("path", AGENTS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_released_agent_answers_as_it_did_and_resumes(path):
    saved = np.load(path.with_suffix(".npz"))
    obs, action = saved["obs"], saved["action"]
    agent = (PETS if path.stem == "pets" else PCMLP).load(path, gym.make("Pendulum-v1"), device="cpu")
    assert (agent.format_version, agent.recent_share) == (FORMAT_VERSION, saved.get("recent_share", 0))
    np.testing.assert_allclose(agent.predict(obs, deterministic=True)[0], saved["predict"], atol=1e-3)
    np.testing.assert_allclose(agent.uncertainty(obs, action), saved["uncertainty"], rtol=1e-3)
    for name, imagined in zip(("next_obs", "reward", "terminated"), agent.imagine(obs, action), strict=True):
        np.testing.assert_allclose(imagined, saved[name], atol=1e-3)

    agent.load_replay_buffer(path.with_suffix(".pkl"))
    np.testing.assert_array_equal(stored(agent).obs[:5], obs)
    agent.learn(20, reset_num_timesteps=False)
    assert agent.num_timesteps == stored(agent).size == agent.cover.reservoir.read()[1].sum() == 70


@pytest.mark.parametrize("path", MBPO_AGENTS, ids=lambda path: path.parent.name)
def test_a_released_mbpo_answers_as_it_did_and_resumes(path):
    saved = np.load(path.with_suffix(".npz"))
    agent = MBPO.load(path, gym.make("Pendulum-v1"), device="cpu")
    np.testing.assert_allclose(agent.predict(saved["obs"], deterministic=True)[0], saved["predict"], atol=1e-3)
    np.testing.assert_allclose(
        agent.world_model.predict(saved["obs"], saved["action"])[0], saved["next_obs"], atol=1e-3
    )
    agent.load_replay_buffer(path.with_suffix(".pkl"))
    assert agent.learn(20, reset_num_timesteps=False).num_timesteps == stored(agent).size == 70


def test_a_released_shooting_policy_answers_as_its_agent_did(tmp_path):
    folder = FIXTURES / "format-1"
    (tmp_path / "policy").write_bytes(gzip.decompress((folder / "mppi-policy.gz").read_bytes()))
    policy, saved = ShootingPolicy.load(tmp_path / "policy", device="cpu"), np.load(folder / "mppi.npz")
    np.testing.assert_allclose(policy.predict(saved["obs"], deterministic=True)[0], saved["predict"], atol=1e-3)
