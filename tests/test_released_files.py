"""Files that a release saved must open whole for ever. Add a folder for each new format, and never rewrite one."""

import copy
import gzip
import io
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_pcmlp import MBPO, PCMLP, PETS, MlpPolicy, VecCoverBonus
from sb3_pcmlp.baselines import mbpo
from sb3_pcmlp.exact import ExactPCMLP
from sb3_pcmlp.pcmlp import FORMAT_VERSION
from sb3_pcmlp.planners.shooting.planner import ShootingPolicy
from sb3_pcmlp.tasks.lock import CombinationLock
from sb3_pcmlp.tasks.upstream import Upstream
from tests.envs import Reach, stored, tiny, weights
from tests.extensions.test_images import spot
from tests.extensions.test_masks import Shop

FIXTURES = Path(__file__).parent / "fixtures"
#: What 0.1.0 saved of the kinds that have no folder by format.
RELEASE = FIXTURES / "879ff4c"
AGENTS = sorted(FIXTURES.glob("format-*/*.zip"))
#: A goal agent of 0.2.0, whose cover has twice as many features as today's.
WIDE_COVER = FIXTURES / "46d74af" / "goal.zip"
OTHER_AGENTS = [*sorted(set(RELEASE.glob("*.zip")) - set(RELEASE.glob("exact-*"))), WIDE_COVER]
OLDER_POLICIES = sorted([*RELEASE.glob("*-policy.gz"), *FIXTURES.glob("format-*/*-policy.gz")])
MBPO_AGENTS = sorted(FIXTURES.glob("mbpo-format-*/*.zip"))


def test_every_format_has_a_fixture():
    assert {path.parent.name for path in AGENTS} == {f"format-{n}" for n in range(1, FORMAT_VERSION + 1)}
    assert {path.parent.name for path in MBPO_AGENTS} == {f"mbpo-format-{n + 1}" for n in range(mbpo.FORMAT_VERSION)}


def unpacked(path):
    return io.BytesIO(gzip.decompress(path.read_bytes()))


