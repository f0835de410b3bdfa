import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.planners import PLANNERS
from tests.envs import Counter, tiny


def test_a_planner_reads_the_real_steps_in_order_and_those_that_replay_has_lost():
    class Reading(PLANNERS["trpo-slope"]):
        def __init__(self, context, **options):
            super().__init__(context, **options)
            self.experience = context.experience

        def update(self, task, exploration):
            read.append(self.experience.steps())
            return {}

    read = []
    agent = tiny(Counter(99), planner=Reading).learn(20)
    assert read[0].obs[:, 0].tolist() == list(range(20)) and read[0].continues[:-1].all()
    agent.replay_buffer = ReplayBuffer(8, agent.observation_space, agent.action_space, "cpu")
    agent.replay_buffer.add(*np.zeros((5, 1)), [{}])
    agent.learn(20, reset_num_timesteps=False)
    assert read[1].obs[:8, 0].tolist() == list(range(32, 40)) and set(read[1].obs[:, 0]) == set(range(40))


@pytest.mark.parametrize(("width", "n_read"), [(4, 40_000), (128, 16_384), (1024, 4096)])
def test_fewer_steps_are_read_of_wide_observations(width, n_read):
    codec = Codec(spaces.Box(-1, 1, (width,)), spaces.Box(-1, 1, (1,)))
    buffer = ReplayBuffer(n_read + 1000, codec.obs.space, codec.action.space, "cpu")
    buffer.full = True
    experience = Experience(codec, buffer)
    experience.n_seen = buffer.size()
    assert experience.steps().size == n_read
