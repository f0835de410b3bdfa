"""The cores that our own work runs on."""

import gc
import os
import pickle
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context, ContextVar
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NoReturn

import torch as th
from torch import nn

from sb3_pcmlp.core.randomness import seeded

Job = Callable[[], dict[str, float]]

# Smaller products gain nothing from more threads, and beside another busy process they wait for each other.
_WIDEST_FOR_ONE_THREAD = 256
# A forked process can inherit a lock that nobody will release. It gets these seconds, plus this many times ours.
_PATIENCE = 20.0
_may_fork = ContextVar("may_fork", default=False)


@contextmanager
def fitting_threads(*parts: nn.Module, is_own_code: bool = False) -> Iterator[None]:
    """
    One thread for the block, unless these parts have wide layers. The user's setting is put back.

    :param is_own_code: Whether the block runs none of the user's code, which may not be fit to run in a forked process
    """
    weights = [weight for part in parts for weight in part.parameters() if weight.ndim > 1]
    n_threads = th.get_num_threads()
    if n_threads == 1 or any(min(weight.shape[-2:]) > _WIDEST_FOR_ONE_THREAD for weight in weights):
        yield
        return
    th.set_num_threads(1)
    # Forking is unsafe on macOS and with CUDA, and Windows has none.
    token = _may_fork.set(is_own_code and sys.platform == "linux" and all(weight.is_cpu for weight in weights))
    try:
        yield
    finally:
        _may_fork.reset(token)
        th.set_num_threads(n_threads)


def side_by_side(first: Job, second: Job, trained: Sequence[nn.Module], device: th.device) -> dict[str, float]:
    """
    The metrics of two independent jobs. With a core to spare, the second runs in a forked process: threads would
    wait for the interpreter. Each has a random stream of its own, so the result is the same either way.

    :param trained: All that the second job changes
    """
    seeds = th.randint(2**31, (2,)).tolist()

    def run(job: Job, seed: int) -> dict[str, float]:
        with seeded(device, seed):
            return job()

    with _forked(lambda: run(second, seeds[1]), trained) as receiver:
        start = time.perf_counter()
        metrics = run(first, seeds[0])
        is_answered = receiver and receiver.poll(_PATIENCE * (1 + time.perf_counter() - start))
        answer = _received(receiver) if receiver and is_answered else None
    if answer is None:
        # If it failed or warned there, it does so here too, where the user sees it.
        return metrics | run(second, seeds[1])
    more_metrics, states = answer
    for module, state in zip(trained, states, strict=True):
        module.load_state_dict(state)
    return metrics | more_metrics


@contextmanager
def _forked(job: Job, trained: Sequence[nn.Module]) -> Iterator[Connection | None]:
    """Where the job's answer will arrive; None if no process took it."""
    if not _may_fork.get():
        yield None
        return
    receiver, sender = Pipe(duplex=False)
    with receiver:
        with sender:
            if (pid := _fork()) == 0:
                _answer(job, trained, sender)
        try:
            yield receiver if pid else None
        finally:
            if pid:
                _end(pid)


def _fork() -> int | None:
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return os.fork()
    except OSError:
        return None


def _answer(job: Job, trained: Sequence[nn.Module], sender: Connection) -> NoReturn:
    try:
        # The user's finalizers and signal handlers are not for this process, and nor is the progress bar.
        gc.disable()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        with warnings.catch_warnings(record=True) as caught:
            metrics = Context().run(job)
        if not caught:
            sender.send_bytes(pickle.dumps((metrics, [module.state_dict() for module in trained])))
    finally:
        os._exit(0)


def _received(receiver: Connection) -> tuple[dict[str, float], list[dict[str, th.Tensor]]] | None:
    try:
        return pickle.loads(receiver.recv_bytes())
    except (EOFError, OSError):
        return None


def _end(pid: int) -> None:
    try:
        if os.waitpid(pid, os.WNOHANG)[0] == 0:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    except (ChildProcessError, ProcessLookupError):
        # The user's program reaps its children by itself.
        pass
