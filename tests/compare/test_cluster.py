"""Sweeps on a real Dask scheduler and workers, which listen on loopback only."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import psutil
import pytest
from distributed import Client

from sb3_pcmlp.compare import results

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
TOY = ["--algos", "ppo", "--envs", "Toy-v0", "--gym-packages", "tests.compare.toy_envs", "--steps", 20]


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def wait_for_the_end_of(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        wait_for(lambda: process.status() == psutil.STATUS_ZOMBIE)


@contextlib.contextmanager
def cluster(folder, n_workers, allowed_failures=3):
    folder.mkdir()
    environ = os.environ | {"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": str(allowed_failures)}
    # A worker under a nanny, which is the default, has the second.
    environ |= {"TMPDIR": str(folder), "MALLOC_TRIM_THRESHOLD_": "65536"}
    processes = []

    def start(*args):
        processes.append(subprocess.Popen([sys.executable, "-m", "dask", *args, *LOOPBACK], cwd=folder, env=environ))
        return processes[-1]

    try:
        start("scheduler", "--port", "0", "--scheduler-file", "scheduler.json")
        file = folder / "scheduler.json"
        wait_for(lambda: file.exists() and file.read_text().endswith("}"))
        address = json.loads(file.read_text())["address"]
        workers = [start("worker", address, "--nthreads", "1", "--no-nanny") for _ in range(n_workers)]
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(n_workers, timeout=300)
        yield address, workers
    finally:
        for process in processes:
            process.kill()
            process.wait()


def sweep_and_kill_a_busy_worker(benchmark_command, tmp_path, address, workers, seeds):
    """The first run to take a step stalls, and leaves its process id in ``flag``."""
    flag = tmp_path / "flag"

    def kill():
        wait_for(flag.is_symlink)
        stalled = psutil.Process(int(os.readlink(flag)))
        (busy,) = (worker for worker in workers if worker.pid == stalled.ppid())
        busy.kill()
        return stalled

    with ThreadPoolExecutor(1) as pool:
        killing = pool.submit(kill)
        fault = ["--env-kwargs", "fault:'stall_once'", f"flag:{str(flag)!r}"]
        status = benchmark_command(*TOY, *fault, "--seeds", seeds, "--scheduler", address, "--out", "out")
        stalled = killing.result()
    wait_for_the_end_of(stalled)
    return status


@pytest.mark.slow
def test_the_run_of_a_killed_worker_goes_to_another(benchmark_command, tmp_path):
    with cluster(tmp_path / "remote", n_workers=2) as (address, workers):
        assert sweep_and_kill_a_busy_worker(benchmark_command, tmp_path, address, workers, seeds=2) == 0
    finished = results.load_all(tmp_path / "out")
    assert [(result.run.seed, result.curve[0].mean_return) for result in finished] == [(100, 5), (101, 5)]
    assert not list((tmp_path / "remote").rglob("results.jsonl"))


@pytest.mark.slow
def test_a_single_worker_is_used_and_a_run_that_dask_gives_up_is_reported(benchmark_command, tmp_path):
    with cluster(tmp_path / "remote", n_workers=1, allowed_failures=0) as (address, workers):
        assert "1 of 1 runs failed" in sweep_and_kill_a_busy_worker(benchmark_command, tmp_path, address, workers, 1)
    (reason,) = results.failure_reasons(tmp_path / "out")
    assert "lost by Dask: KilledWorker" in reason


@pytest.mark.slow
def test_ctrl_c_stops_the_runs_and_the_sweep_resumes(benchmark_command, tmp_path, capsys):
    flag = tmp_path / "flag"

    def interrupt():
        wait_for(flag.is_symlink)
        stalled = psutil.Process(int(os.readlink(flag)))
        environ = stalled.environ()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return stalled, environ

    # A process that was started in the background ignores SIGINT.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGINT, handler)
        address, _ = stack.enter_context(cluster(tmp_path / "remote", n_workers=1))
        fault = ["--env-kwargs", "fault:'stall_once'", f"flag:{str(flag)!r}"]
        sweep = [*TOY, *fault, "--scheduler", address, "--out", "out"]
        interrupting = stack.enter_context(ThreadPoolExecutor(1)).submit(interrupt)
        assert benchmark_command(*sweep, "--seeds", 3) == 130
        stalled, environ = interrupting.result()
        wait_for_the_end_of(stalled)
        assert "MALLOC_TRIM_THRESHOLD_" not in environ
        assert "can resume" in capsys.readouterr().err
        assert results.failure_reasons(tmp_path / "out") == []

        assert benchmark_command(*sweep, "--seeds", 1) == 0
        assert [result.run.seed for result in results.load_all(tmp_path / "out")] == [100]


@pytest.mark.parametrize("missing", ["scheduler", "dask"])
def test_what_is_missing_is_named(benchmark_command, capsys, monkeypatch, missing):
    if missing == "dask":
        monkeypatch.setitem(sys.modules, "distributed", None)
    with socket.socket() as silent, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        silent.bind(("127.0.0.1", 0))
        assert benchmark_command(*TOY, "--scheduler", f"tcp://127.0.0.1:{silent.getsockname()[1]}") == 2
    assert {"scheduler": "No Dask scheduler answers", "dask": "sb3_pcmlp[dask]"}[missing] in capsys.readouterr().err
