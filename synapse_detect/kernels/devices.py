"""Choose a device, and keep it busy."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from synapse_detect.errors import InputError
from synapse_detect.kernels.threads import keeping_torch_default, one_opencv_thread, one_torch_thread

Item = TypeVar("Item")
Result = TypeVar("Result")

# Enough for one thread to read, one to copy and one to compute, each on a stream of its own.
GPU_THREADS = 4
_thread = threading.local()


def choose_device(name: str | torch.device = "auto") -> torch.device:
    name = str(name).lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (number or "0").isdecimal():
        raise InputError(f"--device is {name!r}; choose auto, cpu, cuda or cuda:N")
    if int(number or 0) >= torch.cuda.device_count():
        raise InputError(
            f"--device is {name}, but torch sees {torch.cuda.device_count()} CUDA GPUs; "
            "use --device cpu, or run `synapse-detect doctor` to learn why"
        )
    return torch.device("cuda", int(number) if number else torch.cuda.current_device())


def to_device(window: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.require(window, requirements=["C", "W"]))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@functools.cache
def _worker_streams(device: torch.device) -> list[torch.cuda.Stream]:
    """Always the same ones, because torch reuses freed memory only on the stream that took it."""
    # torch loads its CUDA linear algebra at first use, and fails if two threads get there together.
    torch.linalg.inv(torch.eye(1, device=device))
    return [torch.cuda.Stream(device) for _ in range(GPU_THREADS)]


def _start_pool(device: torch.device, stack: ExitStack) -> tuple[ThreadPoolExecutor, int]:
    """All threads start at once, so that torch's default is back before any work begins."""
    streams = list(_worker_streams(device)) if device.type == "cuda" else []

    def start(_: int) -> None:
        all_running.wait()  # else one thread could take two of these calls
        _thread.is_worker = True
        one_torch_thread()
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.set_stream(streams.pop())

    with keeping_torch_default() as default:
        torch.set_num_threads(default)  # The caller may have first used torch while another pool started.
        threads = GPU_THREADS if device.type == "cuda" else default
        pool, all_running = ThreadPoolExecutor(threads), threading.Barrier(threads)
        stack.callback(pool.shutdown, cancel_futures=True)
        stack.callback(all_running.abort)
        list(pool.map(start, range(threads)))
    return pool, threads


def map_in_order(
    work: Callable[[Item], Result], items: Iterable[Item], device: torch.device
) -> Iterator[Result]:
    """`map` on a pool of threads, a bounded number of items ahead.

    On a CPU each thread works alone on one core. That is faster than sharing out each small operation, and
    the result does not depend on the number of cores.
    """
    if getattr(_thread, "is_worker", False):
        yield from map(work, items)
        return

    def finish_gpu_work() -> None:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()

    def run(item: Item) -> Result:
        try:
            result = work(item)
        except torch.OutOfMemoryError:
            raise InputError("the GPU has no memory left; free it, or use --device cpu") from None
        finish_gpu_work()
        return result

    with one_opencv_thread(), ExitStack() as stack:
        pool, threads = _start_pool(device, stack)
        pending: deque[Future[Result]] = deque()
        for item in items:
            finish_gpu_work()  # The item, or what `work` shares, may still be in the making.
            pending.append(pool.submit(run, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
                finish_gpu_work()  # A worker may reuse the memory of a result as soon as it is dropped.
        while pending:
            yield pending.popleft().result()
            finish_gpu_work()
