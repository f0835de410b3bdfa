"""Each run gets a process of its own, so that its CPU time and peak memory are its own and its crash harms no other."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import asdict
from pathlib import Path

import psutil
import torch as th

from sb3_pcmlp.compare import results
from sb3_pcmlp.compare.evaluation import train_and_evaluate
from sb3_pcmlp.compare.provenance import peak_memory_mib, provenance
from sb3_pcmlp.compare.results import Failure, Result
from sb3_pcmlp.compare.run import Run

_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
_OUTPUT_KEPT = 20_000


def encode(run: Run) -> str:
    """Return a run as the text that ``run_in_new_process`` takes."""
    return json.dumps(asdict(run))


def decode(text: str) -> Run:
    """Undo ``encode``."""
    return Run(**json.loads(text))


def run_in_new_process(encoded_run: str) -> Result | Failure:
    """Carry out a run and return its outcome. It leaves no file, so it can be called on another machine."""
    run = decode(encoded_run)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "run.json").write_text(encoded_run)
        child = subprocess.run(
            [sys.executable, "-u", "-m", __name__, scratch, str(os.getpid())],
            env=os.environ | _ONE_THREAD,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if (path := results.result_path(Path(scratch), run)).exists():
            return results.load(path)
        if (path := Path(scratch, "error.txt")).exists():
            reason = path.read_text(encoding="utf-8")
        elif child.returncode < 0:
            reason = f"killed by signal {-child.returncode}"
        else:
            reason = f"ended with exit status {child.returncode}"
        return Failure(run, reason, child.stdout[-_OUTPUT_KEPT:])


def _carry_out(run: Run) -> Result:
    measured_with = provenance()
    # Here, since importing RL Zoo patches Gymnasium, which a Dask worker's other tasks should not see.
    from sb3_pcmlp.zoo import register
    from sb3_pcmlp.zoo.manager import build_agent

    register()
    for module in run.gym_packages:
        importlib.import_module(module)
    th.set_num_threads(1)
    model, eval_env = build_agent(run.algo, run.env_id, run.env_kwargs, run.hyperparams, run.seed, run.eval_episodes)
    curve = train_and_evaluate(run, model, eval_env)
    return Result(run, curve, peak_memory_mib(), **measured_with)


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
        results.save(scratch, _carry_out(decode((scratch / "run.json").read_text())))
    except Exception as error:
        (scratch / "error.txt").write_text(" ".join(f"{type(error).__name__}: {error}".split()), encoding="utf-8")
        raise


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]))
