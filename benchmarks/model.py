"""
The default world model against that of 0.2.0 and least squares, on frozen steps.

Run ``python benchmarks/model.py [SET ...] [--seed N]``. It takes about 15 minutes for all sets, and as long again the
first time, to record them. It updates ``logs/model.json``.

Each model is fitted as ``learn`` would fit it, a batch at a time, and predicts each of the last batches before it is
fitted on it. The model of 0.2.0 gets its usual gradient steps, and more until it has used as much CPU time as the
default. Those two add a history where the agent would, and least squares never has one.

The columns of the table:

- *1 step* and *5 steps* are the error, over that of predicting no change.
- *Effect* is the error in the difference that another action makes, over the true difference in the simulator.
- *Doubt* is the error that the model expects of itself. *Rank* is its rank correlation with the real error, and *Size*
  its size against the real error. *With noise* adds the noise that the model draws.
"""

import argparse
import json
import time
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import frozen_steps
import numpy as np
import torch as th
from scipy.stats import gmean, spearmanr

from sb3_pcmlp import PCMLP
from sb3_pcmlp.data import replay
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.imagination.rollout import replayed
from sb3_pcmlp.interfaces import Dynamics, FitData

RESULTS = Path(__file__).resolve().parents[1] / "logs" / "model.json"
SEVERAL_STEPS = frozen_steps.BRANCH_STEPS
N_DRAWS = 8


