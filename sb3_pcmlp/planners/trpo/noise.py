"""How much action noise a task can bear."""

import math
from collections.abc import Callable

import torch as th

from sb3_pcmlp.core.randomness import seeded
from sb3_pcmlp.imagination.episodes import Problem
from sb3_pcmlp.imagination.rollout import rollout

#: On the actions' scale of [-1, 1].
LEAST_NOISE, MOST_NOISE = 0.2, 0.5
# What noise may cost in a step, in standard deviations of the rewards.
_MOST_COST = 0.4
_N_EPISODES, _N_STEPS = 128, 20


@th.no_grad()
def affordable_noise(task: Problem, mean_action: Callable[[th.Tensor], th.Tensor], tolerance: float = 1.0) -> float:
    """
    The largest noise that lowers the imagined reward per step only a little, if that loss is quadratic in the noise.

    The steps that an ending cuts off are no loss: it leads to a fresh start, and shows the model where the limits are.
    A task's own ``ending_cost`` does count.

    :param tolerance: Multiplies what the noise may cost
    """
    seed = int(th.randint(2**31, ()))

    def reward_per_step(noise: float) -> float:
        def act(_time: int, state: th.Tensor) -> tuple[th.Tensor]:
            mean = mean_action(state)
            return ((mean + noise * th.randn_like(mean)).clamp(-1, 1),)

        with seeded(task.starts.device, seed):
            path = rollout(task.simulator.expected_step, act, task.starts[-_N_EPISODES:], _N_STEPS)
        rewards, ends, drift = path.effects
        is_running = th.cat([th.ones_like(ends[:1]), ((1 - ends) * drift.isfinite())[:-1]]).cumprod(dim=0)
        return float((is_running * rewards).nansum() / is_running.sum())

    excess = (reward_per_step(0.0) - reward_per_step(MOST_NOISE)) / (tolerance * _MOST_COST * task.reward_scale)
    return max(MOST_NOISE / math.sqrt(excess), LEAST_NOISE) if excess > 1 else MOST_NOISE
