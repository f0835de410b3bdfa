"""Is ``predict`` better than the user's own controller? Both play the same episodes, real or imagined."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
import torch as th
from gymnasium.spaces import Box
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.randomness import seeded
from sb3_pcmlp.data.adapter import ObservationAdapter
from sb3_pcmlp.diagnosis import counterfactual
from sb3_pcmlp.diagnosis.counterfactual import Controller, gains_per_step, mean_outcome
from sb3_pcmlp.diagnosis.monitor import LearningMonitor
from sb3_pcmlp.diagnosis.report import UNKNOWN, Interval
from sb3_pcmlp.sb3.masked_envs import playing_on
from sb3_pcmlp.world_model.table import TableModel

_N_IMAGINED, _LONGEST = 128, 1000
# With fewer real episodes than this, the env is taken for a plant that is never reset.
_FEWEST_STARTS = 5
# The model flatters a policy that was planned in it. So the interval widens by this share of the gain, and its lower
# end drops by this share of the imagined return beyond that of real episodes.
_OWN_DOUBT, _UNPROVEN_DOUBT = 0.3, 0.5
# This share of the mean reward keeps a rounding error from deciding the verdict.
_LEAST_SHARE = 1e-3
# With counts, the doubt is this many standard deviations of the rewards, over the root of the number of steps. A queue
# adds up a small sampling error in a rate.
_DOUBT_BY_CHANCE = 10.0
# The same for noise in the rewards. Of several equal actions, the policy takes the one that was luckiest.
_DOUBT_BY_NOISY_REWARDS = 8.0


def on_real_episodes(agent: Any, baseline: Any, env: VecEnv, n_episodes: int, longest: int) -> Interval:
    """
    With Student's 95% interval over the pairs of episodes. Both take the env's own readings.

    :param longest: An episode that has not ended is stopped after this many steps
    """
    env = env.venv if isinstance(env, VecNormalize) else env
    if unwrap_vec_normalize(env):
        raise ValueError("`env` has a VecNormalize inside another wrapper. Give the env with its own readings.")
    seeds = np.random.randint(2**30, size=-(-n_episodes // env.num_envs)).tolist()
    played = [[_play(playing_on(env, each), env, seed, longest) for seed in seeds] for each in (agent, baseline)]
    gains = gains_per_step(*(np.hstack(episodes) for episodes in played))
    doubt = scipy.stats.t.ppf(0.975, len(gains) - 1) * scipy.stats.sem(gains)
    return Interval(*(float(gains.mean() + sign * doubt) for sign in (-1, 0, 1)))


def _play(controller: Any, env: VecEnv, seed: int, longest: int) -> np.ndarray:
    """Rows: the return and the length of each env's first episode."""
    env.seed(seed)
    obs, state, starts = env.reset(), None, np.ones(env.num_envs, dtype=bool)
    totals, is_running = np.zeros((2, env.num_envs)), starts.copy()
    # An env may draw from the global generator.
    with seeded(th.device("cpu"), seed):
        while is_running.any() and totals[1].max() < longest:
            action, state = controller.predict(obs, state, starts, deterministic=True)
            obs, rewards, starts, _ = env.step(action)
            totals += np.stack([rewards, np.ones_like(rewards)]) * is_running
            is_running &= ~starts
    return totals


