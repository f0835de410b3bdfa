"""Logs from pandas and from Minari."""

import io

import gymnasium as gym
import minari
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from tests.envs import AnySpaces, Reach, Slider, distance_to_half, stored, tiny

CSV = """run,x,u,r,done
a,0.0,0.5,1,False
a,0.1,0.5,2,False
a,0.2,-1,3,True
a,0.3,,,
b,1.0,0,4,False
b,1.1,1,5,False
"""
COLUMNS = {"obs": "x", "action": ["u"], "reward": "r", "episode": "run", "terminated": "done"}


def added(text=CSV, change=lambda frame: frame, agent=None, **columns):
    agent = agent or tiny(Slider())
    agent.add_table(change(pd.read_csv(io.StringIO(text))), **COLUMNS | columns)
    return stored(agent)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "change",
    [lambda f: f, lambda f: f.iloc[[0, 4, 1, 2, 5, 3]], lambda f: f.convert_dtypes(), lambda f: f.astype({"x": str})],
    ids=["plain", "interleaved", "nullable", "text"],
)
def test_a_step_leads_from_a_row_to_the_next_of_its_episode(change):
    steps = added(change=change)
    table = np.column_stack([steps.obs, steps.action, steps.reward, steps.next_obs, steps.terminated, steps.first])
    expected = [[0, 0.5, 1, 0.1, 0, 1], [0.1, 0.5, 2, 0.2, 0, 0], [0.2, -1, 3, 0.3, 1, 0], [1, 0, 4, 1.1, 0, 1]]
    np.testing.assert_allclose(table, expected)


@pytest.mark.parametrize(("row", "rewards"), [("a,,0.5,2,", [3, 4]), ("a,0.1,,2,", [1, 3, 4]), (",0.1,0.5,2,", [3, 4])])
def test_no_step_is_made_across_a_gap(row, rewards):
    with pytest.warns(UserWarning, match="1 row.s. with a gap were left out, the first being row 1"):
        steps = added(CSV.replace("a,0.1,0.5,2,", row))
    assert steps.reward.tolist() == rewards and np.allclose(steps.next_obs - steps.obs, 0.1)


def test_a_termination_with_no_last_observation_is_reported():
    with pytest.warns(UserWarning, match="1 terminal row"):
        assert not added(CSV.replace("a,0.3,,,\n", "")).terminated.any()


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        (CSV, {"obs": "y"}, "no column 'y'"),
        (CSV, {"obs": ["x", "r"]}, "must name 1 column"),
        (CSV, {"reward": None}, "give the agent a `reward_fn`"),
        (CSV, {"terminated": "r"}, "'r' must hold True or False, but row 1"),
        (CSV.replace("1.1", '"1,1"'), {}, "'x' holds '1,1' in row 5"),
        (CSV.replace("1.1", "inf"), {}, "'x' holds .*inf.* in row 5"),
        (CSV.replace("b,1.0,0", "b,1.0,7"), {}, "row 4 of 'u'.* is 7"),
        (CSV[:34], {}, "no step"),
    ],
)
def test_a_bad_table_is_refused_whole(text, columns, message):
    agent = tiny(Slider())
    with pytest.raises(ValueError, match=message):
        added(text, agent=agent, **columns)
    assert agent.cover.reservoir.is_empty and not agent.replay_buffer.size()


def test_dicts_categories_and_a_reward_function():
    space = spaces.Dict(mode=spaces.Discrete(6), place=spaces.Box(-9, 9, (1,)))
    agent = tiny(AnySpaces(space), reward_fn=lambda obs, action, next_obs: obs["mode"] + next_obs["place"][:, 0])
    steps = added(CSV.replace("0.3,,", "0.3,,0"), agent=agent, obs={"place": "x", "mode": "r"}, reward=None)
    np.testing.assert_allclose(steps.reward, [1.1, 2.2, 3.3, 5.1], rtol=1e-6)


def test_one_step_at_a_time_with_no_reward():
    agent = tiny(Slider(), reward_fn=distance_to_half)
    for x in (0.0, 1.0):
        agent.add_transitions(np.array([x]), np.array([0.5]), None, np.array([x + 1]), False, False)
    assert stored(agent).reward.tolist() == [-0.5, -1.5]
    assert agent.cover.reservoir.read_episode_starts().tolist() == [[0.0]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [lambda: gym.make("CartPole-v1"), Reach], ids=["box", "dict"])
def test_a_minari_data_set(make, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, rewards = minari.DataCollector(make()), []
    for seed in range(3):
        env.reset(seed=seed)
        while True:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            rewards.append(reward)
            if terminated or truncated:
                break
    agent = tiny(make())
    agent.add_dataset(env.create_dataset("test/log-v0"))
    steps = stored(agent)
    assert steps.reward.tolist() == rewards and steps.first.sum() == 3 and steps.continues.sum() == len(rewards) - 3
    assert steps.terminated.sum() == 3 * terminated
    with pytest.raises(ValueError, match="load_dataset"):
        agent.add_dataset("test/log-v0")
