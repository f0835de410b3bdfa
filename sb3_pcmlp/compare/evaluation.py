"""Training an agent while evaluating it on a fixed grid of real steps."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, sync_envs_normalization
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_pcmlp.compare.curve import Evaluation, next_step
from sb3_pcmlp.compare.run import Run
from sb3_pcmlp.core.codec import ActionCodec
from sb3_pcmlp.core.rules import Rule
from sb3_pcmlp.data.collector import reported_success
from sb3_pcmlp.sb3.masked_envs import playing_on

_MAX_EPISODE_STEPS = 100_000


def train_on_grid(
    run: Run,
    model: BaseAlgorithm,
    eval_env: VecEnv,
    earlier: Sequence[Evaluation] = (),
    note: Callable[[BaseAlgorithm, list[Evaluation]], None] | None = None,
) -> tuple[list[Evaluation], bool]:
    """Train ``model`` until the run is over. Return its evaluations, and whether any in the budget followed an update.

    :param run: The budget, the grid and the threshold.
    :param model: An agent with its env: a new one, or the one that had the ``earlier`` evaluations.
    :param eval_env: A separate env with the same wrappers.
    :param note: Called after each evaluation, with the clocks stopped. Without it, nothing is logged.
    """
    if note is None:
        # SB3's default logger leaves a temporary folder behind.
        model.set_logger(Logger(None, []))
    grid = model.env = _EvaluationGrid(run, model, eval_env, earlier, note)
    with contextlib.suppress(_RunOver):
        # Tuned schedules keep the length they were tuned for, also where the budget cuts them short.
        for total in (max(run.steps, int(run.hyperparams.get("n_timesteps", 0))), run.steps + run.eval_every):
            if total > grid.steps:
                model.learn(total - grid.steps, reset_num_timesteps=grid.steps == 0)
            grid.evaluate_if_due()
        raise RuntimeError(f"Training ended after {grid.steps} real steps, before the budget of {run.steps}.")
    return grid.curve, grid.updated


def rule_on_grid(run: Run, rule: Any, eval_env: VecEnv) -> list[Evaluation]:
    """Return the evaluations of a user's controller, on the same episodes as the agents'."""
    curve: list[Evaluation] = []
    while (step := next_step(run, curve)) is not None:
        controller = playing_on(eval_env, Rule(rule, eval_env.observation_space, eval_env.action_space))
        curve.append(Evaluation(step, *_scores(run, controller, eval_env, step), 0.0, 0.0))
    return curve


def random_return(run: Run, eval_env: VecEnv) -> float | None:
    """Return the mean return of uniformly random actions, or ``None`` if the env fails under them or never ends."""
    try:
        return _scores(run, playing_on(eval_env, _RandomActions(eval_env, run.seed)), eval_env, step=0)[0]
    except Exception:
        # A line in a plot is not worth a finished run.
        return None


class _RunOver(Exception):
    pass


class _EvaluationGrid(VecEnvWrapper):
    """Evaluates just before the real step that follows a grid point.

    By then any update due at that point is done, whether the algorithm calls its callbacks before or after updating.
    """

    def __init__(self, run: Run, model: BaseAlgorithm, eval_env: VecEnv, earlier: Sequence[Evaluation], note: Any):
        assert model.env is not None
        super().__init__(model.env)
        self.steps, self.curve = model.num_timesteps if earlier else 0, list(earlier)
        self.updated = bool(earlier) and model._n_updates > 0
        self._run, self._model, self._eval_env, self._note = run, model, eval_env, note
        self._due = next_step(run, self.curve)
        self._clock_origin = _clocks() - (earlier[-1][-2:] if earlier else 0)

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_async(self, actions: np.ndarray) -> None:
        self.evaluate_if_due()
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        self.steps += self.num_envs
        return self.venv.step_wait()

    def evaluate_if_due(self) -> None:
        while self._due is not None and self.steps >= self._due:
            elapsed = _clocks() - self._clock_origin
            self.updated |= self._due <= self._run.steps and self._model._n_updates > 0
            with _random_streams_restored():
                scores = self._evaluate(self._due)
            cpu_seconds, wall_seconds = elapsed.round(3).tolist()
            self.curve.append(Evaluation(self._due, *scores, cpu_seconds, wall_seconds))
            if self._note:
                self._note(self._model, self.curve)
            self._due = next_step(self._run, self.curve)
            self._clock_origin = _clocks() - elapsed
        if self._due is None:
            raise _RunOver

    def _evaluate(self, step: int) -> tuple[float, float, float | None]:
        if self._model.get_vec_normalize_env() is not None:
            sync_envs_normalization(self.venv, self._eval_env)
        return _scores(self._run, playing_on(self._eval_env, self._model), self._eval_env, step)


class _RandomActions:
    takes_masks = True

    def __init__(self, env: VecEnv, seed: int):
        self._env, self._generator = env, np.random.default_rng(seed)
        env.action_space.seed(seed)

    def predict(self, *_: Any, action_masks: Any = None, **__: Any) -> tuple[np.ndarray, None]:
        if action_masks is None:
            return np.array([self._env.action_space.sample() for _ in range(self._env.num_envs)]), None
        codec, masks = (
            ActionCodec(self._env.action_space),
            np.asarray(action_masks, float).reshape(self._env.num_envs, -1),
        )
        return codec.to_env(codec.from_vector(th.as_tensor(masks + self._generator.random(masks.shape))).numpy()), None


def _scores(run: Run, agent: PolicyPredictor, eval_env: VecEnv, step: int) -> tuple[float, float, float | None]:
    # New episodes at each grid point, so that a second pass is new evidence; the same ones for every algorithm.
    eval_env.seed(int(np.random.default_rng([run.seed, step]).integers(2**31)))
    successes = []

    def watch(local_vars: dict[str, Any], _globals: dict[str, Any]) -> None:
        success = reported_success(local_vars["info"])
        if local_vars["done"] and success is not None:
            successes.append(float(success))
        if local_vars["current_lengths"].max() > _MAX_EPISODE_STEPS:
            raise ValueError(
                f"An evaluation episode has not ended after {_MAX_EPISODE_STEPS:,} steps. "
                "Give the env a time limit: --env-kwargs max_episode_steps:1000"
            )

    mean, std = evaluate_policy(agent, eval_env, run.eval_episodes, callback=watch)
    if not np.isfinite(mean):
        raise ValueError(f"The mean return of the evaluation at step {step} is {mean}.")
    # Some envs report success only once it happens, so an episode without the key is a failure.
    success_rate = sum(successes) / run.eval_episodes if successes else None
    return float(f"{mean:.7g}"), float(f"{std:.4g}"), success_rate


def _clocks() -> np.ndarray:
    return np.array([time.process_time(), time.perf_counter()])


@contextlib.contextmanager
def _random_streams_restored() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with th.random.fork_rng(devices=[]):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)
