"""However replay buffers overlap, each step is stored once and counted once."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env

from sb3_pcmlp import PCMLP
from tests.envs import TINY_MBPO, stored, tiny

pytestmark = pytest.mark.filterwarnings("ignore:The replay buffer lacks")


def pendulum():
    return gym.make("Pendulum-v1")


def holds_once(agent, n_steps):
    steps = stored(agent)
    assert steps.size == len(np.unique(steps.obs, axis=0)) == n_steps
    assert agent.cover.reservoir.read()[1].sum() == n_steps


def checkpoints(agent, folder):
    for n_steps in (20, 40):
        agent.learn(20, reset_num_timesteps=False).save_replay_buffer(folder / str(n_steps))
    return agent


@pytest.mark.parametrize("n_envs", [1, 2])
@pytest.mark.parametrize("order", [(20, 40), (40, 20)])
def test_two_checkpoints_of_one_run(tmp_path, order, n_envs):
    checkpoints(tiny(make_vec_env(pendulum, n_envs)), tmp_path).save(tmp_path / "agent")
    for agent in (PCMLP.load(tmp_path / "agent"), tiny(pendulum())):
        for n_steps in order:
            agent.load_replay_buffer(tmp_path / str(n_steps))
        holds_once(agent, 40)


def test_two_checkpoints_of_another_algorithm(tmp_path):
    checkpoints(SAC("MlpPolicy", pendulum(), buffer_size=100, seed=1), tmp_path)
    agent, mbpo = tiny(pendulum()), tiny(pendulum(), **TINY_MBPO)
    for n_steps in (20, 40, 20):
        agent.load_replay_buffer(tmp_path / str(n_steps))
        mbpo.load_replay_buffer(tmp_path / str(n_steps))
    holds_once(agent, 40)
    assert stored(mbpo).size == 40


def test_starting_data_and_the_agents_own_buffer_after_a_restart(tmp_path):
    checkpoints(SAC("MlpPolicy", pendulum(), buffer_size=100, seed=1), tmp_path)
    agent = tiny(pendulum())
    agent.load_replay_buffer(tmp_path / "40")
    agent.learn(20).save(tmp_path / "agent")
    agent.save_replay_buffer(tmp_path / "own")
    agent = PCMLP.load(tmp_path / "agent")
    for name in ("40", "40", "own"):
        agent.load_replay_buffer(tmp_path / name)
    holds_once(agent, 60)


def test_two_copies_of_an_agent_share_their_new_steps(tmp_path):
    checkpoints(tiny(pendulum()), tmp_path).save(tmp_path / "agent")
    for seed in (1, 2):
        agent = PCMLP.load(tmp_path / "agent", pendulum(), seed=seed)
        agent.load_replay_buffer(tmp_path / "40")
        agent.learn(20).save_replay_buffer(tmp_path / f"copy{seed}")
    agent.load_replay_buffer(tmp_path / "copy1")
    holds_once(agent, 80)


def test_in_a_finite_world_steps_that_are_alike_by_chance_all_count(tmp_path):
    agents = [tiny(gym.make("FrozenLake-v1"), seed=seed, learning_starts=1000).learn(200) for seed in (0, 1)]
    agents[1].save_replay_buffer(tmp_path / "other")
    for _ in range(2):
        agents[0].load_replay_buffer(tmp_path / "other")
        assert stored(agents[0]).size == 400
