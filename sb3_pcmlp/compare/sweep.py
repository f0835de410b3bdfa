"""Carrying out many runs, here or on a Dask cluster."""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

from joblib import Parallel, delayed
from tqdm import tqdm

from sb3_pcmlp.compare import cluster, results
from sb3_pcmlp.compare.curve import solved_at
from sb3_pcmlp.compare.fingerprint import fingerprint
from sb3_pcmlp.compare.process import encode, run_in_new_process
from sb3_pcmlp.compare.results import Failure, Result
from sb3_pcmlp.compare.run import Run
from sb3_pcmlp.compare.time_left import TimeLeft

_BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} runs [{elapsed}{postfix}]"
# These fields of a run say how its curve is read, so a finished run needs no training when they change.
_OF_THE_REPORT = "source", "threshold"
_REMEDY = "Choose another folder with --out, or replace the results with --rerun."


def unfinished(runs: list[Run], folder: Path) -> list[Run]:
    """Return the runs that have no result in ``folder``. A result of other settings or code is an error."""
    finished = {results.result_path(folder, result.run): result for result in results.load_all(folder)}
    pending = []
    for run in runs:
        if (earlier := finished.get(results.result_path(folder, run))) is None:
            pending.append(run)
            continue
        old, new = asdict(earlier.run), asdict(run)
        differing = [key for key in new if old[key] != new[key] and key not in _OF_THE_REPORT]
        differing += ["threshold"] * (run.threshold != earlier.run.threshold and _is_cut_short(run, earlier))
        if changes := [f"{key} was {old[key]}, and is now {new[key]}" for key in differing]:
            raise ValueError(f"In {folder}, {run} was made with other settings: {'; '.join(changes)}. {_REMEDY}")
        if earlier.fingerprint not in (None, fingerprint(run)):
            raise ValueError(f"In {folder}, {run} is stale: its env, the code or a library has changed. {_REMEDY}")
    return pending


def _is_cut_short(run: Run, result: Result) -> bool:
    """A run that stopped once it was solved has no curve for a higher threshold."""
    return result.curve[-1].step < run.steps and not solved_at(run, result.curve)


def reread(runs: list[Run], folder: Path) -> None:
    """Give the finished runs their present threshold, and likewise the other seeds of their rows."""
    thresholds = {(run.env_label, run.label): run.threshold for run in runs}
    for result in results.load_all(folder):
        run = replace(
            result.run, threshold=thresholds.get((result.run.env_label, result.run.label), result.run.threshold)
        )
        if run != result.run and not _is_cut_short(run, result):
            results.save(folder, replace(result, run=run))


def sweep(
    runs: list[Run], folder: Path, jobs: int, scheduler: str | None, tracking: dict | None = None
) -> list[Failure]:
    """Carry out runs, save each outcome as it arrives, and return the failures.

    :param runs: The runs.
    :param folder: Where this process writes the results.
    :param jobs: How many runs go at once on this machine.
    :param scheduler: The address of a Dask scheduler whose workers take the runs instead.
    :param tracking: The arguments of ``wandb.init``, if it is to be used.
    """
    failures = []
    with (
        tqdm(total=len(runs), unit="run", smoothing=0, bar_format=None if scheduler else _BAR) as bar,
        cluster.submit(runs, scheduler, folder, tracking)
        if scheduler
        else contextlib.nullcontext(_run_here(runs, folder, jobs, tracking, bar)) as outcomes,
    ):
        for outcome in outcomes:
            bar.update()
            results.save(folder, outcome)
            tqdm.write(f"{outcome.run}: {_in_words(outcome)}")
            if isinstance(outcome, Failure):
                failures.append(outcome)
    return failures


def _run_here(runs: list[Run], folder: Path, jobs: int, tracking: dict | None, bar: tqdm) -> Iterator[Result | Failure]:
    # Seed by seed, so that the pace of every algorithm is soon known.
    runs = sorted(runs, key=lambda run: run.seed)
    time_left = TimeLeft(runs, jobs)

    def carry_out(index: int) -> Result | Failure:
        start = time.monotonic()

        def report(steps: int) -> None:
            time_left.report(index, time.monotonic() - start, steps)
            if (seconds := time_left.seconds()) is not None:
                # A log file would get a line for each refresh.
                bar.set_postfix_str(f"about {tqdm.format_interval(seconds)} left", refresh=sys.stderr.isatty())

        outcome = run_in_new_process(
            encode(runs[index]), results.run_folder(folder, runs[index]), tracking, report=report
        )
        time_left.finish(index, time.monotonic() - start)
        return outcome

    # A thread only waits for its run's process.
    parallel = Parallel(jobs, backend="threading", batch_size=1, pre_dispatch="all", return_as="generator_unordered")
    return parallel(map(delayed(carry_out), range(len(runs))))


def _in_words(outcome: Result | Failure) -> str:
    if isinstance(outcome, Failure):
        return f"FAILED, {outcome.reason}"
    last = outcome.curve[-1]
    ending = f"return {last.mean_return:.4g} at {last.step:,} steps ({last.cpu_seconds:.1f} CPU s)"
    if solved := solved_at(outcome.run, outcome.curve):
        return f"solved at {solved.step:,} steps ({solved.cpu_seconds:.1f} CPU s), {ending}"
    return ending if outcome.run.threshold is None else f"not solved, {ending}"
