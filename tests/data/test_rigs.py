"""Several rigs whose steps are told back together."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env

from sb3_pcmlp import PCMLP
from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.data import replay, transitions
from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.data.returns import Source
from sb3_pcmlp.legacy import upgrade_attributes as migrate
from tests.envs import Counter, Slider, logged, tiny


def told(agent):
    """All that follows from the order of steps, sorted."""
    views = agent._experience.steps(), agent.cover.reservoir.read()[0]
    tables = [np.column_stack([s.obs, s.next_obs, s.first, s.continues]) for s in views]
    episodes = np.array([episode[:2] for episode in agent._experience.returns.ended])
    return [np.array(sorted(rows.round(5).tolist())) for rows in (*tables, episodes)]


def in_turns(logs):
    return [np.stack(columns, axis=1).reshape(-1, *columns[0].shape[1:]) for columns in zip(*logs, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2, 7, 100])
@pytest.mark.parametrize("names", [None, ["left", "right"]])
def test_rigs_that_take_turns_count_as_if_each_had_come_alone(size, names, tmp_path):
    logs = [logged(Slider(), 50, seed=seed) for seed in (0, 1)]
    alone, agent, heir = (tiny(Slider(), history=2) for _ in range(3))
    for log in logs:
        log[5][-1] = True
        alone.add_transitions(*log)
    if names is None:
        agent.explore(np.zeros((2, 1)))
    for start in range(0, 100, size):
        part = slice(start, start + size)
        agent.add_transitions(*(column[part] for column in in_turns(logs)), rig=names and (50 * names)[part])
    agent.save_replay_buffer(tmp_path / "buffer")
    heir.load_replay_buffer(tmp_path / "buffer")
    np.testing.assert_equal(told(agent), told(alone))
    np.testing.assert_equal(told(heir), told(alone))
    assert sorted(told(alone)[2][:, 1], reverse=True) == [20, 20, 20, 20, 10, 10]


def test_names_tell_rigs_apart_that_show_the_same_and_outlast_a_restart(tmp_path):
    agent, obs = tiny(Counter()), np.zeros((2, 1))
    for time in range(4):
        agent.add_transitions(obs, obs, [1, 10], obs, [time == 3, time % 2], [False] * 2, rig=["b", "a"])
        agent.save(tmp_path / "agent")
        agent = PCMLP.load(tmp_path / "agent", device="cpu")
    assert sorted(episode[:2] for episode in agent._experience.returns.episodes(Source.LOG)) == [(4, 4), *[(20, 2)] * 2]


def test_an_episode_that_format_3_left_open_goes_on():
    ledger = {"tail": np.array([2.0]), "fresh_origins": [], "changed_at": 0, "glitches": {}}
    attributes = {"_ledger": ledger, "_part_defaults": {}, "planner": "trpo", "planner_kwargs": {}}
    space = spaces.Box(-9, 9, (1,))
    migrate(attributes := vars(tiny(Slider())) | attributes, "PCMLP", 3)
    codec, ones = Codec(space, space), np.ones((1, 1))
    steps = transitions.encode(codec, 2 * ones, ones, [0], 3 * ones, [False], [True])
    experience = Experience(codec, ReplayBuffer(1, space, space))
    experience.restore(attributes["_snapshots"]["experience"])
    experience.continued(steps, np.array([False]))
    assert not steps.first[0] and experience.rigs.tails == {0: 3}


class LateSlider(Slider):
    """Its actions take effect two steps later."""

    def reset(self, **options):
        self.waiting = [np.float32([0])] * 2
        return super().reset(**options)

    def step(self, action):
        self.waiting.append(action)
        return super().step(self.waiting.pop(0))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sb3_pcmlp.LearningWarning")
def test_a_batched_explore_finds_the_history_and_the_returns():
    envs, agent = make_vec_env(LateSlider, 2, seed=0), tiny(LateSlider())
    obs, state, returns = envs.reset(), None, []
    for _ in range(310):
        action, state = agent.explore(obs, state)
        new_obs, reward, done, infos = envs.step(action)
        next_obs = np.array([info.get("terminal_observation", row) for info, row in zip(infos, new_obs, strict=True)])
        agent.add_transitions(obs, action, reward, next_obs, [False] * 2, done)
        obs, returns = new_obs, returns + [info["episode"]["r"] for info in infos if "episode" in info]
    assert agent.update().settings.history >= 2
    assert agent.diagnose().real_returns["untrained"] == pytest.approx(np.mean(returns), rel=1e-4)
    newest = replay.newest(agent.replay_buffer, agent.world_model.codec, 2).next_obs
    np.testing.assert_equal(list(agent._experience.rigs.tails.values()), list(newest))
