import threading
from concurrent.futures import ThreadPoolExecutor

import cv2
import pytest
import torch

from synapse_detect.kernels.pools import map_in_order, with_idle_cores

CPU = torch.device("cpu")


def counts(_=None):
    return torch.get_num_threads(), cv2.getNumThreads()


def in_new_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


@pytest.fixture(autouse=True)
def three_threads():
    before = counts()
    torch.set_num_threads(3)
    cv2.setNumThreads(3)
    yield
    torch.set_num_threads(before[0])
    cv2.setNumThreads(before[1])


def test_overlapping_calls_work_on_one_core_each_and_restore_the_counts():
    first, second = (map_in_order(counts, range(20), CPU) for _ in range(2))
    with ThreadPoolExecutor(1) as other:
        seen = [next(first), other.submit(next, second).result(), *first]
        seen += other.submit(list, second).result()
        assert set(seen) == {(1, 1)}
        assert counts() == other.submit(counts).result() == in_new_thread(counts) == (3, 3)


def test_a_thread_that_starts_during_a_call_gets_all_cores():
    call = map_in_order(counts, range(20), CPU)
    next(call)
    assert in_new_thread(torch.get_num_threads) == 3
    call.close()
    assert counts() == (3, 3)


def test_a_failed_call_restores_the_counts():
    with pytest.raises(ZeroDivisionError):
        list(map_in_order(lambda item: 1 / item, [1, 0], CPU))
    assert counts() == in_new_thread(counts) == (3, 3)


@pytest.mark.skipif(torch.get_num_threads() < 2, reason="needs two cores")
def test_idle_cores_help_and_pass_on_their_errors():
    both = threading.Barrier(2, timeout=20)

    def together(number):
        both.wait()
        return 1 / number, torch.is_inference_mode_enabled()

    share = torch.inference_mode()(lambda numbers: with_idle_cores(together, numbers))
    assert list(map_in_order(share, [[1, 2, 4, 8]], CPU)) == [[(1 / n, True) for n in (1, 2, 4, 8)]]
    for numbers in ([1, 0], [0, 1]):
        with pytest.raises(ZeroDivisionError):
            list(map_in_order(share, [numbers], CPU))
