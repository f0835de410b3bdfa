"""Tables with one row a step, in which no row holds an episode's last observation."""

from contextlib import nullcontext

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_pcmlp import PCMLP
from sb3_pcmlp.diagnosis.forecast import column_errors
from tests.envs import TINY_MBPO, AnySpaces, Counter, kinds, logged, modelling, stored, tiny

COLUMNS = {"obs": ["x", "speed"], "action": "push", "reward": "reward", "terminated": "done"}


class Dock(gym.Env):
    """A cart earns 10 for reaching x = 1, which ends the episode, and pays a little for pushing."""

    observation_space, action_space = spaces.Box(-5, 5, (2,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = np.float32([self.np_random.uniform(-0.3, 0.3), 0]), 0
        return self.state, {}

    def step(self, action):
        speed = 0.8 * self.state[1] + 0.06 * action[0]
        self.state, self.time = np.float32([self.state[0] + speed, speed]), self.time + 1
        has_docked = bool(self.state[0] >= 1)
        reward = 10.0 * has_docked - 0.05 * float(action[0]) ** 2
        return self.state, reward, has_docked, self.time == 40 and not has_docked, {}


def dock_table(n_steps, has_last_rows=False):
    """With ``has_last_rows``, each episode's last observation gets a row, whose action and reward are 0."""
    rows, episode = [], 0
    for obs, action, reward, next_obs, done, timeout in zip(*logged(Dock(), n_steps), strict=True):
        rows.append((episode, *obs, *action, reward, done, timeout))
        if has_last_rows and (done or timeout):
            rows.append((episode, *next_obs, 0, 0, False, False))
        episode += int(done or timeout)
    return pd.DataFrame(rows, columns=["episode", "x", "speed", "push", "reward", "done", "timeout"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("has_last_rows", [False, True])
@pytest.mark.parametrize(
    "marks", [{"episode": "episode"}, {"truncated": "timeout"}, {"episode": "episode", "truncated": "timeout"}]
)
def test_either_layout_gives_every_step_and_no_false_one(has_last_rows, marks):
    agent, (obs, _, reward, next_obs, done, timeout) = tiny(Dock()), logged(Dock(), 800)
    is_guess = not has_last_rows and "episode" not in marks
    with pytest.warns(UserWarning, match="where the observation jumps.*having none") if is_guess else nullcontext():
        agent.add_table(dock_table(800, has_last_rows), **COLUMNS | marks)
    steps, n = stored(agent), 799
    assert done.sum() > 1 and steps.size >= n
    np.testing.assert_array_equal(steps.has_outcome[:n], has_last_rows | ~(done | timeout)[:n])
    np.testing.assert_array_equal(steps.obs[:n], obs[:n])
    np.testing.assert_array_equal(steps.with_outcomes().next_obs, next_obs[: steps.size][steps.has_outcome])
    np.testing.assert_array_equal(steps.terminated[:n], done[:n])
    np.testing.assert_allclose(steps.reward[:n], reward[:n], rtol=1e-6)
    assert agent._experience.clock.time_limit == 40


def ramps(closing=None):
    """30 episodes in which x climbs from near 0. ``closing`` makes a closing row's x, u and done from the ending's."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(30):
        x = rng.normal(0, 0.02)
        for time, u in enumerate(rng.uniform(0, 1, 10)):
            rows.append((x, u, time == 9))
            x += 0.2 * u
        rows += [closing(x, u)] if closing else []
    return pd.DataFrame(rows, columns=["x", "u", "done"]).assign(r=1, run="rig")


def read(frame, episode=None):
    agent = tiny(Counter())
    agent.add_table(frame, **COUNTING | {"episode": episode})
    return stored(agent)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("episode", [None, "run"])
@pytest.mark.parametrize("row", [(0, 0, False), (0, 0, True), (0, None, True)])
def test_a_filler_action_shows_closing_rows_wherever_the_observation_jumps(row, episode):
    steps = read(ramps(lambda x, u: row), episode)
    assert steps.size == 300 and steps.has_outcome.all() and steps.terminated.sum() == 30 and steps.action.all()


@pytest.mark.parametrize("done", [False, True])
def test_closing_rows_that_only_the_jumps_show_get_a_warning(done):
    with pytest.warns(UserWarning, match="where the observation jumps.*one after each episode"):
        steps = read(ramps(lambda x, u: (x, u, done)), "run")
    assert steps.size == 300 and np.allclose(steps.next_obs - steps.obs, 0.2 * steps.action, atol=1e-5)


def test_an_action_that_begins_every_episode_is_no_filler():
    frame = ramps()
    frame.loc[::10, "u"] = 1
    with pytest.warns(UserWarning, match="does not show whether"):
        steps = read(frame).with_outcomes()
    assert (steps.next_obs > steps.obs).all()


@pytest.mark.parametrize("share", [0.7, 1])
def test_a_rigs_endings_are_steps_however_many_follow_each_other(share):
    rng = np.random.default_rng(0)
    frame = ramps().assign(x=rng.normal(size=300), done=rng.random(300) < share)
    with pytest.warns(UserWarning, match="does not show whether"):
        steps = read(frame, "run")
    assert steps.terminated.sum() == frame.done.sum() and not steps.has_outcome[steps.terminated].any()


@pytest.mark.filterwarnings("ignore:It is unclear whether this table")
def test_time_limits_that_nothing_marks_get_a_warning():
    with pytest.warns(UserWarning, match="jumps as it does at a reset.*`truncated`"):
        tiny(Dock()).add_table(dock_table(800), **COLUMNS)


def test_where_the_layouts_cannot_be_told_apart_no_step_relies_on_either():
    agent, frame = tiny(Counter()), pd.DataFrame({"x": np.arange(12), "u": 0, "r": 1, "done": np.arange(12) % 6 == 2})
    with pytest.warns(UserWarning, match="does not show whether.* 2 such row"):
        agent.add_table(frame, obs="x", action="u", reward="r", terminated="done")
    steps = stored(agent)
    assert steps.with_outcomes().obs[:, 0].tolist() == [0, 1, 4, 5, 6, 7, 10]
    assert steps.obs[steps.terminated, 0].tolist() == [2, 8]


def test_an_ending_lacks_its_outcome_after_saving_too_and_sac_takes_it_as_an_ending(tmp_path):
    agent = tiny(Dock(), history=1)
    agent.add_table(dock_table(800), **COLUMNS, episode="episode")
    agent.save(tmp_path / "agent")
    agent.save_replay_buffer(tmp_path / "buffer")
    heir, mbpo, sac = tiny(Dock()), tiny(Dock(), **TINY_MBPO), SAC("MlpPolicy", Dock(), buffer_size=1)
    for model in (heir, mbpo, sac):
        model.load_replay_buffer(tmp_path / "buffer")
    held = [model.cover.reservoir.read()[0] for model in (PCMLP.load(tmp_path / "agent", device="cpu"), heir)]
    expected = stored(agent)
    assert expected.lacks_outcome.sum() > expected.terminated.sum() > 1
    for steps in [*held, stored(mbpo), stored(sac)]:
        np.testing.assert_equal((steps.has_outcome, steps.terminated), (expected.has_outcome, expected.terminated))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sb3_pcmlp.LearningWarning")
def test_the_users_functions_never_see_a_stand_in(variant):
    def judge(obs, action, next_obs):
        n_unmoved.append((obs == next_obs).all(axis=1).sum())
        return next_obs[:, 0] > 2

    n_unmoved = []
    agent = tiny(Dock(), reward_fn=judge, constraint_fn=judge, **variant)
    with pytest.warns(UserWarning, match="`reward_fn` cannot be computed on the last steps"):
        agent.add_table(dock_table(400), **COLUMNS | {"reward": None}, episode="episode", truncated="timeout")
    assert n_unmoved and not any(n_unmoved)
    agent.update()
    n_unmoved.clear()
    held = agent.cover.reservoir.read()[0]
    assert len(agent.world_model.task_rewards(held)) == held.size and n_unmoved == [0]


def counting(n_episodes, last=4.0):
    x = np.tile([0, 1, 2, 3, last], n_episodes)
    return pd.DataFrame({"run": np.arange(len(x)) // 5, "x": x, "u": 0, "r": 1.0 * (x == last), "done": x == last})


COUNTING = {"obs": "x", "action": "u", "reward": "r", "terminated": "done", "episode": "run"}


@pytest.mark.slow
def test_endings_teach_the_task_but_neither_the_dynamics_nor_their_errors():
    agent = modelling(Counter(), gradient_steps=100)
    agent.add_table(counting(30), **COUNTING)
    _, reward, ends = agent.update().imagine(np.float32([[3], [4]]), np.zeros((2, 1)))
    assert reward == pytest.approx([0, 1], abs=0.05) and ends.tolist() == [False, True]
    assert agent.imagine(np.float32([[4]]), np.zeros((1, 1)))[0] == pytest.approx(5, abs=0.3)
    errors = column_errors(agent.world_model, stored(agent))
    assert errors.one_step < 0.1 and errors.one_step_unchanged == 1 and not kinds(agent) & {"clock", "outliers"}


def test_the_screens_still_find_a_bad_last_reading_and_a_clock():
    agent, frame = tiny(Counter()), counting(30)
    frame.loc[74, "x"] = 9999
    agent.add_table(frame, **COUNTING)
    assert "outliers" in kinds(agent) and agent._experience.steps().obs.max() == 4
    agent = tiny(Counter())
    agent.add_table(counting(30).assign(x=np.random.default_rng(0).random(150)), **COUNTING)
    assert "clock" in kinds(agent) and not agent._experience.steps().terminated.any()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sb3_pcmlp.LearningWarning")
@pytest.mark.parametrize("space", [spaces.Discrete(2), spaces.Box(0, 1, (1,))], ids=["discrete", "box"])
def test_a_log_of_nothing_but_endings_teaches_the_reward(space):
    x, u = np.random.default_rng(0).integers(2, size=(2, 300))
    agent = modelling(AnySpaces(space, spaces.Discrete(2)), gradient_steps=100)
    agent.add_table(pd.DataFrame({"run": range(300), "x": x, "u": u, "r": x == u, "done": True}), **COUNTING)
    _, reward, ends = agent.update().imagine(np.array([[0], [0], [1], [1]]), np.array([0, 1, 0, 1]))
    assert reward == pytest.approx([1, 0, 0, 1], abs=0.1) and ends.all() and "clock" not in kinds(agent)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:constant_reward")
@pytest.mark.parametrize("terminated", ["done", None], ids=["endings", "control"])
def test_a_prize_that_only_the_endings_show_is_planned_for(terminated):
    frame, agent = dock_table(2000), PCMLP.from_spaces(Dock.observation_space, Dock.action_space, seed=0, device="cpu")
    agent.add_table(frame, **COLUMNS | {"terminated": terminated}, episode="episode")
    endings = frame[frame.done]
    _, reward, ends = agent.plan().imagine(endings[["x", "speed"]].to_numpy(), endings[["push"]].to_numpy())
    score = evaluate_policy(agent, make_vec_env(Dock, 10, seed=0), 10)[0]
    assert (np.median(reward) > 9.5, ends.mean() > 0.8, score > 9) == (bool(terminated),) * 3
