"""Hold the libraries to settings that suit our threads, and leave the process's own as they were."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import cv2
import torch
from torch.backends import cudnn

_torch_lock = threading.Lock()


class _Held:
    """A setting of the whole process. The last call to end restores what the first found."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], object], value: Any) -> None:
        self._read, self._write, self._value = read, write, value
        self._lock = threading.RLock()  # The collector may close an abandoned generator while it is held.
        self._found: list[Any] = []

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            self._found.append(self._read())
            self._write(self._value)
        try:
            yield
        finally:
            with self._lock:
                self._write(self._found.pop())


def _set_cudnn(flags: tuple[bool, bool, bool]) -> None:
    cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32 = flags


one_opencv_thread = _Held(cv2.getNumThreads, cv2.setNumThreads, 1)
# By default cuDNN rounds float32 to 10 bits, and adds gradients in any order.
exact_convolutions = _Held(
    lambda: (cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32), _set_cudnn, (True, False, False)
)


@contextmanager
def keeping_torch_default() -> Iterator[int]:
    """Yield the count that torch gives new threads, and restore it: setting a thread's own changes it."""
    with _torch_lock, ThreadPoolExecutor(1) as new_thread:
        default = new_thread.submit(torch.get_num_threads).result()
        try:
            yield default
        finally:
            new_thread.submit(torch.set_num_threads, default).result()


def one_torch_thread() -> None:
    """For the calling thread, for good. Call it within `keeping_torch_default`."""
    torch.get_num_threads()  # A thread takes the default at its first use of torch, whatever was set before.
    torch.set_num_threads(1)