def in_the_model(monitor: LearningMonitor, own: Callable[[], Controller], baseline: Any) -> Interval:
    """:param own: Makes the agent's controller, for one run"""
    experience, world_model = monitor.experience, monitor.world_model
    if experience.codec.obs.encoders:
        raise ValueError("The model does not imagine images, so a baseline cannot act in it. Give `env` too.")
    steps, starts = experience.steps(), experience.reservoir.read_episode_starts()
    # Set points change by themselves, which only the real steps show.
    has_set_points = not (experience.codec.obs.has_goal or world_model.is_physical.all())
    is_plant = (len(starts) < _FEWEST_STARTS or has_set_points) and experience.codec.action.is_continuous
    other = acting(baseline, experience.codec)
    if is_plant and (gain := counterfactual.expected_gain(world_model, steps, own(), other)):
        return gain.interval
    starts = starts if len(starts) else steps.obs
    obs, seed = th.as_tensor(starts[np.random.randint(len(starts), size=_N_IMAGINED)]), np.random.randint(2**30)
    length = min(monitor.episode_length(), _LONGEST)
    played = [_imagine(monitor, act, obs, length, seed) for act in (own(), other)]
    gains, longer = gains_per_step(*played), max(each[1].mean() for each in played)
    if not np.isfinite(gains).all():
        return UNKNOWN
    mean = float(gains.mean())
    doubts = 2 * scipy.stats.sem(gains), _OWN_DOUBT * mean
    by_chance = _DOUBT_BY_CHANCE / math.sqrt(experience.n_seen) * bool(world_model.is_whole.any())
    known = steps.with_outcomes()
    rewards = world_model.task_rewards(known)
    noise = (rewards - mean_outcome(world_model, known.obs, known.action, known.next_obs)[0]).std()
    by_rarity = 2 * sum(each[2].mean() for each in played) / longer
    by_noise = (_DOUBT_BY_NOISY_REWARDS / math.sqrt(experience.n_seen) + by_rarity) * noise
    doubt = math.hypot(*doubts, by_chance * rewards.std(), _LEAST_SHARE * rewards.mean(), by_noise)
    # The policy has sought out the model's errors. So what it earns beyond real episodes is partly put down to them.
    shown = max(monitor.real_returns().values(), default=length * rewards.mean())
    unproven = max(played[0][0].mean() - shown, 0.0) / longer
    return Interval(float(mean - doubt - _UNPROVEN_DOUBT * unproven), mean, mean + doubt)


@th.no_grad()
def _imagine(monitor: LearningMonitor, act: Controller, obs: th.Tensor, length: int, seed: int) -> np.ndarray:
    """As :func:`_play`. A third row sums ``1 / sqrt(real visits)`` over the steps of a table, and is otherwise 0."""
    world_model, device = monitor.world_model, monitor.world_model.change_scale.device
    obs, totals, is_running = obs.to(device), np.zeros((3, len(obs))), np.ones(len(obs))
    for time in range(length):
        state, action = world_model.scaler(obs), act(obs).to(device)
        with seeded(device, seed, time):
            next_state = world_model.draw_unlimited(state, action)[0]
        if isinstance(world_model, TableModel):
            visits = world_model.dynamics.visits(world_model.pairs(state, action))
            # A table knows nothing of an action that it has not seen.
            totals[0] += np.where((visits == 0) & (is_running > 0.5), np.nan, 0.0)
            totals[2] += is_running / np.sqrt(visits.clip(min=1))
        next_obs = world_model.moved(obs.cpu().numpy(), state, next_state)
        rewards, ends = mean_outcome(world_model, obs.cpu().numpy(), action, next_obs)
        totals[:2] += np.stack([rewards, np.ones_like(rewards)]) * is_running
        obs, is_running = th.as_tensor(next_obs, device=device), is_running * (1 - ends)
        if is_running.max() < 1e-3:
            break
    return totals


def acting(predictor: Any, codec: Codec) -> Controller:
    """Anything with SB3's ``predict`` on the env's own readings, for one run in the model."""
    state, is_first = None, True

    def act(rows: th.Tensor) -> th.Tensor:
        nonlocal state, is_first
        obs, starts = codec.obs.decode(rows.cpu().numpy()), np.full(len(rows), is_first)
        (actions, state), is_first = predictor.predict(obs, state, starts, deterministic=True), False
        return codec.action.to_vector(th.as_tensor(codec.action.from_env(np.asarray(actions)))).to(rows.device)

    return act


class OnRawReadings:
    """An agent or a policy of ours that takes the env's own readings, even if it was trained under ``VecNormalize``."""

    takes_masks = True

    def __init__(self, predictor: Any, front: ObservationAdapter) -> None:
        self._predictor, self._front = predictor, front

    def predict(self, obs: Any, *args: Any, **kwargs: Any) -> Any:
        front, codec = self._front, self._front.codec.obs
        if front.has_wrapper:
            rows = front.from_raw(th.as_tensor(codec.encode(obs)[:, : codec.n_read]).to(front.wrapper_std))
            values = ((rows[:, : codec.n_read] - front.wrapper_mean) / front.wrapper_std).cpu().numpy()
            # The wrapper normalises only a Box, and leaves it as floats.
            boxes = {key: f for key, f in codec.fields.items() if isinstance(f.space, Box) and not f.is_coded}
            obs = codec.join(
                codec.split(obs) | {key: values[:, f.columns].reshape(-1, *f.shape) for key, f in boxes.items()}
            )
        return self._predictor.predict(obs, *args, **kwargs)