class PlainLeastSquares(Dynamics):
    def __init__(self, state_size: int, action_size: int) -> None:
        super().__init__()
        self.register_buffer("weights", th.zeros(state_size + action_size + 1, state_size, dtype=th.float64))

    def forward(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        return (self._table(state, action) @ self.weights).float()

    def fit(self, data: FitData, gradient_steps: int, batch_size: int, learning_rate: float) -> dict[str, float]:
        table = self._table(data.state, data.action)
        self.weights.copy_(th.linalg.lstsq(table, data.change.double(), rcond=1e-6, driver="gelsd").solution)
        return {}

    def _table(self, state: th.Tensor, action: th.Tensor) -> th.Tensor:
        return th.cat([state, action, th.ones_like(state[:, :1])], dim=1).double()


class Modeller(PCMLP):
    """An agent that learns its dynamics, and neither a reward nor a policy."""

    cpu_seconds, n_gradient_steps = 0.0, 0
    #: The CPU seconds to have used by the end of the next fit, if its usual gradient steps take less.
    budget = 0.0

    def _plan_policy(self, is_first: bool) -> dict[str, float]:
        return {}

    def _build_parts(self, *arguments: Any) -> None:
        super()._build_parts(*arguments)
        world = self.world_model
        fit = world.dynamics.fit

        def timed_fit(data: FitData, n_steps: int, batch_size: int, learning_rate: float) -> dict[str, float]:
            # A log is fitted just once, so the pace has to be measured on a copy.
            if self.budget and not self.n_gradient_steps:
                trial, start = (
                    self.settings.build("dynamics", *(part.shape[1] for part in data[:2])),
                    time.process_time(),
                )
                trial.fit(data, n_steps, batch_size, learning_rate)
                pace = (time.process_time() - start) / n_steps
            else:
                pace = self.cpu_seconds / max(self.n_gradient_steps, 1)
            if self.budget:
                n_steps = max(n_steps, round((self.budget - self.cpu_seconds) / pace))
            start = time.process_time()
            metrics = fit(data, n_steps, batch_size, learning_rate)
            self.cpu_seconds += time.process_time() - start
            self.n_gradient_steps += n_steps
            return metrics

        world.dynamics.fit, world.task.fit = timed_fit, lambda *_: {}


def stacked(values: Sequence[Any]) -> Any:
    return (
        {key: np.stack([value[key] for value in values]) for key in values[0]}
        if isinstance(values[0], dict)
        else np.stack(values)
    )


class Judge:
    """Collects one model's errors. They are norms over the columns, in units of each column's typical real change."""

    def __init__(self, agent: Modeller, frozen: frozen_steps.FrozenSteps) -> None:
        self.agent, self.branches = agent, frozen.branches
        self.values: dict[str, list[np.ndarray]] = defaultdict(list)
        codec = agent.world_model.codec.obs
        self.n_read, self.is_dynamic = codec.n_read, codec.is_dynamic[: codec.n_read]
        columns = list(zip(*frozen.steps, strict=True))
        obs, next_obs = (codec.encode(stacked(columns[index]))[:, : self.n_read] for index in (0, 3))
        ends = np.append(0, np.cumsum(np.logical_or(columns[4], columns[5])))
        last = SEVERAL_STEPS - 1
        several = (next_obs[last:] - obs[:-last])[ends[last:-1] == ends[: -last - 1]]
        changes = {1: next_obs - obs, SEVERAL_STEPS: several}
        self.units = {n_steps: np.sqrt((change**2).mean(axis=0)) for n_steps, change in changes.items()}

    def norms(self, differences: np.ndarray, n_steps: int) -> np.ndarray:
        counts = self.is_dynamic & (self.units[n_steps] > 0)
        return np.linalg.norm(differences[..., : self.n_read][..., counts] / self.units[n_steps][counts], axis=-1)

    def paths(self, obs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        states = replayed(self.agent.world_model, obs, actions).states
        return self.agent.world_model.moved(obs, states[0], states[1:])

    def test(self, start: int, stop: int) -> None:
        """Predict these steps, which the agent has stored and not yet fitted."""
        steps = replay.newest(self.agent.replay_buffer, self.agent.world_model.codec, stop - start)
        rows, lasts = steps.stretches(np.arange(steps.size), SEVERAL_STEPS)
        paths = self.paths(steps.obs, steps.action[rows])
        for n in (1, SEVERAL_STEPS):
            real, lasted = steps.next_obs[rows[n - 1]], lasts[n - 1]
            self.values[f"error {n}"].append(self.norms(paths[n - 1] - real, n)[lasted])
            self.values[f"change {n}"].append(self.norms(steps.obs - real, n)[lasted])
        self._test_doubt(steps)
        if branches := [branch for branch in self.branches if start <= branch.row <= stop - SEVERAL_STEPS]:
            codec, own = self.agent.world_model.codec, np.array([branch.row - start for branch in branches])
            actions = steps.action[rows[:, own]]
            actions[0] = codec.action.from_env(np.stack([branch.action for branch in branches]))
            real = np.stack([codec.obs.encode(stacked(branch.observations)) for branch in branches], axis=1)
            real, imagined = real - steps.next_obs[rows[:, own]], self.paths(steps.obs[own], actions) - paths[:, own]
            # An action that acts late is judged on the first step that shows it.
            shown = self.norms(real, 1).any(axis=1).argmax()
            self.values["effect error"].append(self.norms(imagined - real, 1)[shown])
            self.values["effect"].append(self.norms(real, 1)[shown])

    @th.no_grad()
    def _test_doubt(self, steps: Transitions) -> None:
        """In the units of states, as planners get it."""
        world, action = self.agent.world_model, th.as_tensor(steps.action)
        state, is_dynamic = world.scaler(steps.obs), th.as_tensor(world.codec.obs.is_dynamic)
        mean, draws = world.mean_next_state(state, action), [world.advance(state, action) for _ in range(N_DRAWS)]
        noise = th.stack([((drawn - mean) * is_dynamic).norm(dim=1) for drawn, _ in draws]).mean(dim=0)
        # A draw that leaves the trusted states has infinite doubt.
        doubt = th.stack([doubt for _, doubt in draws]).amin(dim=0)
        miss = ((mean - world.scaler(steps.next_obs)) * is_dynamic).norm(dim=1)
        for name, values in {"doubt": doubt, "doubt and noise": th.hypot(doubt, noise), "miss": miss}.items():
            self.values[name].append(values[doubt.isfinite()].numpy())

    def scores(self) -> dict[str, float]:
        values = {name: np.concatenate(parts) for name, parts in self.values.items()}
        means = {name: float(array.mean()) for name, array in values.items()}
        scores = {
            "one_step": means["error 1"] / means["change 1"],
            "several_steps": means[f"error {SEVERAL_STEPS}"] / means[f"change {SEVERAL_STEPS}"],
            "effect": means["effect error"] / means["effect"],
            "doubt_rank": spearmanr(values["doubt"], values["miss"])[0] if np.ptp(values["doubt"]) else 0.0,
            "doubt_size": means["doubt"] / means["miss"],
            "doubt_and_noise_size": means["doubt and noise"] / means["miss"],
            "cpu_seconds": self.agent.cpu_seconds,
            "history": self.agent.settings.history,
        }
        return {name: float(f"{value:.3g}") for name, value in scores.items()}


def compare(name: str, seed: int) -> dict[str, dict[str, float]]:
    frozen, recipe = frozen_steps.load(name), frozen_steps.RECIPES[name]
    spaces = frozen.observation_space, frozen.action_space
    models = {"default": None, "0.2.0": "noisy", "least squares": PlainLeastSquares}
    agents = {
        label: Modeller.from_spaces(*spaces, dynamics=part, seed=seed, device="cpu") for label, part in models.items()
    }
    judges = {label: Judge(agent, frozen) for label, agent in agents.items()}
    n_untested, size = recipe.n_steps - recipe.n_tested, agents["default"].steps_per_iteration
    stops = [n_untested, recipe.n_steps] if recipe.is_log else list(range(size, recipe.n_steps + 1, size))
    for start, stop in zip([0, *stops], stops, strict=False):
        batch = [stacked(column) for column in zip(*frozen.steps[start:stop], strict=True)]
        for label, agent in agents.items():
            agent.add_transitions(*batch)
            if start >= n_untested:
                judges[label].test(start, stop)
            if stop < recipe.n_steps:
                agent.update()
            agents["0.2.0"].budget = agents["default"].cpu_seconds
    return {label: judge.scores() for label, judge in judges.items()}


def table(results: dict[str, dict[str, dict[str, float]]]) -> str:
    """Each cell holds the default model's figure, and then those of 0.2.0's and of least squares."""
    errors, doubts = ("one_step", "several_steps", "effect"), ("doubt_rank", "doubt_size", "doubt_and_noise_size")
    titles = "Steps", "1 step", f"{SEVERAL_STEPS} steps", "Effect", "Doubt: rank", "Size", "With noise", "CPU seconds"
    rows = [titles, ["---"] * len(titles)]
    for name, models in results.items():
        pair = models["default"], models["0.2.0"]
        cells = [" / ".join(f"{scores[key]:.3f}" for scores in models.values()) for key in errors]
        cells += [" / ".join(f"{scores[key]:.2f}" for scores in pair) for key in doubts]
        rows.append([name, *cells, " / ".join(f"{scores['cpu_seconds']:.0f}" for scores in pair)])
    ratios = [gmean([models["default"][key] / models["0.2.0"][key] for models in results.values()]) for key in errors]
    rows.append(["Geometric mean, over 0.2.0's", *(f"{ratio:.2f}" for ratio in ratios), *[""] * 4])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare world models on frozen steps.")
    parser.add_argument("sets", nargs="*", help=f"of {', '.join(frozen_steps.RECIPES)} (default: all)")
    parser.add_argument("--seed", type=int, default=100, help="of the fits; the steps stay the same")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    if unknown := set(args.sets) - set(frozen_steps.RECIPES):
        parser.error(f"There are no steps of {sorted(unknown)}. Choose from {list(frozen_steps.RECIPES)}.")
    th.set_num_threads(1)
    for name in args.sets or frozen_steps.RECIPES:
        with warnings.catch_warnings(action="ignore"):
            scores = compare(name, args.seed)
        results = (json.loads(args.out.read_text()) if args.out.exists() else {}) | {name: scores}
        results = {name: results[name] for name in frozen_steps.RECIPES if name in results}
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.out.write_text(json.dumps(results, indent=1) + "\n")
    print(table(results))


if __name__ == "__main__":
    main()
