"""Logs from pandas and from Minari."""

import io

import gymnasium as gym
import minari
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from tests.envs import AnySpaces, Counter, Reach, Slider, distance_to_half, stored, tiny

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
    with pytest.warns(UserWarning, match="1 row.s. with a blank cell were left out, the first being row 1"):
        steps = added(CSV.replace("a,0.1,0.5,2,", row))
    assert steps.reward.tolist() == rewards and np.allclose(steps.next_obs - steps.obs, 0.1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("change", "columns"),
    [
        (lambda f: f.rename(columns={"x": 7}), {"obs": np.int64(7)}),
        (lambda f: f.rename(columns={"x": ("x", "m")}), {"obs": ("x", "m")}),
        (
            lambda f: f.set_axis(pd.MultiIndex.from_product([["rig"], f.columns]), axis=1),
            {name: ("rig", column) for name, column in (COLUMNS | {"action": "u"}).items()},
        ),
        (lambda f: f, {"obs": ("x",)}),
        (lambda f: f.set_index("run"), {}),
        (lambda f: f.assign(done=f.done.where(f.done == 1)), {}),
        (lambda f: f.assign(done=["", "", "TRUE", "", " ", "false"]), {}),
    ],
    ids=["numpy-integer", "tuple", "two-levels", "tuple-of-names", "index", "blank-or-true", "text-flags"],
)
def test_other_kinds_of_names_and_flags(change, columns):
    np.testing.assert_equal(added(change=change, **columns), added())


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        (CSV, {"obs": "y"}, "no column 'y'"),
        (CSV, {"obs": ["x", "r"]}, "must name 1 column"),
        (CSV, {"reward": None}, "give the agent a `reward_fn`"),
        (CSV, {"terminated": "r"}, "'r' must hold True or False, but row 1"),
        (CSV, {"obs": {"x"}}, "`obs` is a set"),
        (CSV.replace("1.1", '"1,1"'), {}, "'x' holds '1,1' in row 5.*decimal="),
        (CSV.replace("b,1.0,0,4", "b,1.0,0,1e39"), {}, "reward in row 4"),
        (CSV.replace("1.1", "1e39"), {}, r"row 5 of 'x' .episode b., the reading 1e\+39 does not fit"),
        (CSV.replace("b,1.0,0", "b,1.0,-9999"), {"clip_actions": True}, "row 4 of 'u'.*looks like an error code"),
        (CSV.replace("1.1", "inf"), {}, "'x' holds .*inf.* in row 5"),
        (CSV.replace("b,1.0,0", "b,1.0,1.01"), {}, "row 4 of 'u' .episode b.* is 1.01.*clip_actions=True"),
        (CSV[:33], {}, "no step"),
    ],
)
def test_a_bad_table_is_refused_whole(text, columns, message):
    agent = tiny(Slider())
    with pytest.raises(ValueError, match=message):
        added(text, agent=agent, **columns)
    assert agent.cover.reservoir.is_empty and not agent.replay_buffer.size()


def test_a_historians_export_loads_once_the_advice_is_followed():
    frame = pd.DataFrame({"at": pd.date_range("2026-03-01", periods=12, freq="5s"), "u": 1.01, "r": 0})
    frame = frame.assign(x=[0, 1, "Bad Input", *range(3, 12)]).drop([7, 8])
    agent, columns = tiny(Slider()), {"obs": "x", "action": "u", "reward": "r", "time": "at", "clip_actions": True}
    with pytest.raises(ValueError, match="'Bad Input' in row 2") as refusal:
        agent.add_table(frame, **columns)
    exec(str(refusal.value).split("`")[1], {"frame": frame, "pandas": pd})
    with pytest.warns(UserWarning, match="1 hole"), pytest.warns(UserWarning, match="1 row.s. with a blank cell"):
        agent.add_table(frame, **columns)
    assert stored(agent).obs[:, 0].tolist() == [0, 3, 4, 5, 9, 10] and (stored(agent).action == 1).all()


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


@pytest.mark.filterwarnings("ignore")
def test_a_minari_data_set_must_fit_the_agents_spaces(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(Counter(2))
    for action in (0.5, 1.01):
        env.reset()
        env.step(np.float32([0.5]))
        env.step(np.float32([action]))
    dataset, agent = env.create_dataset("test/log-v0"), tiny(Counter())
    for other in (Slider(-2, 2), AnySpaces(spaces.Discrete(3)), AnySpaces()):
        with pytest.raises(ValueError, match="Load a data set from the same env"):
            tiny(other).add_dataset(dataset, clip_actions=True)
    with pytest.raises(ValueError, match=r"step 1 of episode 1, .* 1\.01.*clip_actions=True"):
        agent.add_dataset(dataset)
    agent.add_dataset(dataset, clip_actions=True)
    assert stored(agent).action[:, 0].tolist() == [0.5, 0.5, 0.5, 1]


@pytest.mark.filterwarnings("ignore:.*with a blank cell")
@pytest.mark.parametrize("separator", [", ", " ,", " , "])
@pytest.mark.parametrize("time", ["tick", "at"])
def test_spaces_around_names_and_cells_change_nothing(separator, time):
    text = """n,run,tick,at,x,on,u,r,done,m
0,a,0,2026-01-01T00:00:00,0.0,True,0.5,1,0.00,0
0,a,1,2026-01-01T00:00:01,0.1,False,0.5,2,1.00,0
0,a,2,2026-01-01T00:00:02,0.2,True,,NaN,,0
0,,3,2026-01-01T00:00:03,0.3,True,0,3,0.00,0
0,,4,2026-01-01T00:00:04,0.4,True,0,3,0.00,0
0,b,,,NA,,0,3,0.00,0
0,b,5,2026-01-01T00:00:05,1.0,False,0,4,0.00,0
0,b,6,2026-01-01T00:00:06,1.1,True,1,5,0.00,0
"""
    clean, padded = (
        added(each, agent=tiny(AnySpaces(spaces.Box(-9, 9, (2,)), spaces.Box(-1, 1, (1,)))), obs=["x", "on"], time=time)
        for each in (text, text.replace(",", separator))
    )
    np.testing.assert_equal(padded, clean)
    assert clean.reward.tolist() == [1, 2, 4]
