"""Score tiles on the workers of a Dask cluster."""

import itertools
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import cloudpickle
import dask
import torch
from dask.system import CPU_COUNT
from distributed import Client, KilledWorker, LocalCluster, as_completed, get_worker
from distributed.client import ClosedClientError
from distributed.utils import silence_logging_cmgr

from synapse_detect.detection.candidates import ScoredBlock
from synapse_detect.detection.tiles import Unreadable, score_tile
from synapse_detect.detector import Detector
from synapse_detect.errors import InputError
from synapse_detect.geometry.blocks import Tile
from synapse_detect.io.images import Image
from synapse_detect.kernels.pools import GPU_THREADS, map_in_order
from synapse_detect.kernels.threads import keeping_torch_default, one_opencv_thread, one_torch_thread
from synapse_detect.model import Model

LOOPBACK = "127.0.0.1"
TILES_PER_THREAD = 2
CONNECT_TIMEOUT_S = 10
DASK_SETTINGS = {
    # Dask's defaults hand every freed buffer back to the system, and stay in this process's environment.
    "distributed.nanny.pre-spawn-environ": {},
    # The model travels in the graph, so that the scheduler can give it to workers that join or restart.
    "distributed.admin.large-graph-warning-threshold": "1 GB",
}
# Ctrl-C reaches the workers too; they are to wait until the cluster closes them.
IGNORE_CTRL_C = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"
LOST = "the Dask scheduler was lost; run the same command again to go on"
_loading = threading.Lock()


class Job:
    """What all tiles share. Dask sends it to each worker once, and drops it when the run ends or dies."""

    def __init__(self, payload: bytes, device: str, is_local: bool) -> None:
        self._payload, self._device, self._is_local = payload, device, is_local
        self._loaded: tuple[Model, Sequence[Image]] | None = None

    def __reduce__(self) -> tuple[type, tuple[bytes, str, bool]]:
        return Job, (self._payload, self._device, self._is_local)

    def score(self, tile: Tile) -> list[ScoredBlock | Unreadable]:
        # One core for each tile, as in `map_in_order`, gives the same result.
        with keeping_torch_default():
            one_torch_thread()
        with _loading:
            if self._loaded is None:
                detector, images = cloudpickle.loads(self._payload)
                self._loaded = detector.to(self._own_device()).model, images
        work, device = partial(score_tile, *self._loaded), self._loaded[0].device
        if device.type == "cuda":  # Dask's own threads have neither the device nor a stream.
            (results,) = map_in_order(work, [tile], device)
            return results
        with one_opencv_thread():
            return work(tile)

    def _own_device(self) -> str:
        if self._is_local and self._device in ("auto", "cuda") and torch.cuda.is_available():
            return f"cuda:{get_worker().name % torch.cuda.device_count()}"
        return self._device


@contextmanager
def connect(workers: int | None, scheduler: str | None, device: torch.device) -> Iterator[Client]:
    """A client of `scheduler`, or else of a new cluster of `workers` processes that listens on loopback."""
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(DASK_SETTINGS))
        stack.enter_context(silence_logging_cmgr(logging.CRITICAL))
        if workers is not None:
            cluster = LocalCluster(
                n_workers=workers,
                threads_per_worker=GPU_THREADS if device.type == "cuda" else max(1, CPU_COUNT // workers),
                host=LOOPBACK,
                # Dask serves its health page even without a dashboard, by default on every interface.
                dashboard_address=f"{LOOPBACK}:0",
                scheduler_kwargs={"dashboard": False},
                memory_limit=0,
                silence_logs=logging.CRITICAL,
                preload=[IGNORE_CTRL_C],
            )
            scheduler = stack.enter_context(cluster).scheduler_address
        try:
            client = Client(scheduler, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
        except (OSError, ValueError):
            raise InputError(
                f"--scheduler {scheduler}: no Dask scheduler answers there; "
                "give the address that `dask scheduler` printed"
            ) from None
        stack.callback(client.close)
        yield client


def score_on_cluster(
    client: Client, job: Job, tiles: Iterator[Tile]
) -> Iterator[list[ScoredBlock | Unreadable]]:
    """The results of `score_tile` as they come, with only a few tiles submitted for each thread."""
    shared = client.submit(_as_it_is, job, pure=False)
    pending = as_completed(loop=client.loop)

    def top_up() -> None:
        # Asked anew each time, because workers come and go.
        room = TILES_PER_THREAD * max(1, sum(client.nthreads().values())) - pending.count()
        for tile in itertools.islice(tiles, max(room, 0)):
            pending.add(client.submit(Job.score, shared, tile, pure=False))

    try:
        top_up()
        for future in pending:
            if future.cancelled():
                raise InputError(LOST)
            yield future.result()
            top_up()
    except (OSError, ClosedClientError):
        raise InputError(LOST) from None
    except KilledWorker:
        raise InputError(
            "one tile has ended several workers; give them more memory or a smaller --tile-size, "
            "and run again to go on"
        ) from None


def _as_it_is(job: Job) -> Job:
    return job


def pack_job(detector: Detector, images: Sequence[Image], device: str, is_local: bool) -> Job:
    return Job(cloudpickle.dumps((detector.to("cpu"), images)), device, is_local)
