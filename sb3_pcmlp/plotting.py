"""
Plots of what an agent has seen and what its world model predicts. They need the ``plot`` extra.

Dimensions index the flattened observation: a Dict's entries in the order of their keys, with categories one-hot.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

try:
    from matplotlib import pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.collections import LineCollection
    from matplotlib.figure import Figure
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "Plotting needs the 'plot' extra: pip install 'PATH/TO/sb3_pcmlp[plot]'", name=error.name
    ) from error

from sb3_pcmlp import MBPO, PCMLP
from sb3_pcmlp.core import checks
from sb3_pcmlp.core.randomness import seeded
from sb3_pcmlp.data import replay
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.diagnosis.step_responses import step_responses
from sb3_pcmlp.imagination.rollout import replayed

__all__ = [
    "plot_coverage",
    "plot_diagnostics",
    "plot_model_error",
    "plot_rollouts",
    "plot_signals",
    "plot_step_responses",
]

_GRID_SIZE = 60
_NEIGHBOURS = 8
_MAX_STEPS = 50_000
_STRETCHES_TRIED, _SIGNALS_SHOWN = 200, 8


def plot_coverage(model: PCMLP, dims: Sequence[int] | None = None, ax: Axes | None = None) -> Axes:
    """
    The visited states, over a heat map of the uncertainty from which the bonus is made.

    At each point, the other dimensions and the action come from the nearest visited states.
    """
    model._require_data()
    steps = model.cover.reservoir.read()[0]
    ax, (x, y) = _plane(model, dims, ax)
    points = steps.obs[:, [x, y]]
    low, size = points.min(axis=0), np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1.0)
    ticks = np.linspace(-0.15, 1.15, _GRID_SIZE)
    grid = np.stack(np.meshgrid(ticks, ticks), axis=-1).reshape(-1, 2)
    unit = (points - low) / size
    nearest = np.stack([np.argsort(((unit - point) ** 2).sum(axis=1))[:_NEIGHBOURS] for point in grid])
    obs = steps.obs[nearest]
    # Copies of a plotted column, such as a goal env's `achieved_goal`, have to move with it.
    for axis, dim in enumerate((x, y)):
        copies = (steps.obs == steps.obs[:, [dim]]).all(axis=0)
        obs[..., copies] = (low + grid * size)[:, None, [axis]]
    heat = model.cover.uncertainty(obs.reshape(-1, obs.shape[-1]), steps.action[nearest.ravel()])
    heat = heat.reshape(_GRID_SIZE, _GRID_SIZE, -1).mean(axis=-1)
    image = ax.pcolormesh(low[0] + ticks * size[0], low[1] + ticks * size[1], heat, cmap="YlOrRd")
    ax.figure.colorbar(image, ax=ax, label="uncertainty")
    ax.scatter(points[:, 0], points[:, 1], s=1, c="black", alpha=0.3, linewidths=0)
    ax.set_title("Visited states and the bonus")
    return ax


def plot_rollouts(
    model: PCMLP | MBPO,
    dims: Sequence[int] | None = None,
    n_rollouts: int = 20,
    length: int = 50,
    ax: Axes | None = None,
) -> Axes:
    """Real trajectories from the replay buffer, and what the model imagines from the same starts and actions."""
    real, imagined = _replay_in_model(model, n_rollouts, length)
    ax, (x, y) = _plane(model, dims, ax)
    for paths, colour, label in ((real, "black", "real"), (imagined, "tab:red", "imagined")):
        ax.add_collection(LineCollection(list(paths[..., [x, y]]), colors=colour, linewidths=1, label=label))
    ax.scatter(real[:, 0, x], real[:, 0, y], s=12, c="black")
    ax.autoscale()
    ax.legend()
    ax.set_title("Imagined rollouts over real ones")
    return ax


def plot_model_error(model: PCMLP | MBPO, length: int = 50, n_rollouts: int = 500, ax: Axes | None = None) -> Axes:
    """How far imagined states stray from real ones as a rollout goes on: the median, and the middle 80%."""
    real, imagined = _replay_in_model(model, n_rollouts, length)
    errors = (
        model.world_model.scaler.difference(imagined - real)[..., : model.world_model.codec.obs.n_read]
        .square()
        .mean(dim=-1)
        .sqrt()
        .cpu()
        .numpy()
    )
    errors = errors[:, ~np.isnan(errors).all(axis=0)]
    low, median, high = np.nanpercentile(errors, [10, 50, 90], axis=0)
    ax = ax or plt.subplots()[1]
    ax.plot(median)
    ax.fill_between(range(len(median)), low, high, alpha=0.25)
    ax.set(xlabel="rollout length", ylabel="error (standard deviations)", title="Model error")
    return ax


def plot_signals(
    model: PCMLP | MBPO, dims: Sequence[int] | None = None, names: Sequence[str] | None = None, length: int = 100
) -> Figure:
    """
    A recent real trajectory against time, and what the model imagines from its start under the same actions.

    :param dims: The dimensions to show; by default the first eight that move
    :param names: What to call each of them
    """
    real, imagined = _replay_in_model(model, _STRETCHES_TRIED, length)
    newest = len(real) - 1 - np.isfinite(real[::-1, :, 0]).sum(axis=1).argmax()
    codec = model.world_model.codec.obs
    if dims is None:
        moving = np.flatnonzero(np.nanmax(real[newest], axis=0) > np.nanmin(real[newest], axis=0))
        dims = moving[moving < codec.n_read][:_SIGNALS_SHOWN].tolist() or [0]
    dims = [checks.integer("dims", dim, 0, codec.n_read - 1) for dim in dims]
    names = [_names(model)[dim] for dim in dims] if names is None else names
    if isinstance(names, str) or len(names) != len(dims):
        raise ValueError(f"`names` must hold one name for each of the dimensions {dims}, got {names!r}.")
    size = 8, 1 + 1.5 * len(dims)
    figure, axes = plt.subplots(len(dims), figsize=size, layout="constrained", sharex=True, squeeze=False)
    for ax, dim, name in zip(axes[:, 0], dims, names, strict=True):
        ax.plot(real[newest, :, dim], color="black", label="real")
        ax.plot(imagined[newest, :, dim], color="tab:red", label="imagined")
        ax.set_ylabel(name, parse_math=False)
    axes[0, 0].legend()
    axes[-1, 0].set_xlabel("step")
    return figure


def plot_step_responses(
    model: PCMLP, obs: Any, dims: Sequence[int] | None = None, length: int = 30, size: float = 0.05
) -> Figure:
    """
    The model's predicted response of each reading to a step change in each action, ± two standard deviations.

    :param obs: One observation in the env's own units. The step change starts from the policy's action there.
    :param dims: The dimensions to show; by default the first eight that move
    :param size: The step change, as a share of the action's range. It is downwards if upwards would exceed the bound.
    """
    model._require_model()
    codec, labels = model.world_model.codec, model._experience.labels
    if not codec.action.is_continuous:
        raise ValueError("Step responses need a Box action space. Compare discrete actions with `model.imagine`.")
    batch = codec.obs.as_batch(obs)[0]
    codec.obs.refuse_non_finite(batch)
    if len(rows := codec.obs.encode(batch)) != 1:
        raise ValueError(f"`obs` must be one observation, got a batch of {len(rows)}.")
    if dims is not None and (np.ndim(dims) != 1 or not len(dims)):
        raise ValueError(f"`dims` must list one or more dimensions of the observation, such as [0], got {dims!r}.")
    length, size = checks.integer("length", length), checks.number("size", size, high=0.5, exclusive=True)
    with seeded(model.device, 0):
        found = step_responses(model.world_model, model._experience.steps(), model._planner.actor(), rows, length, size)
    if dims is None:
        dims = np.flatnonzero(found.mean.any(axis=(0, 1)))[:_SIGNALS_SHOWN].tolist() or [0]
    dims = [checks.integer("dims", dim, 0, codec.obs.n_read - 1) for dim in dims]
    shape = len(dims), min(codec.action.size, _SIGNALS_SHOWN)
    options: dict[str, Any] = {"layout": "constrained", "sharex": True, "sharey": "row", "squeeze": False}
    figure, axes = plt.subplots(*shape, figsize=(1 + 3 * shape[1], 1 + 1.5 * shape[0]), **options)
    for (row, column), ax in np.ndenumerate(axes):
        mean, doubt = found.mean[:, column, dims[row]], 2 * found.std[:, column, dims[row]]
        ax.plot(mean, color="tab:red")
        ax.fill_between(range(len(mean)), mean - doubt, mean + doubt, color="tab:red", alpha=0.2)
        axes[row, 0].set_ylabel(labels.obs[dims[row]], parse_math=False)
        axes[0, column].set_title(f"{labels.action[column]} {found.sizes[column]:+.3g}", parse_math=False)
        axes[-1, column].set_xlabel("step")
    return figure


def plot_diagnostics(model: PCMLP | MBPO, dims: Sequence[int] | None = None) -> Figure:
    """
    :func:`plot_coverage`, :func:`plot_rollouts` and :func:`plot_model_error`, side by side.

    The first is left out for MBPO. The other two need steps in the replay buffer.
    """
    plots: list[Callable[..., Axes]] = [] if isinstance(model, MBPO) else [partial(plot_coverage, model, dims)]
    if replay.count(model.replay_buffer) or not plots:
        plots += [partial(plot_rollouts, model, dims), partial(plot_model_error, model)]
    figure, axes = plt.subplots(1, len(plots), figsize=(5.5 * len(plots), 4.5), layout="constrained", squeeze=False)
    for plot, ax in zip(plots, axes[0], strict=True):
        plot(ax=ax)
    return figure


def _names(model: PCMLP | MBPO) -> list[str]:
    return model._experience.labels.obs if isinstance(model, PCMLP) else model.world_model.codec.obs.names()


def _plane(model: PCMLP | MBPO, dims: Sequence[int] | None, ax: Axes | None) -> tuple[Axes, list[int]]:
    dims = (0, min(1, model.world_model.codec.obs.n_read - 1)) if dims is None else dims
    if len(dims) != 2:
        raise ValueError(f"`dims` must name two dimensions of the observation, got {dims!r}.")
    dims = [checks.integer("dims", dim, 0, model.world_model.codec.obs.n_read - 1) for dim in dims]
    ax = ax or plt.subplots()[1]
    ax.set_xlabel(_names(model)[dims[0]], parse_math=False)
    ax.set_ylabel(_names(model)[dims[1]], parse_math=False)
    return ax, dims


def _replay_in_model(model: PCMLP | MBPO, n_rollouts: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Real and imagined paths of shape ``(rollouts, length + 1, size)``, NaN after the real episode's end."""
    model._require_model()
    if not replay.count(model.replay_buffer):
        raise ValueError(
            "This plot needs real trajectories, and the replay buffer is empty. Call `load_replay_buffer`."
        )
    with seeded(model.device, 0):
        steps: Transitions = replay.sample(model.replay_buffer, model.world_model.codec, _MAX_STEPS).with_outcomes()
    rows = np.linspace(0, steps.size - 1, checks.integer("n_rollouts", n_rollouts), endpoint=False).astype(int)
    followed, lasts = steps.stretches(rows, checks.integer("length", length))
    start, states = steps.obs[rows], replayed(model.world_model, steps.obs[rows], steps.action[followed]).states
    ends = steps.next_obs[followed], model.world_model.moved(start, states[0], states[1:])
    real, imagined = (np.stack([start, *np.where(lasts[..., None], end, np.nan)], axis=1) for end in ends)
    return real, imagined
