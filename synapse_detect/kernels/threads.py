"""Hold torch and OpenCV to one core for each piece of work, and leave the process's settings as they were."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import cv2
import torch

_torch_lock = threading.Lock()
_opencv_lock = threading.RLock()  # The collector may close an abandoned generator while it is held.
_opencv_counts: list[int] = []


@contextmanager
def one_opencv_thread() -> Iterator[None]:
    """OpenCV has one count for the whole process, so the last call to end restores what the first found."""
    with _opencv_lock:
        _opencv_counts.append(cv2.getNumThreads())
        cv2.setNumThreads(1)
    try:
        yield
    finally:
        with _opencv_lock:
            cv2.setNumThreads(_opencv_counts.pop())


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
