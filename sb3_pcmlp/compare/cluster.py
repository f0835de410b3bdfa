"""joblib's Dask backend, with two repairs that a sweep needs."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from joblib._dask import DaskDistributedBackend

from sb3_pcmlp.compare.process import decode
from sb3_pcmlp.compare.results import Failure


class _SweepBackend(DaskDistributedBackend):
    def effective_n_jobs(self, n_jobs: int) -> int:
        # With a count of 1, joblib would do the work in the caller; with 0, it would give up on workers still queued.
        return 2

    def submit(self, func: Any, callback: Callable[[list[Failure]], None]) -> Future:
        def report_if_lost(future: Future) -> None:
            # joblib would wait for ever for a task that the scheduler has given up.
            if error := future.exception():
                callback([Failure(decode(args[0]), f"lost by Dask: {error!r}") for _, args, _ in func.items])

        future = super().submit(func, callback)
        future.add_done_callback(report_if_lost)
        return future


@contextlib.contextmanager
def connect(address: str) -> Iterator[Any]:
    """Yield a joblib backend that sends runs to the Dask scheduler at ``address``."""
    try:
        from distributed import Client
    except ModuleNotFoundError as error:
        raise ValueError("--scheduler needs the 'dask' extra: pip install 'PATH/TO/sb3_pcmlp[dask]'") from error
    try:
        client = Client(address, set_as_default=False)
    except OSError as error:
        raise ValueError(f"No Dask scheduler answers at {address}. Start one with `dask scheduler`.") from error
    with client:
        if not client.nthreads():
            print(f"The scheduler at {address} has no worker yet. The runs will start when one joins.", flush=True)
        yield _SweepBackend(client=client)