@pytest.mark.slow
@pytest.mark.parametrize("has_env", [True, False])
@pytest.mark.parametrize("path", AGENTS + OTHER_AGENTS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_released_agent_answers_as_it_did_and_resumes(path, has_env):
    saved = np.load(path.with_suffix(".npz"))
    env = Reach() if "goal" in path.stem else gym.make("Pendulum-v1")
    with warnings.catch_warnings(action="error"):
        agent = (PETS if path.stem == "pets" else PCMLP).load(path, env if has_env else None, device="cpu")
    assert (agent.format_version, agent.recent_share) == (FORMAT_VERSION, saved.get("recent_share", 0))
    assert {"gradient_steps", "seed"} <= agent.settings.given and "gamma" not in agent.settings.given
    codec = agent.world_model.codec.obs
    obs, action = codec.decode(saved["obs"]), saved["action"]
    np.testing.assert_allclose(agent.predict(obs, deterministic=True)[0], saved["predict"], atol=1e-3)
    np.testing.assert_allclose(agent.uncertainty(obs, action), saved["uncertainty"], rtol=1e-3)
    next_obs, *outcome = agent.imagine(obs, action)
    for name, imagined in zip(("next_obs", "reward", "terminated"), [codec.encode(next_obs), *outcome], strict=True):
        np.testing.assert_allclose(imagined, saved[name], atol=1e-3)

    if not has_env:
        agent.set_env(env)
    agent.load_replay_buffer(path.with_suffix(".pkl"))
    np.testing.assert_array_equal(stored(agent).obs[:5], saved["obs"])
    agent.learn(20, reset_num_timesteps=False)
    assert agent.num_timesteps == stored(agent).size == agent.cover.reservoir.read()[1].sum() == 70


@pytest.mark.slow
def test_a_goal_agent_takes_a_cover_of_either_width_and_keeps_it_when_saved(tmp_path):
    saved, agent = np.load(WIDE_COVER.with_suffix(".npz")), tiny(Reach(), policy_kwargs={"net_arch": [8]}).learn(40)
    obs, action = agent.world_model.codec.obs.decode(saved["obs"]), saved["action"]
    narrow = copy.deepcopy({name: agent.get_parameters()[name] for name in ("cover", "_bonus")})
    assert agent.cover.gram.shape == (16, 16)

    agent.set_parameters(WIDE_COVER)
    agent.save(tmp_path / "wide")
    for wide in (agent, PCMLP.load(tmp_path / "wide")):
        assert wide.cover.gram.shape == (32, 32)
        np.testing.assert_allclose(wide.uncertainty(obs, action), saved["uncertainty"], rtol=1e-3)

    agent.set_parameters(narrow, exact_match=False)
    assert th.equal(agent.cover.gram, narrow["cover"]["gram"])
    assert agent.learn(20, reset_num_timesteps=False).uncertainty(obs, action).shape == (5,)


@pytest.mark.parametrize(("name", "env"), [("table", "FrozenLake-v1"), ("counts", "pcmlp/Queues-v0")])
def test_a_saved_agent_of_a_discrete_env_answers_as_it_did_and_resumes(name, env):
    path = FIXTURES / "discrete-format-8" / name
    saved, agent = np.load(path.with_suffix(".npz")), PCMLP.load(path, gym.make(env))
    np.testing.assert_array_equal(agent.predict(saved["obs"], deterministic=True)[0], saved["predict"])
    np.testing.assert_allclose(agent.uncertainty(saved["obs"], saved["action"]), saved["uncertainty"], rtol=1e-3)
    np.testing.assert_allclose(agent.imagine(saved["obs"], saved["action"])[0], saved["next_obs"], atol=1e-3)
    with pytest.warns(UserWarning, match="lacks earlier steps"):
        assert agent.learn(20, reset_num_timesteps=False).num_timesteps == 320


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


@pytest.mark.parametrize("path", OLDER_POLICIES, ids=lambda path: path.parent.name + path.stem)
def test_a_released_policy_answers_as_its_agent_did_and_can_be_saved_again(path, tmp_path):
    policy_class = MlpPolicy if path.stem == "named-reward-policy" else ShootingPolicy
    saved = np.load(path.with_name(path.name.replace("-policy.gz", ".npz")))
    policy_class.load(unpacked(path), device="cpu").save(tmp_path / "policy")
    policy = policy_class.load(tmp_path / "policy", device="cpu")
    np.testing.assert_allclose(policy.predict(saved["obs"], deterministic=True)[0], saved["predict"], atol=1e-3)


@pytest.mark.parametrize(("name", "env"), [("exact-lock", CombinationLock(depth=3)), ("exact-upstream", Upstream())])
def test_a_released_exact_agent_answers_as_it_did_and_resumes(name, env):
    saved, agent = np.load(RELEASE / f"{name}.npz"), ExactPCMLP.load(RELEASE / name, env)
    np.testing.assert_allclose(agent.predict(saved["obs"], deterministic=True)[0], saved["predict"], atol=1e-6)
    assert agent.n_policies == saved["n_policies"]
    assert agent.learn(6 * agent.problem.horizon, reset_num_timesteps=False).n_policies == saved["n_policies"] + 1


def test_a_released_state_of_the_wrapper_pays_the_same_bonus():
    env = VecCoverBonus(make_vec_env("Pendulum-v1"), steps_per_iteration=20, feature_map_kwargs={"n_features": 16})
    env.load_state_dict(th.load(unpacked(RELEASE / "cover-bonus.gz")))
    env.seed(1)
    env.reset()
    bonus = env.step(np.array([[1.0]]))[3][0]["bonus"]
    assert bonus == pytest.approx(np.load(RELEASE / "cover-bonus.npz")["bonus"], rel=1e-3)


def test_released_agents_keep_the_options_that_they_ran_with():
    trpo, mppi = (PCMLP.load(FIXTURES / "format-1" / name, device="cpu").settings for name in ("trpo", "mppi"))
    assert not trpo.planner_kwargs["follow_routes"] and not mppi.planner_kwargs["follow_routes"]
    # These files do not hold the defaults of nested parts. Changing one of those takes a migration.
    critic = PCMLP.load(RELEASE / "mppi", device="cpu").settings.planner_kwargs["critic_kwargs"]
    outer = PCMLP.load(RELEASE / "named-reward", device="cpu").settings.planner_kwargs
    assert critic == outer | {"follow_routes": False}
    features = PCMLP.load(RELEASE / "knr", device="cpu").settings.dynamics_kwargs["feature_map_kwargs"]
    assert features == {"n_features": 16, "bandwidth": 1.0}


@pytest.mark.parametrize(("name", "make_env"), [("images", spot), ("masks", Shop)])
def test_a_released_agent_with_images_or_masks_answers_as_it_did_and_resumes(name, make_env):
    path = FIXTURES / "extensions-format-5" / name
    saved, agent = np.load(path.with_suffix(".npz")), PCMLP.load(path, make_env(), device="cpu")
    np.testing.assert_allclose(agent.predict(saved["obs"], deterministic=True)[0], saved["predict"], atol=1e-3)
    np.testing.assert_allclose(agent.uncertainty(saved["obs"], saved["predict"]), saved["uncertainty"], rtol=1e-3)
    agent.load_replay_buffer(path.with_suffix(".pkl"))
    assert agent.learn(20, reset_num_timesteps=False).num_timesteps == agent.replay_buffer.size() == 70


#: What 0.3.0 saved of each kind of agent, with the env that each goes on in.
KINDS = dict.fromkeys(("plain", "options", "mppi", "cem", "lookahead", "trpo-lookahead", "limits"), "Pendulum-v1")
KINDS |= {"goal": Reach, "goal-mppi": Reach, "images": spot, "masks": Shop, "discrete": "CartPole-v1"}
KINDS |= {"normalized": "Pendulum-v1"}


def replayed(model, saved):
    """The actions in three successive calls, each on five observations."""
    obs = saved.get("obs", {key.removeprefix("obs."): saved[key] for key in saved if key.startswith("obs.")})
    state, actions = None, []
    for time in range(3):
        batch = {key: part[time::3] for key, part in obs.items()} if isinstance(obs, dict) else obs[time::3]
        action, state = model.predict(batch, state, deterministic=True)
        actions.append(action)
    return np.stack(actions)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_agent_of_0_3_0_acts_as_it_did_and_goes_on_training(kind, tmp_path):
    path = FIXTURES / "74db8e3" / kind
    saved, env = np.load(path.with_suffix(".npz")), make_vec_env(KINDS[kind])
    if kind == "normalized":
        env = VecNormalize.load(f"{path}-statistics.pkl", env)
    PCMLP.load(path, device="cpu").save(tmp_path / "again")
    for agent in (PCMLP.load(tmp_path / "again", device="cpu"), PCMLP.load(path, env, device="cpu")):
        np.testing.assert_allclose(replayed(agent, saved), saved["predict"], atol=1e-3)
    policy = type(agent.policy).load(unpacked(path.with_name(f"{kind}-policy.gz")), device="cpu")
    np.testing.assert_allclose(replayed(policy, saved), saved["policy"], atol=1e-3)

    before = weights(agent)
    agent.load_replay_buffer(path.with_suffix(".pkl"))
    assert agent.learn(20, reset_num_timesteps=False).num_timesteps == agent.replay_buffer.size() == 70
    has_changed = not all(th.equal(value, before[key]) for key, value in weights(agent).items() if "action_net" in key)
    assert has_changed == (kind != "cem")


@pytest.mark.parametrize(("kind", "options"), [("plain", {}), ("lookahead", {"lookahead": 3}), ("masks", {})])
def test_a_new_agent_takes_the_parameters_of_0_3_0(kind, options):
    path = FIXTURES / "74db8e3" / kind
    saved, agent = (
        np.load(path.with_suffix(".npz")),
        tiny(make_vec_env(KINDS[kind]), policy_kwargs={"net_arch": [8]}, **options),
    )
    agent.set_parameters(path.with_suffix(".zip"))
    np.testing.assert_allclose(replayed(agent, saved), saved["predict"], atol=1e-3)
