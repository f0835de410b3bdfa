"""Measuring a learning agent: its model's errors, and what its policy should earn."""

import math
from collections.abc import Callable

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.scaler import Scaler
from sb3_pcmlp.core.snapshots import Stateful
from sb3_pcmlp.data import collector
from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.data.returns import Source
from sb3_pcmlp.diagnosis.forecast import Errors, column_errors
from sb3_pcmlp.diagnosis.report import Interval
from sb3_pcmlp.imagination.rollout import Actor, episode_rewards
from sb3_pcmlp.world_model.model import WorldModel

_FEWEST_MEASURED, _MOST_MEASURED = 20, 2000
_N_EPISODES = 48
# For an env that has shown no time limit; and the most steps that are imagined. Later ones earn as the last of those.
_USUAL_LENGTH, _LONGEST = 1000, 2000
# Returns are checked each time the real steps have grown by this factor.
_CHECK_GROWTH = 1.5
_RECENT_EPISODES = 10
# However well real and imagined returns agree, the model may be off by this share of the return and its gain.
_LEAST_DOUBT = 0.03
_HELD_OUT_SHARE = 0.2


class LearningMonitor(Stateful):
    """
    It keeps its own measurements, and changes nothing else. Times are counts of real steps.

    :param new_world_model: Makes an untrained model like the agent's
    """

    saved = "error_fields", "error_ratios", "return_checks", "time_limit"
    of_networks, of_columns = ("return_checks",), ("error_fields", "error_ratios")

    def __init__(
        self, experience: Experience, world_model: WorldModel, new_world_model: Callable[[Codec, Scaler], WorldModel]
    ) -> None:
        self.experience, self.world_model, self._new_world_model = experience, world_model, new_world_model
        #: The fields of the :class:`Errors` on the latest batch that the model had not been fitted on.
        self.error_fields: tuple | None = None
        #: The ``ratio`` of those errors, for the last two batches.
        self.error_ratios: list[float] = []
        #: Now and then: the time, and the collecting policy's imagined and real returns.
        self.return_checks: list[tuple[int, float, float]] = []
        #: That of the env's ``TimeLimit``.
        self.time_limit: int | None = None

    def note_env(self, env: VecEnv | None) -> None:
        self.time_limit = collector.time_limit(env) if env else self.time_limit

    def forget_returns(self) -> None:
        """The env is another one now, so its returns cannot be compared with the old."""
        self.return_checks = []

    def one_step_errors(self) -> np.ndarray | None:
        """
        The model's error in each column of the observation, and then in the reward.

        That on new steps overstates it, since an explorer leaves the known states, and that on fitted ones understates
        it. This is their geometric mean.
        """
        if not self.error_fields:
            return None
        new, fitted = (
            Errors(*self.error_fields),
            column_errors(self.world_model, self.experience.newest(_MOST_MEASURED)),
        )
        return np.sqrt(np.append(new.one_step, new.reward) * np.append(fitted.one_step, fitted.reward))

    def measure_new_steps(self) -> None:
        """Test the model on the steps that it is about to be fitted on."""
        if not self.world_model.is_fitted:
            return
        if (new := self.experience.newest(min(self.experience.n_unfitted, _MOST_MEASURED))).size >= _FEWEST_MEASURED:
            errors = column_errors(self.world_model, new)
            self.error_fields, self.error_ratios = tuple(errors), [*self.error_ratios[-1:], errors.ratio]

    def errors(self, gradient_steps: int, batch_size: int, learning_rate: float) -> Errors | None:
        """The latest held-out errors. After a single fit there are none, so a new model is fitted on most steps."""
        if self.error_fields is not None:
            return Errors(*self.error_fields)
        steps, is_table = self.experience.steps(), self.experience.codec.obs.is_numbered
        is_held_out = np.arange(steps.size) >= steps.size - min(_HELD_OUT_SHARE * steps.size, _MOST_MEASURED)
        if not self.world_model.is_fitted or is_held_out.sum() < _FEWEST_MEASURED or is_table:
            return None
        model = self.world_model.copied()
        for name, parameter in model.named_parameters():
            parameter.data.normal_(0, 0.1 if "bias" in name else max(parameter.shape[-1], 1) ** -0.5)
        model.dynamics = self._new_world_model(model.codec, model.scaler).dynamics.to(model.change_scale.device)
        fitted = steps.kept(~is_held_out)
        model.fit(fitted, np.full(fitted.size, 1 / fitted.size), gradient_steps, batch_size, learning_rate)
        return column_errors(model, steps.kept(is_held_out))

    def check_returns(self, act: Actor | None) -> None:
        """Now and then, note what the model expects of the policy that has just taken real steps, and what it got."""
        checks, time, progress = self.return_checks, self.experience.n_seen, self.experience.returns.progress()
        if not (act and progress and self.world_model.is_fitted) or (checks and time < _CHECK_GROWTH * checks[-1][0]):
            return
        if self.experience.has_new_return():
            checks.append((time, float(self.imagined_returns(act)[-1].mean()), progress.recent))

    def imagined_returns(self, act: Actor, n_episodes: int = _N_EPISODES) -> np.ndarray:
        """
        Of episodes from where real ones have started. The first row is at the time limit. Where none is known, that
        may be anywhere from the longest real episode, which is the second row, upwards.
        """
        reservoir = self.experience.reservoir
        starts = reservoir.read_episode_starts()
        starts = starts if len(starts) else reservoir.view()[0].obs[:1]
        start = self.world_model.scaler(
            starts[th.randperm(max(n_episodes, len(starts)))[:n_episodes].numpy() % len(starts)]
        )
        length, clock = self.episode_length(), self.experience.clock
        shortest = length if clock.time_limit or self.time_limit else min(clock.longest or length, length)
        rewards = episode_rewards(self.world_model, act, start, min(length, _LONGEST)).double()
        later = rewards[len(rewards) // 2 :].mean(dim=0)
        totals = [rewards[:n].sum(dim=0) + max(n - _LONGEST, 0) * later for n in (length, shortest)]
        return th.stack(totals).cpu().numpy()

    def episode_length(self) -> int:
        """The mean of the latest episodes that were cut short, or else the time limit."""
        episodes = self.experience.returns.episodes(Source.UNTRAINED) + self.experience.returns.episodes(Source.TASK)
        if lengths := [episode.length for episode in episodes if episode.terminated == 0][-_N_EPISODES:]:
            return round(float(np.mean(lengths)))
        return self.experience.clock.time_limit or self.time_limit or _USUAL_LENGTH

    def real_returns(self) -> dict[str, float]:
        returns = self.experience.returns
        groups = {"untrained": returns.episodes(Source.UNTRAINED), "logged": returns.episodes(Source.LOG)}
        groups["task policy"] = returns.episodes(Source.TASK)[-_RECENT_EPISODES:]
        return {name: float(np.mean([episode.total for episode in group])) for name, group in groups.items() if group}

    def expected_return(self, imagined: np.ndarray | None, errors: Errors | None) -> Interval:
        """The model's figure, widened by what is known of how far it can be trusted."""
        progress = self.experience.returns.progress()
        if imagined is None or not np.isfinite(imagined).all():
            real = [progress.recent, progress.best] if progress else [math.nan]
            noise = 2 * progress.noise if progress else 0.0
            return Interval(min(real) - noise, real[0], max(real) + noise)
        (least, most), imagined = np.sort(imagined.mean(axis=1)), imagined[0]
        mean, n_starts = float(imagined.mean()), len(self.experience.reservoir.read_episode_starts())
        baseline = self.experience.returns.baseline(self.episode_length())
        size = max(abs(mean), abs(mean - baseline) if math.isfinite(baseline) else 0.0)
        doubt = _LEAST_DOUBT * size + 2 * float(imagined.std()) / math.sqrt(min(len(imagined), max(n_starts, 1)))
        # The model's bias is taken from the last check against real episodes, or else from single steps.
        if self.return_checks:
            miss = self.return_checks[-1][1] - self.return_checks[-1][2]
        else:
            # Without the clipping, one large reward that the model missed would count as missed in every step.
            miss = float(np.clip(errors.reward_bias * self.episode_length(), -size / 2, size / 2)) if errors else 0.0
        low, high = least - doubt - max(miss, 0.0), most + doubt - min(miss, 0.0)
        if progress:
            # `predict` does not fall far behind what real episodes have shown.
            high = max(high, progress.recent + progress.noise)
            low = min(low, progress.best) if miss > 0 else low
        return Interval(float(low), mean - miss / 2, float(high))
