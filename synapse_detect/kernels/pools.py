"""The threads that keep a device busy."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from synapse_detect.kernels.threads import (
    exact_convolutions,
    keeping_torch_default,
    one_opencv_thread,
    one_torch_thread,
)

# While one waits for its pixels or its results, the others launch kernels.
GPU_THREADS = 3
_thread = threading.local()
_starting = threading.Lock()


class Pool(NamedTuple):
    executor: ThreadPoolExecutor
    threads: int
    unfinished: set[Future]


def map_in_order[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], device: torch.device
) -> Iterator[Result]:
    """`map` on a pool of threads, a bounded number of items ahead.

    On a CPU each thread works alone on one core. That is faster than sharing out each small operation, and
    the result does not depend on the number of cores. On a GPU each has a stream of its own.
    """
    if getattr(_thread, "is_worker", False):
        yield from map(work, items)
        return

    def finish_gpu_work() -> None:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()

    def run(item: Item) -> Result:
        _thread.pool = pool if device.type == "cpu" else None
        result = work(item)
        finish_gpu_work()
        return result

    def handed_over() -> Result:
        """A worker may reuse the memory of a dropped tensor at once, unless torch knows of this stream."""
        result = pending.popleft().result()
        for leaf in tree_leaves(result) if device.type == "cuda" else ():
            if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
                leaf.record_stream(torch.cuda.current_stream(device))
        return result

    pending: deque[Future[Result]] = deque()
    with one_opencv_thread(), ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(exact_convolutions())
            with _starting:
                pool = _gpu_pools(device)[0]
        else:
            pool = _started(lambda: None)
            stack.callback(pool.executor.shutdown)
        stack.callback(_abandon, pending)
        for item in items:
            finish_gpu_work()  # The item, or what `work` shares, may still be in the making.
            pending.append(_submit(pool, run, item))
            if len(pending) > 2 * pool.threads:
                yield handed_over()
                finish_gpu_work()  # For the tensors that `handed_over` cannot find in a result.
        while pending:
            yield handed_over()
            finish_gpu_work()


def with_idle_cores[Item, Result](work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map` within the work of `map_in_order`. Where that has too few items for all cores, the rest help."""
    pool: Pool | None = getattr(_thread, "pool", None)
    results: dict[int, Result] = {}
    left, is_inference, has_grad = (
        enumerate(items),
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
    )

    def help_out() -> None:
        with torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad):
            for number, item in left:
                results[number] = work(item)

    helpers: list[Future[None]] = []
    try:
        for number, item in left:
            if pool:
                idle = min(pool.threads - len(pool.unfinished), len(items) - number - 1)
                helpers += [_submit(pool, help_out) for _ in range(idle)]
            results[number] = work(item)
    finally:
        deque(left, maxlen=0)
        _abandon(helpers)
    for helper in helpers:
        if not helper.cancelled():
            helper.result()
    return [results[number] for number in range(len(items))]


def _submit[Result](pool: Pool, work: Callable[..., Result], *arguments: object) -> Future[Result]:
    future = pool.executor.submit(work, *arguments)
    pool.unfinished.add(future)
    future.add_done_callback(pool.unfinished.discard)
    return future


def read_side_by_side[Item, Result](
    read: Callable[[Item], Result], items: Sequence[Item], device: torch.device
) -> list[Result]:
    """`map` for reading and uploading. One GPU takes pixels faster than a few cores can decode them."""
    if device.type != "cuda":
        return with_idle_cores(read, items)
    if len(items) == 1 or getattr(_thread, "is_reader", False):
        return list(map(read, items))
    stream = torch.cuda.current_stream(device)

    def run(item: Item) -> Result:
        _thread.is_reader = True
        torch.cuda.set_stream(stream)
        return read(item)

    with _starting:
        readers = _gpu_pools(device)[1]
    return list(readers.executor.map(run, items))


@functools.cache
def _gpu_pools(device: torch.device) -> tuple[Pool, Pool]:
    """Workers and readers. They last, as cuDNN keeps its plans by thread and torch its memory by stream."""
    # torch loads its CUDA linear algebra at first use, and fails if two threads get there together.
    torch.linalg.inv(torch.eye(1, device=device))

    def on_own_stream() -> None:
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(device))

    return _started(on_own_stream, GPU_THREADS), _started(lambda: torch.cuda.set_device(device))


def _started(prepare: Callable[[], None], threads: int | None = None) -> Pool:
    """By default one thread for each core. All start at once, so that torch's default is soon back."""

    def start(_: int) -> None:
        all_running.wait()  # else one thread could take two of these calls
        _thread.is_worker = True
        one_torch_thread()
        prepare()

    with keeping_torch_default() as default:
        torch.set_num_threads(default)  # The caller may have first used torch while another pool started.
        threads = threads or default
        executor, all_running = ThreadPoolExecutor(threads), threading.Barrier(threads)
        try:
            list(executor.map(start, range(threads)))
        finally:
            all_running.abort()
    return Pool(executor, threads, set())


def _abandon[Result](pending: Iterable[Future[Result]]) -> None:
    """Nothing may still run once the caller has gone on."""
    wait([future for future in pending if not future.cancel()])
