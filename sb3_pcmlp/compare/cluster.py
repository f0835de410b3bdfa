"""Carrying out runs on the workers of a Dask cluster."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sb3_pcmlp.compare.process import encode, run_in_new_process
from sb3_pcmlp.compare.results import Failure, Result, run_folder
from sb3_pcmlp.compare.run import Run
from sb3_pcmlp.compare.run_folder import discard_logs


@contextlib.contextmanager
def submit(
    runs: list[Run], address: str, folder: Path, tracking: dict[str, Any] | None
) -> Iterator[Iterator[Result | Failure]]:
    """Send runs to the scheduler at ``address``, and yield their outcomes as they arrive. Leaving stops the rest."""
    with _client(address) as client:
        from distributed import as_completed

        # Dask prefers higher priorities, and the runs are in the order in which they should finish.
        futures = {
            client.submit(_run_on_worker, encode(run), tracking, pure=False, priority=-index): run
            for index, run in enumerate(runs)
        }
        yield (
            _outcome(future, futures.pop(future), address, folder) for future in as_completed(futures, loop=client.loop)
        )


def _client(address: str) -> Any:
    try:
        from distributed import Client
    except ModuleNotFoundError as error:
        raise ValueError("--scheduler needs the 'dask' extra: pip install 'PATH/TO/sb3_pcmlp[dask]'") from error
    try:
        client = Client(address, set_as_default=False)
    except OSError as error:
        raise ValueError(f"No Dask scheduler answers at {address}. Start one with `dask scheduler`.") from error
    if not client.nthreads():
        print(f"The scheduler at {address} has no worker yet. The runs will start when one joins.", flush=True)
    return client


def _outcome(future: Any, run: Run, address: str, folder: Path) -> Result | Failure:
    if future.cancelled():
        raise ValueError(f"The Dask scheduler at {address} has dropped the sweep. The same command resumes it.")
    if error := future.exception():
        return Failure(run, " ".join(f"lost by Dask: {error!r}".split()))
    outcome, files = future.result()
    discard_logs(run_folder(folder, run))
    for name, content in files.items():
        (path := run_folder(folder, run) / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return outcome


def _run_on_worker(encoded_run: str, tracking: dict[str, Any] | None) -> tuple[Result | Failure, dict[str, bytes]]:
    """
    The outcome and the run's files, since there may be no shared disk.

    Dask cannot interrupt a task, so this one asks whether the scheduler still has it, and else ends its run.
    """
    from distributed import get_client, get_worker

    worker, client = get_worker(), get_client()
    key = worker.get_current_task()
    with tempfile.TemporaryDirectory() as folder:
        outcome = run_in_new_process(
            encoded_run, Path(folder), tracking, lambda: key in client.processing([worker.address])[worker.address]
        )
        return outcome, {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
