"""Each run gets a process of its own, so that its CPU time and peak memory are its own and its crash harms no other."""

import contextlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_pcmlp.compare import results
from sb3_pcmlp.compare.agent_settings import settings_in_force
from sb3_pcmlp.compare.evaluation import random_return, rule_on_grid, train_on_grid
from sb3_pcmlp.compare.fingerprint import fingerprint
from sb3_pcmlp.compare.provenance import peak_memory_mib, provenance
from sb3_pcmlp.compare.results import Failure, Result
from sb3_pcmlp.compare.run import Run
from sb3_pcmlp.compare.run_folder import RunFolder

_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
# Dask's workers set it to hand freed memory back at once, which costs a run a third to a half more CPU time.
_DASK_MALLOC_SETTING = "MALLOC_TRIM_THRESHOLD_"
_OUTPUT_KEPT = 20_000
_SECONDS_BETWEEN_CHECKS = 2
_STEPS_FILE = "steps.txt"


def encode(run: Run) -> str:
    """Return a run as the text that ``run_in_new_process`` takes."""
    return json.dumps(asdict(run))


def decode(text: str) -> Run:
    """Undo ``encode``."""
    return Run(**json.loads(text))


def run_in_new_process(
    encoded_run: str,
    folder: Path,
    tracking: dict[str, Any] | None = None,
    is_wanted: Callable[[], bool] = lambda: True,
    report: Callable[[int], None] = lambda _: None,
) -> Result | Failure:
    """Carry out a run and return its outcome.

    :param folder: For its agent and its log. If that has a checkpoint, the run goes on from it.
    :param tracking: The arguments of ``wandb.init``; None not to use Weights & Biases
    :param is_wanted: Asked every few seconds. The run is killed once it returns false.
    :param report: Told as often of the real steps so far
    """
    run = decode(encoded_run)
    environ = {name: value for name, value in os.environ.items() if name != _DASK_MALLOC_SETTING} | _ONE_THREAD
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "run.json").write_text(json.dumps([encoded_run, str(folder), tracking]))
        Path(scratch, _STEPS_FILE).write_text("0\n")

        def goes_on() -> bool:
            report(int(Path(scratch, _STEPS_FILE).read_text().split("\n")[-2]))
            return is_wanted()

        with subprocess.Popen(
            [sys.executable, "-u", "-m", __name__, scratch, str(os.getpid())],
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as child:
            output = _output_of(child, goes_on)
        if finished := results.load_all(Path(scratch)):
            return finished[0]
        if (path := Path(scratch, "error.txt")).exists():
            reason = path.read_text(encoding="utf-8")
        elif child.returncode < 0:
            reason = f"killed by signal {-child.returncode}"
        else:
            reason = f"ended with exit status {child.returncode}"
        return Failure(run, reason, output[-_OUTPUT_KEPT:])


def _output_of(child: subprocess.Popen[str], is_wanted: Callable[[], bool]) -> str:
    try:
        while is_wanted():
            with contextlib.suppress(subprocess.TimeoutExpired):
                return child.communicate(timeout=_SECONDS_BETWEEN_CHECKS)[0]
    finally:
        child.kill()
    return ""


def _carry_out(run: Run, scratch: Path, folder: Path, tracking: dict[str, Any] | None) -> Result:
    measured_with = provenance()
    # Here, since importing RL Zoo patches Gymnasium, which a Dask worker's other tasks should not see.
    from sb3_pcmlp.compare.suite import load_rule
    from sb3_pcmlp.zoo import register
    from sb3_pcmlp.zoo.manager import build_agent, build_plain_env

    register()
    for module in run.gym_packages:
        importlib.import_module(module)
    measured_with["fingerprint"] = fingerprint(run)
    th.set_num_threads(1)
    if run.is_rule:
        eval_env = build_plain_env(run.env_id, run.env_kwargs, run.eval_episodes)
        curve, settings, updated = rule_on_grid(run, load_rule(run.algo), eval_env), {}, True
    else:
        model, eval_env = build_agent(
            run.algo, run.env_id, run.env_kwargs, run.hyperparams, run.seed, run.eval_episodes
        )
        settings, kept = settings_in_force(model, run.hyperparams), RunFolder(folder, run, measured_with["fingerprint"])
        model, earlier = kept.resume(model)
        measured_with["resumed_at"] = model.num_timesteps if earlier else None
        threading.Thread(target=_note_steps, args=[model, scratch / _STEPS_FILE], daemon=True).start()
        with _tracked(run, folder, settings, tracking):
            kept.open_log(model, settings | {"algo": run.algo, "env": run.env_id})
            curve, updated = train_on_grid(run, model, eval_env, earlier, kept.note)
            kept.finish(model)
    result = Result(run, curve, peak_memory_mib(), **measured_with, settings=settings, updated=updated)
    return replace(result, random_return=random_return(run, eval_env))


def _tracked(run: Run, folder: Path, settings: dict[str, Any], tracking: dict[str, Any] | None) -> Any:
    """As in RL Zoo, Weights & Biases copies what goes to TensorBoard."""
    if tracking is None:
        return contextlib.nullcontext()
    name, config = f"{run.env_label}__{run.label}__{run.seed}", asdict(run) | {"settings": settings}
    return importlib.import_module("wandb").init(
        name=name, config=config, sync_tensorboard=True, dir=folder, **tracking
    )


def _note_steps(model: BaseAlgorithm, path: Path) -> None:
    with path.open("a") as file:
        while True:
            print(model.num_timesteps, file=file, flush=True)
            time.sleep(_SECONDS_BETWEEN_CHECKS)


def _exit_with(parent: psutil.Process) -> None:
    """Nobody would collect the result of a run whose sweep or worker was killed."""
    try:
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    finally:
        os._exit(1)


def _main(scratch: Path, parent_pid: int) -> None:
    threading.Thread(target=_exit_with, args=[psutil.Process(parent_pid)], daemon=True).start()
    try:
        encoded_run, folder, tracking = json.loads((scratch / "run.json").read_text())
        results.save(scratch, _carry_out(decode(encoded_run), scratch, Path(folder), tracking))
    except Exception as error:
        (scratch / "error.txt").write_text(" ".join(f"{type(error).__name__}: {error}".split()), encoding="utf-8")
        raise


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]))
