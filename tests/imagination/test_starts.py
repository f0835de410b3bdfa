import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.imagination.starts import favouring_rewards
from tests.envs import Counter, posed, tiny


@pytest.mark.slow
@pytest.mark.parametrize("n_envs", [1, 2])
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_recent_share_of_the_draws_decay_with_age_over_three_iterations(share, n_envs):
    agent = tiny(DummyVecEnv([lambda: Counter(999)] * n_envs), learning_starts=999, steps_per_iteration=10).learn(200)
    agent.plan(n_updates=0)
    newest = 170 / n_envs

    def shares_of_the_newest(recent_share):
        job = posed(agent, recent_share)
        starts = agent.cover.scaler.restore(job.task.starts)
        return job.probability[job.steps.obs[:, 0] >= newest].sum(), (starts > newest - 0.5).mean()

    fitted, started = shares_of_the_newest(share)
    recent = 1 - np.exp(-1)
    assert fitted == pytest.approx((1 - share) * shares_of_the_newest(0)[0] + share * recent, abs=0.002)
    assert started == pytest.approx((1 - share) * 0.15 + share * recent, abs=0.02)


def test_a_share_of_the_starts_leads_up_to_a_high_reward_within_its_episode():
    rows, uniform = np.arange(40), np.full(40, 1 / 40)
    rewards = 2.0 * (rows == 15) + (rows == 24)
    steps = Transitions(rows, rows, rewards, rows, rows < 0, rows < 0, rows % 20 != 19)
    claims = 4 * ((rows > 5) & (rows <= 15)) + ((rows >= 20) & (rows <= 24))
    np.testing.assert_allclose(favouring_rewards(uniform, steps, rewards, 0.3), 0.7 / 40 + 0.3 * claims / 45)
    np.testing.assert_array_equal(favouring_rewards(uniform, steps, np.ones(40), 0.3), uniform)
